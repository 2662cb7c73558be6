"""vLLM: its offline engine, a step at a time."""

from __future__ import annotations

import ctypes.util
import os
import sys
import time
from pathlib import Path
from typing import Any

from minivllm_bench.driver.jobs import Job
from minivllm_bench.driver.loop import Update
from minivllm_bench.peers import processor
from minivllm_bench.peers.base import Peer, Settings

_CPU_BLOCK_SIZE = 128  # vLLM's default.

# vLLM has no switch. Each of its processes asks torch which build of its kernels to load.
if processor.held_to_avx2():
    processor.hide_features_after_avx2()


def _advised_libraries() -> str:
    """TCMalloc and Intel's OpenMP, which vLLM's manual says to preload, if they are installed."""
    libraries = [
        ctypes.util.find_library("tcmalloc_minimal"),
        *Path(sys.prefix).glob("lib/libiomp5.so"),
    ]
    return ":".join(str(library) for library in libraries if library)


class Vllm(Peer):
    has_prefix_cache = True
    _engine: Any = None

    def prepare(self) -> tuple[str, dict[str, list[Any]]]:
        import vllm
        from vllm.platforms import current_platform

        config = self.config
        if current_platform.is_cpu() != (config.device == "cpu"):
            raise RuntimeError(
                f"This build does not run on {config.device}. Install one that does."
            )
        # vLLM's other defaults are tuned for each platform, and it takes minutes to start.
        if config.device != "cpu":
            return vllm.__version__, {"weights": [config.dtype]}
        choices = {"weights": processor.torch_dtypes()}
        if sys.platform == "linux":
            # Left to itself, vLLM takes every core but one, whatever OMP_NUM_THREADS says.
            cpus = ",".join(map(str, processor.choose_cpus(config.threads)))
            choices["CPUs"] = [os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", cpus)]
            if preload := os.environ.setdefault("LD_PRELOAD", _advised_libraries()):
                choices["preloaded"] = [" and ".join(map(os.path.basename, preload.split(":")))]
        else:
            os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")
        return vllm.__version__, choices

    def load(self, settings: Settings) -> None:
        from vllm import EngineArgs, LLMEngine

        self.close()
        config = self.config
        arguments = EngineArgs(
            model=config.folder,
            dtype=settings["weights"],
            load_format="dummy" if config.dummy else "auto",
            skip_tokenizer_init=True,
            max_model_len=config.max_len,
            max_num_seqs=config.max_num_seqs,
            enable_prefix_caching=config.prefix_caching,
            gpu_memory_utilization=config.gpu_memory_utilization,
            disable_log_stats=True,
        )
        if config.device == "cpu":  # Its pool would otherwise fill most of the machine's memory.
            arguments.kv_cache_memory_bytes = self._kv_bytes(arguments.create_model_config())
        self._engine = LLMEngine.from_engine_args(arguments)
        self._run_id = 0

    def _kv_bytes(self, model: Any) -> int:
        """Each request may leave a block part empty, and vLLM keeps one block unused."""
        tokens = self.config.kv_tokens + (self.config.max_num_seqs + 2) * _CPU_BLOCK_SIZE
        heads = model.get_total_num_hidden_layers() * model.get_total_num_kv_heads()
        return tokens * 2 * heads * model.get_head_size() * model.dtype.itemsize

    def close(self) -> None:
        if self._engine:
            self._engine.engine_core.shutdown()  # This removes its files of shared memory.
            self._engine = None

    def reset(self) -> None:
        self._engine.reset_prefix_cache()
        self._run_id += 1

    def submit(self, index: int, job: Job) -> None:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        params = SamplingParams(
            temperature=0,
            max_tokens=job.output_len,
            ignore_eos=True,
            detokenize=False,
            output_kind=RequestOutputKind.DELTA,
        )
        request_id = f"{self._run_id}:{index}"
        self._engine.add_request(request_id, {"prompt_token_ids": job.prompt}, params)

    def step(self) -> list[Update]:
        outputs = self._engine.step()
        now = time.perf_counter()
        return [
            Update(
                job=int(output.request_id.partition(":")[2]),
                time=now,
                tokens=list(output.outputs[0].token_ids),
                finished=output.finished,
                cached_tokens=output.num_cached_tokens or 0,
            )
            for output in outputs
        ]
