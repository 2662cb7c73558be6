"""What installed packages add: back ends, model families and scheduling policies."""

from collections.abc import Container, Mapping
from importlib import metadata
from typing import Any, Literal

from minivllm.errors import InputError
from minivllm.utils.options import Kind, choice

Group = Literal["backends", "families", "policies"]


def _found(group: Group) -> dict[str, metadata.EntryPoint]:
    return {entry.name: entry for entry in metadata.entry_points(group=f"minivllm.{group}")}


def names(group: Group) -> list[str]:
    return sorted(_found(group))


def load(group: Group, name: str, base: type | None = None) -> Any:
    """An extension's code is imported only once it is named."""
    entry = _found(group)[name]
    try:
        loaded = entry.load()
    except Exception as error:  # Importing a package can raise anything.
        raise InputError(
            f"The extension {name} ({entry.value}) does not load: {type(error).__name__}: {error}. "
            "Mend or uninstall its package."
        ) from error
    if base and not (isinstance(loaded, type) and issubclass(loaded, base)):
        raise InputError(f"The extension {name} is no {base.__name__}. Mend or uninstall it.")
    return loaded


def choice_or_extension(group: Group, *built_in: str) -> Kind:
    own = choice(*built_in)

    def convert(value: Any) -> str:
        try:
            return own.convert(value)
        except ValueError:
            if value in names(group):
                return value
            raise

    return Kind(f"{own.wants}, or an installed extension", convert, str, "NAME")


def survey(rules: Mapping[Group, tuple[type | None, Container[str]]]) -> list[dict[str, Any]]:
    """Every extension, and why it cannot be used. A group's rule is its base and built-in names."""
    rows = []
    for group, (base, built_in) in rules.items():
        entries = metadata.entry_points(group=f"minivllm.{group}")
        for entry in sorted(entries, key=lambda one: one.name):
            name, error = entry.name, None
            if name in built_in or len(entries.select(name=name)) > 1:
                error = f"The extension {name} has a name that is taken. Rename or uninstall it."
            else:
                try:
                    load(group, name, base)
                except ValueError as failure:
                    error = str(failure)
            package = f"{entry.dist.name} {entry.dist.version}" if entry.dist else entry.module
            rows.append({"group": group, "name": name, "package": package, "error": error})
    return rows
