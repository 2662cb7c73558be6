import gzip
import json
import math
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

from minivllm import InputError, load_records
from support.commands import minivllm

ROOT = Path(__file__).parents[2]
RECORDS = ROOT / "tests/release/1/records"
THROUGHPUT = RECORDS / "bench.throughput.json"
BRANCHES = Path(__file__).with_name("release_1_branches.json.gz")

pytestmark = pytest.mark.filterwarnings("error")


def stored(path):
    return json.loads(path.read_text())


def branch(name, folder):
    path = folder / f"{name}.json"
    path.write_text(json.dumps(json.loads(gzip.decompress(BRANCHES.read_bytes()))[name]))
    return path


def speeds(*runs):
    return [repeat["metrics"]["output_throughput"] for run in runs for repeat in run["repeats"]]


def test_a_benchmark_has_a_row_for_each_repeat_of_each_engine():
    record, frame = stored(THROUGHPUT), load_records(THROUGHPUT)
    assert list(frame["output_throughput"]) == speeds(record, *record["baselines"])
    assert list(frame["engine"]) == ["minivllm"] * 2 + ["transformers"] * 2
    assert list(frame["repeat"]) == [0, 1, 0, 1]
    assert frame.iloc[0, :11].to_dict() == {
        "file": str(THROUGHPUT),
        "record": 0,
        "kind": "bench.throughput",
        "created": pd.Timestamp("2026-12-29 10:31:23", tz="UTC"),
        "label": "",
        "model": "models/llama",
        "engine": "minivllm",
        "setting": "cpu back end (portable, 1 thread)",
        "side": "",
        "point": "",
        "repeat": 0,
    }
    ours, baseline = frame.iloc[0], frame.iloc[2]
    assert (ours["options.block_size"], ours["versions.torch"]) == (16, "2.13.0+cpu")
    assert math.isnan(baseline["options.block_size"]) and baseline["setting"] == "weights float32"
    assert baseline["versions.transformers"] == "5.27.1"
    for row in (ours, baseline):
        assert (row["hardware.usable_cores"], row["workload.input_len.max"]) == (2, 20)
        assert row["workload.request_rate"] == math.inf


def test_both_sides_and_every_point():
    frame = load_records(RECORDS / "bench.ab.json")
    assert list(frame["output_throughput"]) == speeds(*stored(RECORDS / "bench.ab.json")["runs"])
    assert frame.groupby(["side", "label", "options.block_size"]).size().to_dict() == {
        ("A", "defaults", 16): 2,
        ("B", "block_size=8", 8): 2,
    }
    frame = load_records(RECORDS / "bench.sweep.json")
    points = stored(RECORDS / "bench.sweep.json")["points"]
    assert list(frame["output_throughput"]) == speeds(*(point["run"] for point in points))
    assert list(frame["point"]) == ["block_size=8"] * 2 + ["block_size=16"] * 2


def test_a_server_of_someone_else_has_no_options(tmp_path):
    path = branch("serve-external", tmp_path)
    path.write_text(json.dumps(stored(path) | {"setting": "vllm"}))
    frame = load_records(path)
    assert (frame["engine"][0], frame["setting"][0]) == ("vllm", stored(path)["base_url"])
    assert frame.filter(regex=r"^(options|versions|hardware)").columns.empty


def test_every_column_can_be_grouped_by_and_every_metric_is_numeric(tmp_path):
    kinds = ("throughput", "throughput-ranks", "latency", "serve", "sweep", "ab")
    paths = [RECORDS / f"bench.{kind}.json" for kind in kinds]
    paths += [branch(name, tmp_path) for name in ("bench-all-failed", "bench-trace")]
    frame = load_records(paths)
    for column in frame:
        assert frame.groupby(column, dropna=False).size().sum() == len(frame), column
    assert frame.groupby(list(frame.columns[:11])).size().tolist() == [1] * len(frame)
    metrics = [column for column in frame.columns[11:] if "." not in column]
    assert set(metrics) > stored(THROUGHPUT)["repeats"][0]["metrics"].keys()
    assert all(frame[metric].dtype.kind in "if" for metric in metrics)


def test_paths_of_every_form(tmp_path):
    shutil.copy(THROUGHPUT, tmp_path / "a.json")
    shutil.copy(RECORDS / "bench.latency.json", tmp_path / "b.json")
    (tmp_path / "notes.txt").write_text("not a record")
    files = [str(tmp_path / "a.json"), tmp_path / "b.json"]
    expected = load_records(files)
    assert len(expected) == 6
    for paths in (tmp_path, str(tmp_path), f"{tmp_path}/*.json", iter(files), [*files, tmp_path]):
        pd.testing.assert_frame_equal(load_records(paths), expected)
    assert len(load_records(tmp_path.glob("*.json"))) == 6
    (tmp_path / "c.json.gz").write_bytes(gzip.compress(THROUGHPUT.read_bytes()))
    assert len(load_records(tmp_path)) == 10


def test_the_records_inside_a_report(tmp_path):
    bundle = tmp_path / "bundle.json"
    minivllm("report", THROUGHPUT, RECORDS / "bench.latency.json", "--output-json", bundle)
    assert load_records(bundle).groupby(["record", "kind"]).size().to_dict() == {
        (0, "bench.throughput"): 4,
        (1, "bench.latency"): 2,
    }


def test_nothing_is_left_out_silently(tmp_path):
    with pytest.warns(UserWarning, match=r"the doctor record in .*doctor\.json") as caught:
        assert len(load_records([THROUGHPUT, RECORDS / "doctor.json"])) == 4
    assert [warning.filename for warning in caught] == [__file__]
    with pytest.warns(UserWarning, match="the point input_len=900") as caught:
        frame = load_records(branch("sweep-partial", tmp_path))
    [warning] = caught
    assert len(set(re.findall(r"the point (input_len=900.*?) in ", str(warning.message)))) == 2
    assert list(frame["workload.request_rate"]) == [500, math.inf]


def test_what_cannot_be_loaded_is_an_error(tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "damaged.json").write_text(json.dumps(stored(THROUGHPUT) | {"repeats": 2}))
    (tmp_path / "other.json").write_text("{}")
    for paths, message in (
        ([], "no paths"),
        (tmp_path.glob("*.none"), "no paths"),
        ([THROUGHPUT, tmp_path / "empty"], "no record at .*empty"),
        ([THROUGHPUT, tmp_path / "missing.json"], "no record at .*missing"),
        ([THROUGHPUT, tmp_path / "damaged.json"], "damaged.json is damaged: 'repeats'"),
        ([THROUGHPUT, tmp_path / "other.json"], "other.json is not a minivllm record"),
        (RECORDS / "doctor.json", "the doctor record in .* has no repeats"),
    ):
        with pytest.raises(InputError, match=message):
            load_records(paths)


def test_the_example_in_the_docs_imports_pandas_late_and_torch_never():
    [example] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/records.md").read_text(), re.S)
    before = "import sys, minivllm\nassert not {'pandas', 'pydantic'} & sys.modules.keys()\n"
    after = "assert len(runs) > 50 and 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", before + example + after], cwd=ROOT, check=True)
