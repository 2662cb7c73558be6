"""Runs `minivllm run` with a clock on each phase: `python child.py RESULT timed|list ARGUMENT...`.

The engine imports late, so functions are wrapped as their modules load. This file imports only what
the command would, and so adds nothing to the start.
"""

# ruff: noqa: E402
import time

STARTED = time.monotonic()  # Every process of a machine reads the same clock.

import json
import os
import resource
import runpy
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial, reduce
from typing import Any

PHASES = {  # By module, and then by function. A nested phase takes its time from the outer one.
    "minivllm.engine.create": {
        "open_checkpoint": "config",
        "open_draft_checkpoint": "config",
        "_create_image_encoder": "weights",
        "create_scheduler": "KV pool",
    },
    "minivllm.text.tokenizer": {"Tokenizer.__init__": "tokenizer"},
    "minivllm.runtime.startup": {
        "Startup.__init__": "back end",
        "Startup.load": "weights",
        "Startup.count_blocks": "KV pool",
        "Startup._runner": "KV pool",
        "Startup.finish": "graphs",
    },
    "minivllm_kernels.cpu.backend": {"CpuBackend.capture": "graphs"},
    "minivllm.distributed.executor": {"DistributedExecutor.__init__": "workers"},
    "minivllm_cli.run": {"_start_stream": "first token"},
    "minivllm_cli.run_output": {"collect": "first token"},
}
IMPORT = "import "  # And then the name of a package.


class PhaseClock:
    def __init__(self) -> None:
        self.seconds = {IMPORT + "standard library": time.monotonic() - STARTED}
        self.at_first_token: dict[str, Any] = {}
        self._stack = ["other"]
        self._since = STARTED + sum(self.seconds.values())

    def run(self, phase: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if threading.current_thread() is not threading.main_thread():
            return function(*args, **kwargs)
        self._charge()
        self._stack.append(phase)
        try:
            return function(*args, **kwargs)
        finally:
            self._charge()
            if self._stack.pop() == "first token":
                self.at_first_token = {"time": self._since, "seconds": dict(self.seconds)}

    def _charge(self) -> None:
        now, phase = time.monotonic(), self._stack[-1]
        self.seconds[phase] = self.seconds.get(phase, 0.0) + now - self._since
        self._since = now

    def load(self, find_and_load: Callable[..., Any], name: str, *args: Any) -> Any:
        is_new = name not in sys.modules
        package = name.partition(".")[0]
        package = "standard library" if package in sys.stdlib_module_names else package
        module = self.run(IMPORT + package, find_and_load, name, *args)
        if is_new:
            for path, phase in PHASES.get(name, {}).items():
                self._wrap(module, path, phase)
        return module

    def _wrap(self, module: Any, path: str, phase: str) -> None:
        *owners, name = path.split(".")
        owner = reduce(getattr, owners, module)
        function = getattr(owner, name)
        setattr(owner, name, lambda *args, **kwargs: self.run(phase, function, *args, **kwargs))


def mapped_files() -> list[str]:
    """Libraries are opened by the system's loader, which Python does not hear of."""
    with suppress(OSError), open("/proc/self/maps") as lines:
        return [line[line.index("/") :].rstrip("\n") for line in lines if "/" in line]
    return []


def main() -> None:
    result_path, mode, *arguments = sys.argv[1:]
    opened: list[Any] = []
    if mode == "list":
        sys.addaudithook(lambda event, args: opened.append(args[0]) if event == "open" else None)
    clock = PhaseClock()
    # Every import of a new module passes here. `python -X importtime` times the same function.
    bootstrap: Any = sys.modules["_frozen_importlib"]
    bootstrap._find_and_load = partial(clock.load, bootstrap._find_and_load)
    sys.argv[1:] = arguments
    try:
        runpy.run_module("minivllm_cli", run_name="__main__")  # As `python -m` does.
    except SystemExit as exit:
        if exit.code:
            raise
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    result = clock.at_first_token | {
        "started": STARTED,
        "read_bytes": 512 * sum(usage.ru_inblock for usage in usages),
    }
    if mode == "list":
        paths = [os.fsdecode(path) for path in opened if not isinstance(path, int)]
        specs = [vars(module).get("__spec__") for module in list(sys.modules.values()) if module]
        bytecode = [spec.cached for spec in specs if spec and spec.cached]
        result["files"] = paths + mapped_files()
        result["uncompiled_modules"] = sum(not os.path.exists(path) for path in bytecode)
    with open(result_path, "w") as file:
        json.dump(result, file)


if __name__ == "__main__":
    main()
