"""Finds the cost model to predict with: a given one, a cached one, a new one or an assumed one."""

import logging
from contextlib import suppress
from pathlib import Path

from minivllm.config.engine_config import EngineConfig
from minivllm.errors import InputError
from minivllm.loader.checkpoint import Checkpoint
from minivllm.records.environment import hardware
from minivllm.utils.progress import progress
from minivllm_bench.harness.worker_process import WorkerProcess
from minivllm_bench.tune.cost_model import CostModel, assumed, cache_path, shape_of
from minivllm_bench.tune.engine_options import as_flags, calibrated_options
from minivllm_bench.tune.options import TuneOptions

logger = logging.getLogger("minivllm.tune")

# These change nothing that is timed, or else the simulator applies them to any cost model.
_PORTABLE_OPTIONS = {"revision", "load_format", "sliding_window"}


def find_cost_model(
    config: EngineConfig, checkpoint: Checkpoint, options: TuneOptions, block_sizes: set[int]
) -> tuple[CostModel, str]:
    """Also returns where the cost model came from."""
    if options.cost_model:
        costs = CostModel.load(Path(options.cost_model))
        if costs.shape != shape_of(checkpoint.spec):
            raise InputError(f"The cost model is for {costs.model_id}. Give that as --model.")
        return costs, options.cost_model
    path = cache_path(config, checkpoint)
    if not options.refit:
        with suppress(InputError):  # A missing or damaged file is a cache miss.
            costs = CostModel.load(path)
            if costs.options == calibrated_options(config):  # Release 1 dropped some options.
                if block_sizes <= costs.attention.keys() or not options.measure:
                    return costs, "cached"
                block_sizes = block_sizes.union(costs.attention)
    if options.measure:
        costs = _calibrate(config, sorted(block_sizes))
        try:
            costs.save(path)
        except InputError as error:
            logger.warning("The cost model is not cached. %s", error)
        return costs, "measured"
    if options.save_cost_model:
        raise InputError("There is no measured cost model to save. Drop --no-measure.")
    return assumed(config, checkpoint), "assumed"


def _calibrate(config: EngineConfig, block_sizes: list[int]) -> CostModel:
    logger.info("Timing this machine's kernels to fit a cost model. It is cached for later runs.")
    options = {"model": config.model, **calibrated_options(config)}
    with (
        WorkerProcess("minivllm", "minivllm_bench.tune.calibration:Calibrator") as worker,
        progress("Fitting the cost model", unit="%") as report,
    ):
        fields = worker.call("fit", report, options=options, block_sizes=block_sizes)
    return CostModel.from_fields(fields)


def cost_model_warnings(
    costs: CostModel, config: EngineConfig, options: TuneOptions, block_sizes: set[int]
) -> list[str]:
    """Any noise in its measurement, and the ways in which it is not for what is being tuned."""
    warnings = [f"While the cost model was measured: {line}" for line in costs.warnings]
    if warnings:
        remedy = "Save it again with --refit" if options.cost_model else "Add --refit"
        warnings.append(f"That noise is in every prediction. {remedy}, on a quiet machine.")
    if missing := ", ".join(map(str, sorted(block_sizes - costs.attention.keys()))):
        warnings.append(f"The cost model has no block size {missing}, so the nearest is used.")
    if ignored := as_flags(_ignored_options(costs, config)):
        if costs.hardware is None:
            cause = "is assumed for a small CPU"
        elif costs.options is None:
            cause = f"does not say which options the {costs.setting} had"
        else:
            cause = f"was measured with other options, on the {costs.setting}"
        remedy = "Drop --cost-model" if options.cost_model else "Drop --no-measure"
        warnings.append(f"The cost model {cause}. Step times may not follow {ignored}. {remedy}.")
    if options.measure and (costs.hardware or {}).get("cpu") != hardware(None)["cpu"]:
        warnings.append("The cost model is from another machine, but the real runs use this one.")
    return warnings


def _ignored_options(costs: CostModel, config: EngineConfig) -> list[str]:
    wanted, measured = calibrated_options(config), costs.options or {}
    names = (wanted.keys() | measured.keys()) - _PORTABLE_OPTIONS
    return sorted(name for name in names if wanted.get(name) != measured.get(name))
