import csv
import io
from html.parser import HTMLParser
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from minivllm.records.record import read_json
from minivllm_reports.document import Chart, Document, Series, Table, change, number
from minivllm_reports.render import render
from minivllm_reports.views import view

HOSTILE = (
    "=1+1 <script>x</script> [red]a|b[/red] **c** _d_ `e` ![f](http://g) $\\h$ :smile: \x1b[2J"
)
SHOWN = HOSTILE.replace("\x1b", "\\x1b")
DOCUMENT = Document(
    HOSTILE,
    {"Label": HOSTILE},
    [Table(HOSTILE, ["", HOSTILE, "n"], [[HOSTILE, number(1234.5678), change(-0.25)]])],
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
    assert "\x1b" not in text and text.count(SHOWN) == 9


def test_text_stays_text_in_markdown():
    page = Page(MarkdownIt().enable("table").render(render([DOCUMENT], "markdown")))
    assert page.text.count(SHOWN) == 8 and page.tags.count("td") == 3
    assert not {"script", "img", "a", "em", "code"} & set(page.tags)


def test_text_stays_text_in_csv_and_numbers_stay_exact():
    rows = list(csv.reader(io.StringIO(render([DOCUMENT], "csv"))))
    assert rows[2] == ["1", *["'" + SHOWN] * 4, "1234.5678"] and rows[3][-1] == "-0.25"


def test_the_page_is_text_and_needs_nothing_else():
    page = Page(render([DOCUMENT], "html"))
    assert page.text.count(SHOWN) == 9 and "script" not in page.tags
    assert [source[:19] for source in page.sources] == ["data:image/svg+xml;"] * 2


@pytest.mark.parametrize("path", RESULTS, ids=lambda path: path.name)
def test_the_published_results_open(path):
    record = read_json(path)
    document = view(record, path.name)
    assert document.tables and all(table.rows for table in document.tables)
    assert len(Page(render([document], "html")).sources) == len(document.charts)


def test_a_damaged_record_is_named():
    with pytest.raises(ValueError, match=r"r\.json is damaged"):
        view({"schema_version": 1, "kind": "bench.throughput"}, "r.json")
