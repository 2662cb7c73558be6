"""How far one model's predictions are from a reference's: KL, top-1 agreement and perplexity."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

_CHUNK_ROWS = 16  # The temporaries of this many rows stay in the processor's cache.


@dataclass
class Divergence:
    """Running totals over the tokens added so far."""

    num_tokens: int = 0
    num_top1_agreed: int = 0
    kl: float = 0.0
    squared_error: float = 0.0
    max_error: float = 0.0
    nll: float = 0.0
    reference_nll: float = 0.0

    def add(self, logits: Tensor, reference: Tensor, next_tokens: list[int]) -> None:
        """Row i of both sets of logits predicts next_tokens[i]. Further rows are ignored."""
        for start in range(0, len(next_tokens), _CHUNK_ROWS):
            targets = torch.tensor(next_tokens[start : start + _CHUNK_ROWS], device=logits.device)
            rows = slice(start, start + len(targets))
            actual, expected = logits[rows], reference[rows].to(logits.device)
            logprobs, expected_logprobs = actual.log_softmax(1), expected.log_softmax(1)
            error = actual - expected
            agreed = (actual.argmax(1) == expected.argmax(1)) & error.sum(1).isfinite()
            self.num_tokens += len(targets)
            self.num_top1_agreed += int(agreed.sum())
            self.kl += float((expected_logprobs - logprobs).mul_(expected_logprobs.exp()).sum())
            self.max_error = max(self.max_error, float(error.abs_().max()))
            self.squared_error += float(error.square_().mean(1).sum())
            self.nll -= float(logprobs.gather(1, targets[:, None]).sum())
            self.reference_nll -= float(expected_logprobs.gather(1, targets[:, None]).sum())

    @property
    def mean_kl(self) -> float:
        return math.inf if math.isnan(self.kl) else max(0.0, self.kl / self.num_tokens)

    def summary(self) -> dict[str, Any]:
        """The figures of a record. JSON has no NaN, so a figure that is not finite is None."""
        perplexity, reference = (  # torch overflows to inf, where math.exp would raise.
            float(torch.tensor(nll / self.num_tokens, dtype=torch.float64).exp())
            for nll in (self.nll, self.reference_nll)
        )
        figures = {
            "kl": self.mean_kl,
            "top1_agreement": self.num_top1_agreed / self.num_tokens,
            "rms_logit_error": math.sqrt(self.squared_error / self.num_tokens),
            "max_logit_error": self.max_error if math.isfinite(self.squared_error) else math.nan,
            "perplexity": perplexity,
            "reference_perplexity": reference,
            "perplexity_change": perplexity / reference - 1,
        }
        return {name: value if math.isfinite(value) else None for name, value in figures.items()}
