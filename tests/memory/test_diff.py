import pytest

from minivllm_bench.memdiff.gates import GrowthGate
from minivllm_reports.views import view
from support.commands import real_data, record_of
from support.snapshots import block, changes, diff, event, frames, segment, snapshot

TORCH = "/env/lib/python3.12/site-packages/torch/nn/linear.py:9:forward"
TOTALS = ("reserved_bytes", "allocated_bytes", "requested_bytes", "peak_bytes")
REAL = {
    "inference_ctx128": (1763704832, 1703276544, 1701310464, 1736962048, 223, 1703276544),
    "inference_ctx1024": (3204448256, 1703677952, 1701711872, 2877435904, 223, 1703677952),
    "training_ctx128": (7235174400, 6816891392, 6808535044, 7013335044, 885, 1711820800),
}


@pytest.mark.parametrize("other", ["inference_ctx1024", "training_ctx128"])
@pytest.mark.parametrize("group_by", ["line", "function", "file", "stack"])
def test_real_snapshots_give_the_published_totals(other, group_by):
    names = {"before": "inference_ctx128", "after": other}
    files = [real_data(f"snapshots/{name}.pickle") for name in names.values()]
    record = record_of("memdiff", *files, "--group-by", group_by)
    [unframed] = [site for site in record["sites"] if site["site"] == "(no frames)"]
    for side, name in names.items():
        totals = [record[side][key] for key in (*TOTALS, "live_blocks")]
        assert (*totals, unframed[f"{side}_bytes"]) == REAL[name]
        assert sum(site[f"{side}_bytes"] for site in record["sites"]) == REAL[name][1]
        assert sum(site[f"{side}_peak_bytes"] for site in record["sites"]) == REAL[name][3]


def test_the_real_peak_is_traced_to_attention_scores():
    files = [real_data(f"snapshots/inference_ctx{length}.pickle") for length in (128, 1024)]
    grown = changes(record_of("memdiff", *files), "delta_peak_bytes")
    assert {name.rpartition("/")[2] for name, size in grown.items() if size >= 256 << 20} == {
        *(f"nn_utils.py:{line} softmax" for line in (5, 6, 7)),
        "model.py:430 scaled_dot_product_attention",
    }


def test_totals_by_hand():
    used = segment(
        block(512, requested=500),
        block(1024, state="active_pending_free", requested=1000),
        block(2048, state="active_awaiting_free", requested=2000),
        block(416, state="inactive", requested=99),
    )
    spare = segment(block(4000, state="inactive"), address=1 << 20)
    after = diff(snapshot(), {"segments": [used, spare]})["after"]
    assert [after[key] for key in TOTALS] == [8000, 512, 3500, None]
    assert (after["fragmentation"], after["largest_free_bytes"]) == (416 / 8000, 4000)


def test_the_peak_of_a_trace_that_lost_its_start():
    trace = [
        event("alloc", 9000, 300, "m.py:2:f"),
        event("free_requested", 8000, 50),
        event("alloc", 9500, 200, "m.py:3:f"),  # The peak.
        event("free_completed", 8000, 50, "m.py:9:f"),  # Made before the trace.
        event("free_completed", 9000, 300),
        event("free_completed", 9500, 200),
        event("alloc", 4196, 10, "m.py:4:f"),
    ]
    root = snapshot(block(100, "m.py:1:f"), block(10, "m.py:4:f"), trace=trace)
    record = diff(root, root)
    assert record["after"]["peak_bytes"] == 650
    expected = {"m.py:1 f": 100, "m.py:2 f": 300, "m.py:3 f": 200, "(no frames)": 50}
    assert changes(record, "after_peak_bytes") == expected


def test_the_older_layout():
    def use(size, place):
        return [{"addr": 0, "real_size": size, "frames": frames(place)}]

    blocks = [
        {"size": 512, "state": "active_allocated", "history": use(400, "m.py:1:f")},
        {"size": 1024, "state": "inactive", "history": use(900, "m.py:2:f")},
        {"size": 512, "state": "active_allocated"},
    ]
    record = diff(snapshot(), [{"address": 0, "total_size": 2048, "blocks": blocks}])
    assert [record["after"][key] for key in TOTALS] == [2048, 1024, 912, None]
    assert changes(record) == {"m.py:1 f": 512, "(no frames)": 512}


