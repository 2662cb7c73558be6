"""The server's options and limits. Each field is a flag."""

from dataclasses import dataclass
from importlib.util import find_spec

from minivllm.errors import InputError
from minivllm.utils.options import SIZE, SWITCH, integer, number, option, text, validate

API_KEY_VARIABLE = "MINIVLLM_API_KEY"

MAX_DEPTH = 64  # JSON lists and objects may be nested this deep.
MAX_CONTAINERS = 200_000  # Parsing more would hold up every other client.
MAX_SAMPLES = 128
MAX_LISTED_IDS = 1024  # In logit_bias, and in stop_token_ids.
MAX_TOKENIZED = 1 << 17  # Tokens for /tokenize, unless the model takes more.
MAX_LOGPROBS = 20
MAX_STOPS = 32
MAX_STOP_CHARACTERS = 256
MAX_SCHEMA_CHARACTERS = 1 << 16
MAX_PROFILE_SECONDS = 60


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    host: str = option("127.0.0.1", text("ADDRESS"), "Where to listen; 0.0.0.0 for every network.")
    port: int = option(8000, integer(0, 65535), "0 takes any free port.")
    served_model_name: str | None = option(None, text("NAME"), "What clients call the model.")
    api_key: str | None = option(
        None, text("KEY"), f"Clients must send it as a bearer token. Safer in {API_KEY_VARIABLE}."
    )
    chat_template: str | None = option(None, text("FILE"), "A Jinja file, in place of the model's.")
    max_queue: int = option(1024, integer(0), "Most sequences that wait beyond --max-num-seqs.")
    max_body_size: int = option(8 << 20, SIZE, "Most bytes in a request.")
    client_timeout: float = option(
        60.0,
        number(0, above=True),
        "Seconds that a client may take to send, or go without reading.",
    )
    drain_timeout: int = option(30, integer(1), "Seconds that open requests get after SIGTERM.")
    log_requests: bool = option(False, SWITCH, "Log each request's body, prompts included.")
    enable_debug_routes: bool = option(False, SWITCH, "Add /debug/profile and /debug/snapshot.")

    def __post_init__(self) -> None:
        validate(self)


def require_extra(*modules: str) -> None:
    if missing := [name for name in modules if not find_spec(name)]:
        raise InputError(
            f"{', '.join(missing)} must be installed. "
            "Run `pip install '.[serve]'` in minivllm's folder."
        )


def require_server() -> None:
    require_extra("fastapi", "uvicorn", "prometheus_client", "llguidance")
