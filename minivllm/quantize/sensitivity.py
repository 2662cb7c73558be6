"""What quantising each layer costs, measured with the kernels that will run it."""

from collections.abc import Collection
from dataclasses import replace

import torch

from minivllm.loader.loader import Loader
from minivllm.model.decoder import Layer
from minivllm.quantize.calibration import SEQ_LEN, Activations, shared_cache
from minivllm.quantize.divergence import Divergence
from minivllm.quantize.patches import Patch, PatchedWeights
from minivllm.utils.progress import ProgressCallback, silent


class Evaluator:
    """Holds each layer both original and quantised, and compares any mix with the original."""

    def __init__(
        self,
        loader: Loader,
        cache_dtype: torch.dtype,
        sequences: list[list[int]],
        patches: list[Patch],
    ) -> None:
        self._sequences = sequences
        self._decoder = loader.load(SEQ_LEN, silent)
        self._original = self._decoder.layers
        self._quantised = []
        for index, patch in enumerate(patches):
            patched = replace(loader, weights=PatchedWeights(loader.weights, patch))
            self._quantised.append(patched.layer(index, self._original[index].qkv.rope))
        cache = shared_cache(loader.ops, loader.spec, cache_dtype)
        self._embedded = [Activations.embed(self._decoder, tokens, cache) for tokens in sequences]
        outputs = (state.after(*self._original) for state in self._embedded)
        self._reference_logits = [self._decoder.logits(output.hidden) for output in outputs]

    def divergence(self, unquantised: Collection[int]) -> Divergence:
        layers = list(self._quantised)
        for index in unquantised:
            layers[index] = self._original[index]
        return self._compare(self._embedded, layers)

    def sensitivities(self, report: ProgressCallback) -> list[float]:
        """For each layer, the KL on the first sequence with only that layer quantised."""
        state = self._embedded[0]
        kls = []
        for index, quantised in enumerate(self._quantised):
            kls.append(self._compare([state], [quantised, *self._original[index + 1 :]]).mean_kl)
            state = state.after(self._original[index])
            report(index + 1, len(self._original))
        return kls

    def _compare(self, states: list[Activations], remaining_layers: list[Layer]) -> Divergence:
        divergence = Divergence()
        for index, state in enumerate(states):
            logits = self._decoder.logits(state.after(*remaining_layers).hidden)
            divergence.add(logits, self._reference_logits[index], self._sequences[index][1:])
        return divergence

    def choose_unquantised(
        self, kls: list[float], max_kl: float | None, report: ProgressCallback
    ) -> list[int]:
        """Bisects for the fewest of the most sensitive layers that bring the KL within `max_kl`."""
        if max_kl is None:
            return []
        worst_first = sorted(range(len(kls)), key=lambda index: -kls[index])
        too_few, enough = -1, len(kls)
        while enough - too_few > 1:
            report(len(kls) - (enough - too_few - 1), len(kls))
            count = 0 if too_few < 0 else (too_few + enough) // 2  # Often none are needed.
            if self.divergence(worst_first[:count]).mean_kl <= max_kl:
                enough = count
            else:
                too_few = count
        return sorted(worst_first[:enough])
