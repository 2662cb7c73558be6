"""The devices and the load that `tune parallel` plans for. Each field is a flag."""

from dataclasses import dataclass

from minivllm.utils.options import SIZE, integer, number, option, validate

_RATE = number(0, above=True)


@dataclass(frozen=True, kw_only=True)
class Deployment:
    """The defaults are round figures for a data-centre GPU, with a fast link between cards."""

    devices: int = option(8, integer(1, 4096), "Devices to use.")
    device_memory: int = option(80 * 10**9, SIZE, "Memory of each.")
    tflops: float = option(500.0, _RATE, "What each multiplies, in TFLOP/s.")
    memory_bandwidth: float = option(2500.0, _RATE, "What each reads, in GB/s.")
    link_bandwidth: float = option(200.0, _RATE, "Between two devices, in GB/s.")
    link_latency: float = option(5.0, number(0), "Between two devices, in microseconds.")
    input_len: int = option(512, integer(1, 1 << 24), "Prompt tokens.")
    output_len: int = option(128, integer(1, 1 << 24), "Output tokens.")
    concurrency: int = option(256, integer(1, 1 << 24), "Requests that are open at once.")

    def __post_init__(self) -> None:
        validate(self)
