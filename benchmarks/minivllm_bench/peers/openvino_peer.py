"""OpenVINO GenAI: its paged, continuously batched pipeline."""

from __future__ import annotations

import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from minivllm_bench.driver.adapter import RpcHandler
from minivllm_bench.driver.jobs import Job
from minivllm_bench.driver.loop import Update
from minivllm_bench.peers.base import Peer, Settings

# OpenVINO reports its use on import, unless this module cannot be found.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]

_BLOCK_SIZE = 32  # OpenVINO's KV block size on a CPU.


class OpenVinoExporter(RpcHandler):
    def convert(self, folder: str, dummy: bool, dtype: str, bits: int | None, out: str) -> None:
        from optimum.exporters.openvino import main_export
        from optimum.intel import OVConfig
        from transformers import AutoConfig, AutoModelForCausalLM

        with tempfile.TemporaryDirectory(dir=out) as scratch:
            if dummy:
                config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
                AutoModelForCausalLM.from_config(config, dtype=dtype).save_pretrained(scratch)
            # Left unset, the export would quantise a large model to 8 bits.
            ov_config = OVConfig(dtype="fp32" if dtype == "float32" else "fp16")
            source = scratch if dummy else folder
            main_export(
                source,
                out,
                "text-generation-with-past",
                ov_config=ov_config,
                library_name="transformers",
            )
        if bits:
            _compress(Path(out, "openvino_model.xml"), bits)


def _compress(path: Path, bits: int) -> None:
    import nncf
    import openvino

    mode = nncf.CompressWeightsMode.INT8_ASYM if bits == 8 else nncf.CompressWeightsMode.INT4_ASYM
    model = openvino.Core().read_model(path, config={"ENABLE_MMAP": False})
    groups = {} if bits == 8 else {"group_size": 64}
    openvino.save_model(nncf.compress_weights(model, mode=mode, **groups), path)


class OpenVino(Peer):
    has_prefix_cache = True

    def prepare(self) -> tuple[str, dict[str, list[Any]]]:
        import openvino
        import openvino_genai

        offered = openvino.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
        types = {"BF16": "bf16", "FP16": "f16", "FP32": "f32"}
        choices: dict[str, list[Any]] = {
            "arithmetic": [types[name] for name in types if name in offered],
            "step tokens": [512, 2048],
        }
        if self.config.bits:  # With f32 arithmetic, inputs are rounded to int8 in groups.
            choices |= {"weights": [f"int{self.config.bits}"], "input groups": [32, 64]}
        return openvino_genai.__version__.partition("-")[0], choices

    def load(self, settings: Settings) -> None:
        import openvino_genai

        config = self.config
        self._settings = settings
        self._pipeline: Any = None
        self._handles: dict[int, Any] = {}  # By job, while it runs.
        self._num_remaining: dict[int, int] = {}  # Output tokens, by job.
        self._num_submitted = 0
        scheduler = openvino_genai.SchedulerConfig()
        scheduler.max_num_seqs = config.max_num_seqs
        scheduler.max_num_batched_tokens = max(settings["step tokens"], config.max_num_seqs)
        scheduler.num_kv_blocks = config.kv_tokens // _BLOCK_SIZE + 2 * config.max_num_seqs
        scheduler.enable_prefix_caching = config.prefix_caching
        properties = {
            "INFERENCE_NUM_THREADS": config.threads,
            "INFERENCE_PRECISION_HINT": settings["arithmetic"],
            # OpenVINO's default is 8 bits, and ours is 16.
            "KV_CACHE_PRECISION": "bf16" if settings["arithmetic"] == "bf16" else "f16",
        }
        if config.bits:
            properties["DYNAMIC_QUANTIZATION_GROUP_SIZE"] = settings["input groups"]
        self._pipeline = openvino_genai.ContinuousBatchingPipeline(
            config.folder, scheduler, "CPU", properties
        )

    def reset(self) -> None:
        # Only a new pipeline has an empty cache. A request shorter than a block warms it up.
        if self.config.prefix_caching and self._num_submitted:
            self.load(self._settings)
            self.submit(0, Job([0] * min(_BLOCK_SIZE - 1, self.config.max_len - 1), 1))
            while self._handles:
                self.step()

    def submit(self, index: int, job: Job) -> None:
        import numpy as np
        import openvino
        import openvino_genai

        config = openvino_genai.GenerationConfig(max_new_tokens=job.output_len, ignore_eos=True)
        ids = openvino.Tensor(np.array([job.prompt], np.int64))
        self._num_submitted += 1
        self._handles[index] = self._pipeline.add_request(self._num_submitted, ids, config)
        self._num_remaining[index] = job.output_len

    def step(self) -> list[Update]:
        self._pipeline.step()
        now = time.perf_counter()
        drained = not self._pipeline.has_non_finished_requests()
        updates = []
        for index, handle in list(self._handles.items()):
            tokens = []
            while handle.can_read():
                for output in handle.read().values():
                    tokens += output.generated_ids
            self._num_remaining[index] -= len(tokens)
            finished = drained or self._num_remaining[index] <= 0
            if tokens or finished:
                updates.append(Update(index, now, tokens, finished))
            if finished:
                del self._handles[index]
        return updates
