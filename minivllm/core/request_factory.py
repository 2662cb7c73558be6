"""Makes requests, and refuses any that could not run."""

import itertools
import numbers
import random
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from minivllm.core.kv.manager import KVCacheManager
from minivllm.core.request import Request
from minivllm.core.step import POOLED_TOKEN, ImageFeature
from minivllm.errors import InputError
from minivllm.sampling_params import SamplingParams

# A vision encoder is slow, so it is run only once the request is known to fit.
EncodeImages = Callable[[], tuple[ImageFeature, ...]]


def no_images() -> tuple[ImageFeature, ...]:
    return ()


@dataclass
class RequestFactory:
    """Changes nothing in the engine, so any thread may call it."""

    kv: KVCacheManager
    vocab_size: int
    max_model_len: int
    eos_ids: frozenset[int] = frozenset()
    seed: int = 0  # Seeds the requests that have no seed.
    pools: bool = False  # The model gives embeddings or scores, and not tokens.

    def __post_init__(self) -> None:
        self._seeds = random.Random(self.seed)
        self._ids = itertools.count()

    @property
    def max_len(self) -> int:
        """The longest sequence that can be finished. Its last token needs no KV."""
        return min(self.max_model_len, self.kv.capacity + (not self.pools))

    def create(
        self,
        prompt: Iterable[int],
        params: SamplingParams,
        encode_images: EncodeImages = no_images,
        adapter: bytes | None = None,
    ) -> Request:
        """The request for a prompt's first sample. Its `forks` are the other `n` - 1."""
        self.check_generates()
        params = replace(params)  # The copy is validated, and safe from the caller's later edits.
        tokens = self.check_tokens(prompt, "the prompt")
        self._check_length(len(tokens))
        self._check_params(params)
        stop_ids = frozenset(params.stop_token_ids or ())
        request_id = next(self._ids)
        request = Request(
            id=request_id,
            root_id=request_id,
            tokens=tokens,
            num_prompt=len(tokens),
            max_len=min(self.max_len, len(tokens) + (params.max_tokens or self.max_len)),
            params=params,
            seed=self._seeds.getrandbits(64) if params.seed is None else params.seed,
            stop_ids=stop_ids if params.ignore_eos else stop_ids | self.eos_ids,
            images=encode_images(),
            adapter=adapter,
        )
        request.forks = [self._fork(request, sample) for sample in range(1, params.n)]
        return request

    def create_pooling(self, tokens: list[int], params: SamplingParams, is_whole: bool) -> Request:
        """A request for one output, from checked tokens. Only policies read its `params`."""
        if not tokens:
            raise InputError("The input is empty. Give it at least one token.")
        request_id, length = next(self._ids), len(tokens)
        request = Request(request_id, request_id, tokens.copy(), length, length + 1, params)
        request.stop_ids = frozenset({POOLED_TOKEN})
        request.min_span = length if is_whole else 1
        return request

    def check_generates(self) -> None:
        if self.pools:
            raise InputError(
                "This model gives embeddings or scores, and generates no text. "
                "Use /v1/embeddings, /v1/rerank, LLM.embed or LLM.score, "
                "or start a decoder with --runner generate."
            )

    def check_tokens(self, ids: Iterable[int], where: str) -> list[int]:
        """The ids as Python integers, all within the vocabulary."""
        tokens = list(ids)
        for kind in set(map(type, tokens)) - {int}:
            if kind is bool or not issubclass(kind, numbers.Integral):
                raise InputError(f"Token ids are whole numbers, but {where} has a {kind.__name__}.")
            tokens = list(map(int, tokens))
        for token in (min(tokens, default=0), max(tokens, default=0)):
            if not 0 <= token < self.vocab_size:
                raise InputError(
                    f"Token id {token} in {where} is outside the vocabulary. "
                    f"Use ids from 0 to {self.vocab_size - 1}."
                )
        return tokens

    def _fork(self, root: Request, sample: int) -> Request:
        return Request(
            id=next(self._ids),
            root_id=root.id,
            tokens=root.tokens.copy(),
            num_prompt=root.num_prompt,
            max_len=root.max_len,
            params=replace(root.params, prompt_logprobs=None),  # The root reports them for all.
            seed=root.seed + sample,
            stop_ids=root.stop_ids,
            images=root.images,
            adapter=root.adapter,
        )

    def _check_params(self, params: SamplingParams) -> None:
        self.check_tokens(params.logit_bias or (), "logit_bias")
        stop_ids = self.check_tokens(params.stop_token_ids or (), "stop_token_ids")
        if params.min_tokens and len(self.eos_ids.union(stop_ids)) >= self.vocab_size:
            raise InputError("Every token is a stop token, so min_tokens cannot be met.")
        if max(params.logprobs or 0, params.prompt_logprobs or 0) > self.vocab_size:
            raise InputError(f"Ask for at most {self.vocab_size} log-probabilities a token.")

    def _check_length(self, length: int) -> None:
        if length == 0:
            raise InputError("The prompt is empty. Give it at least one token.")
        if length >= self.max_model_len:
            raise InputError(
                f"The prompt has {length} tokens, and max_model_len is {self.max_model_len} for "
                "prompt and output together. Shorten it, or raise that if the model allows."
            )
        if length > self.kv.capacity:
            raise InputError(
                f"The prompt has {length} tokens, and the KV pool holds {self.kv.capacity}. "
                "Raise --kv-cache-memory or shorten the prompt."
            )
