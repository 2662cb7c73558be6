"""transformers: `generate` on a left-padded batch of whatever is waiting."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from typing import Any

from minivllm_bench.driver.jobs import Job
from minivllm_bench.driver.loop import Update
from minivllm_bench.peers.base import Peer, Settings
from minivllm_bench.peers.processor import torch_dtypes


class Transformers(Peer):
    def prepare(self) -> tuple[str, dict[str, list[Any]]]:
        import torch
        import transformers

        torch.set_num_threads(self.config.threads)
        dtypes = [self.config.dtype]
        if self.config.device == "cpu":  # With no unit for it, bfloat16 may still decode faster.
            dtypes = list(dict.fromkeys([*torch_dtypes(), "bfloat16"]))
        choices: dict[str, list[Any]] = {"weights": dtypes}
        if self.config.max_num_seqs > 128:  # So many padded rows may not fit in memory.
            choices["batch"] = [128, self.config.max_num_seqs]
        return transformers.__version__, choices

    def load(self, settings: Settings) -> None:
        import torch
        from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig

        self._model: Any = None
        self._max_batch_size = settings.get("batch", self.config.max_num_seqs)
        folder = self.config.folder
        options = {"dtype": settings["weights"], "trust_remote_code": False}
        if self.config.dummy:
            model_config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
            with torch.device(self.config.device):
                self._model = AutoModelForCausalLM.from_config(model_config, **options).eval()
        else:
            self._model = AutoModelForCausalLM.from_pretrained(folder, **options)
            self._model.to(self.config.device)
        # The model's own defaults may ask for sampling or penalties, and they name an end token.
        self._model.generation_config = GenerationConfig(do_sample=False, pad_token_id=0)

    def reset(self) -> None:
        self._waiting: list[tuple[int, Job]] = []

    def submit(self, index: int, job: Job) -> None:
        self._waiting.append((index, job))

    def _batch_size(self) -> int:
        """Every row runs to the longest output, which must fit GPT-2's position table."""
        positions = getattr(self._model.config, "n_positions", math.inf)
        prompt_len = output_len = 0
        for size, (_, job) in enumerate(self._waiting[: self._max_batch_size]):
            prompt_len = max(prompt_len, len(job.prompt))
            output_len = max(output_len, job.output_len)
            if prompt_len + output_len > positions:
                return size
        return self._max_batch_size

    def step(self) -> list[Update]:
        import torch

        size = self._batch_size()
        batch = self._waiting[:size]
        del self._waiting[:size]
        prompts = [job.prompt for _, job in batch]
        width = max(map(len, prompts))
        ids = [[0] * (width - len(prompt)) + prompt for prompt in prompts]
        mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]
        tokens_before = self.tokens_done + sum(map(len, prompts))

        def report(num_steps: int) -> None:  # One call runs the whole batch, so report from inside.
            num_output = sum(min(num_steps, job.output_len) for _, job in batch)
            self.report_tokens(tokens_before + num_output)

        streamer = _TimingStreamer(report)
        scheduled = time.perf_counter()
        with torch.inference_mode():
            self._model.generate(
                torch.tensor(ids, device=self.config.device),
                attention_mask=torch.tensor(mask, device=self.config.device),
                max_new_tokens=max(job.output_len for _, job in batch),
                streamer=streamer,
            )
        # A row goes on to the end of the batch, but its request is done at its own length.
        return [
            Update(index, when, [tokens[row]], count == job.output_len, scheduled)
            for count, (when, tokens) in enumerate(streamer.steps, 1)
            for row, (index, job) in enumerate(batch)
            if count <= job.output_len
        ]


class _TimingStreamer:
    """Times each step. `generate` puts the prompts first, and then each step's tokens."""

    def __init__(self, on_step: Callable[[int], None]) -> None:
        self._on_step = on_step
        self.steps: list[tuple[float, list[int]]] = []

    def put(self, tokens: Any) -> None:
        if tokens.ndim == 1:
            self.steps.append((time.perf_counter(), tokens.tolist()))
            self._on_step(len(self.steps))

    def end(self) -> None:
        pass
