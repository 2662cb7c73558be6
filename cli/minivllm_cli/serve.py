"""minivllm serve"""

import os
from typing import Annotated, Any

import typer

from minivllm import EngineConfig
from minivllm.server.options import API_KEY_VARIABLE, ServerOptions, require_server
from minivllm_cli.flags import ConfigFile, EngineFlags, Flags, ModelName, with_model

ServerFlags = Annotated[
    dict[str, Any], Flags(ServerOptions, "Server", defaults={"max_body_size": "8MiB"})
]


def serve(
    server: ServerFlags,
    engine: EngineFlags,
    model_name: ModelName = None,
    config: ConfigFile = None,
) -> None:
    """Serve a model through OpenAI's HTTP interface."""
    # An empty variable is refused like an empty flag: it must not leave the server open.
    server.setdefault("api_key", os.environ.get(API_KEY_VARIABLE))
    options = ServerOptions(**server)
    engine_config = EngineConfig.load(config, **with_model(engine, model_name))
    require_server()

    from minivllm.server.main import Server

    running = Server(engine_config, options)
    running.run_until_stopped()
    raise typer.Exit(1 if running.service.failure else 0)
