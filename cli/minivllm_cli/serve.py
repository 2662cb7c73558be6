"""minivllm serve"""

import os
from typing import Annotated, Any

import typer

from minivllm import EngineConfig
from minivllm.server.options import API_KEY_VARIABLE, ServerOptions, require_server
from minivllm_cli.flags import ConfigFile, EngineFlags, Flags, ModelName, with_model

_SERVER_FLAGS = Flags(ServerOptions, "Server", defaults={"max_body_size": "8MiB"})


def serve(
    settings: Annotated[dict[str, Any], _SERVER_FLAGS],
    engine: EngineFlags,
    model_name: ModelName = None,
    config: ConfigFile = None,
) -> None:
    """Serve a model over HTTP, with an OpenAI-compatible API."""
    # An empty variable is refused like an empty flag, since it must not leave the server open.
    settings.setdefault("api_key", os.environ.get(API_KEY_VARIABLE))
    options = ServerOptions(**settings)
    engine_config = EngineConfig.load(config, **with_model(engine, model_name))
    require_server()

    from minivllm.server.main import Server

    server = Server(engine_config, options)
    server.run_until_stopped()
    raise typer.Exit(1 if server.service.failure else 0)
