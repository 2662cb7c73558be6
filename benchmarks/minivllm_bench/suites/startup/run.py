"""Starts `minivllm run` again and again, cold and warm.

This process must not load torch, since libraries that it has mapped cannot be dropped from memory.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from minivllm.config.engine_config import EngineConfig
from minivllm.engine.create import open_checkpoint, open_draft_checkpoint
from minivllm.engine.length_history import resolve_block_size
from minivllm.errors import InputError
from minivllm.records.environment import hardware, versions
from minivllm.records.record import Record, new_record, read_json
from minivllm.records.schemas.startup import PHASES
from minivllm.utils.progress import progress
from minivllm_bench.suites.startup import child, page_cache

COMPILE_CACHES = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "CUDA_CACHE_PATH")
PROMPT = "What is the capital of France?"
PROMPT_IDS = [1] * 16  # For a model with no tokenizer.
_NOT_ON_DISK = ("/proc/", "/sys/", "/dev/")


def run_startup(config: EngineConfig, repeats: int, label: str | None = None) -> Record:
    # The user's history must not gain these requests.
    config = replace(config, block_size=resolve_block_size(config), length_history=None)
    checkpoint = open_checkpoint(config)
    draft = open_draft_checkpoint(config, checkpoint)
    prompt = {"prompt": PROMPT} if checkpoint.has_tokenizer else {"prompt_token_ids": PROMPT_IDS}
    cold, warm = [], []
    with tempfile.TemporaryDirectory() as name, progress("Starting", unit="starts") as report:
        folder = Path(name)
        (folder / "prompt.jsonl").write_text(json.dumps(prompt))
        # An untimed start downloads the model if need be, and lists the files that a start reads.
        first = _start(config, folder, "list", caches="first")
        # Weights and tokenizers are opened from Rust, which Python does not hear of.
        model_files = [
            path
            for one in filter(None, (checkpoint, draft))
            for path in (one.weight_files() if one.gguf else one.folder.iterdir())
        ]
        files = _regular_files([*map(Path, first["files"]), *model_files], outside=folder)
        for index in range(repeats):
            report(1 + 2 * index, 1 + 2 * repeats)
            file_bytes, cached_bytes = page_cache.evict(files)
            eviction = {"file_bytes": file_bytes, "cached_bytes": cached_bytes}
            cold.append(_timed_start(config, folder, caches=str(index)) | eviction)
            report(2 + 2 * index, 1 + 2 * repeats)
            warm.append(_timed_start(config, folder, caches=str(index)))
        run = read_json(folder / "run.json")
    return new_record(
        "bench.startup",
        label=label,
        **{key: run[key] for key in ("model_id", "setting", "options")},
        versions=versions(),
        hardware=hardware(None if run["options"]["device"] == "cpu" else run["setting"]),
        prompt_tokens=run["total_input_tokens"],
        uncompiled_modules=first["uncompiled_modules"],
        cold=_median(cold) | {"repeats": cold},
        warm=_median(warm) | {"repeats": warm},
    )


def _regular_files(paths: list[Path], outside: Path) -> set[Path]:
    files = {Path(os.path.realpath(path)) for path in paths if os.path.isfile(path)}
    return {path for path in files if not str(path).startswith((*_NOT_ON_DISK, f"{outside}/"))}


def _median(starts: list[Record]) -> Record:
    """One whole start, so that its phases add up to its total."""
    return sorted(starts, key=lambda start: start["seconds"])[(len(starts) - 1) // 2]


def _timed_start(config: EngineConfig, folder: Path, caches: str) -> Record:
    result = _start(config, folder, "timed", caches)
    seconds = result["seconds"]
    imports = {
        name.removeprefix(child.IMPORT): value
        for name, value in sorted(seconds.items(), key=lambda item: -item[1])
        if name.startswith(child.IMPORT)
    }
    seconds["interpreter"] = result["started"] - result["launched"]
    seconds["imports"] = sum(imports.values())
    return {
        "seconds": result["time"] - result["launched"],
        "phases": {name: seconds[name] for name in PHASES if name in seconds},
        "imports": {name: value for name, value in imports.items() if value >= 0.001},
        "read_bytes": result["read_bytes"],
    }


def _start(config: EngineConfig, folder: Path, mode: str, caches: str) -> dict[str, Any]:
    """Starts with the same name for `caches` share their compile caches."""
    result = folder / "result.json"
    command = [sys.executable, "-P", child.__file__, str(result), mode, "run", *_flags(config)]
    command += ["--file", str(folder / "prompt.jsonl"), "--max-tokens", "1"]
    command += ["--output-json", str(folder / "run.json")]
    environment = os.environ | {name: str(folder / caches / name) for name in COMPILE_CACHES}
    with (folder / "log").open("w+", errors="replace") as log:
        launched = time.monotonic()
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=log,
            env=environment,
            start_new_session=True,
        )
        try:
            status = process.wait()
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)  # The group has the start's workers too.
            process.wait()
        if status:
            log.seek(0)
            _, is_ours, message = log.read().rpartition("error: ")
            stopped = f"`minivllm run` stopped with status {status}. Run it with these options."
            raise InputError(message.strip() if is_ours and status == 2 else stopped)
    return read_json(result) | {"launched": launched}


def _flags(config: EngineConfig) -> list[str]:
    """A file of options would add the import of a YAML parser to the start."""
    flags = []
    for name, value in config.changes().items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            flags.append(f"--{flag}" if value else f"--no-{flag}")
        else:
            flags.append(f"--{flag}={value}")
    return flags
