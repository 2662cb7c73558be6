"""What installed packages add: back ends, model families and scheduling policies."""

from __future__ import annotations

from importlib import metadata
from typing import Any, Literal, get_args

from minivllm.options import Kind, choice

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
        raise ValueError(
            f"The extension {name} ({entry.value}) does not load: {type(error).__name__}: {error}. "
            "Mend or uninstall its package."
        ) from error
    if base and not (isinstance(loaded, type) and issubclass(loaded, base)):
        raise ValueError(f"The extension {name} is no {base.__name__}. Mend or uninstall it.")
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


def survey() -> list[dict[str, Any]]:
    """Every extension, each loaded to see that it does."""
    rows = []
    for group in get_args(Group):
        for name, entry in sorted(_found(group).items()):
            package = f"{entry.dist.name} {entry.dist.version}" if entry.dist else entry.module
            rows.append({"group": group, "name": name, "package": package, "error": None})
            try:
                load(group, name)
            except ValueError as error:
                rows[-1]["error"] = str(error)
    return rows
