"""Whether a request's bits depend on what the engine does around it."""

from typing import Any

from minivllm.engine.llm_engine import LLMEngine
from minivllm.errors import InputError
from minivllm.sampling_params import SamplingParams

PROMPT_TOKENS, OUTPUT_TOKENS, CHUNK = 300, 16, 7

Answer = list[list[tuple[int, float]]]  # For each token, itself and its likeliest rivals.


def check_determinism(engine: LLMEngine, tokens: list[int]) -> list[dict[str, Any]]:
    """Changes the engine's settings, so it comes last."""
    scheduler = engine.core.scheduler
    prompt = tokens[: max(1, min(PROMPT_TOKENS, engine.factory.max_len - OUTPUT_TOKENS))]
    others = [prompt[::-1][: 1 + len(prompt) // share] for share in (2, 3, 7)]
    scheduler.kv.prefix_caching = True
    engine.reset()
    alone, _ = _answer(engine, prompt, [])
    answers = {"cached": _answer(engine, prompt, [])}
    engine.reset()
    answers["batched"] = _answer(engine, prompt, others)
    engine.reset()
    scheduler.token_budget = min(CHUNK, scheduler.token_budget)
    answers["chunked"] = _answer(engine, prompt, [])

    untried = {
        "cached": not answers["cached"][1] and "the prompt is shorter than a block",
        "batched": scheduler.max_num_seqs == 1 and "max_num_seqs is 1",
    }
    results = []
    for way, (answer, _) in answers.items():
        pairs = list(zip(alone, answer, strict=True))
        first = next((index for index, (a, b) in enumerate(pairs) if a != b), None)
        results.append(
            {
                "way": way,
                "identical": first is None,
                "first_difference": first,
                "same_tokens": all(a[0][0] == b[0][0] for a, b in pairs),
                "not_tried": untried.get(way) or None,
            }
        )
    return results


def _answer(engine: LLMEngine, prompt: list[int], others: list[list[int]]) -> tuple[Answer, int]:
    """Also returns how many of the prompt's tokens were cached."""
    rivals = min(20, engine.factory.vocab_size)
    params = SamplingParams(seed=0, max_tokens=OUTPUT_TOKENS, ignore_eos=True, logprobs=rivals)
    requests = [engine.factory.create(one, params) for one in (*others[:1], prompt, *others[1:])]
    ours, answer = requests[bool(others)], []
    for request in requests:
        engine.core.add(request)
    while not engine.core.idle:
        for event in engine.core.step():
            if event.error:
                raise InputError(event.error)
            if event.request.id == ours.id:
                answer += [
                    [(token, one.logprob) for token, one in entry.items()]
                    for entry in event.logprobs
                ]
    return answer, ours.num_cached_tokens
