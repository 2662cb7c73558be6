"""Makes flags from options that are declared as dataclass fields."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, get_args, get_origin

import typer

from minivllm.config.engine_config import EngineConfig
from minivllm.errors import InputError

Command = Callable[..., None]


@dataclasses.dataclass(frozen=True)
class Flags:
    """Marks a parameter that stands for a flag for each field of `options`.

    The command gets a dict of those that were given, so that a file can supply the rest.
    """

    options: Any
    panel: str
    omit: tuple[str, ...] = ()
    defaults: Mapping[str, str] = dataclasses.field(default_factory=dict)  # Shown in the help.
    lists: bool = False  # Each flag takes comma-separated values, and gives a list.

    def fields(self) -> list[dataclasses.Field[Any]]:
        return [
            field
            for field in dataclasses.fields(self.options)
            if field.metadata["kind"].flag_type and field.name not in self.omit
        ]

    def parameter(self, field: dataclasses.Field[Any]) -> inspect.Parameter:
        kind, name = field.metadata["kind"], field.name.replace("_", "-")
        switch = kind.flag_type is bool and not self.lists
        default = self.defaults.get(field.name, field.default)
        if isinstance(default, bool):
            default = "on" if default else None
        plain = self.lists or inspect.isfunction(kind.flag_type)
        flag = typer.Option(
            f"--{name}/--no-{name}" if switch else f"--{name}",
            help=field.metadata["help"] + ("" if default is None else f" Default: {default}."),
            metavar=None if switch else (kind.metavar or "BOOL") + ",.." * self.lists,
            rich_help_panel=self.panel,
            show_default=False,
        )
        annotation = Annotated[(str if plain else kind.flag_type) | None, flag]  # type: ignore[valid-type]
        return inspect.Parameter(
            field.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
        )

    def take(self, arguments: dict[str, Any]) -> dict[str, Any]:
        given = {}
        for field in self.fields():
            if (value := arguments.pop(field.name)) not in (None, []):
                read = field.metadata["kind"].flag_type
                if self.lists:
                    value = _split(value, field)
                elif inspect.isfunction(read):
                    value = read(value)
                given[field.name] = value
        return given


def all_but(options: Any, kept: set[str]) -> tuple[str, ...]:
    return tuple(field.name for field in dataclasses.fields(options) if field.name not in kept)


def _split(values: str, field: dataclasses.Field[Any]) -> list[Any]:
    def convert(word: str) -> Any:
        kind = field.metadata["kind"].flag_type
        if word.lower() == "none":
            return field.default
        try:
            return _SWITCHES[word.lower()] if kind is bool else kind(word)
        except (KeyError, ValueError):
            return word  # The option's own check says what is wrong with it.

    return [convert(word.strip()) for word in values.split(",")]


_SWITCHES = {"true": True, "on": True, "1": True, "false": False, "off": False, "0": False}


def expand_flags(command: Command) -> Command:
    parameters: list[inspect.Parameter] = []
    groups = {}
    for parameter in inspect.signature(command, eval_str=True).parameters.values():
        marker = (
            get_args(parameter.annotation)[1]
            if get_origin(parameter.annotation) is Annotated
            else None
        )
        if isinstance(marker, Flags):
            groups[parameter.name] = marker
            parameters += map(marker.parameter, marker.fields())
        else:
            parameters.append(parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY))

    @functools.wraps(command)
    def expanded(**arguments: Any) -> None:
        given = {name: group.take(arguments) for name, group in groups.items()}
        command(**arguments, **given)

    expanded.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    expanded.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return expanded


def with_model(engine: dict[str, Any], model: str | None) -> dict[str, Any]:
    """For commands that also take the model as their argument."""
    if model is not None and engine.get("model", model) != model:
        raise InputError(f"Two models are named: {model} and {engine['model']}. Give one.")
    return engine if model is None else engine | {"model": model}


ModelName = Annotated[str | None, typer.Argument(metavar="[MODEL]", help="The same as --model.")]
EngineFlags = Annotated[dict[str, Any], Flags(EngineConfig, "Engine")]
ConfigFile = Annotated[
    Path | None,
    typer.Option(
        "--config",
        metavar="FILE",
        help="A YAML file of engine options. Flags override it.",
        rich_help_panel="Engine",
    ),
]
OutputJson = Annotated[
    Path | None,
    typer.Option(
        "--output-json", metavar="FILE", help="Write a record here; - for standard output."
    ),
]
HtmlFile = Annotated[
    Path | None, typer.Option("--html", metavar="FILE", help="Write a page with plots here.")
]
