"""A peak gate is judged only if the trace could have led to the segments."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from minivllm_bench.memdiff.gates import GrowthGate
from support.commands import minivllm, real_data, record_of
from support.snapshots import block, diff, event, saved, segment, snapshot

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork")

ANY_PEAK = [GrowthGate.parse("", "peak_bytes", "1TiB")]
HEAP_BYTES = 48
ALLOCATED, PENDING = "active_allocated", "active_pending_free"


def span(address, size):
    return set(range(address, address + size))


def run_allocator(random):
    """Random work on a small heap: its events, the total before and after each, and its blocks."""
    blocks, trace, totals = {}, [], [0]
    while len(trace) < 30:
        address, size = random.randrange(0, HEAP_BYTES, 4), random.randint(1, 10)
        if address in blocks:
            size, state = blocks.pop(address)
            action = "free_completed" if state == PENDING else "free_requested"
            if state == ALLOCATED:
                blocks[address] = size, PENDING
        elif any(span(address, size) & span(other, blocks[other][0]) for other in blocks):
            continue
        else:
            action = "alloc"
            blocks[address] = size, ALLOCATED
        trace.append(event(action, address, size))
        totals.append(sum(size for size, _ in blocks.values()))
    return trace, totals, blocks


def is_possible(trace, final):
    """Runs the trace forwards, byte by byte, from the blocks that must be older than it."""
    first = {one["addr"]: one for one in reversed(trace)}
    blocks = {address: (size, None) for address, (size, _) in final.items() if address not in first}
    blocks |= {at: (one["size"], None) for at, one in first.items() if one["action"] != "alloc"}

    def overlap():
        held = [byte for address, (size, _) in blocks.items() for byte in span(address, size)]
        return len(held) > len(set(held))

    for one in trace:
        if overlap():
            return False
        action, address = one["action"], one["addr"]
        size, state = blocks.pop(address, (None, None))
        if size != (None if action == "alloc" else one["size"]):
            return False
        if action == "free_requested" and state == PENDING:
            return False
        if action != "free_completed":
            blocks[address] = one["size"], PENDING if action == "free_requested" else None
    # PyTorch can be told to leave free_requested out, so a free may be pending without one.
    ends = [(blocks.get(address, (None, None)), end) for address, end in final.items()]
    agree = all(size == end[0] and state in (None, end[1]) for (size, state), end in ends)
    return agree and blocks.keys() == final.keys() and not overlap()


def judge(trace, blocks):
    segments = [segment(block(n, state=state), address=at) for at, (n, state) in blocks.items()]
    root = {"segments": segments, "device_traces": [trace]}
    return diff(root, root, gates=ANY_PEAK)


@settings(max_examples=150)
@given(st.randoms(use_true_random=True))
def test_a_true_trace_gives_its_peak_however_much_of_its_start_is_lost(random):
    trace, totals, blocks = run_allocator(random)
    start = random.randrange(15)
    record = judge(trace[start:], blocks)
    assert (record["outcome"], record["after"]["peak_bytes"]) == ("passed", max(totals[start:]))


@settings(max_examples=600)
@given(st.randoms(use_true_random=True))
def test_a_damaged_trace_is_refused_exactly_when_it_is_impossible(random):
    trace, _, blocks = run_allocator(random)
    trace = trace[random.randrange(15) :]
    index, other = random.sample(range(len(trace)), 2)
    address = random.choice([*blocks, random.randrange(HEAP_BYTES)])
    match random.randrange(8):
        case 0:
            del trace[index]
        case 1:
            trace.insert(other, trace[index])
        case 2:
            trace[index], trace[other] = trace[other], trace[index]
        case 3:
            trace[index]["size"] = random.randint(1, 20)
        case 4:
            trace[index]["addr"] = random.randrange(HEAP_BYTES)
        case 5:
            del trace[-random.randint(1, 5) :]
        case 6:
            blocks.pop(address, None)
        case 7:
            blocks[address] = random.randint(1, 10), random.choice([ALLOCATED, PENDING])
    expected = "passed" if is_possible(trace, blocks) else "refused"
    assert judge(trace, blocks)["outcome"] == expected


SPIKE = [event("alloc", 9000, 70), event("free_completed", 9000, 70)]
MADE, FREED = event("segment_alloc", 9000, 100), event("segment_free", 9000, 100)


@pytest.mark.parametrize(
    ("trace", "outcome"),
    [
        ([MADE, *SPIKE, FREED], "passed"),
        ([*SPIKE, FREED], "passed"),
        ([event("segment_map", 9000, 200), *SPIKE, event("segment_unmap", 9000, 100)], "passed"),
        ([event("segment_alloc", 4096, 100), event("alloc", 4096, 100)], "passed"),
        ([event("alloc", 4096, 100), event("segment_alloc", 4096, 100)], "refused"),
        ([MADE, *SPIKE], "refused"),
        ([MADE, SPIKE[0], FREED, SPIKE[1]], "refused"),
        ([*SPIKE, event("segment_free", 4096, 100)], "refused"),
        ([*SPIKE, event("segment_unmap", 4000, 200)], "refused"),
    ],
)
def test_segments_come_and_go_empty(trace, outcome):
    root = snapshot(block(100), trace=trace)
    assert diff(root, root, gates=ANY_PEAK)["outcome"] == outcome


def test_a_block_that_is_listed_twice_has_no_peak():
    root = {"segments": [segment(block(100)), segment(block(100))], "device_traces": [SPIKE]}
    assert diff(root, root, gates=ANY_PEAK)["outcome"] == "refused"


def test_a_contradiction_is_exit_2_and_names_its_event(tmp_path):
    freed = [*SPIKE, event("free_completed", 4096, 100)]
    files = saved(tmp_path, snapshot(block(100), trace=SPIKE), snapshot(block(100), trace=freed))
    [gate] = record_of("memdiff", *files, "--max-peak-growth", "1GiB", status=2)["gates"]
    assert "event 2 (free_completed of 100 bytes at 0x1000)" in gate["reason"]
    assert "contradicts its segments" in minivllm("memdiff", *files, "--max-growth", "0").stdout


@pytest.mark.parametrize("name", ["inference_ctx128", "inference_ctx1024", "training_ctx128"])
def test_real_traces_hold_the_invariants(name):
    file = real_data(f"snapshots/{name}.pickle")
    assert record_of("memdiff", file, file, "--max-peak-growth", "0")["outcome"] == "passed"
