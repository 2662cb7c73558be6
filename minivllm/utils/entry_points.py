"""Extensions: the back ends, model families and scheduling policies of installed packages."""

from collections.abc import Container, Iterator
from importlib.metadata import entry_points
from typing import Any, Literal

from minivllm.errors import InputError
from minivllm.utils.options import OptionType, choice

Group = Literal["backends", "families", "policies"]


def names(group: Group) -> list[str]:
    return sorted(entry_points(group=f"minivllm.{group}").names)


def load(group: Group, name: str, base: type | None = None) -> Any:
    """An extension's code is imported only once it is chosen."""
    *_, entry = entry_points(group=f"minivllm.{group}", name=name)
    fix = "Fix or uninstall its package."
    try:
        loaded = entry.load()
    except Exception as error:  # Importing a package can raise anything.
        cause = f"{type(error).__name__}: {error}"
        message = f"The extension {name} ({entry.value}) does not load: {cause}. {fix}"
        raise InputError(message) from error
    if base and not (isinstance(loaded, type) and issubclass(loaded, base)):
        raise InputError(f"The extension {name} is not a subclass of {base.__name__}. {fix}")
    return loaded


def choice_or_extension(group: Group, *built_in: str) -> OptionType:
    built_in_kind = choice(*built_in)

    def convert(value: Any) -> str:
        try:
            return built_in_kind.convert(value)
        except ValueError:  # Listing the installed packages is slow, so it comes second.
            if value in names(group):
                return value
            raise

    return OptionType(f"{built_in_kind.expected}, or an installed extension", convert, str, "NAME")


def check_group(
    group: Group, built_in: Container[str], base: type | None = None
) -> Iterator[dict[str, Any]]:
    """A row for each extension. Its `error` says why it cannot be used, or is None."""
    entries = entry_points(group=f"minivllm.{group}")
    for entry in sorted(entries, key=lambda entry: entry.name):
        package = f"{entry.dist.name} {entry.dist.version}" if entry.dist else entry.module
        row = {"group": group, "name": entry.name, "package": package, "error": None}
        if entry.name in built_in or len(entries.select(name=entry.name)) > 1:
            row["error"] = f"The name of the extension {entry.name} is taken. Rename or remove it."
        else:
            try:
                load(group, entry.name, base)
            except InputError as error:
                row["error"] = str(error)
        yield row
