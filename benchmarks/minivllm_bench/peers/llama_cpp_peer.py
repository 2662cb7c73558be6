"""llama.cpp, through its C interface, batched continuously as its own server does."""

from __future__ import annotations

import re
import time
from collections import deque
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from minivllm_bench.driver.jobs import Job
from minivllm_bench.driver.loop import Update
from minivllm_bench.peers.base import Peer, Settings
from minivllm_bench.peers.processor import held_to_avx2, is_after_avx2

_STEP_TOKENS = 2048  # llama.cpp's default n_batch. It computes them 512 at a time.


@dataclass
class _Slot:
    job: int
    pending: list[int]  # Tokens that the model has not seen yet.
    num_remaining: int
    position: int = 0


def _check_built_for_avx2(system_info: str) -> None:
    """llama.cpp has no switch: its instructions are chosen when it is built."""
    if later := list(filter(is_after_avx2, re.findall(r"(\w+) = 1", system_info))):
        raise RuntimeError(
            f"This build uses {later[0]}, and MINIVLLM_CPU_ISA is avx2. "
            'Reinstall it with CMAKE_ARGS="-DGGML_NATIVE=OFF".'
        )


class LlamaCpp(Peer):
    _context: Any = None

    def prepare(self) -> tuple[str, dict[str, list[Any]]]:
        import llama_cpp

        self._api: Any = llama_cpp
        llama_cpp.llama_backend_init()
        if self.config.device != "cpu" and not llama_cpp.llama_supports_gpu_offload():
            raise RuntimeError("This build has no GPU support. Rebuild it, or use --device cpu.")
        if self.config.device == "cpu" and held_to_avx2():
            _check_built_for_avx2(llama_cpp.llama_print_system_info().decode())
        self._num_slots = min(self.config.max_num_seqs, llama_cpp.llama_max_parallel_sequences())
        self._batch = llama_cpp.llama_batch_init(_STEP_TOKENS, 0, 1)
        model = Path(self.config.folder)
        self._files = {path.stem: path for path in model.glob("*.gguf")} or {model.stem: model}
        return f"llama-cpp-python {llama_cpp.__version__}", {
            "weights": sorted(self._files),
            "flash attention": ["on", "off"],
            "KV": ["per sequence", "unified"] if self._num_slots > 1 else ["per sequence"],
        }

    def load(self, settings: Settings) -> None:
        api = self._api
        config = self.config
        if self._context:
            api.llama_free(self._context)
            api.llama_model_free(self._model)
        options = api.llama_model_default_params()
        options.n_gpu_layers = 0 if config.device == "cpu" else 999
        path = self._files[settings["weights"]]
        self._model: Any = api.llama_model_load_from_file(bytes(path), options)
        options = api.llama_context_default_params()
        options.kv_unified = settings["KV"] == "unified"
        options.n_ctx = config.kv_tokens if options.kv_unified else self._num_slots * config.max_len
        options.n_batch = _STEP_TOKENS
        options.n_seq_max = self._num_slots
        options.n_threads = options.n_threads_batch = config.threads
        options.flash_attn_type = int(settings["flash attention"] == "on")
        self._context = api.llama_init_from_model(self._model, options) if self._model else None
        if not self._context:
            raise RuntimeError("The model did not load. MINIVLLM_LOG_LEVEL=DEBUG shows why.")
        self._memory = api.llama_get_memory(self._context)
        self._step_tokens = api.llama_n_batch(self._context)
        self._vocab_size = api.llama_vocab_n_tokens(api.llama_model_get_vocab(self._model))

    def reset(self) -> None:
        self._api.llama_memory_clear(self._memory, False)
        self._waiting: deque[tuple[int, Job]] = deque()
        self._slots: dict[int, _Slot] = {}  # By sequence id, oldest first.

    def submit(self, index: int, job: Job) -> None:
        self._waiting.append((index, job))

    def step(self) -> list[Update]:
        import numpy as np

        for seq_id in range(self._num_slots) if self._waiting else ():
            if self._waiting and seq_id not in self._slots:
                index, job = self._waiting.popleft()
                self._slots[seq_id] = _Slot(index, job.prompt, job.output_len)
        logit_rows = self._fill_batch()
        if status := self._api.llama_decode(self._context, self._batch):
            raise RuntimeError(f"llama_decode failed with status {status}.")
        for seq_id, row in logit_rows.items():
            pointer = self._api.llama_get_logits_ith(self._context, row)
            logits = np.ctypeslib.as_array(pointer, (self._vocab_size,))
            self._slots[seq_id].pending = [int(logits.argmax())]

        now = time.perf_counter()
        updates = []
        for seq_id in logit_rows:
            slot = self._slots[seq_id]
            slot.num_remaining -= 1
            updates.append(Update(slot.job, now, slot.pending, finished=slot.num_remaining == 0))
            if slot.num_remaining == 0:
                self._api.llama_memory_seq_rm(self._memory, seq_id, -1, -1)
                del self._slots[seq_id]
        return updates

    def _fill_batch(self) -> dict[int, int]:
        """Returns the row that has logits, for each sequence that is caught up."""
        budget = self._step_tokens
        num_scheduled = {}
        for seq_id, slot in self._slots.items():
            num_scheduled[seq_id] = min(budget, len(slot.pending))
            budget -= num_scheduled[seq_id]
        batch = self._batch
        logit_rows = {}
        row = 0
        for seq_id, count in sorted(num_scheduled.items()):  # Neighbouring ids batch best.
            slot = self._slots[seq_id]
            for token in slot.pending[:count]:
                batch.token[row] = token
                batch.pos[row] = slot.position
                batch.logits[row] = False
                batch.n_seq_id[row] = 1
                batch.seq_id[row][0] = seq_id
                slot.position += 1
                row += 1
            slot.pending = slot.pending[count:]
            if not slot.pending:
                batch.logits[row - 1] = True
                logit_rows[seq_id] = row - 1
        batch.n_tokens = row
        return logit_rows
