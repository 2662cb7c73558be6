"""A folder as a series, the first line, the plots, and files that are read side by side."""

import gzip
import pickle
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from minivllm_bench.memdiff import reader
from minivllm_bench.memdiff.parse import parse
from minivllm_reports.render import render
from minivllm_reports.views import view
from support.commands import minivllm, real_data, record_of
from support.snapshots import block, changes, diff, event, frames, saved, segment, snapshot

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork")

MIB = 1 << 20
CPU = {"schema_version": 1, "device": "cpu", "engines": []}


def run(leak, spike=0):
    trace = [
        event("alloc", 1 << 40, spike, "m.py:3:spike"),
        event("free_completed", 1 << 40, spike),
    ]
    return snapshot(block(64 * MIB, "m.py:1:load"), block(leak, "m.py:2:leak"), trace=trace)


def test_a_folder_is_a_series_in_natural_order(tmp_path):
    names = ["step2.pkl", "step9.pickle", "step10.pkl.gz", "step100.pkl"]
    for size, name in enumerate(names, 1):
        data = pickle.dumps(run(size))
        (tmp_path / name).write_bytes(gzip.compress(data) if name.endswith("gz") else data)
    for other in ("notes.txt", "diff.html", "._step2.pkl"):
        (tmp_path / other).write_text("no snapshot")
    (tmp_path / "old.pkl").mkdir()
    assert record_of("memdiff", tmp_path)["sites"][0]["series_bytes"] == [1, 2, 3, 4]

    (tmp_path / "step9.pickle").write_bytes(data[:-9])
    assert "step9.pickle is cut short" in minivllm("memdiff", tmp_path, status=2).stderr


@pytest.mark.parametrize(("count", "message"), [(0, "holds no snapshots"), (1, "only one")])
def test_a_folder_needs_two_snapshots(tmp_path, count, message):
    saved(tmp_path, *[run(1)] * count)
    assert message in minivllm("memdiff", tmp_path, status=2).stderr


@pytest.mark.parametrize(
    ("roots", "line"),
    [
        (
            [run(MIB, MIB), run(2 * MIB, 9 * MIB)],
            "Peak memory grew to 75.0 MiB (+9.0 MiB): m.py:3 spike grew most (+8.0 MiB).",
        ),
        (
            [run(MIB, 4 * MIB), run(6 * MIB, MIB)],
            "Memory at the end grew to 70.0 MiB (+5.0 MiB): m.py:2 leak grew most (+5.0 MiB).",
        ),
        (
            [run(MIB, 9 * MIB), run(MIB, MIB)],
            "Peak memory fell to 66.0 MiB (-8.0 MiB): m.py:3 spike fell most (-8.0 MiB).",
        ),
        ([run(MIB), run(MIB)], "Memory at the end stayed at 65.0 MiB."),
        (
            [run(MIB), run(2 * MIB), run(3 * MIB, 9 * MIB)],
            "Peak memory grew to 76.0 MiB (+11.0 MiB): m.py:3 spike grew most (+9.0 MiB). "
            "Memory at the end grew to 67.0 MiB (+2.0 MiB): m.py:2 leak grew most (+2.0 MiB). "
            "1 site grows steadily.",
        ),
    ],
)
def test_the_first_line_states_the_largest_change(roots, line):
    assert view(diff(*roots)).conclusion == line


def test_the_real_inference_snapshots_open_with_their_peak():
    files = [real_data(f"snapshots/inference_ctx{length}.pickle") for length in (128, 1024)]
    lines = minivllm("memdiff", *files).stdout.splitlines()
    assert lines[0].startswith("Peak memory grew to 2.7 GiB (+1.1 GiB)") and len(lines) <= 40


def test_a_cpu_has_no_rows_of_a_caching_allocator():
    record = diff(*[run(MIB) | {"minivllm": CPU}] * 2)
    [totals] = [table for table in view(record).tables if table.title == "Totals"]
    assert [row[0] for row in totals.rows] == ["Allocated", "Peak", "Live blocks"]
    assert record["after"]["reserved_bytes"] == 65 * MIB


def test_a_long_series_fits_a_screen():
    roots = [run(index) | {"minivllm": CPU | {"trace_is_cut": True}} for index in range(1, 200)]
    document = view(diff(*roots))
    assert len(document.warnings) == 4 and document.facts["Between"] == "197 snapshots"


@settings(max_examples=5)
@given(st.randoms(use_true_random=True))
def test_each_band_is_what_its_site_held_then(random):
    live, trace, history = {}, [], [{}]
    for _ in range(700):
        address = 100 * random.randrange(12)
        if address in live:
            trace.append(event("free_completed", address, live.pop(address)[0]))
        else:
            live[address] = random.randint(1, 99), f"m.py:{random.randint(1, 4)}:f"
            trace.append(event("alloc", address, *live[address]))
        history.append(dict(live))
    segments = [segment(block(*one), address=address) for address, one in live.items()]
    root = {"segments": segments, "device_traces": [trace]}
    _, after = diff(root, root)["site_timelines"]
    assert len(after["sites"]) == 4
    for band in after["sites"]:
        place = band["site"].replace(" ", ":")
        blocks = [history[index].values() for index, _ in after["timeline"]]
        assert band["bytes"] == [sum(size for size, at in then if at == place) for then in blocks]


