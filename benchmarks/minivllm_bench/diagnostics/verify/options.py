"""What `verify` checks, and the limits that suit each precision. Each field is a flag."""

from dataclasses import dataclass

from minivllm.config.engine_config import EngineConfig
from minivllm.loader.scheme import Scheme
from minivllm.utils.options import SWITCH, integer, number, option, text, validate

# For the coarsest type in use: an operation's relative error, and the mean KL. Each is at least
# twice what the default model gives.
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
        None, text("NAME"), "The model that transformers runs, such as a quantised one's original."
    )
    text: str | None = option(None, text("FILE"), "Text, or JSON Lines; a sample of ours if unset.")
    max_tokens: int = option(1024, integer(2, 1 << 17), "Most tokens of the text to use.")
    determinism: bool = option(
        False, SWITCH, "Also compare the bits of a request alone, batched, chunked and cached."
    )
    max_error: float | None = option(
        None, _POSITIVE, "Limit on one operation's relative error; by the precision if unset."
    )
    max_kl: float | None = option(
        None, _POSITIVE, "Limit on the mean KL; by the precision if unset."
    )
    min_top1: float | None = option(
        None, number(0, 1), "Least share of likeliest tokens that agree."
    )
    max_perplexity_change: float | None = option(
        None, number(0), "Limit on the rise in perplexity: 0.01 is 1%."
    )

    def __post_init__(self) -> None:
        validate(self)

    def limits(self, config: EngineConfig, scheme: Scheme | None) -> dict[str, float | None]:
        """`scheme` is None if both sides have the same weights."""
        exact_weights = config.backend == "cpu" and config.arithmetic == "float32"
        types = [config.kv_cache_dtype, config.arithmetic, scheme and scheme.format]
        types.append(None if exact_weights and config.kv_cache_dtype == "float32" else config.dtype)
        error, kl = max(_LIMITS[name] for name in types if name in _LIMITS)
        return {
            "max_error": self.max_error or error,
            "max_kl": self.max_kl or kl,
            "min_top1": self.min_top1,
            "max_perplexity_change": self.max_perplexity_change,
        }
