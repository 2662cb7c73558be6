"""`minivllm record` on real programs. Each run checks many things, since torch is slow to load."""

import os
import pickle
import signal
import subprocess
import sys
import threading
import venv
from collections import Counter
from pathlib import Path
from unittest.mock import Mock

import pytest
from torch.cuda import _memory_viz

from minivllm.snapshots.series import Series
from minivllm.snapshots.session import Session
from minivllm_cli.app import run_command

TRAIN = """
import os, sys, threading, torch
from minivllm.snapshots import sampling

def work(kept):
    kept.append(torch.zeros(12345))  # thread

def main():
    model = torch.nn.Linear(8, 8)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    history, grads, kept = [], [], []
    model.weight.register_hook(lambda grad: grads.append(grad.repeat(3, 1)))  # hook
    sampling.CALL_SECONDS = 1e-2 / 40  # The credit runs out after a few steps on any machine.
    for step in range(200):
        optimizer.zero_grad()
        model(torch.ones(8)).sum().backward()
        optimizer.step()
        logits = torch.ones(50, 8, requires_grad=True)  # logits
        history.append(torch.nn.functional.cross_entropy(logits, torch.arange(50) % 8))  # loss
    with torch.no_grad():
        row = model.weight[0]  # Its grad_fn raises after the next line.
        model.weight.add_(1)
    with torch.autograd.graph.save_on_cpu():
        packed = model(torch.ones(8))
    thread = threading.Thread(target=work, args=(kept,))
    thread.start()
    thread.join()
    assert len(list(torch.utils.data.DataLoader(range(4), num_workers=1))) == 4
    if os.fork() == 0:
        sys.exit()
    os.wait()
    huge = threading.Thread(target=lambda: torch.empty(2**60, dtype=torch.uint8))  # huge
    huge.start()
    huge.join()

main()
"""

PLAIN = """
import os, signal, subprocess, sys, time
kept = [bytes(10_000) for _ in range(100)]
show = "import os; print(os.environ['PYTHONPATH'], 'MINIVLLM_RECORD' in os.environ)"
subprocess.run([sys.executable, "-c", show])
print(sys.argv[1:], input(), sys.customized, os.environ.get("HF_HUB_VERBOSITY"))
signal.raise_signal(signal.SIGUSR1)
while not any(name.endswith("time.pkl") for name in os.listdir("out")):
    time.sleep(0.01)
os.chdir("/")
print("torch" in sys.modules)
sys.exit(7)
"""


def record(folder: Path, *words: str, **options) -> subprocess.CompletedProcess:
    command = [sys.executable, "-m", "minivllm_cli", "record", "-o", "out", *words]
    return subprocess.run(
        command, cwd=folder, capture_output=True, text=True, timeout=300, **options
    )


def load(folder: Path) -> dict[str, dict]:
    """By each file's name, without its number."""
    files = sorted((folder / "out").iterdir())
    return {file.stem.partition("-")[2]: pickle.loads(file.read_bytes()) for file in files}


def mark(script: str, frames: list[dict]) -> str:
    """The comment on the innermost line of the script."""
    lines = [frame["line"] for frame in frames if frame["filename"].endswith("program.py")]
    return script.split("\n")[lines[0] - 1].partition("# ")[2] if lines else ""


def bytes_by_mark(script: str, snapshot: dict) -> Counter:
    sizes = Counter()
    for segment in snapshot["segments"]:
        sizes[mark(script, segment["frames"])] += segment["total_size"]
    return sizes


