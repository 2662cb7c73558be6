"""Documents as the text of a file, in any of our formats."""

from collections.abc import Sequence

from minivllm_reports import terminal, text_formats
from minivllm_reports.document import Document


def render(documents: Sequence[Document], format: str) -> str:
    if format == "html":
        from minivllm_reports.page import html  # matplotlib is slow to import.

        return html(documents)
    if format == "markdown":
        return text_formats.markdown(documents)
    if format == "csv":
        return text_formats.comma_separated(documents)
    return "\n\n".join(map(terminal.plain_text, documents))
