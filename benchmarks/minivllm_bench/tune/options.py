"""How much a tuner simulates and measures. Each field is a flag."""

from dataclasses import dataclass

from minivllm.errors import InputError
from minivllm.utils.options import SWITCH, number, option, text, validate
from minivllm.utils.units import parse_percent
from minivllm_bench.workloads.options import COUNT, MAX_PROMPTS


@dataclass(frozen=True, kw_only=True)
class TuneOptions:
    measure: bool = option(
        True, SWITCH, "Confirm the result on the real engine. --no-measure loads no weights."
    )
    measure_seconds: float | None = option(
        None,
        number(0, 86400, above=True),
        "About how long to measure, starts included. If unset, 20, and only if a gain is likely.",
    )
    check: bool = option(
        False, SWITCH, "Exit 1 if your setting is shown to be worse than the best by --max-regret."
    )
    max_regret: str = option(
        "3%", text("X%"), "The loss against the best setting that is not worth a change."
    )
    sample: int | str | None = option(
        None, COUNT, "Requests to simulate; as many as take a few seconds if unset."
    )
    cost_model: str | None = option(None, text("FILE"), "Predict step times with this cost model.")
    save_cost_model: str | None = option(None, text("FILE"), "Save this machine's cost model here.")
    refit: bool = option(False, SWITCH, "Measure the cost model again, even if one is cached.")

    def __post_init__(self) -> None:
        validate(self)
        parse_percent("--max-regret", self.max_regret)
        if self.refit and (self.cost_model or not self.measure):
            raise InputError("--refit measures a cost model. Drop --cost-model and --no-measure.")

    @property
    def regret_limit(self) -> float:
        return parse_percent("--max-regret", self.max_regret)

    @property
    def sample_size(self) -> int | None:
        return MAX_PROMPTS if isinstance(self.sample, str) else self.sample  # The word is "all".
