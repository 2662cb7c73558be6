"""Reads the metadata that several architectures share, as the keys of config.json."""

from typing import Any

from minivllm.errors import InputError
from minivllm.loader.gguf.file import GgufFile
from minivllm.model.settings import ORIGINAL_LEN

Config = dict[str, Any]

OTHER_MODEL = "Choose another model."
ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")
_YARN_KEYS = {
    "original_context_length": ORIGINAL_LEN,
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_truncate": "truncate",
    "yarn_attn_factor": "attention_factor",
    "yarn_log_multiplier": "mscale_all_dim",
}


class Settings:
    """A file's metadata, by the keys that follow its architecture's name."""

    def __init__(self, file: GgufFile) -> None:
        self.file = file
        self._prefix = file.get("general.architecture") + "."

    def __getitem__(self, key: str) -> Any:
        return self.file.get(self._prefix + key)

    def get(self, key: str, default: Any = None) -> Any:
        return self.file.get(self._prefix + key, default)

    @property
    def num_layers(self) -> int:
        """The last blocks may be for multi-token prediction, which we leave out."""
        return int(self["block_count"] - self.get("nextn_predict_layers", 0))

    def refuse(self, key: str, feature: str) -> None:
        if self.get(key):
            raise InputError(f"{feature} ({self._prefix}{key}) is not supported. {OTHER_MODEL}")

    def has(self, module: str) -> bool:
        """Whether any layer has this tensor."""
        return any(name.endswith("." + module) for name in self.file.tensors)

    def shape(self, tensor: str) -> tuple[int, ...]:
        if tensor not in self.file.tensors:
            raise InputError(f"{self.file.path} lacks the tensor {tensor}. Name a whole model.")
        return self.file.tensors[tensor].shape

    def floats(self, tensor: str) -> list[float]:
        self.shape(tensor)
        return list(self.file.tensors[tensor].mapped().view("<f4").tolist())


def decoder(settings: Settings, model_type: str) -> Config:
    tensors = settings.file.tensors
    hidden, num_heads = settings["embedding_length"], settings["attention.head_count"]
    head_size = settings.get("attention.key_length") or hidden // num_heads
    return {
        "model_type": model_type,
        "vocab_size": settings.shape("token_embd.weight")[0],
        "hidden_size": hidden,
        "intermediate_size": settings.get("feed_forward_length"),
        "num_hidden_layers": settings.num_layers,
        "num_attention_heads": num_heads,
        "num_key_value_heads": settings.get("attention.head_count_kv", num_heads),
        "head_dim": head_size,
        "max_position_embeddings": settings["context_length"],
        "rms_norm_eps": settings["attention.layer_norm_rms_epsilon"],
        "rope_parameters": read_rope(settings, head_size),
        "attention_bias": settings.has("attn_output.bias"),
        "tie_word_embeddings": "output.weight" not in tensors,
        "pad_token_id": None,
    }


def read_rope(settings: Settings, head_size: int) -> Config:
    tensors = settings.file.tensors
    rope = {"rope_type": "default", "rope_theta": settings.get("rope.freq_base", 10000.0)}
    if (size := settings.get("rope.dimension_count", head_size)) != head_size:
        rope["partial_rotary_factor"] = size / head_size
    context = settings["context_length"]
    # Llama 3's scaling is stored as a divisor of each frequency, which is what LongRoPE takes.
    fixed, short, long = ROPE_TENSORS
    if fixed in tensors or long in tensors:
        original = settings.get("rope.scaling.original_context_length", context)
        return rope | {
            "rope_type": "longrope",
            "short_factor": settings.floats(fixed if fixed in tensors else short),
            "long_factor": settings.floats(fixed if fixed in tensors else long),
            "factor": context / original,
            "attention_factor": settings.get("rope.scaling.attn_factor", 1.0),
            ORIGINAL_LEN: original,
        }
    factor = settings.get("rope.scaling.factor") or settings.get("rope.scale_linear")
    kind = settings.get("rope.scaling.type", "linear")
    if not factor or kind == "none":
        return rope
    rope |= {"rope_type": kind, "factor": factor}
    for key, name in _YARN_KEYS.items() if kind == "yarn" else ():
        if (value := settings.get(f"rope.scaling.{key}")) is not None:
            rope[name] = value
    return rope | ({"mscale": 1.0} if "mscale_all_dim" in rope else {})


def sliding_types(settings: Settings, period: int) -> list[str]:
    """A file lists the layers that slide, or gives the period of those that do not, or neither."""
    slides = settings.get("attention.sliding_window_pattern", period)
    if not settings.get("attention.sliding_window"):
        slides = 1
    if isinstance(slides, int):
        slides = [(layer + 1) % slides for layer in range(settings.num_layers)]
    return ["sliding_attention" if local else "full_attention" for local in slides]


def ropes_by_type(settings: Settings, global_rope: Config, local_theta: float) -> Config:
    theta = settings.get("rope.freq_base_swa", local_theta)
    local_rope = {"rope_type": "default", "rope_theta": theta}
    return {"full_attention": global_rope, "sliding_attention": local_rope}
