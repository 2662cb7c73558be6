"""The far end of a WorkerProcess: `python worker.py MODULE:CLASS`.

It reads calls and writes replies as lines of JSON. It is run by its path and needs only the
standard library, so that any Python environment will do.
"""

from __future__ import annotations

import importlib
import importlib.util
import json
import os
import signal
import sys
import threading
import time
import traceback
from pathlib import Path
from typing import Any


def _import_own_package() -> None:
    """Makes minivllm_bench importable, without adding our site-packages to a peer's path."""
    spec = importlib.util.spec_from_file_location(
        "minivllm_bench", Path(__file__).with_name("__init__.py")
    )
    assert spec
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)


def _import_handler() -> Any:
    if not __package__:
        _import_own_package()
    module, class_name = sys.argv[1].split(":")
    return getattr(importlib.import_module(module), class_name)


def _die_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(1)
    os.killpg(0, signal.SIGKILL)


def main() -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Whatever a library prints must not mix with the replies.
    threading.Thread(target=_die_with_parent, args=(os.getppid(),), daemon=True).start()

    def send(kind: str, content: Any) -> None:
        try:
            print(json.dumps([kind, content]), file=replies, flush=True)
        except BrokenPipeError:  # The parent has died.
            os.killpg(0, signal.SIGKILL)

    handler = _import_handler()(lambda done, total: send("progress", [done, total]))
    for line in sys.stdin:
        if not line.endswith("\n"):  # The parent died as it wrote.
            break
        method, arguments = json.loads(line)
        try:
            send("result", getattr(handler, method)(**arguments))
        except Exception as error:
            if os.environ.get("MINIVLLM_LOG_LEVEL", "").lower() == "debug":
                traceback.print_exc()
            send("error", handler.explain(error))


if __name__ == "__main__":
    main()
elif __name__ == "__mp_main__":  # A process that a peer spawns needs its module's patches too.
    _import_handler()
