"""One metric's change from A to B, with its interval, and the parts that make it up."""

import math
import statistics
from collections.abc import Sequence

import numpy as np

from minivllm.records.metrics import worse_sign
from minivllm.records.record import Record
from minivllm_bench.stats import causes, machine_speed, separate
from minivllm_bench.stats.intervals import Ratio, difference_half_width, linear_ratio
from minivllm_bench.stats.paired import Estimate, PairedRuns, disturbance
from minivllm_bench.stats.samples import Samples


class Change:
    """`of_a` and `of_b` are the samples that are judged, which may have been adjusted."""

    def __init__(
        self, name: str, a: Samples, b: Samples, paired: bool, adjusted: bool, confidence: float
    ) -> None:
        self.name = name
        self._a = a
        self._b = b
        self.raw = machine_speed.Adjusted(a.metrics[name], b.metrics[name], log_speed_ratio=0.0)
        samples = machine_speed.adjust(a, b, name) if adjusted else self.raw
        self.of_a, self.of_b, self.log_speed_ratio = samples
        self._has_zero = min(self.of_a + self.of_b) == 0  # As goodput can. It has no logarithm.
        self._pairs = None
        if paired and not self._has_zero:
            starts = a.starts or range(len(a.runs))
            self._pairs = PairedRuns(starts, self._disturbance(), confidence)

    def means(self) -> tuple[float, float]:
        if self._pairs:
            return self._pairs.geometric_mean(self.of_a), self._pairs.geometric_mean(self.of_b)
        return mean(self.of_a), mean(self.of_b)

    def ratio(self) -> Ratio:
        if self._has_zero:
            return linear_ratio(self.of_a, self.of_b)
        if self._pairs:
            return self._pairs.ratio(self.of_a, self.of_b)
        return self._separate_ratio()

    def attribute(self) -> Record:
        """Both sides must have a breakdown of this metric."""
        a, b = (
            causes.split(
                side.metrics[self.name], [run[self.name] for run in side.breakdowns], values
            )
            for side, values in ((self._a, self.of_a), (self._b, self.of_b))
        )
        if self._pairs:
            contribution = causes.paired_contribution(self._pairs, self.of_a, self.of_b)
            return causes.attribute(a, b, contribution)
        return causes.attribute(a, b, self._separate_contribution)

    def _disturbance(self) -> list[float]:
        if self.name.endswith("bytes"):
            return [0] * len(self.of_a)
        waits = [side.metrics.get("core_wait_share") for side in (self._a, self._b)]
        return disturbance(worse_sign(self.name) * np.log([self.of_a, self.of_b]), waits)

    def _separate_ratio(self) -> Ratio:
        a, b = self._a, self._b
        value, low, high = separate.ratio(self.of_a, self.of_b, a, b)
        if low is None or high is None:
            return Ratio(value)
        spread = value / low
        margin = math.exp(machine_speed.MARGIN * abs(self.log_speed_ratio))
        low, high = low / margin, high * margin
        if self.name.endswith("bytes") or not (a.is_one_process or b.is_one_process):
            return Ratio(value, low, high)
        # The probes are noisy too, so a change must also show in the raw figures, and be more
        # than other programs could have caused.
        raw = mean(self.raw.b) / mean(self.raw.a)
        up, down = separate.load_factors(a, b)
        if worse_sign(self.name) < 0:
            up, down = down, up
        return Ratio(value, min(low, raw / spread / down), max(high, raw * spread * up))

    def _separate_contribution(self, of_a: causes.Column, of_b: causes.Column) -> Estimate:
        """The parts are scaled so that their means add up to the geometric mean of the whole."""
        total_a, total_b = self.means()
        of_a = of_a / statistics.mean(self.of_a)
        of_b = of_b / statistics.mean(self.of_b) * total_b / total_a
        change = float(of_b.mean() - of_a.mean())
        half_width = difference_half_width(list(of_a), list(of_b))
        if half_width is None:
            return Estimate(change, None)
        luck = separate.PROCESS_LUCK * float(of_a.mean())
        return Estimate(change, separate.half_width(half_width, self._a, self._b, luck))


def mean(values: Sequence[float]) -> float:
    return statistics.geometric_mean(values) if min(values) > 0 else statistics.mean(values)
