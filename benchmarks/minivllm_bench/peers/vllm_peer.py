"""vLLM: its offline engine, a step at a time."""

from __future__ import annotations

import time
from typing import Any

from minivllm_bench.driver.loop import Job, Update
from minivllm_bench.peers.base import Peer, Settings


class Vllm(Peer):
    has_prefix_cache = True

    def prepare(self) -> tuple[str, dict[str, list[Any]]]:
        import vllm

        # vLLM's defaults are tuned for each platform, and it takes minutes to start.
        return vllm.__version__, {"weights": [self.config.dtype]}

    def load(self, settings: Settings) -> None:
        from vllm import EngineArgs, LLMEngine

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
        self._engine = LLMEngine.from_engine_args(arguments)
        self._run_id = 0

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
