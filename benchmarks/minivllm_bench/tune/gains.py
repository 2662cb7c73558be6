"""When a candidate's gain over the present setting counts as shown, and as one that matters."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from minivllm.records.record import Record
from minivllm_bench.stats.intervals import Ratio

# How far a prediction may be off. benchmarks/ has the script that holds the simulator to these.
THROUGHPUT_ERROR = 0.05
LATENCY_ERROR = 0.10  # Goodput and the highest rate follow from latencies.


class Gain(NamedTuple):
    """A candidate against the present setting. A ratio above 1 is better."""

    options: Mapping[str, Any]
    speed: Ratio
    room: float = 1.0  # In requests that fit the pool. It is 1 unless the pool is the limit.
    is_measured: bool = False


@dataclass(frozen=True)
class Rule:
    judged_by: str  # The metric that speed stands for.
    max_regret: float

    @property
    def is_latency(self) -> bool:
        return self.judged_by.endswith("_ms")

    @property
    def error(self) -> float:
        return THROUGHPUT_ERROR if self.judged_by == "output_throughput" else LATENCY_ERROR

    def regret(self, speed: float) -> float:
        """How much worse the present setting is, counted as `bench ab` counts a regression."""
        return speed - 1 if self.is_latency else 1 - 1 / speed

    def matters(self, speed: float | None) -> bool:
        return speed is not None and self.regret(speed) > self.max_regret

    def predicted(self, options: Mapping[str, Any], speed: float, room: float = 1.0) -> Gain:
        return Gain(options, Ratio(speed, speed / (1 + self.error), speed * (1 + self.error)), room)

    def corrected(self, gain: Gain, predicted: float, measured: Ratio) -> Gain:
        """Scales a predicted gain by how far off the prediction of a short real run was.

        What the short run does not reach, such as a full pool, keeps the error of a prediction.
        """
        unreached = gain.speed.value / predicted
        margin = min(max(unreached, 1 / unreached), 1 + self.error)
        speed = Ratio(unreached * measured.value)
        if measured.low and measured.high:
            low, high = unreached * measured.low / margin, unreached * measured.high * margin
            speed = Ratio(speed.value, low, high)
        return gain._replace(speed=speed, is_measured=True)

    def is_faster(self, gain: Gain) -> bool:
        return self.matters(gain.speed.value) and (gain.speed.low or 0) > 1

    def is_roomier(self, gain: Gain) -> bool:
        """Room is counted exactly. It must not cost even half of the speed that matters."""
        is_slower = self.matters(gain.speed.value**-2)
        return 1 - 1 / gain.room > self.max_regret and not is_slower

    def is_close(self, gain: Gain) -> bool:
        """Whether it has half of a gain that matters, so that real runs may decide."""
        return self.matters(gain.speed.value**2) or self.is_roomier(gain)

    def best(self, gains: Sequence[Gain]) -> Gain | None:
        """The candidate to change to, if any. Speed comes before room."""
        if faster := list(filter(self.is_faster, gains)):
            return max(faster, key=lambda gain: gain.speed.value)
        return max(filter(self.is_roomier, gains), key=lambda gain: gain.room, default=None)

    def outcome(self, gain: Gain) -> str:
        """Of --check, against one candidate."""
        if self.matters(gain.speed.low) or self.is_roomier(gain):
            return "failed"
        most = (gain.speed.high or math.inf) if gain.is_measured else gain.speed.value
        return "undecided" if self.matters(most) else "passed"

    def describe(self, gain: Gain) -> Record:
        return {
            "options": dict(gain.options),
            "speed": gain.speed._asdict(),
            "room": gain.room,
            "measured": gain.is_measured,
        }

    def in_words(self, gain: Gain) -> str:
        """Such as "12.0% more throughput (9.1% to 15.0%)"."""
        value, low, high = (
            None if ratio is None else 1 - 1 / ratio if self.is_latency else ratio - 1
            for ratio in gain.speed
        )
        amount = f"{value:.1%} {_GAINS[self.judged_by]}"
        if not gain.is_measured:
            return f"an estimated {amount}"
        interval = "" if low is None else f" ({low:+.1%} to {high:+.1%})"
        return f"{amount}{interval}, by simulation and real runs"


_GAINS = {
    "output_throughput": "more throughput",
    "mean_e2el_ms": "lower mean latency",
    "request_goodput": "more goodput",
    "max_request_rate": "more load within the objectives",
}
