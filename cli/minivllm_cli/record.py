"""minivllm record"""

import os
import re
import signal
from pathlib import Path
from typing import Annotated

import typer

from minivllm.errors import InputError
from minivllm.utils.options import check, choice
from minivllm.utils.units import parse_size

_ENVIRONMENT = dict(os.environ)  # As it was before we set our libraries' log levels in it.
_SECONDS = {"ms": 0.001, "s": 1, "": 1, "m": 60, "min": 60, "h": 3600}


def record(
    command: Annotated[
        list[str], typer.Argument(help="The program and its arguments, as in: -- python train.py")
    ],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FOLDER", help="Where the snapshots go.")
    ] = Path("snapshots"),
    every: Annotated[
        str | None,
        typer.Option(
            metavar="TIME",
            help="Take a snapshot this often, such as 10s or 5m. By default the wait doubles.",
        ),
    ] = None,
    every_steps: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Take a snapshot every N steps of an optimizer."),
    ] = None,
    signal_name: Annotated[
        str,
        typer.Option("--signal", metavar="NAME", help="Take a snapshot on USR1, USR2 or HUP."),
    ] = "USR1",
    max_files: Annotated[
        int, typer.Option(min=2, metavar="N", help="Thin the series to this many snapshots.")
    ] = 50,
    max_size: Annotated[
        str, typer.Option(metavar="SIZE", help="Thin the series to this size.")
    ] = "2GiB",
    device: Annotated[
        str, typer.Option(metavar="NAME", help="cpu, or auto: the GPU once the program uses it.")
    ] = "auto",
    exact: Annotated[
        bool, typer.Option("--exact", help="Trace each operation, which gives the peak. Slow.")
    ] = False,
    python_heap: Annotated[
        bool, typer.Option("--python-heap", help="Also see Python objects and NumPy arrays. Slow.")
    ] = False,
    native: Annotated[
        bool, typer.Option("--native", help="Also see inside operations and C libraries. Slow.")
    ] = False,
    children: Annotated[
        bool,
        typer.Option("--children", help="Also record the Python programs that it starts."),
    ] = False,
) -> None:
    """Run any Python program, and take snapshots of its memory for memdiff."""
    from minivllm.snapshots.launch import RecordOptions, launch

    name = check("--signal", signal_name.lower().removeprefix("sig"), choice("usr1", "usr2", "hup"))
    options = RecordOptions(
        folder=os.path.abspath(output),  # The program may change its directory.
        every=None if every is None else _parse_seconds(every),
        every_steps=every_steps,
        signal=signal.Signals[f"SIG{name.upper()}"],
        max_files=max_files,
        max_bytes=parse_size(max_size),
        device=check("--device", device, choice("auto", "cpu", cuda="auto")),
        exact=exact or native,  # Only the trace tells a freed tensor from scratch memory.
        python_heap=python_heap,
        native=native,
        children=children,
    )
    launch(command, options, _ENVIRONMENT)


def _parse_seconds(text: str) -> float:
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*([a-z]*)", text.strip())
    if not match or match[2] not in _SECONDS or not float(match[1]):
        raise InputError(f"--every must be a time above zero, such as 10s or 5m, not {text!r}.")
    return float(match[1]) * _SECONDS[match[2]]
