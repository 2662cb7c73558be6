"""The server's fixed limits, and the packages that it needs."""

from importlib.util import find_spec

from minivllm.errors import InputError

MAX_DEPTH = 64  # JSON lists and objects may be nested this deep.
MAX_CONTAINERS = 200_000  # Parsing more would hold up every other client.
MAX_SAMPLES = 128
MAX_LISTED_IDS = 1024  # In logit_bias, and in stop_token_ids.
MAX_TOKENIZED = 1 << 17  # Tokens for /tokenize, unless the model takes more.
MAX_LOGPROBS = 20
MAX_STOPS = 32
MAX_STOP_CHARACTERS = 256
MAX_PROFILE_SECONDS = 60


def require_extra(*modules: str) -> None:
    if missing := [name for name in modules if not find_spec(name)]:
        raise InputError(
            f"{', '.join(missing)} must be installed. "
            "Run `pip install '.[serve]'` in minivllm's folder."
        )


def require_server() -> None:
    require_extra("fastapi", "uvicorn", "prometheus_client")
