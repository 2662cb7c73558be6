"""minivllm serve"""

import os
from typing import Annotated, Any

import typer

from minivllm.config.engine_config import EngineConfig, read_config_file
from minivllm.config.server_options import API_KEY_VARIABLE, ServerOptions
from minivllm.server.options import require_server
from minivllm_cli.flags import ConfigFile, EngineFlags, Flags, ModelName, with_model

_SERVER_FLAGS = Flags(
    ServerOptions, "Server", defaults={"max_body_size": "8MiB", "response_store_size": "64MiB"}
)


def serve(
    settings: Annotated[dict[str, Any], _SERVER_FLAGS],
    engine: EngineFlags,
    model_name: ModelName = None,
    config: ConfigFile = None,
) -> None:
    """Serve a model over HTTP, with an OpenAI-compatible API."""
    stored = read_config_file(config)[1] if config else {}
    # An empty variable is refused like an empty flag, since it must not leave the server open.
    stored.setdefault("api_key", os.environ.get(API_KEY_VARIABLE))
    options = ServerOptions(**stored | settings)
    engine_config = EngineConfig.load(config, **with_model(engine, model_name))
    require_server()

    from minivllm.server.main import Server

    server = Server(engine_config, options)
    server.run_until_stopped()
    raise typer.Exit(1 if server.service.failure else 0)
