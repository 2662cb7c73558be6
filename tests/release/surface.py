"""The public surface of the installed minivllm, as JSON data. Run it to print that."""

import inspect
import json

import typer

import minivllm
from minivllm import extend
from minivllm_cli.app import app

# docs/extending.md promises only these parts of the classes in minivllm.extend.
EXTENSION_MEMBERS = {
    "ReferenceBackend": ["attention", "project", "project_activate", "add_norm", "describe"],
    "Policy": ["rank", "victim", "admitted"],
    "Request": ["num_prompt", "max_len", "params", "arrival", "rank"],
    "KVCache": ["heads"],
    "Context": ["rows", "keys", "values", "visible"],
    "Batch": [],
}
METHODS_OF_CONFIG = ["load", "changes"]


def commands(command, path="minivllm"):
    """Each command's flags, and its arguments by position."""
    parameters, position = {}, 0
    for one in command.params:
        names = [*one.opts, *one.secondary_opts]
        if one.param_type_name == "argument":
            names, position = [f"argument {position}"], position + 1
        for name in names:
            parameters[name] = {
                "required": one.required,
                "takes_value": not getattr(one, "is_flag", False),
                "repeats": one.multiple or one.nargs == -1,
                "default": repr(one.default),
            }
    found = {path: parameters}
    for name, child in getattr(command, "commands", {}).items():
        found |= commands(child, f"{path} {name}")
    return found


def arguments(function):
    described = {}
    for position, one in enumerate(inspect.signature(function).parameters.values()):
        is_positional = one.kind in (one.POSITIONAL_ONLY, one.POSITIONAL_OR_KEYWORD)
        is_variadic = one.kind in (one.VAR_POSITIONAL, one.VAR_KEYWORD)
        described[one.name] = {
            "kind": one.kind.name,
            "position": position if is_positional else None,
            "required": one.default is one.empty and not is_variadic,
            "default": None if one.default is one.empty else repr(one.default),
        }
    return described


def python_names():
    found = {}
    for prefix, module in (("minivllm", minivllm), ("minivllm.extend", extend)):
        for name in module.__all__:
            found |= _describe(f"{prefix}.{name}", getattr(module, name))
    return found


def _describe(path, value):
    if not inspect.isclass(value):
        return {path: arguments(value) if callable(value) else {}}
    name = value.__name__
    is_built_by_users = name not in (*EXTENSION_MEMBERS, "MemoryRecorder", "Profile")
    has_signature = is_built_by_users and not issubclass(value, Exception)
    found = {path: arguments(value.__init__) if has_signature else {}}
    fields = getattr(value, "__dataclass_fields__", {})
    if name in EXTENSION_MEMBERS:
        members = EXTENSION_MEMBERS[name]
    elif name in ("LLM", "MemoryRecorder", "Profile", "CompletionOutput"):
        members = [one for one in vars(value) if not one.startswith("_")]
    else:
        members = METHODS_OF_CONFIG if name == "EngineConfig" else []
    for member in members:
        attribute = None if member in fields else getattr(value, member)
        found[f"{path}.{member}"] = arguments(attribute) if callable(attribute) else {}
    return found


def surface():
    return commands(typer.main.get_command(app)) | python_names()


if __name__ == "__main__":
    lines = [
        f"{json.dumps(name)}: {{"
        + ",".join(f"\n  {json.dumps(key)}: {json.dumps(value)}" for key, value in parts.items())
        + "}"
        for name, parts in surface().items()
    ]
    print("{" + ",\n".join(lines) + "}")
