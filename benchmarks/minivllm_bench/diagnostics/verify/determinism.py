"""Checks that a request gives the same bits alone, cached, batched and chunked."""

from minivllm.engine.llm_engine import LLMEngine
from minivllm.engine.prompts import EncodedPrompt
from minivllm.engine.shared_engine import SharedEngine
from minivllm.outputs import RequestOutput
from minivllm.records.record import Record
from minivllm.sampling_params import SamplingParams

MAX_PROMPT_TOKENS = 300
OUTPUT_TOKENS = 16
CHUNK_TOKENS = 7


def check_determinism(engine: LLMEngine, tokens: list[int]) -> list[Record]:
    """This changes the scheduler's settings, so nothing may use the engine afterwards."""
    scheduler = engine.core.scheduler
    prompt = tokens[: max(1, min(MAX_PROMPT_TOKENS, engine.factory.max_len - OUTPUT_TOKENS))]
    first, *rest = [prompt[::-1][: 1 + len(prompt) // divisor] for divisor in (2, 3, 7)]
    scheduler.kv.prefix_caching = True
    engine.reset()
    [alone] = _generate(engine, [prompt])
    [cached] = _generate(engine, [prompt])
    engine.reset()
    _, batched, *_ = _generate(engine, [first, prompt, *rest])
    engine.reset()
    scheduler.token_budget = min(CHUNK_TOKENS, scheduler.token_budget)
    [chunked] = _generate(engine, [prompt])

    why_not_cached = None if cached.num_cached_tokens else "the prompt is shorter than a block"
    why_not_batched = "max_num_seqs is 1" if scheduler.max_num_seqs == 1 else None
    return [
        {"way": "cached", **_compare(alone, cached), "not_tried": why_not_cached},
        {"way": "batched", **_compare(alone, batched), "not_tried": why_not_batched},
        {"way": "chunked", **_compare(alone, chunked), "not_tried": None},
    ]


def _generate(engine: LLMEngine, prompts: list[list[int]]) -> list[RequestOutput]:
    num_top = min(20, engine.factory.vocab_size)
    params = SamplingParams(
        seed=0, max_tokens=OUTPUT_TOKENS, ignore_eos=True, logprobs=num_top, detokenize=False
    )
    generations = [engine.prepare(EncodedPrompt(None, prompt), params) for prompt in prompts]
    list(SharedEngine(engine).run(generations))
    return [generation.output for generation in generations]


def _compare(expected: RequestOutput, actual: RequestOutput) -> Record:
    pairs = zip(expected.outputs[0].logprobs or (), actual.outputs[0].logprobs or (), strict=True)
    # The order matters, since the sampled token comes first.
    matches = [list(left.items()) == list(right.items()) for left, right in pairs]
    return {
        "identical": all(matches),
        "first_difference": None if all(matches) else matches.index(False),
        "same_tokens": expected.outputs[0].token_ids == actual.outputs[0].token_ids,
    }
