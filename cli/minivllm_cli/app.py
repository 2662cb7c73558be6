"""The command tree, and the one place where errors become messages and exit statuses."""

import functools
import io
import logging
import os
import signal
import sys
import traceback
from typing import Annotated, Any

import typer

import minivllm
from minivllm.utils.logs import configure_logging, debugging, explain, visible
from minivllm_cli import (
    bench,
    bench_compare,
    bench_kernels,
    bench_serve,
    bench_sweep,
    build,
    doctor,
    memdiff,
    profile,
    quantize,
    report,
    run,
    serve,
    tune,
    tune_parallel,
    verify,
)
from minivllm_cli.flags import Command, expand_flags
from minivllm_cli.vllm_flags import from_vllm

BAD_INPUT = 2
BROKEN_PIPE = 141  # The status that a shell reports after SIGPIPE.
TERMINATED = 143  # And after SIGTERM.


def _command(function: Command) -> Command:
    expanded = expand_flags(function)

    # Typer would turn a closed pipe into status 1, which here means a failed gate.
    @functools.wraps(expanded)
    def guarded(**arguments: Any) -> None:
        try:
            expanded(**arguments)
            sys.stdout.flush()
        except BrokenPipeError:
            # Python flushes standard output again as it exits, which must not fail too.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            raise typer.Exit(BROKEN_PIPE) from None

    return guarded


app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["--help", "-h"]},
)
app.command("run")(_command(run.run))
app.command("serve")(_command(serve.serve))
app.command("profile")(_command(profile.profile))
app.command("memdiff")(_command(memdiff.memdiff))
app.command("quantize")(_command(quantize.quantize))
app.command("verify")(_command(verify.verify))
app.command("doctor")(_command(doctor.doctor))
app.command("build")(_command(build.build))
app.command("report")(_command(report.report))

bench_app = typer.Typer()
app.add_typer(bench_app, name="bench")
bench_app.callback(invoke_without_command=True)(_command(bench.throughput))
bench_app.command("throughput")(_command(bench.throughput))
bench_app.command("latency")(_command(bench.latency))
bench_app.command("serve")(_command(bench_serve.serve))
bench_app.command("sweep")(_command(bench_sweep.sweep))
bench_app.command("kernels")(_command(bench_kernels.kernels))
bench_app.command("compare")(_command(bench_compare.compare))
bench_app.command("ab")(_command(bench_compare.ab))

tune_app = typer.Typer(help="Choose engine options for a workload.", no_args_is_help=True)
app.add_typer(tune_app, name="tune")
tune_app.command("block-size")(_command(tune.block_size))
tune_app.command("scheduler")(_command(tune.scheduler))
tune_app.command("parallel")(_command(tune_parallel.parallel))
tune_app.command("cache")(_command(tune.cache))


@app.callback(invoke_without_command=True)
def root(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """A compact LLM inference engine, and the tools to measure it."""
    if version:
        print(f"minivllm {minivllm.__version__}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        print(context.get_help())
    elif context.invoked_subcommand in ("bench", "tune"):
        signal.signal(signal.SIGTERM, _terminate)


def _terminate(*_: object) -> None:
    """Unwinds, so that workers are stopped and temporary files removed."""
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # A second one does not wait for that.
    logging.getLogger("asyncio").disabled = True  # It would print each task that is cut short.
    sys.exit(TERMINATED)


def run_command(words: list[str]) -> int:
    """Runs a command line, and returns its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        configure_logging()
        return app(from_vllm(words), prog_name="minivllm", standalone_mode=False) or 0
    except typer.Abort:
        raise KeyboardInterrupt from None
    except Exception as error:
        if debugging():
            traceback.print_exc()
        print(f"error: {visible(_message(error))}", file=sys.stderr)
        return BAD_INPUT


def _message(error: Any) -> str:
    # A usage error is known by its method, since its class differs between versions of Typer.
    if not hasattr(error, "format_message"):
        return explain(error)
    command = error.ctx.command_path if getattr(error, "ctx", None) else "minivllm"
    return f"{error.format_message()}\nSee `{command} --help`."
