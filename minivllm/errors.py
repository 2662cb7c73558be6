"""The errors whose messages are meant for users. Any other exception is a bug of ours."""

from minivllm_kernels.errors import InputError

__all__ = ["GenerationError", "InputError"]


class GenerationError(RuntimeError):
    """A request was valid, but the model could not answer it."""


class GrammarError(InputError):
    """A structured output's schema, regex or grammar cannot be compiled or followed."""
