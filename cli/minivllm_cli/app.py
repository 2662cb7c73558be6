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
    bench_bisect,
    bench_compare,
    bench_counts,
    bench_history,
    bench_kernels,
    bench_serve,
    bench_startup,
    bench_sweep,
    build,
    chat,
    doctor,
    memdiff,
    plan,
    profile,
    quantize,
    record,
    report,
    run,
    run_batch,
    serve,
    tune,
    tune_cache,
    tune_parallel,
    verify,
)
from minivllm_cli.flags import Command, expand_flags, with_verbose
from minivllm_cli.help import HelpCommand, HelpGroup
from minivllm_cli.vllm_flags import from_vllm

BAD_INPUT = 2
BROKEN_PIPE = 141  # The status that a shell reports after SIGPIPE.
TERMINATED = 143  # And after SIGTERM.


def _command(function: Command) -> Command:
    expanded = expand_flags(function)
    without_report = run.run, chat.chat, serve.serve, run_batch.run_batch, record.record
    if function not in without_report:
        expanded = with_verbose(expanded)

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


def _add_command(group: typer.Typer, name: str, function: Command) -> None:
    group.command(name, cls=HelpCommand)(_command(function))


app = typer.Typer(
    cls=HelpGroup,
    rich_markup_mode=None,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["--help", "-h"], "max_content_width": 100},
)
_add_command(app, "run", run.run)
_add_command(app, "chat", chat.chat)
_add_command(app, "serve", serve.serve)
_add_command(app, "run-batch", run_batch.run_batch)
_add_command(app, "plan", plan.plan)
_add_command(app, "profile", profile.profile)
# Words after the program's name are its own, even with no `--` before it.
app.command(cls=HelpCommand, context_settings={"allow_interspersed_args": False})(
    _command(record.record)
)
_add_command(app, "memdiff", memdiff.memdiff)
_add_command(app, "quantize", quantize.quantize)
_add_command(app, "verify", verify.verify)
_add_command(app, "doctor", doctor.doctor)
_add_command(app, "build", build.build)
_add_command(app, "report", report.report)

bench_app = typer.Typer(cls=HelpGroup)
app.add_typer(bench_app, name="bench")
bench_app.callback(invoke_without_command=True)(_command(bench.throughput))
_add_command(bench_app, "throughput", bench.throughput)
_add_command(bench_app, "latency", bench.latency)
_add_command(bench_app, "serve", bench_serve.serve)
_add_command(bench_app, "sweep", bench_sweep.sweep)
_add_command(bench_app, "kernels", bench_kernels.kernels)
_add_command(bench_app, "counts", bench_counts.counts)
_add_command(bench_app, "startup", bench_startup.startup)
_add_command(bench_app, "compare", bench_compare.compare)
_add_command(bench_app, "ab", bench_compare.ab)
_add_command(bench_app, "history", bench_history.history)
_add_command(bench_app, "bisect", bench_bisect.bisect)

tune_app = typer.Typer(
    cls=HelpGroup, help="Choose engine options for a workload.", no_args_is_help=True
)
app.add_typer(tune_app, name="tune")
_add_command(tune_app, "block-size", tune.block_size)
_add_command(tune_app, "scheduler", tune.scheduler)
_add_command(tune_app, "parallel", tune_parallel.parallel)
_add_command(tune_app, "cache", tune_cache.cache)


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
    elif context.invoked_subcommand in ("bench", "plan", "tune"):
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
