"""Makes flags from options that are declared as dataclass fields."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from inspect import Parameter, Signature, isfunction, signature
from pathlib import Path
from typing import Annotated, Any

import typer

from minivllm.config.engine_config import EngineConfig
from minivllm.errors import InputError

MODEL_OPTIONS = ("model", "revision", "dtype", "quantization", "group_size", "kv_cache_dtype")

Command = Callable[..., None]
Field = dataclasses.Field[Any]

VERBOSE = ContextVar("verbose", default=False)  # Whether the running command got --verbose.

_BOOLEANS = {"true": True, "on": True, "1": True, "false": False, "off": False, "0": False}


@dataclasses.dataclass(frozen=True)
class Flags:
    """Marks a command's parameter as a group of flags, one for each field of `options`.

    The command gets a dict of only the flags that the user set, so that a file can supply the rest.
    """

    options: Any
    panel: str  # The heading in --help.
    omit: tuple[str, ...] = ()
    defaults: Mapping[str, str] = dataclasses.field(default_factory=dict)  # As --help shows them.
    helps: Mapping[str, str] = dataclasses.field(default_factory=dict)  # In place of a field's own.
    lists: bool = False  # Each flag takes comma-separated values, and gives a list.

    def fields(self) -> list[Field]:
        fields = dataclasses.fields(self.options)
        return [field for field in fields if _flag_type(field) and field.name not in self.omit]

    def parameter(self, field: Field) -> Parameter:
        """The parameter from which Typer makes this field's flag."""
        name = field.name.replace("_", "-")
        flag = f"--{name}"
        flag_type = _flag_type(field)
        metavar = field.metadata["kind"].metavar
        if self.lists:
            flag_type = str
            metavar = f"{metavar or 'BOOL'},.."
        elif flag_type is bool:
            flag += f"/--no-{name}"
        elif isfunction(flag_type):  # `take` applies the function.
            flag_type = str
        help = self._help(field)
        option = typer.Option(flag, help=help, metavar=metavar, rich_help_panel=self.panel)
        annotation = Annotated[flag_type | None, option]  # type: ignore[valid-type]
        return Parameter(field.name, Parameter.KEYWORD_ONLY, default=None, annotation=annotation)

    def _help(self, field: Field) -> str:
        default = self.defaults.get(field.name, field.default)
        help = self.helps.get(field.name, field.metadata["help"])
        if default is None or default is False:
            return help
        return f"{help}  [default: {'on' if default is True else default}]"

    def take(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Removes this group's flags from a command's arguments, and returns those that are set."""
        values = {}
        for field in self.fields():
            value = arguments.pop(field.name)
            if value in (None, []):
                continue
            if self.lists:
                value = [_parse_item(word.strip(), field) for word in value.split(",")]
            elif isfunction(_flag_type(field)):
                value = _flag_type(field)(value)
            values[field.name] = value
        return values


def only_engine_flags(*names: str) -> Flags:
    """For a command that uses only some of the engine's options."""
    return Flags(EngineConfig, "Engine", omit=fields_except(EngineConfig, set(names)))


def fields_except(options: Any, kept: set[str]) -> tuple[str, ...]:
    return tuple(field.name for field in dataclasses.fields(options) if field.name not in kept)


def _flag_type(field: Field) -> Any:
    return field.metadata["kind"].flag_type


def _parse_item(word: str, field: Field) -> Any:
    if word.lower() == "none":
        return field.default
    try:
        return _BOOLEANS[word.lower()] if _flag_type(field) is bool else _flag_type(field)(word)
    except (KeyError, ValueError):
        return word  # The option's own check will say what is wrong with it.


def expand_flags(command: Command) -> Command:
    """The command as Typer needs it, with a parameter for each flag of each group."""
    parameters: list[Parameter] = []
    groups: dict[str, Flags] = {}
    for parameter in signature(command, eval_str=True).parameters.values():
        match getattr(parameter.annotation, "__metadata__", ()):
            case [Flags() as group]:
                groups[parameter.name] = group
                parameters += map(group.parameter, group.fields())
            case _:
                parameters.append(parameter.replace(kind=Parameter.KEYWORD_ONLY))

    @functools.wraps(command)
    def expanded(**arguments: Any) -> None:
        grouped = {name: group.take(arguments) for name, group in groups.items()}
        command(**arguments, **grouped)

    expanded.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    expanded.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return expanded


def with_verbose(command: Command) -> Command:
    """Adds --verbose to a command whose flags have been expanded, unless it has its own."""
    parameters = signature(command).parameters
    if "verbose" in parameters:
        return command

    @functools.wraps(command)
    def wrapped(verbose: bool, **arguments: Any) -> None:
        token = VERBOSE.set(verbose)
        try:
            command(**arguments)
        finally:
            VERBOSE.reset(token)

    flag = Parameter("verbose", Parameter.KEYWORD_ONLY, default=False, annotation=_Verbose)
    wrapped.__signature__ = Signature([*parameters.values(), flag])  # type: ignore[attr-defined]
    wrapped.__annotations__ = command.__annotations__ | {"verbose": _Verbose}
    return wrapped


def with_model(engine: dict[str, Any], model: str | None) -> dict[str, Any]:
    """For commands that also take the model as their argument."""
    if model is not None and engine.get("model", model) != model:
        raise InputError(f"Two models are named: {model} and {engine['model']}. Give one.")
    return engine if model is None else engine | {"model": model}


ModelName = Annotated[str | None, typer.Argument(metavar="MODEL", help="The same as --model.")]
EngineFlags = Annotated[dict[str, Any], Flags(EngineConfig, "Engine")]
_CONFIG_HELP = "A YAML file of engine options. Flags override it."
ConfigFile = Annotated[
    Path | None,
    typer.Option("--config", metavar="FILE", help=_CONFIG_HELP, rich_help_panel="Engine"),
]
_Verbose = Annotated[bool, typer.Option("--verbose", "-v", help="Show every table and note.")]
_PLOT_HELP = "Save the main plot as .png, .svg or .pdf."
PlotFile = Annotated[Path | None, typer.Option("--plot", metavar="FILE", help=_PLOT_HELP)]
_JSON_HELP = "Write the results as JSON. - is standard output."
OutputJson = Annotated[Path | None, typer.Option("--output-json", metavar="FILE", help=_JSON_HELP)]
_HTML_HELP = "Write the results as a web page, with plots."
HtmlFile = Annotated[Path | None, typer.Option("--html", metavar="FILE", help=_HTML_HELP)]
