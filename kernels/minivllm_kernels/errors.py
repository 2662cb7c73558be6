"""InputError lives in the lowest package, so that every other package can raise it."""


class InputError(ValueError):
    """The user's input is at fault. The message names the cause and the way out."""
