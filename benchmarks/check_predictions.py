"""Compares the tuners' predictions with `bench`, on workloads that the cost model has not seen.

python benchmarks/check_predictions.py [NAME ...]
"""

import argparse
from pathlib import Path
from statistics import median
from typing import Any

from minivllm.config.engine_config import EngineConfig
from minivllm_bench.harness import session
from minivllm_bench.tune.built_in import chat
from minivllm_bench.tune.dataset import load_dataset
from minivllm_bench.tune.options import TuneOptions
from minivllm_bench.tune.tuner import Tuner
from minivllm_bench.workloads.options import WorkloadOptions

METRICS = ("output_throughput", "median_ttft_ms", "median_tpot_ms")
GEMMA = {"model": str(Path(__file__).parent / "shapes/gemma3-small"), "load_format": "dummy"}
CROWD = {"num_prompts": 12, "input_len": "64:192", "output_len": "64:128"}

# Each has its workload's options and its engine's.
WORKLOADS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "one stream": ({"num_prompts": 1, "input_len": "300", "output_len": "200"}, {}),
    "mixed lengths": ({"num_prompts": 12, "input_len": "32:400", "output_len": "16:96"}, {}),
    "many short": ({"num_prompts": 48, "input_len": "8:40", "output_len": "24:48"}, {}),
    "long prompt": ({"num_prompts": 1, "input_len": "3000", "output_len": "48"}, {}),
    "arrivals": (
        {"num_prompts": 13, "input_len": "64:256", "output_len": "24:64", "request_rate": 2},
        {},
    ),
    "full pool": (CROWD, {"num_kv_blocks": 80}),
    "swap": (CROWD, {"num_kv_blocks": 80, "swap_space": 0.25}),
    "sessions": (
        {"num_prompts": 4, "input_len": "48:96", "output_len": "24:48", "turns": "4"}
        | {"think_time": "0.2", "prefix_len": 32},
        {},
    ),
    "int8": (
        {"num_prompts": 8, "input_len": "128:384", "output_len": "96"},
        {"quantization": "int8"},
    ),
    "windows": ({"num_prompts": 3, "input_len": "900:1400", "output_len": "64"}, GEMMA),
}


def check(name: str, refit: bool, num_repeats: int) -> None:
    workload, engine_options = WORKLOADS[name]
    config = EngineConfig.load(**engine_options)
    dataset = load_dataset(config, WorkloadOptions(**workload), None, chat)
    tuner = Tuner(config, dataset, TuneOptions(refit=refit))
    jobs = dataset.workload.jobs(tuner.spec.vocab_size)
    predicted = tuner.predict({}, jobs)
    prepared = session.PreparedWorkload(dataset.workload, jobs)
    with session.start_engine(config) as engine:
        session.warm_up(engine, prepared)
        [repeats] = session.measure_interleaved([engine], prepared, num_repeats)
    cells = []
    for metric in METRICS:
        measured = median(repeat["metrics"][metric] for repeat in repeats)
        cells.append(f"{measured:,.1f} | {predicted[metric] / measured - 1:+.1%}")
    print(f"| {name} | {' | '.join(cells)} | {predicted['preemptions']} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", default=list(WORKLOADS), metavar="NAME")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    print("| Workload | tok/s | Error | TTFT, ms | Error | TPOT, ms | Error | Preemptions |")
    fitted = set()
    for name in options.names:
        engine_options = WORKLOADS[name][1]
        kernels = engine_options.get("model"), engine_options.get("quantization")
        check(name, kernels not in fitted, options.repeats)
        fitted.add(kernels)


if __name__ == "__main__":
    main()
