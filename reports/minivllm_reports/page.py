"""Documents as one HTML page that needs no other file, no script and no network."""

import base64
from collections.abc import Sequence
from importlib.resources import files

from jinja2 import Environment

from minivllm_reports.document import Chart, Document, visible
from minivllm_reports.plots import chart_image

PHONE_INCHES = 4.4  # An image of this width can be read on a phone.


def html(documents: Sequence[Document]) -> str:
    def image(chart: Chart, width: float = PHONE_INCHES) -> str:
        svg = chart_image(chart, "svg", width)
        return "data:image/svg+xml;base64," + base64.b64encode(svg).decode()

    def finalize(value: object) -> object:
        # What a macro returns is already escaped, and must stay marked so.
        return value if hasattr(value, "__html__") else visible(str(value))

    environment = Environment(autoescape=True, finalize=finalize)
    template = files("minivllm_reports").joinpath("page.html").read_text(encoding="utf-8")
    return environment.from_string(template).render(
        documents=documents, image=image, percent="{:.3%}".format
    )
