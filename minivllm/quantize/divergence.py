"""How far one model's predictions are from another's."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

_ROWS_AT_ONCE = 16  # Their temporaries stay in the processor's cache.


@dataclass
class Divergence:
    rows: int = 0
    kl: float = 0.0
    agreed: int = 0
    squared_error: float = 0.0
    largest_error: float = 0.0
    surprise: float = 0.0
    reference_surprise: float = 0.0

    def add(self, logits: Tensor, reference: Tensor, following: list[int]) -> None:
        """Rows of logits, and the token that follows each in the text."""
        for start in range(0, len(following), _ROWS_AT_ONCE):
            targets = torch.tensor(following[start : start + _ROWS_AT_ONCE], device=logits.device)
            rows = slice(start, start + len(targets))
            ours, due = logits[rows], reference[rows].to(logits.device)
            error, logprobs, due_logprobs = ours - due, ours.log_softmax(1), due.log_softmax(1)
            self.rows += len(targets)
            self.kl += float((due_logprobs - logprobs).mul_(due_logprobs.exp()).sum())
            self.agreed += int(((ours.argmax(1) == due.argmax(1)) & error.sum(1).isfinite()).sum())
            self.largest_error = max(self.largest_error, float(error.abs_().max()))
            self.squared_error += float(error.square_().mean(1).sum())
            self.surprise -= float(logprobs.gather(1, targets[:, None]).sum())
            self.reference_surprise -= float(due_logprobs.gather(1, targets[:, None]).sum())

    @property
    def mean_kl(self) -> float:
        return math.inf if math.isnan(self.kl) else max(0.0, self.kl / self.rows)

    def summary(self) -> dict[str, Any]:
        """A figure that is not finite is None."""
        perplexity, reference = (
            float(torch.tensor(total / self.rows, dtype=torch.float64).exp())
            for total in (self.surprise, self.reference_surprise)
        )
        figures = {
            "kl": self.mean_kl,
            "top1_agreement": self.agreed / self.rows,
            "rms_logit_error": math.sqrt(self.squared_error / self.rows),
            "max_logit_error": self.largest_error + 0 * self.squared_error,
            "perplexity": perplexity,
            "reference_perplexity": reference,
            "perplexity_change": perplexity / reference - 1,
        }
        return {name: value if math.isfinite(value) else None for name, value in figures.items()}