def test_each_device_has_its_own_peak_and_failures():
    spike = [event("alloc", 1, 70), event("free_completed", 1, 70)]
    oom = {"action": "oom", "size": 900, "device_free": 5, "frames": frames(TORCH, "m.py:7:f")}
    root = {
        "segments": [segment(block(100)), segment(block(30), device=2)],
        "device_traces": [spike, [], [*spike, oom]],
    }
    record = diff(root, root)
    assert [one["peak_bytes"] for one in record["after"]["devices"]] == [170, 100]
    assert record["after"]["peak_bytes"] == 270
    assert record["after"]["out_of_memory"] == [
        {"device": 2, "size_bytes": 900, "device_free_bytes": 5, "site": "m.py:7 f"}
        | {"cause": "live data", "live_bytes": 30, "kept_free_bytes": 0}
    ]
    assert {"Devices", "Out of memory"} <= {table.title for table in view(record).tables}
    assert diff(root, root, device=2)["after"]["allocated_bytes"] == 30
    with pytest.raises(ValueError, match=r"nothing on device 1\. Its devices: 0, 2"):
        diff(root, root, device=1)


@pytest.mark.parametrize(
    ("places", "own", "site"),
    [
        (
            [TORCH, "/usr/lib/python3.11/copy.py:1:copy", "/w/m.py:3:f", "/w/r.py:1:g"],
            [],
            "m.py:3 f",
        ),
        ([r"C:\v\Lib\site-packages\torch\a.py:1:x", r"C:\w\m.py:3:f"], [], "m.py:3 f"),
        (["/src/pytorch/torch/nn/a.py:1:x", "/w/torch/m.py:3:f"], [], "m.py:3 f"),
        ([TORCH, "/v/site-packages/app/m.py:3:f", "/v/bin/app:8:<module>"], [], "app/m.py:3 f"),
        (["/v/site-packages/app/m.py:3:f", "/w/test.py:1:t"], ["app"], "app/m.py:3 f"),
        (["/tmp/torchinductor_me/ab/cab.py:5:call", "<stdin>:3:f"], [], "<stdin>:3 f"),
        ([TORCH], [], "torch/nn/linear.py:9 forward"),
        (["Functions.cpp:12:x"], [], "(native code)"),
    ],
)
def test_a_site_is_the_first_frame_of_the_users_code(places, own, site):
    assert changes(diff(snapshot(), snapshot(block(8, *places)), own_code=own)) == {site: 8}


@pytest.mark.parametrize(
    "native",
    [
        ("thread48.o", 0, "execute_native_thread_routine"),
        ("<artificial>", 5421, "_PyEval_EvalFrameDefault"),
        ("/build/Python-3.11/<artificial>", 88, "method_vectorcall"),
        ("<built-in>", 1, "memcpy"),
        ("libgomp.a(team.o)", 0, "gomp_thread_start"),
        ("/usr/include/c++/11/bits/vector.tcc", 449, "_M_realloc_insert"),
        ("/usr/include/c++/11/functional", 503, "operator()"),
        ("/usr/include/c++/11/future", 1410, "_M_run"),
        ("/opt/conda/bin/python3", 1437021, "_PyEval_EvalFrameDefault"),
        ("/opt/conda/bin/python3.12", 1437021, "_PyEval_EvalFrameDefault"),
        ("/w/kernels/add.hip", 12, "launch"),
        ("/w/build/app", 8812, "app::run()"),
        ("libtorch_cpu.dylib", 0, "start"),
        ("<artificial>", 0, "cfunction_call"),
        ("crtstuff", 0, "frame_dummy"),
    ],
    ids=lambda frame: frame[0],
)
def test_a_native_frame_is_no_site(native):
    frame = dict(zip(("filename", "line", "name"), native, strict=True))
    node = {"filename": "??", "line": 0, "name": "torch::autograd::generated::MmBackward0::apply()"}
    backward = block(8) | {"frames": [node, frame]}
    forward = block(16) | {"frames": [frame, *frames(TORCH)]}
    record = diff(snapshot(), snapshot(backward, forward))
    assert changes(record) == {"(MmBackward0)": 8, "torch/nn/linear.py:9 forward": 16}


@pytest.mark.parametrize(
    "place",
    ["train:3:f", "<ipython-input-2-ab>:3:f", "command-12-34:3:f", "a.wsgi:3:<module>", "a.PY:3:f"],
)
def test_python_needs_no_py_suffix_to_be_a_site(place):
    record = diff(snapshot(), snapshot(block(8, TORCH, place)))
    assert changes(record) == {" ".join(place.rsplit(":", 1)): 8}


