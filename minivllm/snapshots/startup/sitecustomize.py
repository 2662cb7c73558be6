"""Python imports this as it starts. It must parse in any Python 3, if only to refuse it."""

import importlib
import json
import os
import sys
from importlib.machinery import PathFinder
from typing import Any


class _OurPackages:
    """Finds minivllm for an interpreter that lacks it. Recording needs none of its requirements."""

    def __init__(self, folders: "dict[str, str]") -> None:
        self._folders = folders

    def find_spec(self, name: str, path: object = None, target: object = None) -> object:
        return PathFinder.find_spec(name, [self._folders[name]]) if name in self._folders else None


def _run_other_sitecustomize() -> None:
    here = os.path.dirname(__file__)
    sys.path[:] = [path for path in sys.path if path != here]
    ours = sys.modules.pop(__name__)
    try:
        importlib.import_module(__name__)
    except ModuleNotFoundError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)  # The import that is under way looks for one.


def _record(settings: "dict[str, Any]") -> None:
    if not settings["options"]["children"]:
        del os.environ["MINIVLLM_RECORD"], os.environ["PYTHONPATH"]
        if settings["python_path"] is not None:
            os.environ["PYTHONPATH"] = settings["python_path"]
    sys.meta_path.append(_OurPackages(settings["packages"]))  # type: ignore[arg-type]
    try:
        if sys.version_info < (3, 11):  # noqa: UP036
            raise ImportError("it is older than Python 3.11")
        from minivllm.snapshots.launch import RecordOptions
        from minivllm.snapshots.session import Session

        Session(RecordOptions(**settings["options"])).start()
    except Exception as error:  # Python would report it and run the program unrecorded.
        problem = "error: Cannot record in " + sys.executable + ": " + str(error)
        advice = "" if type(error).__name__ == "InputError" else ". Install this minivllm there."
        print(problem + advice, file=sys.stderr, flush=True)
        os._exit(2)


if __name__ == "sitecustomize":
    try:
        _run_other_sitecustomize()
    finally:
        if "MINIVLLM_RECORD" in os.environ:
            _record(json.loads(os.environ["MINIVLLM_RECORD"]))
