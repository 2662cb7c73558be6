"""A part of a workload that is quick to simulate, and keeps its bursts and a replica's load."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from minivllm_bench.workloads.traces import Trace
from minivllm_bench.workloads.workload import Workload

MAX_WORK = 800_000  # For one simulation. A unit is about a microsecond.
MIN_REQUESTS = 300
MIN_SAVING = 1.25  # A sample that is not this many times quicker is not worth its error.
SAMPLED_REPLICAS = 16  # Enough for the router to even out the load about as it does among more.
MIN_REPLICAS = 4
MIN_SESSIONS = 10  # The sample lasts as long as this many sessions, so that its load builds up.
MIN_BATCHES = 20  # A replica gets this many batches of requests, so that its empty start is lost.
MAX_SIMULATED_REPLICAS = 128
NUM_WINDOWS = 12
NUM_WINDOWS_WITH_PREFIXES = 3  # A window starts with a cold cache.
MAX_WINDOW_ERROR = 0.1  # Between the mean rate in the windows and that of the whole.
MAX_CONVERSATION = 64  # A prefix of more requests than this is taken for a system prompt.


class Load(NamedTuple):
    """Rough figures, from which the search starts and the sample is sized."""

    replicas: int
    batch: int
    token_budget: int
    cache_groups: int = 1
    state_blocks: int = 0  # Of a request's recurrent state.


@dataclass(frozen=True)
class Sample:
    workload: Workload
    block_size: int
    traffic_share: float = 1.0  # Of the requests that arrive at any time.
    time_share: float = 1.0
    num_windows: int = 1
    is_whole: bool = False  # Every replica is simulated too.

    def scale(self, replicas: int) -> tuple[int, float]:
        """The replicas to simulate, and the speed at which each gets the load of a real one."""
        if self.is_whole:
            return replicas, 1.0
        share = replicas * self.traffic_share
        simulated = min(max(1, round(share)), MAX_SIMULATED_REPLICAS)
        return simulated, simulated / share


def shares_prefixes(requests: Trace) -> bool:
    return bool(requests.prefix_ids or requests.prompts) or requests.turns is not None


def take_sample(workload: Workload, size: int | None, block_size: int, load: Load) -> Sample:
    """About `size` requests, or with None as many as are quick to simulate.

    It first takes a share of the traffic, for that share of the replicas, which keeps every burst.
    If that is still too much, it takes evenly spaced windows of time, and joins them.
    """
    requests = workload.requests
    if len(requests) <= (size or MIN_SAVING * _affordable(requests, block_size, load)):
        return Sample(workload, block_size, is_whole=size is not None)
    if not load.state_blocks:  # Larger blocks would move the places where states are saved.
        block_size = _coarse_block_size(requests, block_size)
    size = size or _affordable(requests, block_size, load)
    share = min(1, size / len(requests))
    has_prefixes = (
        bool(requests.prefix_ids) and requests.format != "random" and requests.turns is None
    )
    replicas = min(SAMPLED_REPLICAS, size // (MIN_BATCHES * load.batch))
    # Windows would cut conversations, so those are spread over as few replicas as will do.
    replicas = MIN_REPLICAS if has_prefixes else max(MIN_REPLICAS, replicas)
    starts = requests.arrivals  # A turn's is that of its session.
    assert starts is not None
    time_share = share / max(share, min(1, replicas / load.replicas))
    time_share = min(1, max(time_share, MIN_SESSIONS * _session_seconds(requests) / starts.max()))
    traffic_share = min(1, max(share / time_share, MIN_REPLICAS / load.replicas))

    num_windows = NUM_WINDOWS_WITH_PREFIXES if has_prefixes else NUM_WINDOWS
    period = starts.max() * (1 + 1e-9) / num_windows
    window, offset = np.divmod(starts, period)
    offset -= period * (1 - time_share) / 2
    in_window = np.flatnonzero((offset >= 0) & (offset < period * time_share))
    if abs(len(in_window) / (time_share * len(requests)) - 1) > MAX_WINDOW_ERROR:
        # The windows fell on bursts or between them, so they would misstate the load.
        traffic_share, time_share = min(1, max(share, 1 / load.replicas)), 1.0
        in_window, window, offset = np.arange(len(requests)), 0 * starts, starts
    groups = _conversations(requests) if has_prefixes else _sessions(requests)
    rows = _thin(in_window, groups, requests, traffic_share)
    # The share that was really taken, by tokens, sets the load.
    tokens = requests.input_lens + requests.output_lens
    traffic_share = float(tokens[rows].sum() / tokens[in_window].sum())
    arrivals = window * period * time_share + offset
    sampled = replace(requests, arrivals=arrivals).take(rows)
    if not has_prefixes:  # Every nth time keeps the bursts, and adds no unevenness of its own.
        times = arrivals[np.intersect1d(requests.first_rows, in_window, assume_unique=True)]
        picks = np.arange(sampled.num_sessions) * len(times) // sampled.num_sessions
        sampled = replace(sampled, arrivals=sampled.for_each_turn(times[picks]))
    return Sample(
        replace(workload, requests=sampled),
        block_size,
        traffic_share,
        time_share,
        num_windows if time_share < 1 else 1,
    )


def _affordable(requests: Trace, block_size: int, load: Load) -> int:
    num_tokens = (requests.input_lens + requests.output_lens).mean()
    steps = 3 + requests.new_lens.mean() / load.token_budget
    token_work, block_work = (0.08, 10) if shares_prefixes(requests) else (0.02, 1)
    if load.cache_groups > 1:  # Each group has its own blocks, and a window frees them one by one.
        block_work = (block_work + 1) * load.cache_groups
    step_work = 10 + 10 * load.cache_groups + 2 * load.batch
    work = 40 + steps * step_work + num_tokens * (token_work + block_work / block_size)
    work += load.state_blocks * block_work
    if load.state_blocks and shares_prefixes(requests):  # Each block of output saves a state.
        work += (
            requests.output_lens.mean() / block_size * (step_work + load.state_blocks * block_work)
        )
    return max(MIN_REQUESTS, int(MAX_WORK / work))


def _coarse_block_size(requests: Trace, block_size: int) -> int:
    """Larger blocks lose no hits if they divide a trace's own, and waste little if it is long."""
    if requests.prefix_ids and requests.turns is None:
        limit = requests.input_lens.mean() / 32
        while 2 * block_size <= limit and requests.prefix_block % (2 * block_size) == 0:
            block_size *= 2
    return block_size


