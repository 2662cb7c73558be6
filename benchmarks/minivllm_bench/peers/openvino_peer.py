"""OpenVINO GenAI: its paged, continuously batched pipeline."""

from __future__ import annotations

import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from minivllm_bench.driver.adapter import RpcHandler
from minivllm_bench.driver.loop import Job, Update
from minivllm_bench.peers.base import Peer, Setting

# OpenVINO reports its use on import, unless this module cannot be found.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]

_BLOCK = 32  # Tokens in one of its KV blocks on a CPU.


class Exporter(RpcHandler):
    def convert(self, folder: str, dummy: bool, dtype: str, bits: int | None, out: str) -> None:
        from optimum.exporters.openvino import main_export
        from optimum.intel import OVConfig
        from transformers import AutoConfig, AutoModelForCausalLM

        with tempfile.TemporaryDirectory(dir=out) as scratch:
            if dummy:
                config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
                AutoModelForCausalLM.from_config(config, dtype=dtype).save_pretrained(scratch)
            # Left unset, it would quantise a large model to 8 bits.
            width = OVConfig(dtype="fp32" if dtype == "float32" else "fp16")
            source = scratch if dummy else folder
            main_export(
                source,
                out,
                "text-generation-with-past",
                ov_config=width,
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

        has_bf16 = "BF16" in openvino.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
        choices: dict[str, list[Any]] = {
            "arithmetic": ["bf16", "f32"] if has_bf16 else ["f32"],
            "step tokens": [512, 2048],
        }
        if self.terms.bits:  # With f32 arithmetic it rounds inputs to int8, in groups of this size.
            choices |= {"weights": [f"int{self.terms.bits}"], "input groups": [32, 64]}
        return openvino_genai.__version__.partition("-")[0], choices

    def load(self, setting: Setting) -> None:
        import openvino_genai

        terms, self._setting = self.terms, setting
        self._pipeline: Any = None
        self._open: dict[int, list[Any]] = {}  # By job: its handle, and the tokens still owed.
        self._submitted = 0
        scheduler = openvino_genai.SchedulerConfig()
        scheduler.max_num_seqs = terms.max_num_seqs
        scheduler.max_num_batched_tokens = max(setting["step tokens"], terms.max_num_seqs)
        scheduler.num_kv_blocks = terms.kv_tokens // _BLOCK + 2 * terms.max_num_seqs
        scheduler.enable_prefix_caching = terms.prefix_caching
        properties = {
            "INFERENCE_NUM_THREADS": terms.threads,
            "INFERENCE_PRECISION_HINT": setting["arithmetic"],
            # Its default is 8 bits, and ours is 16.
            "KV_CACHE_PRECISION": "bf16" if setting["arithmetic"] == "bf16" else "f16",
        }
        if terms.bits:
            properties["DYNAMIC_QUANTIZATION_GROUP_SIZE"] = setting["input groups"]
        self._pipeline = openvino_genai.ContinuousBatchingPipeline(
            terms.folder, scheduler, "CPU", properties
        )

    def reset(self) -> None:
        if self.terms.prefix_caching and self._submitted:  # Only a new pipeline has an empty cache.
            self.load(self._setting)
            self.submit(0, Job([0] * min(_BLOCK - 1, self.terms.max_len - 1), 1))
            while self._open:
                self.step()

    def submit(self, index: int, job: Job) -> None:
        import numpy as np
        import openvino
        import openvino_genai

        config = openvino_genai.GenerationConfig(max_new_tokens=job.output_len, ignore_eos=True)
        ids = openvino.Tensor(np.array([job.prompt], np.int64))
        self._submitted += 1
        self._open[index] = [
            self._pipeline.add_request(self._submitted, ids, config),
            job.output_len,
        ]

    def step(self) -> list[Update]:
        self._pipeline.step()
        now, updates = time.perf_counter(), []
        drained = not self._pipeline.has_non_finished_requests()
        for index, entry in list(self._open.items()):
            tokens = []
            while entry[0].can_read():
                tokens += [token for one in entry[0].read().values() for token in one.generated_ids]
            entry[1] -= len(tokens)
            finished = drained or entry[1] <= 0
            if tokens or finished:
                updates.append(Update(index, now, tokens, finished))
            if finished:
                del self._open[index]
        return updates
