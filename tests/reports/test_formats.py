import csv
import io
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from markdown_it import MarkdownIt
from PIL import Image

from minivllm.records.reader import read_records
from minivllm_reports.document import Chart, Document, Series, Table
from minivllm_reports.plots import chart_image
from minivllm_reports.quantities import change, number
from minivllm_reports.render import render
from minivllm_reports.views import view

HOSTILE = (
    "=1+1 <script>x</script> [red]a|b[/red] **c** _d_ `e` ![f](http://g) $\\h$ :smile: \x1b[2J"
)
SHOWN = HOSTILE.replace("\x1b", "\\x1b")
DOCUMENT = Document(
    HOSTILE,
    {"Label": HOSTILE},
    [Table(HOSTILE, ["", HOSTILE, "n"], [[HOSTILE, number(1234.5678), change(-0.25)]], HOSTILE)],
    [Chart(kind, "t", "x", "y", [Series(HOSTILE, [1], [2])]) for kind in ("points", "bars")],
    [HOSTILE],
    [HOSTILE],
    HOSTILE,
)
RESULTS = sorted((Path(__file__).parents[2] / "reports/results").glob("*.json"))


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text, self.sources = [], "", []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_text_stays_text_in_a_terminal():
    text = render([DOCUMENT], "terminal")
    assert "\x1b" not in text and text.count(SHOWN) == 10


def test_text_stays_text_in_markdown():
    page = Page(MarkdownIt().enable("table").render(render([DOCUMENT], "markdown")))
    assert page.text.count(SHOWN) == 9 and page.tags.count("td") == 3
    assert not {"script", "img", "a", "em", "code"} & set(page.tags)


def test_text_stays_text_in_csv_and_numbers_stay_exact():
    rows = list(csv.reader(io.StringIO(render([DOCUMENT], "csv"))))
    assert rows[2] == ["1", *["'" + SHOWN] * 4, "1234.5678"] and rows[3][-1] == "-0.25"


def test_the_page_is_text_and_needs_nothing_else():
    page = Page(render([DOCUMENT], "html"))
    assert page.text.count(SHOWN) == 10 and "script" not in page.tags
    assert [source[:19] for source in page.sources] == ["data:image/svg+xml;"] * 2


@pytest.mark.parametrize("path", RESULTS, ids=lambda path: path.name)
def test_the_published_results_open(path):
    [record] = read_records(path)
    document = view(record, path.name)
    assert document.tables and all(table.rows for table in document.tables)
    assert len(Page(render([document], "html")).sources) == len(document.charts)


def test_a_table_takes_its_columns_from_its_rows():
    table = Table.of("t", [{"a": "1", "b": "2"}, {"a": "3", "c": "4"}])
    assert (table.columns, table.rows) == (["a", "b", "c"], [["1", "2", ""], ["3", "", "4"]])
    table = Table.of_columns("t", {"a": {"x": "1", "y": "2"}, "b": {"y": "3"}})
    assert (table.columns, table.rows) == (["", "a", "b"], [["x", "1", ""], ["y", "2", "3"]])


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (None, "–"),
        (0, "0.00"),
        (0.00123, "0.0012"),
        (1.234, "1.23"),
        (-56.78, "-56.8"),
        (1234.5678, "1,235"),
    ],
)
def test_numbers_keep_about_three_digits(value, text):
    assert number(value).text == text


def test_a_line_of_one_point_is_visible():
    def blue_pixels(*x):
        chart = Chart("lines", "t", "x", "y", [Series("s", x, x)])
        pixels = np.asarray(Image.open(io.BytesIO(chart_image(chart, "png"))).convert("RGB"))
        return (pixels == (0x0B, 0x6B, 0xCB)).all(axis=2).sum()

    assert blue_pixels(1.5) > blue_pixels() + 50


def test_a_curve_with_no_points_is_not_plotted():
    """As when verify finds that no layer's error is finite."""
    chart = Chart("points", "Errors", "x", "y", [Series("empty", [], [])])
    assert "Errors" not in render([Document("Verify", charts=[chart])], "terminal")
