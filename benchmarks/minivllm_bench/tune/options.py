"""How much a tuner simulates and measures. Each field is a flag."""

from dataclasses import dataclass

from minivllm.errors import InputError
from minivllm.utils.options import SWITCH, number, option, text, validate
from minivllm_bench.workloads.options import COUNT, MAX_PROMPTS


@dataclass(frozen=True, kw_only=True)
class TuneOptions:
    measure: bool = option(
        True, SWITCH, "Confirm the result on the real engine. --no-measure loads no weights."
    )
    measure_seconds: float = option(
        45.0, number(0, 86400, above=True), "About how long the real engine runs in all."
    )
    sample: int | str | None = option(
        None, COUNT, "Requests to simulate; as many as take a few seconds if unset."
    )
    cost_model: str | None = option(None, text("FILE"), "Predict step times with this cost model.")
    save_cost_model: str | None = option(None, text("FILE"), "Save this machine's cost model here.")
    refit: bool = option(False, SWITCH, "Measure the cost model again, even if one is cached.")

    def __post_init__(self) -> None:
        validate(self)
        if self.refit and (self.cost_model or not self.measure):
            raise InputError("--refit measures a cost model. Drop --cost-model and --no-measure.")

    @property
    def sample_size(self) -> int | None:
        return MAX_PROMPTS if isinstance(self.sample, str) else self.sample  # The word is "all".
