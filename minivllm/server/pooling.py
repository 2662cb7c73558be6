"""The routes for embeddings and scores, in the shapes of OpenAI, Cohere, Jina and vLLM."""

import asyncio
import base64
import time
import uuid
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Annotated, Any, Literal

from fastapi import Request, Response
from pydantic import Field

from minivllm.engine.pooling import Pairs, Pooling, PoolingInputs, embedding_inputs
from minivllm.sampling_params import PoolingParams
from minivllm.server.errors import ApiError
from minivllm.server.http import json_response, while_connected
from minivllm.server.request_body import Json, RequestBody, Switch
from minivllm.server.service import Service


class PoolingRequest(RequestBody):
    truncate_prompt_tokens: Annotated[int, Field(ge=-1)] | None = None
    priority: int = 0
    user: str = ""

    def params(self) -> PoolingParams:
        return PoolingParams(truncate_prompt_tokens=self.truncate_prompt_tokens)


class EmbeddingRequest(PoolingRequest):
    input: Any
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[int, Field(ge=1)] | None = None
    add_special_tokens: Switch = True

    def params(self) -> PoolingParams:
        truncate = self.truncate_prompt_tokens
        return PoolingParams(dimensions=self.dimensions, truncate_prompt_tokens=truncate)

    def prompts(self) -> list[Json]:
        first = self.input[0] if isinstance(self.input, list) and self.input else None
        inputs = self.input if isinstance(first, str | list) else [self.input]
        if not all(isinstance(one, str | list) for one in inputs):
            raise ApiError(400, "input is a string, strings, token ids or lists of ids.", "input")
        return [{"prompt" if isinstance(one, str) else "prompt_token_ids": one} for one in inputs]


class RerankRequest(PoolingRequest):
    query: str
    documents: list[Any]
    top_n: Annotated[int, Field(ge=0)] = 0  # As in vLLM, 0 keeps all.
    return_documents: Switch = True


class ScoreRequest(PoolingRequest):
    text_1: Any
    text_2: Any
    encoding_format: Literal["float"] = "float"


class PoolingRoutes:
    def __init__(self, service: Service, read_body: Callable[[Request], Awaitable[Json]]) -> None:
        self._service = service
        self._read_body = read_body

    def table(self) -> dict[str, Callable[[Request], Awaitable[Response]]]:
        return {
            "POST /v1/embeddings": self.embeddings,
            **{f"POST {version}/rerank": self.rerank for version in ("", "/v1", "/v2")},
            **{f"POST {version}/score": self.score for version in ("", "/v1")},
        }

    async def embeddings(self, request: Request) -> Response:
        body = EmbeddingRequest.parse(await self._begin(request))
        prompts = body.prompts()
        arguments = self._service.engine, prompts, body.params(), body.add_special_tokens
        states = await self._run(request, body, len(prompts), partial(embedding_inputs, *arguments))

        def reply() -> Response:
            data = [
                {"index": index, "object": "embedding", "embedding": _encode(state, body)}
                for index, state in enumerate(states)
            ]
            return self._reply("embd", states, object="list", data=data)

        return await asyncio.to_thread(reply)

    async def rerank(self, request: Request) -> Response:
        body = RerankRequest.parse(await self._begin(request))
        texts = [one.get("text") if isinstance(one, dict) else one for one in body.documents]
        states, scores = await self._score(request, body, [body.query], texts)
        ranked = sorted(range(len(texts)), key=lambda index: -scores[index])
        results = [
            {"index": index, "relevance_score": scores[index]}
            | ({"document": {"text": texts[index]}} if body.return_documents else {})
            for index in ranked[: body.top_n or None]
        ]
        return self._reply("rerank", states, results=results)

    async def score(self, request: Request) -> Response:
        fields = await self._begin(request)
        names = {"queries": "text_1", "documents": "text_2"}  # vLLM has both spellings.
        body = ScoreRequest.parse({names.get(name, name): one for name, one in fields.items()})
        sides = (one if isinstance(one, list) else [one] for one in (body.text_1, body.text_2))
        states, scores = await self._score(request, body, *sides)
        data = [{"index": i, "object": "score", "score": score} for i, score in enumerate(scores)]
        return self._reply("score", states, object="list", data=data)

    async def _begin(self, request: Request) -> Json:
        request.state.arrival = time.perf_counter()
        self._service.check_slots(1)  # A full server reads no body.
        return await self._read_body(request)

    async def _score(
        self, request: Request, body: PoolingRequest, queries: list[Any], documents: list[Any]
    ) -> tuple[list[Pooling], list[float]]:
        if not documents:
            raise ApiError(400, "There are no documents. Give at least one.", "documents")
        pairs = Pairs(self._service.engine, queries, documents)
        encode = partial(pairs.inputs, body.params())
        states = await self._run(request, body, pairs.num_sequences, encode)
        return states, [score for score, _ in pairs.scores(states)]

    async def _run(
        self,
        request: Request,
        body: PoolingRequest,
        num_sequences: int,
        encode: Callable[[], PoolingInputs],
    ) -> list[Pooling]:
        state = request.state
        admission = self._service.admit_pooling(
            encode, num_sequences, body.priority, body.user, state.body_size, state.arrival
        )
        handle = await while_connected(request.receive, admission)
        try:
            await while_connected(request.receive, handle.wait())
        finally:
            handle.close()
        states: list[Pooling] = handle.submission.generations
        state.usage = lambda: _usage(states) | {"completion_tokens": 0}
        return states

    def _reply(self, kind: str, states: list[Pooling], **fields: Any) -> Response:
        head = {"id": f"{kind}-{uuid.uuid4().hex}", "created": int(time.time())}
        model = self._service.model_name
        return json_response({**head, "model": model, **fields, "usage": _usage(states)})


def _usage(states: list[Pooling]) -> Json:
    num_tokens = sum(state.root.num_prompt for state in states)
    return {"prompt_tokens": num_tokens, "total_tokens": num_tokens}


def _encode(state: Pooling, body: EmbeddingRequest) -> Any:
    if body.encoding_format == "base64":
        return base64.b64encode(state.vector.astype("<f4").tobytes()).decode()
    return state.vector.tolist()
