"""Starts a command so that Python loads the recorder before the program's first line."""

import json
import logging
import os
import re
import shutil
import signal
import sys
from dataclasses import asdict, dataclass
from itertools import takewhile
from pathlib import Path
from typing import NoReturn

import minivllm_kernels
from minivllm.errors import InputError
from minivllm.snapshots.series import prepare_folder

logger = logging.getLogger(__name__)

_PYTHON = re.compile(r"python[\d.]*t?")


@dataclass(frozen=True)
class RecordOptions:
    folder: str
    every: float | None  # Seconds.
    every_steps: int | None
    signal: int
    max_files: int
    max_bytes: int
    device: str
    exact: bool
    python_heap: bool
    native: bool
    children: bool


def launch(command: list[str], options: RecordOptions, environment: dict[str, str]) -> NoReturn:
    """The command replaces this process, so its streams, signals and exit status are its own."""
    program = shutil.which(command[0])
    if program is None:
        is_script = command[0].endswith(".py")
        advice = f"Write: -- python {command[0]}" if is_script else "Check its name and PATH."
        raise InputError(f"{command[0]} is not a program that can be run. {advice}")
    _check_loads_recorder(program, command[1:])
    prepare_folder(Path(options.folder))
    settings = {
        "options": asdict(options),
        "python_path": environment.get("PYTHONPATH"),
        "packages": {
            "minivllm": str(Path(__file__).parents[2]),
            "minivllm_kernels": os.path.dirname(minivllm_kernels.__path__[0]),
        },
    }
    paths = [str(Path(__file__).with_name("startup")), environment.get("PYTHONPATH")]
    added = {
        "MINIVLLM_RECORD": json.dumps(settings),
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
    }
    sys.stdout.flush()
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, which is inherited.
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execve(program, command, environment | added)
    except OSError as error:
        raise InputError(f"Cannot run {command[0]}: {error.strerror}.") from error


def _check_loads_recorder(program: str, arguments: list[str]) -> None:
    words = [program, *arguments]
    if not _PYTHON.fullmatch(Path(program).name) and os.access(program, os.R_OK):
        with open(program, "rb") as file:
            line = file.readline(512).decode(errors="replace")
        words = line.split() if line.startswith("#!") else []
    start = next((i for i, word in enumerate(words) if _PYTHON.fullmatch(Path(word).name)), None)
    if start is None:
        logger.warning(
            "%s is not Python. Only Python programs that it starts are recorded.", program
        )
        return
    for flag in takewhile(lambda word: re.match(r"-(?![cm])", word), words[start + 1 :]):
        if re.match(r"-[bBdiOPqsuv]*[EIS]", flag):
            raise InputError(f"With {flag}, Python does not load the recorder. Leave it out.")
