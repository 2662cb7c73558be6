"""Something that a user should know, and what to do about it."""

Finding = dict[str, str]


def problem(what: str, fix: str) -> Finding:
    return {"severity": "problem", "what": what, "fix": fix}


def warning(what: str, fix: str) -> Finding:
    return {"severity": "warning", "what": what, "fix": fix}


def from_error(message: str) -> Finding:
    """Our errors name their cause in one sentence, and the way out in the rest."""
    what, stop, fix = message.partition(". ")
    return problem(what + stop.strip(), fix or "Set MINIVLLM_LOG_LEVEL=DEBUG to see more.")
