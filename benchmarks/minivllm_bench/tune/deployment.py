"""The devices and the load that `tune parallel` plans for. Each field is a flag."""

from dataclasses import dataclass

from minivllm.errors import InputError
from minivllm.utils.options import SIZE, integer, number, option, validate
from minivllm_bench.workloads.options import LENGTHS, SECONDS

_RATE = number(0, above=True)


@dataclass(frozen=True, kw_only=True)
class Deployment:
    """The defaults are round figures for a data-centre GPU, with a fast link between cards."""

    devices: int = option(8, integer(1, 4096), "The number of devices to use.")
    device_memory: int = option(80 * 10**9, SIZE, "One device's memory.")
    tflops: float = option(500.0, _RATE, "One device's matmul rate, in TFLOP/s.")
    memory_bandwidth: float = option(2500.0, _RATE, "One device's memory bandwidth, in GB/s.")
    link_bandwidth: float = option(200.0, _RATE, "Bandwidth between two devices, in GB/s.")
    link_latency: float = option(5.0, number(0), "Latency between two devices, in microseconds.")
    input_len: int = option(512, integer(1, 1 << 24), "Prompt tokens in each request.")
    output_len: int = option(128, integer(1, 1 << 24), "Output tokens in each request.")
    concurrency: int = option(
        256, integer(1, 1 << 24), "Requests or sessions in flight, over all replicas."
    )
    turns: tuple[int, int] | None = option(
        None, LENGTHS, "Plan for sessions of this many turns. --input-len is then each turn's."
    )
    think_time: tuple[float, float] | None = option(
        None, SECONDS, "Seconds from an answer to the next turn; 0 if unset."
    )

    def __post_init__(self) -> None:
        validate(self)
        if self.think_time and not self.turns:
            raise InputError("--think-time needs --turns.")

    @property
    def longest_len(self) -> int:
        return max(self.turns or (1,)) * (self.input_len + self.output_len)

    @property
    def history_len(self) -> int:
        """The tokens of earlier turns in the mean request. Longer sessions make more requests."""
        low, high = self.turns or (1, 1)
        mean = (low + high) / 2
        variance = ((high - low + 1) ** 2 - 1) / 12
        return round((mean + variance / mean - 1) / 2 * (self.input_len + self.output_len))

    @property
    def idle_seconds(self) -> float:
        """The think time before the mean request. A first turn has none."""
        return sum(self.think_time or ()) / 2 * (1 - 2 / sum(self.turns or (1, 1)))
