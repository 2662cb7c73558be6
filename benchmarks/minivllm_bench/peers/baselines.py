"""Finds the peers, converts the model for them, and starts them with our engine's options."""

import hashlib
import logging
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from minivllm.config.engine_config import EngineConfig
from minivllm.errors import InputError
from minivllm.utils.files import cache_folder
from minivllm.utils.options import refuse_unknown
from minivllm.utils.progress import progress
from minivllm_bench.harness.session import PreparedWorkload
from minivllm_bench.harness.worker_process import WorkerProcess
from minivllm_bench.peers.base import PeerConfig
from minivllm_bench.peers.processor import AVX2_ENVIRONMENT, held_to_avx2

logger = logging.getLogger("minivllm.bench")


@dataclass(frozen=True)
class Baseline:
    name: str
    target: str  # In minivllm_bench.peers.
    modules: tuple[str, ...]  # What must be importable.
    install_command: str
    exporter: str | None = None  # Converts the model to the peer's format.
    needs_own_env: bool = False  # True if its requirements clash with ours.
    cpu_only: bool = False
    reads_gguf: bool = False

    @property
    def python_variable(self) -> str:
        return f"MINIVLLM_{re.sub('[^A-Z]', '_', self.name.upper())}_PYTHON"

    @property
    def python(self) -> str:
        return os.environ.get(self.python_variable) or sys.executable

    def install_hint(self) -> str | None:
        """How to install the peer, or None if it is there. The check imports none of it."""
        probe = f"import importlib.util as u; exit(not all(map(u.find_spec, {self.modules})))"
        try:
            result = subprocess.run([self.python, "-P", "-c", probe], capture_output=True)
        except OSError as error:
            problem = f"which does not run: {error.strerror}"
            return f"{self.python_variable} names {self.python}, {problem}."
        if result.returncode == 0:
            return None
        hint = f"{self.name} is not installed. Run `{self.install_command}`"
        if self.needs_own_env:
            hint += f" in a new environment, and set {self.python_variable} to its python"
        return hint + "."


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
            exporter="openvino_peer:OpenVinoExporter",
            needs_own_env=True,
            cpu_only=True,
        ),
        Baseline(
            "llama.cpp",
            "llama_cpp_peer:LlamaCpp",
            ("llama_cpp", "gguf"),
            "pip install --no-binary llama-cpp-python llama-cpp-python gguf",
            exporter="gguf_export:GgufExporter",
            reads_gguf=True,
        ),
        Baseline("vllm", "vllm_peer:Vllm", ("vllm",), "pip install vllm", needs_own_env=True),
    )
}


def choose_baselines(words: Sequence[str]) -> list[Baseline]:
    names = dict.fromkeys(",".join(words).lower().replace(",", " ").split())
    refuse_unknown(names, BASELINES, "baseline")
    return [BASELINES[name] for name in names]


@contextmanager
def start_peer(
    baseline: Baseline, ours: dict[str, Any], task: PreparedWorkload
) -> Iterator[WorkerProcess]:
    """`ours` is what our engine reported when it started."""
    _check_comparable(baseline, ours)
    if os.environ.get("MINIVLLM_CPU_ISA") and not held_to_avx2():
        logger.warning("MINIVLLM_CPU_ISA does not hold %s, unless it is avx2.", baseline.name)
    config = _peer_config(baseline, ours, task)
    with _worker(baseline, baseline.target, config.threads) as peer:
        with progress(f"{baseline.name}: finding its best settings", unit="tokens") as report:
            peer.info = peer.call(
                "start",
                report,
                config=asdict(config),
                jobs=task.trial_jobs,
                max_concurrency=task.workload.options.max_concurrency,
            )
        yield peer
        with suppress(InputError):  # A peer that has died is already reported.
            peer.call("close")