def program(root, shift=0, extra=()):
    sep = "\\" if root[1] == ":" else "/"
    calls = [
        (100, "a/util.py", 10, "make"),
        (200, "a/util.py", 11, "make"),
        (300, "b/util.py", 10, "make"),
        (400, "model.py", 5, "forward"),
        (400, "model.py", 6, "forward"),
        (500, "model.py", 50, "forward"),
    ]
    blocks = [
        block(
            size,
            TORCH,
            f"{root}/{file}:{line + shift}:{name}".replace("/", sep),
            f"{root}/run.py:{3 + shift}:main".replace("/", sep),
        )
        for size, file, line, name in calls
    ]
    return snapshot(*blocks, *extra)


@pytest.mark.parametrize("group_by", ["line", "function", "file", "stack"])
@pytest.mark.parametrize("shift", [0, 1, 44, -2])
@pytest.mark.parametrize("root", ["/home/me/app", "/builds/7/checkout", "D:/ci/app"])
def test_a_moved_checkout_and_shifted_lines_are_no_change(group_by, shift, root):
    record = diff(program("/home/me/app"), program(root, shift), group_by=group_by)
    assert changes(record) == {}
    assert len(record["sites"]) == {"line": 6, "stack": 6}.get(group_by, 3)


@pytest.mark.parametrize(("shift", "line"), [(0, 12), (0, 9), (1, 10), (5, 11)])
def test_a_new_line_is_named_among_shifted_ones(shift, line):
    leak = block(7777, TORCH, f"/ci/a/util.py:{line}:make")
    record = diff(program("/home/me/app"), program("/ci", shift, [leak]))
    assert changes(record) == {f"a/util.py:{line} make": 7777}


def test_only_a_site_that_keeps_rising_is_steady():
    series = {1: (1, 2, 3, 4), 2: (1, 9, 9, 9), 3: (1, 5, 2, 9), 4: (1, 2, 2, 3)}
    roots = [
        snapshot(*(block(sizes[index], f"m.py:{line}:f") for line, sizes in series.items()))
        for index in range(4)
    ]
    steady = [site["line"] for site in diff(*roots)["sites"] if site["steady"]]
    assert steady == [1, 4]


@pytest.mark.parametrize(
    ("before", "after", "limit", "outcome"),
    [
        (1000, 1070, "7%", "passed"),
        (1000, 1071, "7 %", "failed"),
        (1000, 2024, "1KiB", "passed"),
        (1000, 2025, "1KiB", "failed"),
        (1000, 1001, "0", "failed"),
        (1000, 900, "0%", "passed"),
        (0, 1, "500%", "refused"),
        (0, 0, "5%", "passed"),
    ],
)
def test_gates(before, after, limit, outcome):
    gate = GrowthGate.parse("--max-growth", "allocated_bytes", limit)
    roots = (snapshot(block(size), block(8, state="inactive")) for size in (before, after))
    assert diff(*roots, gates=[gate])["outcome"] == outcome


@pytest.mark.parametrize("limit", ["", "-5%", "0.05", "ten", "nan%", "1" * 400 + "GiB"])
def test_an_unclear_limit_is_refused(limit):
    with pytest.raises(ValueError, match="--max-growth must be a size"):
        GrowthGate.parse("--max-growth", "allocated_bytes", limit)


SPIKE = [event("alloc", 1, 70), event("free_completed", 1, 70)]


def two_devices(first, second, traces=(SPIKE, SPIKE)):
    segments = [segment(block(first)), segment(block(second), device=1)]
    return {"segments": segments, "device_traces": list(traces)}


@pytest.mark.parametrize(
    ("after", "outcome", "reason"),
    [
        (two_devices(100, 100), "passed", "did not change"),
        (two_devices(190, 10), "failed", "on device 0 grew by 90 B"),
        (two_devices(100, 100, [SPIKE, [{"action": "oom", "size": 9}]]), "failed", "out of memory"),
        (two_devices(100, 100, [SPIKE]), "refused", "device 1 in s1 is missing"),
        (two_devices(100, 100, [[event("alloc", 1, 900)], SPIKE]), "refused", "allocates more"),
        (two_devices(100, 100, [[{"action": "snapshot"}]] * 2), "refused", "has no trace"),
        ({"segments": []}, "refused", "holds no memory"),
        (
            two_devices(1, 1) | {"minivllm": {"schema_version": 1, "device": "cpu", "engines": []}},
            "refused",
            "of a CPU",
        ),
    ],
)
def test_a_peak_passes_only_if_it_is_known_on_every_device(after, outcome, reason):
    [gate] = diff(two_devices(100, 100), after, gates=[GrowthGate.parse("", "peak_bytes", "1%")])[
        "gates"
    ]
    assert gate["outcome"] == outcome and reason in gate["reason"]
