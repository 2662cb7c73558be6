"""The devices and the load that `tune parallel` plans for. Each field is a flag."""

from dataclasses import dataclass

from minivllm.utils.options import SIZE, integer, number, option, validate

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
    concurrency: int = option(256, integer(1, 1 << 24), "Requests in flight, over all replicas.")

    def __post_init__(self) -> None:
        validate(self)
