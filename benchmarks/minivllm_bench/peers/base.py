"""The base class of peers, which searches for a peer's best settings. Standard library only."""

from __future__ import annotations

import contextlib
import gc
import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from minivllm_bench.driver import processes
from minivllm_bench.driver.adapter import EngineAdapter
from minivllm_bench.peers.processor import held_to_avx2

Settings = dict[str, Any]

MAX_TRIAL_RUNS = 3
TRIAL_SECONDS = 10.0


@dataclass(frozen=True)
class PeerConfig:
    """What our engine was given, which a peer gets too."""

    folder: str  # The model, in the form that this peer reads. It may be a GGUF file.
    dummy: bool  # Random weights.
    device: str
    dtype: str
    bits: int | None  # Of our weights, if we round them as they load.
    threads: int
    max_num_seqs: int  # Never more than the workload can use.
    max_len: int  # Of the longest request.
    kv_tokens: int  # Enough for the largest max_num_seqs requests at once.
    prefix_caching: bool  # On only if prompts share prefixes.
    gpu_memory_utilization: float


class Peer(EngineAdapter):
    config: PeerConfig
    has_prefix_cache = False

    @abstractmethod
    def prepare(self) -> tuple[str, dict[str, list[Any]]]:
        """The peer's version, and the values worth trying for each of its settings."""

    @abstractmethod
    def load(self, settings: Settings) -> None:
        """Loads the model with these settings, in place of the one loaded before."""

    def close(self) -> None:
        """Frees what would outlast the peer's processes if they were only killed."""

    def run(
        self, jobs: Sequence[Any], max_concurrency: int | None, give_up_after: float = math.inf
    ) -> dict[str, Any]:
        run = super().run(jobs, max_concurrency, give_up_after)
        processes.wait_until_idle(self.pids())
        return run

    def start(
        self, config: dict[str, Any], jobs: Sequence[Any], max_concurrency: int | None
    ) -> dict[str, Any]:
        """Changes one setting at a time, keeps what runs the jobs faster, and ends warmed up."""
        self.config = PeerConfig(**config)
        version, choices = self.prepare()
        best = {name: values[0] for name, values in choices.items()}
        changes = [{name: value} for name, values in choices.items() for value in values[1:]]
        best_seconds = math.inf
        trials: dict[str, float | None] = {}
        for change in [{}, *changes]:
            settings = best | change
            self.load(settings)
            try:
                seconds = self._trial(jobs, max_concurrency, best_seconds)
            except RuntimeError as error:
                if not change or "out of memory" not in str(error):
                    raise
                seconds = None
            trials[_label(settings)] = seconds
            if seconds is not None and seconds < best_seconds:
                best = settings
                best_seconds = seconds
        if best != settings:
            self.load(best)
            self.run(jobs, max_concurrency)
        gc.collect()
        return {
            "version": version,
            "setting": _label(best),
            "trials": trials,
            "prefix_cache": self.has_prefix_cache,
            "max_isa": "avx2" if held_to_avx2() and self.config.device == "cpu" else None,
        }

    def _trial(
        self, jobs: Sequence[Any], max_concurrency: int | None, to_beat: float
    ) -> float | None:
        """The best of a few runs if they are short. None if a long one was clearly losing."""
        # First calls allocate and compile, which no trial should pay for.
        self.run([(prompt, min(length, 2), 0.0) for prompt, length, *_ in jobs[:2]], None)
        runs: list[float] = []
        with contextlib.suppress(TimeoutError):
            while len(runs) < MAX_TRIAL_RUNS and sum(runs) < TRIAL_SECONDS:
                # Only a first run may time out: that leaves requests open, so the trial is lost.
                limit = math.inf if runs else max(to_beat, TRIAL_SECONDS)
                runs.append(self.run(jobs, max_concurrency, limit)["duration"])
        return min(runs, default=None)


def _label(settings: Settings) -> str:
    return ", ".join(f"{name} {value}" for name, value in settings.items())
