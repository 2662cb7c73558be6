"""Files that are damaged, unrelated or hostile end in a message, soon."""

import gzip
import os
import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from minivllm_bench.memdiff.diff import DiffOptions, compare_snapshots
from minivllm_bench.memdiff.parse import parse
from minivllm_bench.memdiff.reader import MAX_SNAPSHOT_BYTES, read_snapshot
from minivllm_reports.render import render
from minivllm_reports.views import view
from support.commands import minivllm
from support.snapshots import block, event, saved, segment, snapshot

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork")


def sample():
    trace = [
        event("alloc", 1, 64, "/w/m.py:3:f"),
        event("free_completed", 1, 64),
        {"action": "oom", "size": 5, "device_free": 1},
    ]
    old = {"size": 8, "state": "active_allocated", "history": [{"real_size": 7, "frames": []}]}
    root = snapshot(block(512, "/w/m.py:1:f"), block(9, state="inactive"), old, trace=trace)
    return root | {"minivllm": {"schema_version": 1, "device": "cpu", "engines": []}}


CLEAN = pickle.dumps(sample())


def check_usable(read):
    record = compare_snapshots([parse(sample(), "clean"), read], DiffOptions())
    assert (
        sum(site["after_bytes"] for site in record["sites"]) == record["after"]["allocated_bytes"]
    )
    assert "Total" in render([view(record)], "markdown")


@pytest.mark.slow
@settings(max_examples=120)
@given(
    st.lists(
        st.tuples(st.integers(0, len(CLEAN) - 1), st.binary(max_size=3)), min_size=1, max_size=3
    )
)
def test_damaged_bytes_are_read_or_refused(tmp_path_factory, edits):
    data = bytearray(CLEAN)
    for place, replacement in edits:
        data[place : place + 1] = replacement
    [path] = saved(tmp_path_factory.mktemp("damaged"), bytes(data))
    try:
        read = read_snapshot(path)
    except ValueError as error:
        assert str(error).startswith(str(path))
    else:
        check_usable(read)


@settings(max_examples=40)
@given(st.integers(1, len(CLEAN) - 1))
def test_every_truncation_is_refused(tmp_path_factory, length):
    [path] = saved(tmp_path_factory.mktemp("cut"), CLEAN[:length])
    with pytest.raises(ValueError, match="cut short"):
        read_snapshot(path)


def places(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


ODD = [None, True, -1, 0, 1 << 70, 1.5, float("nan"), "", "x", b"x", [], [1], (), {}, {1: 2}, {1}]


@settings(max_examples=400)
@given(st.randoms(use_true_random=True))
def test_damaged_structure_is_read_or_refused(random):
    root = pickle.loads(CLEAN)
    holder, key = random.choice(list(places(root)))
    holder[key] = random.choice([*ODD, root, holder, ...])
    if holder[key] is ...:
        del holder[key]
    try:
        read = parse(root, "damaged")
    except ValueError as error:
        assert str(error).startswith("damaged is not a usable memory snapshot: ")
    else:
        check_usable(read)


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("protocol", range(6))
def test_no_code_runs(tmp_path, protocol):
    root = sample() | {"extra": MakesAFolder(str(tmp_path / "ran"))}
    with pytest.raises(ValueError, match=r"names '\w+.mkdir'"):
        read_snapshot(*saved(tmp_path, pickle.dumps(root, protocol)))
    assert not (tmp_path / "ran").exists()


def holding_itself():
    loop = []
    loop.append(loop)
    return loop


def multiplied():
    return {"segments": [segment(*(block(0) for _ in range(3000)))] * 100_000}


REFUSED = {
    "empty": (b"", "is empty"),
    "text": (b"hello\n", "not a"),
    "json": (b'{"segments": []}', "looks like JSON"),
    "zip": (b"PK\x03\x04" + bytes(40), "torch.save"),
    "lfs": (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "other data": ({"loss": [1.0]}, "no segments"),
    "empty list": ([], "no segments"),
    "loop": (holding_itself(), "holds itself"),
    "multiplied": (multiplied(), "again and again"),
    "newer": (sample() | {"minivllm": {"schema_version": 2}}, "Upgrade minivllm"),
    "gzip checksum": (gzip.compress(CLEAN)[:-8] + bytes(8), "cut short or damaged"),
    "overfull block": (snapshot(block(5, requested=1 << 50)), "smaller than what was requested"),
    "huge memo": (b"\x80\x04Nr\xff\xff\xff\x7f.", "more memory or time"),
    "huge bytes": (b"\x80\x04\x8e" + (1 << 40).to_bytes(8, "little"), "more memory or time"),
    "endless hash": (b"\x80\x04})" + b"2\x86" * 80 + b"Ns.", "more memory or time"),
    "deep hash": (b"\x80\x04})" + b"\x85" * 1_000_000 + b"Ns.", "more memory or time"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", REFUSED)
def test_a_file_that_is_no_snapshot_is_exit_2(tmp_path, name):
    content, message = REFUSED[name]
    run = minivllm("memdiff", *saved(tmp_path, sample(), content), "--max-growth", "1GiB", status=2)
    assert "s1.pkl" in run.stderr and message in run.stderr and run.stderr.count("\n") == 1


def test_a_file_past_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "big").open("wb") as file:
        file.truncate(MAX_SNAPSHOT_BYTES + 1)
    with pytest.raises(ValueError, match=r"limit of 8\.0 GiB"):
        read_snapshot(tmp_path / "big")


def test_every_protocol_and_gzip_read_alike(tmp_path):
    forms = [*(pickle.dumps(sample(), protocol) for protocol in range(6)), gzip.compress(CLEAN)]
    for path in saved(tmp_path, *forms):
        assert read_snapshot(path).devices == parse(sample(), "clean").devices
