"""What quantising some of a model costs, measured with the kernels that will run it."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import torch

from minivllm.errors import InputError
from minivllm.loader.loader import Loader
from minivllm.model.decoder import Decoder
from minivllm.model.layer import Layer
from minivllm.quantize.calibration import SEQ_LEN, Activations
from minivllm.quantize.divergence import Divergence
from minivllm.quantize.patches import Patch, PatchedWeights
from minivllm.utils.progress import progress, silent


class Evaluator:
    """Holds the original model, and compares it with any patch of itself."""

    def __init__(
        self, loader: Loader, cache_dtype: torch.dtype, sequences: list[list[int]]
    ) -> None:
        self._loader = loader
        self._sequences = sequences
        self._original = loader.load(SEQ_LEN, silent)
        self._cache_dtype = cache_dtype
        outputs = (state.after(*self._original.layers) for state in self._embed(self._original))
        self._reference_logits = [self._original.logits(output.hidden) for output in outputs]

    def patched(self, patch: Patch) -> Divergence:
        decoder = self._patched_loader(patch).load(SEQ_LEN, silent)
        return self._compare(self._embed(decoder), decoder.layers)

    def sensitivities(
        self, patches: Iterable[tuple[int | None, Patch]], num_sequences: int = 1
    ) -> Iterator[float]:
        """The KL on the first sequences with each patch alone.

        A patch comes with the layer that it changes, in rising order, or with None for the
        embedding and the head. The layers before it are run only once.
        """
        layers = self._original.layers
        states, num_done = self._embed(self._original)[:num_sequences], 0
        for index, patch in patches:
            loader = self._patched_loader(patch)
            if index is None:
                starts = self._embed(loader.without_layers())[:num_sequences]
                kl = self._compare(starts, layers).mean_kl
            else:
                for layer in layers[num_done:index]:
                    states, num_done = [state.after(layer) for state in states], index
                changed = loader.layers([index], SEQ_LEN)
                kl = self._compare(states, [*changed, *layers[index + 1 :]]).mean_kl
            if not math.isfinite(kl):
                raise InputError("The model's logits are not finite. Run `minivllm verify` on it.")
            yield kl

    def _embed(self, decoder: Decoder) -> list[Activations]:
        return [Activations.embed(decoder, tokens, self._cache_dtype) for tokens in self._sequences]

    def _patched_loader(self, patch: Patch) -> Loader:
        return replace(self._loader, weights=PatchedWeights(self._loader.weights, patch))

    def _compare(self, states: list[Activations], remaining_layers: list[Layer]) -> Divergence:
        divergence = Divergence()
        for index, state in enumerate(states):
            logits = state.decoder.logits(state.after(*remaining_layers).hidden)
            divergence.add(logits, self._reference_logits[index], self._sequences[index][1:])
        return divergence

    def first_within(self, max_kl: float, count: int, patch: Callable[[int], Patch]) -> int:
        """Bisects `count` ever more accurate patches for the first within `max_kl`, or the last."""
        too_coarse, enough = -1, count - 1
        with progress("Finding the smallest checkpoint within --max-kl", unit="trials") as report:
            while enough - too_coarse > 1:
                report(
                    count.bit_length() - (enough - too_coarse - 1).bit_length(), count.bit_length()
                )
                index = 0 if too_coarse < 0 else (too_coarse + enough) // 2  # The first often is.
                if self.patched(patch(index)).mean_kl <= max_kl:
                    enough = index
                else:
                    too_coarse = index
        return enough
