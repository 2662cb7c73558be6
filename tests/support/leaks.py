"""Programs with a planted leak, and the chain that holds it after five steps."""

# Each program has a `step`, which leaks 64 KiB if LEAK is true.
START = "import functools, gc, numpy as np, torch\nkept = []\n"
LEAKS = {
    "loss": (
        """
weight = torch.ones(128, 128, requires_grad=True)
def step(i):
    loss = weight.exp().sum()
    kept.append(loss if LEAK else loss.item())
""",
        "kept (train.py) → list of 5 → Tensor → autograd graph → Tensor",
    ),
    "cache": (
        """
class Encoder:
    def __init__(self):
        self.state = {"cache": {}}
encoder = Encoder()
def step(i):
    encoder.state["cache"][f"text {i if LEAK else 0}"] = torch.ones(128, 128)
""",
        "encoder (train.py) → Encoder.state → dict['cache'] → dict of 5 → Tensor",
    ),
    "lru_cache": (
        """
@functools.lru_cache(maxsize=None if LEAK else 1)
def mask(length):
    return torch.ones(128, 128).tril()
def step(i):
    mask(i)
""",
        "mask (train.py) → lru_cache of 5 → Tensor",
    ),
    "hook": (
        """
layer = torch.nn.Identity()
def step(i):
    scale = torch.ones(128, 128)
    def rescale(module, inputs, output):
        return output * scale
    handle = layer.register_forward_hook(rescale)
    if not LEAK:
        handle.remove()
""",
        "layer (train.py) → Identity._forward_hooks → OrderedDict of 5"
        " → scale in the closure of rescale → Tensor",
    ),
    "closure": (
        """
def step(i):
    logits = torch.ones(128, 128)
    best = logits.max().item()
    kept.append((lambda: logits.max()) if LEAK else (lambda: best))
""",
        "kept (train.py) → list of 5 → logits in the closure of <lambda> → Tensor",
    ),
    "exception": (
        """
def check():
    activations = torch.ones(128, 128)
    raise ValueError("bad batch")
def step(i):
    try:
        check()
    except ValueError as error:
        kept.append(error if LEAK else str(error))
""",
        "kept (train.py) → list of 5 → ValueError → traceback → local activations of check"
        " → Tensor",
    ),
    "cycle": (
        """
gc.disable()
class Node:
    __slots__ = ("me", "state")
def step(i):
    node = Node()
    node.me, node.state = node if LEAK else None, torch.ones(128, 128)
""",
        "reference cycle (gc is disabled) → Node.state → Tensor",
    ),
    "generator": (
        """
def averager():
    seen = []
    while True:
        seen.append((yield))
        del seen[: 0 if LEAK else -1]
average = averager()
next(average)
def step(i):
    average.send(torch.ones(128, 128))
""",
        "average (train.py) → local seen of averager → list of 5 → Tensor",
    ),
    "view": (
        """
def step(i):
    row = torch.ones(128, 128)[0, :2]
    kept.append(row if LEAK else row.clone())
""",
        "kept (train.py) → list of 5 → view → Tensor",
    ),
    "array": (
        """
def step(i):
    row = np.ones((128, 128), np.float32)[0, :2]
    kept.append(row if LEAK else row.copy())
""",
        "kept (train.py) → list of 5 → view → ndarray",
    ),
    "array in a tensor": (
        """
def step(i):
    array = np.ones((128, 128), np.float32)
    kept.append((array, torch.from_numpy(array)) if LEAK else None)
""",
        "kept (train.py) → list of 5 → tuple → Tensor",
    ),
}