def _check_comparable(baseline: Baseline, ours: dict[str, Any]) -> None:
    name = baseline.name
    options = ours["options"]
    if baseline.cpu_only and options["device"] != "cpu":
        raise InputError(f"{name} is compared only on a CPU. Add --device cpu.")
    if EngineConfig(**options).has_workers:
        raise InputError(f"{name} is compared only on one device. Drop the parallel options.")
    if options["sliding_window"]:
        raise InputError(f"{name} cannot be given --sliding-window. Drop one of them.")
    if Path(ours["folder"]).is_file():
        if not baseline.reads_gguf:
            raise InputError(f"{name} is not run on a GGUF file. Use --baseline llama.cpp.")
        if options["load_format"] == "dummy" or options["quantization"] not in (None, "gguf"):
            raise InputError(
                f"{name} runs the file as it is. Drop --quantization and --load-format."
            )
    elif ours["prequantised"] and baseline.exporter:
        raise InputError(
            f"{name} converts a 16-bit checkpoint. Give the original, with --quantization."
        )


def _peer_config(baseline: Baseline, ours: dict[str, Any], task: PreparedWorkload) -> PeerConfig:
    options = ours["options"]
    lengths = sorted((max(map(sum, job.lengths())) for job in task.jobs), reverse=True)
    max_concurrency = task.workload.options.max_concurrency or len(lengths)
    max_num_seqs = min(options["max_num_seqs"], max_concurrency, len(lengths))
    use_cache = options["enable_prefix_caching"] and task.shares_prefixes(options["block_size"])
    config = PeerConfig(
        folder=ours["folder"],
        dummy=options["load_format"] == "dummy",
        device=options["device"],
        dtype=options["dtype"],
        bits={"int8": 8, "fp8": 8, "int4": 4}.get(options["quantization"]),
        threads=options["threads"],
        max_num_seqs=max_num_seqs,
        max_len=lengths[0],
        kv_tokens=sum(lengths[:max_num_seqs]),
        prefix_caching=use_cache,
        gpu_memory_utilization=options["gpu_memory_utilization"],
    )
    converts = baseline.exporter and not Path(config.folder).is_file()
    return replace(config, folder=_convert(baseline, config)) if converts else config


@contextmanager
def _worker(baseline: Baseline, target: str, threads: int) -> Iterator[WorkerProcess]:
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = {
        "OMP_NUM_THREADS": str(threads),
        # The model is on disk, and no peer may report its use or look for a network.
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "DO_NOT_TRACK": "1",
        "OPENVINO_TELEMETRY_OPTOUT": "1",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": loopback,  # torch.distributed listens even with one rank.
        "NCCL_SOCKET_IFNAME": loopback,
    }
    if held_to_avx2():
        compiled = str(cache_folder("peers", "avx2"))  # Apart from code that has wider vectors.
        environment |= {"VLLM_CACHE_ROOT": compiled, "TORCHINDUCTOR_CACHE_DIR": compiled}
        environment |= AVX2_ENVIRONMENT
    with tempfile.TemporaryDirectory() as sockets:  # vLLM leaves their files behind.
        environment["VLLM_RPC_BASE_PATH"] = sockets
        handler = f"minivllm_bench.peers.{target}"
        with WorkerProcess(
            baseline.name, handler, baseline.python, environment, is_peer=True
        ) as worker:
            yield worker


def _convert(baseline: Baseline, config: PeerConfig) -> str:
    """The folder of the model in the peer's format, cached until the model's files change."""
    assert baseline.exporter
    source = Path(config.folder).resolve()
    request = {
        "folder": str(source),
        "dummy": config.dummy,
        "dtype": config.dtype,
        "bits": config.bits,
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
            _worker(baseline, baseline.exporter, config.threads) as exporter,
        ):
            logger.info("Converting the model for %s, into %s.", baseline.name, folder)
            converted = Path(scratch, "model")
            converted.mkdir()
            exporter.call("convert", **request, out=str(converted))
            with suppress(OSError):  # Another run may have got there first.
                converted.rename(folder)
    return str(folder)