def _thin(
    rows: NDArray[np.intp], groups: NDArray[Any] | None, requests: Trace, share: float
) -> NDArray[np.intp]:
    """Takes whole groups, evenly through time. Of neighbours, it takes each length in its turn."""
    if share == 1:
        return rows
    ids = np.arange(len(rows)) if groups is None else groups[rows]
    _, first_rows, group_of = np.unique(ids, return_index=True, return_inverse=True)
    num_groups = len(first_rows)
    sizes = np.bincount(group_of, requests.input_lens[rows])
    place = np.argsort(np.argsort(first_rows))
    stride = min(1 / share, num_groups)
    picks = np.arange(math.floor(num_groups / stride))
    # Each run of `stride` groups gives one. The golden ratio spreads their ranks by size evenly.
    by_size = np.lexsort((sizes, np.floor(place / stride)))
    run_starts, run_ends = np.ceil(picks * stride), np.ceil((picks + 1) * stride)
    ranks = run_starts + (0.5 + picks * 0.6180339887) % 1 * (run_ends - run_starts)
    chosen = by_size[np.minimum(ranks.astype(int), num_groups - 1)]
    return rows[np.isin(group_of, chosen)]


def _conversations(requests: Trace) -> NDArray[Any]:
    """Requests are of one conversation if they share a prefix that few others have."""
    prefix_ids = requests.prefix_ids or ()
    counts = Counter(id for ids in prefix_ids for id in ids)
    first_rows: dict[int, int] = {}
    groups = []
    for row, ids in enumerate(prefix_ids):
        own = next((id for id in ids if counts[id] <= MAX_CONVERSATION), None)
        groups.append(row if own is None else first_rows.setdefault(own, row))
    return np.array(groups)


def _sessions(requests: Trace) -> NDArray[Any] | None:
    """The session of each row, if there are sessions."""
    return None if requests.turns is None else np.cumsum(requests.turns == 0)


def _session_seconds(requests: Trace) -> float:
    """The mean time that a session waits between its turns."""
    thinking = 0 if requests.think_times is None else requests.think_times.sum()
    held = (
        0
        if requests.offsets is None
        else np.maximum.reduceat(requests.offsets, requests.first_rows).sum()
    )
    return float(max(thinking, held)) / requests.num_sessions
