"""`--help` as plain text under headings. Typer's tables cut long flags short at 80 columns."""

from typing import Any

from typer.core import TyperCommand, TyperGroup


class HelpCommand(TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        _write_sections(ctx, formatter)


class HelpGroup(TyperGroup):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        rows = [(name, command.get_short_help_str(200)) for name, command in self.commands.items()]
        with formatter.section("Commands"):
            formatter.write_dl(rows)
        _write_sections(ctx, formatter)


def _write_sections(context: Any, formatter: Any) -> None:
    sections: dict[str, list[tuple[str, str]]] = {"Arguments": [], "Options": []}
    for parameter in context.command.get_params(context):
        if row := parameter.get_help_record(context):
            heading = getattr(parameter, "rich_help_panel", None)
            sections.setdefault(heading or f"{parameter.param_type_name.title()}s", []).append(row)
    for heading, rows in sections.items():
        if rows:
            with formatter.section(heading):
                formatter.write_dl(rows, col_max=24)
