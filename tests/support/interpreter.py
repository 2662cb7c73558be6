"""Makes Triton's interpreter quicker, without changing what it computes."""

from dataclasses import replace


def skip_unread_overflow_checks(monkeypatch):
    """The interpreter repeats integer arithmetic in 64 bits, for an assertion that is off."""
    from triton.runtime.interpreter import interpreter_builder

    options = interpreter_builder.options
    options = replace(options, sanitize_overflow=options.debug)
    monkeypatch.setattr(interpreter_builder, "options", options)


def patch_language_once_a_launch(monkeypatch):
    """The interpreter patches all of `triton.language` again at each call of a device function.

    What it patches depends only on the function's module, and stays until the launch ends.
    """
    from triton.runtime import interpreter

    patch_language, launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
    scopes = {}

    def patch_once(function):
        module = id(function.__globals__)
        if module not in scopes:
            scopes[module] = patch_language(function)
        return scopes[module]

    def launch_afresh(*arguments, **options):
        scopes.clear()
        return launch(*arguments, **options)

    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_afresh)
