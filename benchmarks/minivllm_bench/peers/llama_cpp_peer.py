"""llama.cpp, through its C interface, batched continuously as its own server does."""

from __future__ import annotations

import time
from collections import deque
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from minivllm_bench.driver.loop import Job, Update
from minivllm_bench.peers.base import Peer, Setting

_STEP_TOKENS = 2048  # Its default. It computes them 512 at a time.


@dataclass
class _Slot:
    job: int
    pending: list[int]  # Tokens that it has not seen yet.
    owed: int
    position: int = 0


class LlamaCpp(Peer):
    _context: Any = None

    def prepare(self) -> tuple[str, dict[str, list[Any]]]:
        import llama_cpp

        self._api: Any = llama_cpp
        llama_cpp.llama_backend_init()
        if self.terms.device != "cpu" and not llama_cpp.llama_supports_gpu_offload():
            raise RuntimeError("This build has no GPU support. Rebuild it, or use --device cpu.")
        self._seats = min(self.terms.max_num_seqs, llama_cpp.llama_max_parallel_sequences())
        self._batch = llama_cpp.llama_batch_init(_STEP_TOKENS, 0, 1)
        return f"llama-cpp-python {llama_cpp.__version__}", {
            "weights": sorted(path.stem for path in Path(self.terms.folder).glob("*.gguf")),
            "flash attention": ["on", "off"],
            "KV": ["per sequence", "unified"] if self._seats > 1 else ["per sequence"],
        }

    def load(self, setting: Setting) -> None:
        api, terms = self._api, self.terms
        if self._context:
            api.llama_free(self._context)
            api.llama_model_free(self._model)
        options = api.llama_model_default_params()
        options.n_gpu_layers = 0 if terms.device == "cpu" else 999
        path = Path(terms.folder, f"{setting['weights']}.gguf")
        self._model: Any = api.llama_model_load_from_file(bytes(path), options)
        options = api.llama_context_default_params()
        options.kv_unified = setting["KV"] == "unified"
        options.n_ctx = terms.kv_tokens if options.kv_unified else self._seats * terms.max_len
        options.n_batch, options.n_seq_max = _STEP_TOKENS, self._seats
        options.n_threads = options.n_threads_batch = terms.threads
        options.flash_attn_type = int(setting["flash attention"] == "on")
        self._context = self._model and api.llama_init_from_model(self._model, options)
        if not self._context:
            raise RuntimeError("It could not load the model. MINIVLLM_LOG_LEVEL=DEBUG shows why.")
        self._step_tokens = api.llama_n_batch(self._context)
        self._vocab_size = api.llama_vocab_n_tokens(api.llama_model_get_vocab(self._model))

    def reset(self) -> None:
        self._api.llama_memory_clear(self._api.llama_get_memory(self._context), False)
        self._waiting: deque[tuple[int, Job]] = deque()
        self._slots: dict[int, _Slot] = {}  # By sequence id, oldest first.

    def submit(self, index: int, job: Job) -> None:
        self._waiting.append((index, job))

    def step(self) -> list[Update]:
        import numpy as np

        for seat in range(self._seats) if self._waiting else ():
            if self._waiting and seat not in self._slots:
                index, job = self._waiting.popleft()
                self._slots[seat] = _Slot(index, job.prompt, job.output_len)
        rows = self._fill_batch()
        if status := self._api.llama_decode(self._context, self._batch):
            raise RuntimeError(f"llama_decode failed with status {status}.")
        for seat, row in rows.items():
            logits = self._api.llama_get_logits_ith(self._context, row)
            self._slots[seat].pending = [
                int(np.ctypeslib.as_array(logits, (self._vocab_size,)).argmax())
            ]

        now, updates = time.perf_counter(), []
        for seat in rows:
            slot = self._slots[seat]
            slot.owed -= 1
            updates.append(Update(slot.job, now, slot.pending, slot.owed == 0))
            if slot.owed == 0:
                self._api.llama_memory_seq_rm(
                    self._api.llama_get_memory(self._context), seat, -1, -1
                )
                del self._slots[seat]
        return updates

    def _fill_batch(self) -> dict[int, int]:
        """Returns the row that has logits, for each sequence that is caught up."""
        shares, room = {}, self._step_tokens
        for seat, slot in self._slots.items():
            shares[seat] = min(room, len(slot.pending))
            room -= shares[seat]
        batch, row, rows = self._batch, 0, {}
        for seat in sorted(shares):  # It batches neighbouring sequence ids best.
            slot = self._slots[seat]
            for token in slot.pending[: shares[seat]]:
                batch.token[row], batch.pos[row], batch.logits[row] = token, slot.position, False
                batch.n_seq_id[row], batch.seq_id[row][0] = 1, seat
                slot.position, row = slot.position + 1, row + 1
            slot.pending = slot.pending[shares[seat] :]
            if not slot.pending:
                batch.logits[row - 1], rows[seat] = True, row - 1
        batch.n_tokens = row
        return rows
