"""A finding is something that a user should know, with its fix. Only a problem fails `doctor`."""

Finding = dict[str, str]


def problem(what: str, fix: str) -> Finding:
    return {"severity": "problem", "what": what, "fix": fix}


def warning(what: str, fix: str) -> Finding:
    return {"severity": "warning", "what": what, "fix": fix}


def from_error(error: Exception | str) -> Finding:
    """Our errors name their cause in one sentence, and the way out in the rest."""
    what, full_stop, fix = str(error).partition(". ")
    return problem(what + full_stop.strip(), fix or "Set MINIVLLM_LOG_LEVEL=DEBUG to see more.")
