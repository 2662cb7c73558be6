"""What quantising each layer costs, measured with the kernels that will run it."""

from collections.abc import Collection
from dataclasses import replace

import torch

from minivllm.loader.loader import Loader
from minivllm.model.decoder import Layer
from minivllm.quantize.calibration import WINDOW, Stream, shared_cache
from minivllm.quantize.changes import Changed, Changes
from minivllm.quantize.divergence import Divergence
from minivllm.utils.progress import Report, silent


class Judge:
    """Holds each layer both ways, and compares any mixture with the original."""

    def __init__(
        self,
        loader: Loader,
        cache_dtype: torch.dtype,
        windows: list[list[int]],
        changes: list[Changes],
    ) -> None:
        self._decoder, self._windows = loader.load(WINDOW, silent), windows
        self._narrow = [
            replace(loader, weights=Changed(loader.weights, one)).layer(index, layer.qkv.rope)
            for index, (one, layer) in enumerate(zip(changes, self._decoder.layers, strict=True))
        ]
        cache = shared_cache(loader.ops, loader.spec, cache_dtype)
        self._starts = [Stream.start(self._decoder, tokens, cache) for tokens in windows]
        ends = (stream.after(*self._decoder.layers) for stream in self._starts)
        self._logits = [self._decoder.logits(end.hidden) for end in ends]

    def of_mixture(self, wide: Collection[int]) -> Divergence:
        pairs = enumerate(zip(self._decoder.layers, self._narrow, strict=True))
        return self._finish(self._starts, [both[index not in wide] for index, both in pairs])

    def of_each_layer(self, report: Report) -> list[float]:
        """The KL with only that layer quantised."""
        wide, streams, costs = self._decoder.layers, self._starts[:1], []
        for index, narrow in enumerate(self._narrow):
            costs.append(self._finish(streams, [narrow, *wide[index + 1 :]]).mean_kl)
            streams = [stream.after(wide[index]) for stream in streams]
            report(index + 1, len(wide))
        return costs

    def _finish(self, streams: list[Stream], layers: list[Layer]) -> Divergence:
        divergence = Divergence()
        for stream, due, tokens in zip(streams, self._logits, self._windows, strict=False):
            divergence.add(self._decoder.logits(stream.after(*layers).hidden), due, tokens[1:])
        return divergence


def keep_wide(judge: Judge, costs: list[float], max_kl: float, report: Report) -> list[int]:
    """The fewest of the most sensitive layers that bring the measured KL within the limit."""
    worst_first = sorted(range(len(costs)), key=lambda index: -costs[index])
    failing, passing = -1, len(costs)
    while passing - failing > 1:
        report(len(costs) - (passing - failing - 1), len(costs))
        count = 0 if failing < 0 else (failing + passing) // 2
        if judge.of_mixture(worst_first[:count]).mean_kl <= max_kl:
            passing = count
        else:
            failing = count
    return sorted(worst_first[:passing])