@pytest.mark.slow
def test_the_page_stacks_the_sites_and_draws_only_the_difference():
    document = view(diff(run(MIB), run(2 * MIB), run(4 * MIB)))
    bands = {series.name: series.y for series in document.charts[0].series}
    assert bands == {"m.py:2 leak": [1, 2, 4], "(other sites)": [64] * 3}
    boxes = {box.label: box.width for box in document.diagrams[0].boxes}
    assert boxes == {"all (+3.0 MiB)": 1, "m.py:2 leak (+3.0 MiB)": 1}
    assert "<img" in render([document], "html")


def test_a_leak_is_steady_under_passing_tensors_and_a_full_cache_is_not():
    def at(step):
        passing = 50 * (step % 3 == 0)
        sizes = [step + passing, min(step, 9) + passing, 1 + passing]
        return snapshot(*(block(size, f"m.py:{line}:f") for line, size in enumerate(sizes, 1)))

    record = diff(*map(at, range(1, 31)))
    assert [site["line"] for site in record["sites"] if site["steady"]] == [1]


@pytest.mark.parametrize(("times", "x"), [([1, 2.5, 9], [1, 2.5, 9]), ([4, 9, 2], [1, 2, 3])])
def test_a_series_is_plotted_by_its_clock_if_it_has_one(times, x):
    roots = [run(MIB) | {"minivllm": CPU | {"seconds": seconds}} for seconds in times]
    assert view(diff(*roots)).charts[0].series[0].x == x


@pytest.mark.parametrize(
    ("moments", "warning"),
    [
        ([("start", 0, 1), ("exit", 0, 9)], "s0 is from before the program"),
        ([("time", 0, 1), ("exit", 9, 9)], "s0 is from before the first step"),
        ([("step", 2, 1), ("step", 9, 9), ("exit", 9, 1)], "run: minivllm memdiff s0 s1"),
        ([("step", 2, 9), ("exit", 9, 1)], "record with --every-steps"),
        ([("time", 0, 1), ("exit", 0, 9)], None),
        ([("step", 2, 9), ("exit", 9, 8)], None),
    ],
)
def test_a_recording_says_when_its_ends_would_mislead(moments, warning):
    roots = [
        snapshot(block(size * MIB, "m.py:1:f")) | {"minivllm": CPU | {"trigger": why, "step": step}}
        for why, step, size in moments
    ]
    assert [warning in one for one in diff(*roots)["warnings"]] == [True] * bool(warning)


def test_metadata_is_kept_as_plain_data():
    kept = parse(run(1) | {"minivllm": CPU | {"more": ("x" * 9000, {1: None})}}, "s").metadata
    assert kept["more"] == ["x" * 500, {1: None}]
    loop = []
    loop.append(loop)
    for value in (loop, b"x", float("nan"), {(): 1}):
        with pytest.raises(ValueError, match="its minivllm part"):
            parse(run(1) | {"minivllm": CPU | {"more": value}}, "s")


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux limits address space")
def test_two_readers_share_one_allowance_and_a_larger_file_is_read_alone(tmp_path, monkeypatch):
    unpickle = reader._unpickle
    log = tmp_path / "tries"

    def costly(file, name):
        if name.endswith("s1.pkl"):
            with log.open("a") as out:
                out.write("began ")
            bytes(768 * MIB)  # More than half of the allowance. Its pages are never touched.
        return unpickle(file, name)

    monkeypatch.setattr(reader, "_unpickle", costly)
    monkeypatch.setattr(reader, "BASE_MEMORY", 1024 * MIB)
    monkeypatch.setattr(reader, "available_memory", lambda: 1 << 40)
    monkeypatch.setattr(reader, "usable_cores", lambda: 2)
    read = reader.read_snapshots(saved(tmp_path, run(1), run(2), run(3)))
    assert [one.devices[0].allocated - 64 * MIB for one in read] == [1, 2, 3]
    assert log.read_text() == "began began "


def test_stacks_that_differ_in_one_frame_stay_apart():
    shared = frames(*(f"m.py:{line}:main" for line in range(100, 140)))
    blocks = [
        block(line) | {"frames": [shared[0], *frames(f"m.py:{line}:f")[1:], *shared[1:]]}
        for line in [*range(1, 21)] * 2
    ]
    record = diff(snapshot(), snapshot(*blocks))
    assert changes(record) == {f"m.py:{line} f": 2 * line for line in range(1, 21)}


def test_frames_that_hold_themselves_are_refused():
    blocks = [block(8, "m.py:1:f") for _ in range(2)]
    for one in blocks:
        one["frames"][1]["more"] = one["frames"][1]
    with pytest.raises(ValueError, match="a frame holds itself"):
        parse(snapshot(*blocks), "s")
