"""The options of `verify`, and the default limits for each precision. Each field is a flag."""

from dataclasses import dataclass

from minivllm.config.engine_config import EngineConfig
from minivllm.loader.scheme import Scheme
from minivllm.utils.options import SWITCH, integer, number, option, text, validate

# The default `max_error` and `max_kl`, by the coarsest type in use. Each is at least twice what
# the default model gives.
_LIMITS = {
    "float32": (0.001, 1e-5),
    "float16": (0.02, 0.002),
    "bfloat16": (0.04, 0.01),
    "int8": (0.15, 0.05),
    "fp8": (0.2, 0.15),
    "int4": (0.5, 0.8),
}
_POSITIVE = number(0, above=True)


@dataclass(frozen=True, kw_only=True)
class VerifyOptions:
    reference: str | None = option(
        None,
        text("NAME"),
        "Another checkpoint of the model, such as its original. It may be GGUF or quantised.",
    )
    text: str | None = option(None, text("FILE"), "Text or JSON Lines; a built-in sample if unset.")
    max_tokens: int = option(1024, integer(2, 1 << 17), "Most tokens of the text to use.")
    determinism: bool = option(
        False, SWITCH, "Also check that batching, chunking and caching change no bit of the output."
    )
    max_error: float | None = option(
        None, _POSITIVE, "Fail above this error in any operation; chosen by precision if unset."
    )
    max_kl: float | None = option(
        None, _POSITIVE, "Fail above this mean KL divergence; chosen by precision if unset."
    )
    min_top1: float | None = option(
        None, number(0, 1), "Fail if the likeliest token agrees less often than this, from 0 to 1."
    )
    max_perplexity_change: float | None = option(
        None, number(0), "Fail if perplexity rises by more than this: 0.01 is 1%."
    )

    def __post_init__(self) -> None:
        validate(self)

    def limits(self, config: EngineConfig, schemes: list[Scheme]) -> dict[str, float | None]:
        """`config` is resolved. `schemes` are both sides', unless their weights are equal."""
        types = [config.kv_cache_dtype, config.arithmetic, *(scheme.format for scheme in schemes)]
        # With float32 arithmetic and KV, narrow weights are widened exactly and add no error.
        if not config.arithmetic == config.kv_cache_dtype == "float32":
            types.append(config.dtype)
        max_error, max_kl = max(_LIMITS[name] for name in types if name in _LIMITS)
        return {
            "max_error": self.max_error or max_error,
            "max_kl": self.max_kl or max_kl,
            "min_top1": self.min_top1,
            "max_perplexity_change": self.max_perplexity_change,
        }
