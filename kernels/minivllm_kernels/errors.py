"""It is defined in the lowest package, so that every other one can raise it."""


class InputError(ValueError):
    """The user's input is at fault. The message names the cause and the way out."""
