"""Finds the peers, converts the model for them, and starts them on our terms."""

import hashlib
import logging
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from minivllm.config.engine_config import EngineConfig
from minivllm.errors import InputError
from minivllm.utils.files import cache_folder
from minivllm.utils.options import refuse_unknown
from minivllm.utils.progress import progress
from minivllm_bench.harness.session import Task
from minivllm_bench.harness.worker_process import WorkerProcess
from minivllm_bench.peers.base import Terms

logger = logging.getLogger("minivllm.bench")


@dataclass(frozen=True)
class Baseline:
    name: str
    target: str  # In minivllm_bench.peers.
    needs: tuple[str, ...]  # Modules.
    install: str
    exporter: str | None = None
    separate: bool = False  # Its requirements clash with ours, so it wants its own environment.
    cpu_only: bool = False

    @property
    def variable(self) -> str:
        return f"MINIVLLM_{re.sub('[^A-Z]', '_', self.name.upper())}_PYTHON"

    @property
    def python(self) -> str:
        return os.environ.get(self.variable) or sys.executable

    def install_hint(self) -> str | None:
        """None if the peer is present. Nothing of it is imported to find that out."""
        probe = f"from importlib.util import find_spec; exit(not all(map(find_spec, {self.needs})))"
        try:
            if (
                subprocess.run([self.python, "-P", "-c", probe], capture_output=True).returncode
                == 0
            ):
                return None
        except OSError as error:
            return f"{self.variable} names {self.python}, which does not run: {error.strerror}."
        where = f" in a new environment, and set {self.variable} to its python" * self.separate
        return f"{self.name} is not installed. Run `{self.install}`{where}."


BASELINES = {
    baseline.name: baseline
    for baseline in (
        Baseline(
            "transformers",
            "transformers_peer:Transformers",
            ("transformers",),
            "pip install transformers",
        ),
        Baseline(
            "openvino",
            "openvino_peer:OpenVino",
            ("openvino_genai", "optimum"),
            "pip install openvino-genai optimum-intel",
            exporter="openvino_peer:Exporter",
            separate=True,
            cpu_only=True,
        ),
        Baseline(
            "llama.cpp",
            "llama_cpp_peer:LlamaCpp",
            ("llama_cpp", "gguf"),
            "pip install --no-binary llama-cpp-python llama-cpp-python gguf",
            exporter="gguf_export:Exporter",
        ),
        Baseline("vllm", "vllm_peer:Vllm", ("vllm",), "pip install vllm", separate=True),
    )
}


def choose_baselines(words: Sequence[str]) -> list[Baseline]:
    names = dict.fromkeys(",".join(words).lower().replace(",", " ").split())
    refuse_unknown(names, BASELINES, "baseline")
    return [BASELINES[name] for name in names]


@contextmanager
def start_peer(baseline: Baseline, ours: dict[str, Any], task: Task) -> Iterator[WorkerProcess]:
    """`ours` is what our engine said when it started."""
    options, concurrency = ours["options"], task.workload.options.max_concurrency
    if baseline.cpu_only and options["device"] != "cpu":
        raise InputError(f"{baseline.name} is compared only on a CPU. Add --device cpu.")
    if EngineConfig(**options).has_workers:
        raise InputError(
            f"{baseline.name} is compared only on one device. Drop the parallel options."
        )
    if options["sliding_window"]:
        raise InputError(f"{baseline.name} cannot be given --sliding-window. Drop one of them.")
    if ours["prequantised"] and baseline.exporter:
        raise InputError(
            f"{baseline.name} converts a 16-bit checkpoint. Give the original, with --quantization."
        )
    totals = sorted((len(job.prompt) + job.output_len for job in task.jobs), reverse=True)
    seats = min(options["max_num_seqs"], concurrency or len(totals), len(totals))
    terms = Terms(
        folder=_converted(baseline, ours) if baseline.exporter else ours["folder"],
        dummy=options["load_format"] == "dummy",
        bits=_bits(options),
        max_num_seqs=seats,
        max_len=totals[0],
        kv_tokens=sum(totals[:seats]),
        prefix_caching=options["enable_prefix_caching"]
        and task.shares_prefixes(options["block_size"]),
        **{
            name: options[name] for name in ("device", "dtype", "threads", "gpu_memory_utilization")
        },
    )
    with _worker(baseline, baseline.target, options["threads"]) as peer:
        with progress(f"{baseline.name}: finding its best setting") as report:
            peer.info = peer.call(
                "start",
                report,
                terms=asdict(terms),
                jobs=task.trial_jobs,
                max_concurrency=concurrency,
            )
        yield peer


def _bits(options: dict[str, Any]) -> int | None:
    return {"int8": 8, "fp8": 8, "int4": 4}.get(options["quantization"])


def _worker(baseline: Baseline, target: str, threads: int) -> WorkerProcess:
    environment = {
        "OMP_NUM_THREADS": str(threads),
        # The model is on disk, and no peer may report its use or look for a network.
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "DO_NOT_TRACK": "1",
        "OPENVINO_TELEMETRY_OPTOUT": "1",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
    }
    return WorkerProcess(
        baseline.name, f"minivllm_bench.peers.{target}", baseline.python, environment, foreign=True
    )


def _converted(baseline: Baseline, ours: dict[str, Any]) -> str:
    """The model in the peer's format, made once for each state of its files."""
    assert baseline.exporter
    options, source = ours["options"], Path(ours["folder"]).resolve()
    request = {
        "folder": str(source),
        "dummy": options["load_format"] == "dummy",
        "dtype": options["dtype"],
        "bits": _bits(options),
    }
    files = sorted(
        [*source.glob("config.json"), *source.glob("*.safetensors"), *source.glob("*.bin")]
    )
    state = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files]
    parent = cache_folder("peers", baseline.name)
    folder = parent / hashlib.sha256(repr((request, state)).encode()).hexdigest()[:16]
    if not folder.exists():
        with (
            tempfile.TemporaryDirectory(dir=parent) as scratch,
            _worker(baseline, baseline.exporter, options["threads"]) as exporter,
        ):
            logger.info("Converting the model for %s, into %s.", baseline.name, folder)
            (draft := Path(scratch, "model")).mkdir()
            exporter.call("convert", **request, out=str(draft))
            with suppress(OSError):  # Another run may have got there first.
                draft.rename(folder)
    return str(folder)
