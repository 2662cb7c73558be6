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
from minivllm_bench.tune.options import TuneOptions

logger = logging.getLogger("minivllm.tune")

_KERNEL_OPTIONS = ("dtype", "kv_cache_dtype", "arithmetic", "device", "backend", "threads")
_STARTUP_OPTIONS = ("model", "load_format", "gpu_memory_utilization", "enforce_eager")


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
            if block_sizes <= costs.attention.keys() or not options.measure:
                return costs, "cached"
            block_sizes = block_sizes.union(costs.attention)
    if options.measure:
        costs = _calibrate(config, sorted(block_sizes))
        costs.save(path)
        return costs, "measured"
    if options.save_cost_model:
        raise InputError("There is no measured cost model to save. Drop --no-measure.")
    return assumed(config, checkpoint), "assumed"


def _calibrate(config: EngineConfig, block_sizes: list[int]) -> CostModel:
    logger.info("Timing this machine's kernels to fit a cost model. It is cached for later runs.")
    options = {name: getattr(config, name) for name in _STARTUP_OPTIONS + _KERNEL_OPTIONS}
    with (
        WorkerProcess("minivllm", "minivllm_bench.tune.calibration:Calibrator") as worker,
        progress("Fitting the cost model") as report,
    ):
        fields = worker.call("fit", report, options=options, block_sizes=block_sizes)
    return CostModel.from_fields(fields)


def mismatch_warnings(
    costs: CostModel, config: EngineConfig, options: TuneOptions, block_sizes: set[int]
) -> list[str]:
    """The ways in which a cost model was measured on something other than what is being tuned."""
    warnings = []
    if missing := ", ".join(map(str, sorted(block_sizes - costs.attention.keys()))):
        warnings.append(f"The cost model has no block size {missing}, so the nearest is used.")
    if options.cost_model and config.changes().keys() & _KERNEL_OPTIONS:
        warnings.append(
            f"The cost model was measured on the {costs.setting}, "
            "so predictions ignore your device and precision options."
        )
    if options.measure and (costs.hardware or {}).get("cpu") != hardware(None)["cpu"]:
        warnings.append("The cost model is from another machine, but the real runs use this one.")
    return warnings
