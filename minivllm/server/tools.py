"""Checks a chat request's `tools` and `tool_choice`."""

from typing import Any

from minivllm.server.errors import ApiError
from minivllm.server.request_body import Json
from minivllm.text.tool_calls import TOOL_NAME


def check_tools(tools: list[Any]) -> list[Json]:
    """Each function gets a description and parameters, since templates fail without them."""
    functions: dict[str, Json] = {}
    for tool in tools:
        function = _function(tool)
        if functions.setdefault(function["name"], function) is not function:
            raise ApiError(400, f"tools has {function['name']} twice. Rename one.", "tools")
    return [{"type": "function", "function": function} for function in functions.values()]


def _function(tool: Any) -> Json:
    match tool:
        case {"type": "function", "function": {"name": str(name)} as given}:
            function = {key: value for key, value in given.items() if value is not None}
        case _:
            shape = '{"type": "function", "function": {"name": ..., "parameters": ...}}'
            raise ApiError(400, f"Each of tools is {shape}.", "tools")
    if not TOOL_NAME.fullmatch(name):
        message = f"A tool's name has 1 to 128 letters, digits or _-.:/, unlike {name[:80]!r}."
        raise ApiError(400, message, "tools")
    function.setdefault("description", "")
    if function.get("parameters", {}) == {}:
        function["parameters"] = {"type": "object", "properties": {}}
    match function:
        case {"description": str(), "parameters": dict(schema)}:
            is_object = schema.get("type", "object") == "object"
            if is_object and isinstance(function.get("strict", False), bool):
                return function
    shape = "text for description, an object's schema for parameters, and true or false for strict"
    raise ApiError(400, f"The tool {name} takes {shape}.", "tools")


def chosen_tools(tools: list[Json], choice: Any) -> dict[str, Json]:
    """By name, the functions that `tool_choice` lets the model call."""
    functions = {tool["function"]["name"]: tool["function"] for tool in tools}
    match choice:
        case "none":
            return {}
        case "auto":
            return functions
        case "required":
            if functions:
                return functions
            fault = "is required, but there are no tools. Give some"
        case {"type": "function", "function": {"name": str(name)}}:
            if name in functions:
                return {name: functions[name]}
            fault = f"names {name[:80]!r}, which is not among tools. Add it"
        case _:
            fault = 'is auto, none, required or {"type": "function", "function": {"name": ...}}'
    raise ApiError(400, f"tool_choice {fault}.", "tool_choice")
