"""transformers: `generate` on a left-padded batch of whatever is waiting."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from typing import Any

from minivllm_bench.driver.loop import Job, Update
from minivllm_bench.peers.base import Peer, Setting


class Transformers(Peer):
    def prepare(self) -> tuple[str, dict[str, list[Any]]]:
        import torch
        import transformers

        torch.set_num_threads(self.terms.threads)
        # Whether 16 bits are faster than 32 depends on the processor. On a GPU they always are.
        widths = ["float32", "bfloat16"] if self.terms.device == "cpu" else [self.terms.dtype]
        choices: dict[str, list[Any]] = {"weights": widths}
        if (seats := self.terms.max_num_seqs) > 128:  # So many padded rows may not fit in memory.
            choices["batch"] = [128, seats]
        return transformers.__version__, choices

    def load(self, setting: Setting) -> None:
        import torch
        from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig

        self._model: Any = None
        self._seats = setting.get("batch", self.terms.max_num_seqs)
        folder, options = (
            self.terms.folder,
            {"dtype": setting["weights"], "trust_remote_code": False},
        )
        if self.terms.dummy:
            config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
            with torch.device(self.terms.device):
                self._model = AutoModelForCausalLM.from_config(config, **options).eval()
        else:
            self._model = AutoModelForCausalLM.from_pretrained(folder, **options).to(
                self.terms.device
            )
        # The model's own defaults may ask for sampling or penalties, and they name an end token.
        self._model.generation_config = GenerationConfig(do_sample=False, pad_token_id=0)

    def reset(self) -> None:
        self._waiting: list[tuple[int, Job]] = []

    def submit(self, index: int, job: Job) -> None:
        self._waiting.append((index, job))

    def _batch_size(self) -> int:
        """Every row runs to the longest output, which must not pass a table of positions."""
        positions = getattr(self._model.config, "n_positions", math.inf)
        prompt = output = 0
        for count, (_, job) in enumerate(self._waiting[: self._seats]):
            prompt, output = max(prompt, len(job.prompt)), max(output, job.output_len)
            if prompt + output > positions:
                return count
        return self._seats

    def step(self) -> list[Update]:
        import torch

        size = self._batch_size()
        batch, self._waiting = self._waiting[:size], self._waiting[size:]
        prompts = [job.prompt for _, job in batch]
        width = max(map(len, prompts))
        ids = [[0] * (width - len(prompt)) + prompt for prompt in prompts]
        mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]
        # One call does the whole batch, so progress is reported from inside it.
        before = self.tokens_done + sum(map(len, prompts))
        stamps = _Stamps(
            lambda steps: self.report_tokens(
                before + sum(min(steps, job.output_len) for _, job in batch)
            )
        )
        scheduled = time.perf_counter()
        with torch.inference_mode():
            self._model.generate(
                torch.tensor(ids, device=self.terms.device),
                attention_mask=torch.tensor(mask, device=self.terms.device),
                max_new_tokens=max(job.output_len for _, job in batch),
                streamer=stamps,
            )
        # A row goes on to the end of the batch, but its request is done at its own length.
        return [
            Update(index, when, [tokens[row]], count == job.output_len, scheduled)
            for count, (when, tokens) in enumerate(stamps.steps, 1)
            for row, (index, job) in enumerate(batch)
            if count <= job.output_len
        ]


class _Stamps:
    """A streamer. It is handed the prompts, and then each step's tokens."""

    def __init__(self, on_step: Callable[[int], None]) -> None:
        self._on_step = on_step
        self.steps: list[tuple[float, list[int]]] = []

    def put(self, tokens: Any) -> None:
        if tokens.ndim == 1:
            self.steps.append((time.perf_counter(), tokens.tolist()))
            self._on_step(len(self.steps))

    def end(self) -> None:
        pass
