"""Requests as the prefix cache sees them: chains of blocks, in the order in which they arrive."""

import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

from minivllm_bench.driver.jobs import Arrivals, Job
from minivllm_bench.workloads.traces import Trace
from minivllm_bench.workloads.workload import Workload

# A run of this many equal tokens is taken for the same text, wherever it is in a prompt.
MATCH_TOKENS = 16
_ANY_VOCAB_SIZE = 1 << 30


class Chain(NamedTuple):
    """One request. Two blocks have one id if all the tokens up to their ends are equal."""

    input_len: int
    num_tokens: int  # Those that get KV: all but the answer's last.
    blocks: list[int]  # The full blocks of its prompt and answer.
    num_held: int  # Those, and a partial one at the end.
    max_hits: int  # The blocks that a cache with no bound would have for it.
    changed_tokens: int  # Of the rest of its prompt, those seen before, after another prefix.
    seen_blocks: int = 0  # More than `max_hits`, if no recurrent state was saved after them.
    saves: tuple[int, ...] = ()  # A recurrent state is saved after each of these many blocks.
    at_intervals: frozenset[int] = frozenset()  # Those that end neither its prompt nor its answer.


class States(NamedTuple):
    """Of a model with recurrent layers. Both are in blocks."""

    size: int = 0
    interval: int = 0


NO_STATES = States()


class Chains:
    def __init__(
        self,
        workload: Workload,
        block_size: int,
        seconds: Callable[[int, int, int], float],
        states: States = NO_STATES,
    ) -> None:
        """`seconds` is a request's latency, from its prompt, cached and output tokens."""
        self.block_size = block_size
        self.states = states
        self.with_state: set[int] = set()  # The blocks after which a state was ever saved.
        self.chains: list[Chain] = []
        self.num_blocks = 0  # Ids count up from 0.
        self._ids: dict[tuple[int, Hashable], int] = {}  # By the block before, and the content.
        self._seen: set[int] = set()  # The hashes of runs of tokens, or of blocks' contents.
        requests = workload.requests
        if requests.prompts or requests.turns is not None:
            self._add_jobs(workload.jobs(_ANY_VOCAB_SIZE), workload, seconds)
        else:
            self._add_prefix_ids(requests)
        self.input_tokens = sum(chain.input_len for chain in self.chains)
        self.longest = max(map(self.peak_blocks, self.chains))
        self.total_blocks = self.num_blocks + states.size * len(self.with_state)

    def peak_blocks(self, chain: Chain) -> int:
        return chain.num_held + 2 * self.states.size

    def _add_jobs(
        self, jobs: Sequence[Job], workload: Workload, seconds: Callable[[int, int, int], float]
    ) -> None:
        """A turn is due a think time after an answer that took as long as on an idle engine."""
        arrivals = Arrivals(jobs, workload.options.max_concurrency)
        size = self.block_size
        while not arrivals.finished:
            now = arrivals.next_time()
            index, job = arrivals.take(now)
            answer = [-1 - index] * job.output_len  # Only its own session sends it again.
            tokens = job.prompt + answer[:-1]  # The last token has no KV.
            chain = self._chain(len(job.prompt), len(tokens), _runs(tokens, size))
            changed = self._count_seen(job.prompt, (chain.seen_blocks + 1) * size)
            self.chains.append(chain._replace(changed_tokens=changed))
            start = chain.seen_blocks * size // MATCH_TOKENS * MATCH_TOKENS
            self._seen.update(map(hash, _runs(tokens[start:], MATCH_TOKENS)))
            arrivals.add_tokens(index, answer)
            latency = seconds(chain.input_len, chain.max_hits * size, job.output_len)
            arrivals.finish(index, now + latency)

    def _count_seen(self, tokens: list[int], position: int) -> int:
        """An edit shifts the text after it, so a run is looked for at every position."""
        count = 0
        while position + MATCH_TOKENS <= len(tokens):
            is_seen = hash(tuple(tokens[position : position + MATCH_TOKENS])) in self._seen
            count += MATCH_TOKENS * is_seen
            position += MATCH_TOKENS if is_seen else 1
        return count

    def _add_prefix_ids(self, trace: Trace) -> None:
        size, id_size = self.block_size, trace.prefix_block
        lengths = zip(trace.input_lens.tolist(), trace.output_lens.tolist(), strict=True)
        for row, (input_len, output_len) in enumerate(lengths):
            ids = trace.prefix_ids[row] if trace.prefix_ids else ()
            # A block may span several ids, and is shared only if all of them are.
            starts = range(0, input_len - size + 1, size)
            spans = ((int(at // id_size), int((at + size - 1) // id_size) + 1) for at in starts)
            contents = [tuple(ids[i:j]) for i, j in spans if j <= len(ids)]
            chain = self._chain(input_len, input_len + output_len - 1, iter(contents))
            later = contents[chain.seen_blocks + 1 :]
            changed = size * sum(hash(content) in self._seen for content in later)
            self.chains.append(chain._replace(changed_tokens=changed))
            self._seen.update(map(hash, contents))

    def _chain(self, input_len: int, num_tokens: int, contents: Iterator[Hashable]) -> Chain:
        """The blocks past the end of `contents` are shared with no request."""
        num_full, partial = divmod(num_tokens, self.block_size)
        first_new = self.num_blocks
        blocks = []
        block = -1
        for content in itertools.islice(contents, num_full):
            block = self._ids.setdefault((block, content), self.num_blocks)
            self.num_blocks += block == self.num_blocks
            blocks.append(block)
        num_unshared = num_full - len(blocks)
        blocks += range(self.num_blocks, self.num_blocks + num_unshared)
        self.num_blocks += num_unshared
        num_known = num_full - (self.num_blocks - first_new)
        # The last prompt token is always recomputed, so its block is never a hit.
        last = (input_len - 1) // self.block_size
        num_held = num_full + bool(partial)
        seen = min(num_known, last)
        chain = Chain(input_len, num_tokens, blocks, num_held, seen, 0, seen)
        return self._with_saves(chain, last) if self.states.interval else chain

    def _with_saves(self, chain: Chain, last: int) -> Chain:
        """With recurrent layers, a hit must end where an earlier request saved a state."""
        blocks, max_hits = chain.blocks, chain.max_hits
        while max_hits and blocks[max_hits - 1] not in self.with_state:
            max_hits -= 1
        lasts = {last, chain.input_len // self.block_size, len(blocks)} - {0}
        interval = self.states.interval
        at_intervals = frozenset(range(interval, len(blocks), interval)) - lasts
        saves = tuple(sorted(lasts | at_intervals))
        self.with_state.update(blocks[end - 1] for end in saves)
        return chain._replace(max_hits=max_hits, saves=saves, at_intervals=at_intervals)


def _runs(tokens: list[int], size: int) -> Iterator[tuple[int, ...]]:
    return (tuple(tokens[end - size : end]) for end in range(size, len(tokens) + 1, size))
