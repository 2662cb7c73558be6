"""vLLM: its offline engine, a step at a time."""

from __future__ import annotations

import time
from typing import Any

from minivllm_bench.driver.loop import Job, Update
from minivllm_bench.peers.base import Peer, Setting


class Vllm(Peer):
    has_prefix_cache = True

    def prepare(self) -> tuple[str, dict[str, list[Any]]]:
        import vllm

        # Its own defaults are tuned for each platform, and it takes minutes to start.
        return vllm.__version__, {"weights": [self.terms.dtype]}

    def load(self, setting: Setting) -> None:
        from vllm import EngineArgs, LLMEngine

        terms = self.terms
        arguments = EngineArgs(
            model=terms.folder,
            dtype=setting["weights"],
            load_format="dummy" if terms.dummy else "auto",
            skip_tokenizer_init=True,
            max_model_len=terms.max_len,
            max_num_seqs=terms.max_num_seqs,
            enable_prefix_caching=terms.prefix_caching,
            gpu_memory_utilization=terms.gpu_memory_utilization,
            disable_log_stats=True,
        )
        self._engine = LLMEngine.from_engine_args(arguments)
        self._runs = 0

    def reset(self) -> None:
        self._engine.reset_prefix_cache()
        self._runs += 1

    def submit(self, index: int, job: Job) -> None:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        params = SamplingParams(
            temperature=0,
            max_tokens=job.output_len,
            ignore_eos=True,
            detokenize=False,
            output_kind=RequestOutputKind.DELTA,
        )
        self._engine.add_request(f"{self._runs}:{index}", {"prompt_token_ids": job.prompt}, params)

    def step(self) -> list[Update]:
        outputs, now = self._engine.step(), time.perf_counter()
        return [
            Update(
                int(output.request_id.partition(":")[2]),
                now,
                list(output.outputs[0].token_ids),
                output.finished,
                cached_tokens=output.num_cached_tokens or 0,
            )
            for output in outputs
        ]
