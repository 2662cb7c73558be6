"""Requests for an embedding or a score: their inputs, their checks and their outputs."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minivllm.core.request import Event, Request
from minivllm.engine.llm_engine import LLMEngine
from minivllm.engine.prompt_state import PromptState
from minivllm.engine.prompts import naming_prompt
from minivllm.errors import InputError
from minivllm.model.spec import PoolingSpec
from minivllm.sampling_params import PoolingParams, SamplingParams
from minivllm.text.pairs import Tokens

MIN_NORM = 1e-12  # As in torch's `normalize`.


class Pooling(PromptState):
    """One text or pair. Once it is finished, `vector` is its embedding, or holds its score."""

    vector: NDArray[np.float32]

    def __init__(self, root: Request, spec: PoolingSpec, dimensions: int | None) -> None:
        self.root = root
        self._spec = spec
        self._dimensions = dimensions or spec.dimensions

    @property
    def prompt_token_ids(self) -> list[int]:
        return self.root.tokens[: self.root.num_prompt]

    def update(self, event: Event) -> None:
        vector = event.pooled[: self._dimensions]
        if self._spec.sigmoid:
            vector = np.exp(-np.logaddexp(0, -vector))
        self.vector = _unit(vector) if self._spec.normalise else vector
        self.finished = True

    def sequences(self) -> Iterable[Request]:
        return [self.root]

    def output_lengths(self) -> Iterable[int]:
        return [1]


@dataclass(frozen=True)
class PoolingInputs:
    """Checked tokens, which any replica can run."""

    spec: PoolingSpec
    tokens: list[Tokens]
    params: PoolingParams

    def prepare(self, engine: LLMEngine, priority: int = 0, client: str = "") -> list[Pooling]:
        """Starts nothing. Any thread may call this."""
        queueing = SamplingParams(priority=priority, client=client or None)
        is_whole = engine.checkpoint.spec.needs_whole_text
        states = []
        for index, (ids, num_second) in enumerate(self.tokens):
            with naming_prompt(index, len(self.tokens)):
                root = engine.factory.create_pooling(ids, queueing, is_whole)
            root.num_second_tokens = num_second
            states.append(Pooling(root, self.spec, self.params.dimensions))
        return states


def embedding_inputs(
    engine: LLMEngine, prompts: Sequence[Any], params: PoolingParams, add_special: bool = True
) -> PoolingInputs:
    spec = _pooling_spec(engine)
    if spec.cross_encoder:
        raise InputError(f"{engine.config.model} scores pairs. Use /v1/rerank or LLM.score.")
    width = engine.checkpoint.spec.embedding_width
    if params.dimensions and params.dimensions > width:
        raise InputError(f"dimensions is {params.dimensions}, and the model has {width}. Lower it.")
    given = [_text_or_ids(prompt) for prompt in prompts]
    texts = [(text,) for text in given if isinstance(text, str)]
    encoded = iter(_tokenise(engine, texts, params, add_special))
    end = _limit(engine, params) if params.truncate_prompt_tokens else None
    tokens = [next(encoded) if isinstance(one, str) else Tokens(one[:end]) for one in given]
    return _checked(engine, tokens, params)


class Pairs:
    """Queries with documents. A model that is no cross-encoder scores them by their cosine."""

    def __init__(self, engine: LLMEngine, queries: Sequence[Any], documents: Sequence[Any]) -> None:
        if not all(isinstance(text, str) for text in (*queries, *documents)):
            raise InputError("A query or a document is a string. Give one, or a list of them.")
        if len(queries) not in (1, len(documents)):
            raise InputError(f"Give one query, or one for each of the {len(documents)} documents.")
        self._engine = engine
        self._is_cross_encoder = _pooling_spec(engine).cross_encoder
        self._texts = [*documents, *queries]  # So an error gives a document its own number.
        self._places = [(len(documents) + i % len(queries), i) for i in range(len(documents))]
        self.num_sequences = len(self._places if self._is_cross_encoder else self._texts)

    def inputs(self, params: PoolingParams) -> PoolingInputs:
        engine, texts = self._engine, self._texts
        if not self._is_cross_encoder:
            return embedding_inputs(engine, texts, params)
        if params.dimensions:
            raise InputError("A score has no dimensions. Leave them out.")
        pairs = [(texts[query], texts[document]) for query, document in self._places]
        return _checked(engine, _tokenise(engine, pairs, params, True), params)

    def scores(self, states: Sequence[Pooling]) -> list[tuple[float, Sequence[Pooling]]]:
        """Each pair's score, and the sequences that it came from."""
        if self._is_cross_encoder:
            return [(float(state.vector[0]), [state]) for state in states]
        pairs = [(states[query], states[document]) for query, document in self._places]
        return [(float((_unit(a.vector) * _unit(b.vector)).sum()), (a, b)) for a, b in pairs]


def _unit(vector: NDArray[np.float32]) -> NDArray[np.float32]:
    return vector / max(float(np.square(vector).sum()) ** 0.5, MIN_NORM)


def _pooling_spec(engine: LLMEngine) -> PoolingSpec:
    if spec := engine.checkpoint.spec.pooling:
        return spec
    raise InputError(
        f"{engine.config.model} generates text. To get embeddings from it, start it with "
        '--runner pooling, or runner="pooling".'
    )


def _text_or_ids(prompt: Any) -> str | list[Any]:
    match prompt:
        case {"multi_modal_data": _}:
            raise InputError("Only text is embedded. Leave multi_modal_data out.")
        case {"prompt_token_ids": Iterable() as ids} if not isinstance(ids, Mapping):
            return list(ids.tolist() if hasattr(ids, "tolist") else ids)
        case str(text) | {"prompt": str(text)}:
            return text
    raise InputError('A prompt to embed is text, {"prompt": text} or {"prompt_token_ids": ids}.')


def _limit(engine: LLMEngine, params: PoolingParams) -> int:
    longest, asked = engine.factory.max_len, params.truncate_prompt_tokens or -1
    if asked > longest:
        raise InputError(
            f"truncate_prompt_tokens is {asked}, and the limit is {longest}. Lower it, or give -1."
        )
    return longest if asked == -1 else asked


def _tokenise(
    engine: LLMEngine, inputs: Sequence[Sequence[str]], params: PoolingParams, add_special: bool
) -> list[Tokens]:
    if not inputs:
        return []
    if _pooling_spec(engine).lower_case:
        inputs = [[text.lower() for text in texts] for texts in inputs]
    truncate = bool(params.truncate_prompt_tokens)
    tokenizer = engine.encoder.require_tokenizer().pairs
    return tokenizer.encode(inputs, _limit(engine, params), truncate, add_special)


def _checked(engine: LLMEngine, inputs: list[Tokens], params: PoolingParams) -> PoolingInputs:
    longest = engine.factory.max_len
    has_types = engine.checkpoint.spec.token_types > 1
    checked = []
    for index, (ids, num_second) in enumerate(inputs):
        with naming_prompt(index, len(inputs)):
            if len(ids) > longest:
                raise InputError(
                    f"The text has more than {longest:,} tokens, which is the limit. Shorten it, "
                    "or set truncate_prompt_tokens to -1."
                )
            tokens = engine.factory.check_tokens(ids, "the input")
        checked.append(Tokens(tokens, num_second if has_types else 0))
    return PoolingInputs(_pooling_spec(engine), checked, params)