@pytest.mark.slow
def test_a_training_script_gets_its_sites_in_threads_hooks_and_graphs(tmp_path):
    (tmp_path / "program.py").write_text(TRAIN)
    result = record(tmp_path, "--every-steps", "150", "--", sys.executable, "program.py")
    assert result.returncode == 0, result.stderr
    snapshots = load(tmp_path)
    assert list(snapshots) == ["step-150", "out-of-memory", "exit"]
    assert snapshots["exit"]["minivllm"]["unfollowed_steps"] > 0
    sizes = bytes_by_mark(TRAIN, snapshots["exit"])
    assert sizes["thread"] == 4 * 12345
    assert sizes["hook"] == 200 * 4 * 24 * 8
    assert sizes["logits"] == 200 * 4 * 50 * 8
    # The log-softmax and the targets that the graph saved, the loss, and its total weight.
    assert sizes["loss"] == 200 * (4 * 50 * 8 + 8 * 50 + 4 + 4)
    [event] = snapshots["out-of-memory"]["device_traces"][0]
    assert (event["action"], event["size"], mark(TRAIN, event["frames"])) == ("oom", 2**60, "huge")
    for snapshot in snapshots.values():
        assert "total_allocated" in _memory_viz.segsum(snapshot)
        assert "program.py" in _memory_viz.memory(snapshot, format_flamegraph=str)
        _memory_viz.trace(snapshot)
        _memory_viz.trace_plot(snapshot)
    assert run_command(["memdiff", str(tmp_path / "out"), "--max-growth", "64KiB"]) == 1


@pytest.mark.slow
def test_a_module_runs_as_it_would_alone_in_a_python_without_minivllm(tmp_path):
    venv.create(tmp_path / "bare", symlinks=True)
    (tmp_path / "program.py").write_text(PLAIN)
    (tmp_path / "own").mkdir()
    (tmp_path / "own/sitecustomize.py").write_text("import sys; sys.customized = 'mine'")
    environment = os.environ | {"PYTHONPATH": "own"}
    environment.pop("HF_HUB_VERBOSITY", None)
    command = ["bare/bin/python", "-m", "program", "-o", "--goodput", "a:1", "b:2"]
    result = record(tmp_path, "--every", "50ms", *command, input="typed\n", env=environment)
    assert result.returncode == 7, result.stderr
    assert result.stdout == f"own False\n{command[3:]} typed mine None\nFalse\n"
    snapshots = load(tmp_path)
    assert {"signal", "time", "exit"} == set(snapshots)
    assert "kept (program.py)" in str(snapshots["exit"]["minivllm"]["holders"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "status", "label"),
    [
        (
            "import os, time; os.kill(os.getpid(), 15); time.sleep(99)",
            -signal.SIGTERM,
            "terminated",
        ),
        ("bytearray(2**60)", 1, "out-of-memory"),
    ],
)
def test_a_program_that_dies_leaves_a_series(tmp_path, code, status, label):
    result = record(tmp_path, "--every-steps", "5", sys.executable, "-c", code)
    assert result.returncode == status and "No torch optimizer took a step" in result.stderr
    assert list(load(tmp_path)) == ["start", label]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--every", "soon", "python"], "such as 10s"),
        (["--every", "0s", "python"], "above zero"),
        (["--signal", "KILL", "python"], "usr1"),
        (["no-such-train.py"], "-- python no-such-train.py"),
        ([sys.executable, "-uI", "train.py"], "With -uI"),
        ([sys.executable, "train.py"], "holds snapshots already"),
    ],
)
def test_bad_input_runs_nothing(tmp_path, capsys, monkeypatch, words, message):
    monkeypatch.setattr(os, "execve", None)
    (tmp_path / "old.pkl").write_text("old")
    assert run_command(["record", "-o", str(tmp_path), *words]) == 2
    assert message in capsys.readouterr().err
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize(("file", "is_entered"), [("a.py", True), ("torch/_dynamo/a.py", False)])
def test_no_mode_is_entered_inside_torch_compile(file, is_entered):
    session = Mock(_lock=threading.Lock(), _lateness=lambda: 0)
    frame = eval(compile("sys._getframe()", file, "eval"))
    Session._on_nudge(session, 0, frame)
    assert session._history.follow_thread.called == is_entered


@pytest.mark.parametrize("limits", [(5, 10**9), (10**9, 50)])
def test_a_full_series_keeps_its_ends_and_its_events(tmp_path, limits):
    series = Series(tmp_path, *limits)
    assert Series(tmp_path, *limits).folder == tmp_path / f"process-{os.getpid()}"
    for number in range(20):
        series.add("signal" if number == 1 else "time", bytes(10))
    numbers = sorted(int(file.name[:6]) for file in tmp_path.iterdir())
    assert len(numbers) == 5
    assert [*numbers[:2], numbers[-1]] == [0, 1, 19]
