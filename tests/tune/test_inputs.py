"""Histograms, config files and cost models."""

from collections import Counter

import pytest

from minivllm import EngineConfig
from minivllm.config.yaml_file import update_config
from minivllm.engine.length_history import LengthHistory, waste_at_finish
from minivllm_bench.tune.cost_model import CostModel, interpolate
from minivllm_bench.tune.histogram import read_histogram

HISTOGRAMS = [
    "100,3\n1001-1004,8\n",
    "length,count\r\n100,3\r\n1001–1004,8",
    "\ufeffLengths in May\n\nrange;requests\n100;3\n1001..1004;8\nTotal;11\n",
    "count\tlength\n3\t100\n8\t1001 to 1004\n",
    "min,max,count\n100,100,3\n1001,1004,8\n",
    'bin,count\n"[100, 101)",3\n"(1000, 1004]",8\n',
    '# comment\n100, 1\n100, 2\n"1,001-1,004", 8\n5, 0\n',
    'cnt,length\n3,100\n8,"(1000.999, 1004.0]"\n',
    "100 3\n1001:1004 8\n",
    '{"100": 3, "1001-1004": 8}',
]


@pytest.mark.parametrize("text", HISTOGRAMS)
def test_histograms_as_people_write_them(tmp_path, text):
    (tmp_path / "h").write_text(text, newline="")
    assert read_histogram(tmp_path / "h").counts == {100: 3, 1001: 2, 1002: 2, 1003: 2, 1004: 2}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "counts no requests"),
        ("length,count\n10,0\n", "counts no requests"),
        ("10,3\n20,many\n", "line 2: 'many' is not a whole number"),
        ("10,3\n20,-1\n", "line 2: '-1' is not"),
        ("10,3\n1024+,1\n", r"line 2: '1024\+' is not"),
        ("20-10,3\n", "line 1: '20-10' holds no length"),
        ("10,3,4\n", "line 1: expected a length or a range"),
        ("input_len,output_len\n10,3\n", "use --trace"),
        ("isl,osl\n374,44\n", "use --trace"),
        ("le,count\n64,10\n128,15\n", "not cumulative"),
        ("[[64, 10]]", "should be one JSON object"),
        ("1-900000000,900000000\n", "more than 2,000,000 lengths"),
    ],
)
def test_a_wrong_histogram_names_its_line(tmp_path, text, message):
    (tmp_path / "h").write_text(text)
    with pytest.raises(ValueError, match=message):
        read_histogram(tmp_path / "h")


def test_a_sparse_range_is_spread_evenly_and_a_history_is_a_histogram(tmp_path):
    (tmp_path / "h").write_text("1-100,2\n")
    assert read_histogram(tmp_path / "h").counts == {26: 1, 76: 1}
    LengthHistory(Counter({10: 4}), 8).move_to(tmp_path / "served")
    assert read_histogram(tmp_path / "served") == ({10: 4}, 0.2)


def test_waste_by_hand():
    assert waste_at_finish({16: 1, 17: 2}, 16) == 1 - 50 / 80


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("# Mine\nblock-size: 8  # Why\nseed: 1", "# Mine\nblock-size: 32 # Why\nseed: 1\n"),
        ("# Top\n---\nblock_size: 16 # Why\n", "# Top\n---\nblock_size: 32 # Why\n"),
        ("# Only this", "# Only this\nschema_version: 1\nblock_size: 32\n"),
        ("compile: off\ndtype: 'auto'\n", "compile: off\ndtype: 'auto'\nblock_size: 32\n"),
        ("seed: 1\nother: {block_size: 2}", "seed: 1\nother: {block_size: 2}\nblock_size: 32\n"),
        ("block_size:\nseed: 1\n", "block_size: 32\nseed: 1\n"),
        ("{seed: 1, block_size: 8}", "seed: 1\nblock_size: 32\n"),
        (None, "schema_version: 1\nblock_size: 32\n"),
    ],
)
def test_writing_a_config_keeps_the_rest(tmp_path, before, after):
    path = tmp_path / "c.yaml"
    if before:
        path.write_text(before)
    update_config(path, {"block_size": 32})
    assert path.read_text() == after
    assert "other" in after or EngineConfig.load(path).block_size == 32


@pytest.mark.parametrize("text", ["a: [", "some notes"])
def test_a_file_that_is_no_config_is_left_alone(tmp_path, text):
    (tmp_path / "c").write_text(text)
    with pytest.raises(ValueError, match="left as it is"):
        update_config(tmp_path / "c", {"block_size": 32})
    assert (tmp_path / "c").read_text() == text


def test_curves_by_hand():
    curve = [[1, 10.0], [3, 14.0], [4, 20.0]]
    assert [interpolate(curve, size) for size in (0, 1, 2, 3, 8)] == [0, 10, 12, 14, 40]


@pytest.mark.parametrize("text", ["{}", '{"schema_version": 1, "kind": "cost_model"}'])
def test_a_wrong_cost_model_is_refused(tmp_path, text):
    (tmp_path / "c").write_text(text)
    with pytest.raises(ValueError, match="cost model"):
        CostModel.load(tmp_path / "c")
