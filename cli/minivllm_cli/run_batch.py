"""minivllm run-batch"""

import asyncio
import logging
import sys
import time
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any

import typer

from minivllm.config.engine_config import EngineConfig, read_config_file
from minivllm.config.server_options import ServerOptions
from minivllm.errors import InputError
from minivllm.server.batch_files import BatchLine, BatchOutput, read_batch
from minivllm.server.options import require_server
from minivllm.utils.files import locked
from minivllm.utils.progress import progress
from minivllm_cli.flags import ConfigFile, EngineFlags, Flags, ModelName, with_model
from minivllm_cli.output import STANDARD_STREAM, check_output

logger = logging.getLogger("minivllm.batch")

MAX_FAILURES_SHOWN = 10

_NEED_A_SOCKET = (
    *("host", "port", "api_key", "max_queue", "client_timeout", "drain_timeout"),
    *("disable_uvicorn_access_log", "enable_debug_routes"),
    *("response_store_entries", "response_store_size"),
)
_SERVER_FLAGS = Flags(
    ServerOptions,
    "Requests",
    omit=_NEED_A_SOCKET,
    defaults={"max_body_size": "8MiB"},
    helps={"disable_log_stats": "For vLLM's scripts. It changes nothing."},
)
_INPUT = typer.Option("--input-file", "-i", metavar="FILE", help="A request on each line.")
_OUTPUT = typer.Option(
    "--output-file", "-o", metavar="FILE", help="A result on each line. If it exists, resume it."
)


def run_batch(
    input_file: Annotated[str, _INPUT],
    output_file: Annotated[str, _OUTPUT],
    settings: Annotated[dict[str, Any], _SERVER_FLAGS],
    engine: EngineFlags,
    model_name: ModelName = None,
    config: ConfigFile = None,
) -> None:
    """Answer an OpenAI batch file, in order. Run it again to resume after an interruption."""
    source, target = _path(input_file), _path(output_file)
    options = ServerOptions(**(read_config_file(config)[1] if config else {}) | settings)
    engine_config = EngineConfig.load(config, **with_model(engine, model_name))
    require_server()
    check_output(target, [source, config])
    adapters = "".join(f" {module}" for module in options.lora_modules or ())
    lines = read_batch(source, f"{engine_config.model} {options.served_model_name}{adapters}")
    with locked(target, flag="--output-file"), closing(BatchOutput(target, lines)) as output:
        if num_earlier := output.num_done:
            logger.info("%s has %d of the %d results already.", target, num_earlier, len(lines))
        seconds = _run(lines, output, engine_config, options) if lines[num_earlier:] else 0
    counts = f"{len(lines) - output.num_failed:,} of {len(lines):,} requests succeeded"
    counts += f" and {output.num_failed:,} failed" if output.num_failed else ""
    work = f" Running {len(lines) - num_earlier:,} took {seconds:,.1f} s." if seconds else ""
    print(f"{counts}. The results are in {target}.{work}", file=sys.stderr)
    raise typer.Exit(1 if output.num_failed == len(lines) else 0)


def _path(name: str) -> Path:
    if "://" in name or Path(name) == STANDARD_STREAM:
        raise InputError(f"run-batch takes files on this machine, not {name}. Name a file.")
    return Path(name)


def _run(
    lines: list[BatchLine], output: BatchOutput, config: EngineConfig, options: ServerOptions
) -> float:
    """Returns the seconds that it took, once the model had loaded."""
    from minivllm.server.batch import BatchRunner
    from minivllm.server.main import create_service

    runner = BatchRunner(create_service(config, options))
    start = time.perf_counter()
    remaining = lines[output.num_done :]
    num_earlier, earlier_failures = output.num_done, output.num_failed
    with progress("Running the batch", unit="requests") as show:

        def on_result(result: dict[str, Any]) -> None:
            output.append(result)
            show(output.num_done - num_earlier, len(remaining))
            num_failed = output.num_failed - earlier_failures
            if (error := result["error"]) and num_failed <= MAX_FAILURES_SHOWN:
                logger.warning("Line %d: %s", error["line"], error["message"])
            elif error and num_failed == MAX_FAILURES_SHOWN + 1:
                logger.warning("More lines failed. Each has its `error` in the output.")

        asyncio.run(runner.run(remaining, on_result))
    return time.perf_counter() - start
