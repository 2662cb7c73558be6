import math

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from minivllm import LLM, GenerationError, SamplingParams
from support.models import (
    EOS,
    TRITON_DEVICE,
    VOCAB,
    edited_copy,
    expected_logprobs,
    load,
    random_prompt,
)

PROMPT = random_prompt(12)


@pytest.fixture(scope="module", params=["cpu", "reference"])
def llm(tiny, request):
    device = "cpu" if request.param == "cpu" else TRITON_DEVICE
    return LLM(tiny(), backend=request.param, device=device, num_kv_blocks=256)


def complete(llm, prompt=PROMPT, **params):
    return llm.generate(prompt, SamplingParams(**{"temperature": 0} | params))[0].outputs[0]


def test_repetition_penalty_equals_transformers(llm, tiny):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny())
    model.generation_config.eos_token_id = None
    ids = torch.tensor([PROMPT["prompt_token_ids"]])
    expected = model.generate(ids, do_sample=False, max_new_tokens=40, repetition_penalty=1.4)
    penalised = complete(llm, max_tokens=40, ignore_eos=True, repetition_penalty=1.4).token_ids
    assert penalised == expected[0, 12:].tolist()
    assert penalised != complete(llm, max_tokens=40, ignore_eos=True).token_ids


@pytest.mark.parametrize(("presence", "frequency"), [(1.5, 0), (0, 0.4), (-2, 0.7)])
def test_penalties_and_bias_follow_their_definitions(llm, tiny, presence, frequency):
    output = complete(
        llm,
        max_tokens=40,
        ignore_eos=True,
        presence_penalty=presence,
        frequency_penalty=frequency,
        logit_bias={9: 4.5},
        logprobs=0,
    )
    raw = expected_logprobs(tiny(), PROMPT["prompt_token_ids"] + output.token_ids)[11:]
    counts = torch.zeros(VOCAB)
    for row, token, reported in zip(raw, output.token_ids, output.logprobs, strict=False):
        scores = row - presence * (counts > 0) - frequency * counts
        scores[9] += 4.5
        assert token == scores.argmax()
        assert reported[token].logprob == pytest.approx(float(row[token]), abs=1e-4)
        assert reported[token].rank == (row > row[token]).sum() + 1
        counts[token] += 1
    assert counts.max() > 1


def test_sampled_tokens_follow_the_model(llm, tiny):
    count = 3000
    outputs = llm.generate([PROMPT] * count, SamplingParams(max_tokens=1, temperature=0.5))
    seen = torch.tensor([o.outputs[0].token_ids[0] for o in outputs]).bincount(minlength=VOCAB)
    expected = (expected_logprobs(tiny(), PROMPT["prompt_token_ids"])[-1] * 2).softmax(-1) * count
    common = expected > 5
    chi_square, cells = ((seen - expected).square() / expected)[common].sum(), int(common.sum())
    assert cells > 20 and chi_square < cells + 4 * math.sqrt(2 * cells)


def test_seeds_repeat_and_differ(llm):
    first, again, other = (complete(llm, temperature=1, seed=s).token_ids for s in (1, 1, 2))
    assert first == again != other
    assert complete(llm, temperature=1).token_ids != complete(llm, temperature=1).token_ids


@pytest.mark.parametrize("temperature", [1e-7, 1e-45, 1.1e-5])
def test_a_tiny_temperature_is_greedy(llm, temperature):
    assert complete(llm, temperature=temperature).token_ids == complete(llm).token_ids


def test_min_tokens_holds_off_every_stop(llm):
    bias = {EOS: 100, 7: 90}
    assert complete(llm, logit_bias=bias).token_ids == [EOS]
    assert complete(llm, logit_bias=bias, min_tokens=3).token_ids == [7, 7, 7, EOS]
    output = complete(llm, logit_bias={7: 100, 64: 90}, stop_token_ids=[7], min_tokens=2)
    assert (output.token_ids, output.text, output.stop_reason) == ([64, 64, 7], "aa", 7)
    output = complete(llm, logit_bias={64: 100}, stop="a", min_tokens=2)
    assert (output.token_ids, output.text, output.stop_reason) == ([64, 64, 64], "aa", "a")


def test_any_eos_stops_and_ignore_eos_disables_all(tiny, tmp_path):
    edited_copy(tiny(), tmp_path / "a", eos_token_id=10)
    llm = load(
        edited_copy(tmp_path / "a", tmp_path / "b", "generation_config.json", eos_token_id=[11, 12])
    )
    for token in (10, 11, 12, EOS):
        stopped = complete(llm, logit_bias={token: 100})
        assert (stopped.token_ids, stopped.finish_reason, stopped.text) == ([token], "stop", "")
        assert complete(llm, logit_bias={token: 100}, ignore_eos=True).token_ids == [token] * 16


def test_a_cached_prompt_still_gets_all_its_log_probabilities(llm):
    prompt, params = random_prompt(150, seed=4), SamplingParams(prompt_logprobs=1, max_tokens=1)
    first, second = (llm.generate(prompt, params)[0].prompt_logprobs for _ in range(2))
    assert len(first) == 150 and first[0] is None and first == second
    assert all(
        token in entry
        for token, entry in zip(prompt["prompt_token_ids"][1:], first[1:], strict=True)
    )
    assert llm.generate(prompt)[0].num_cached_tokens == 144


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_logits_that_are_not_finite_fail_only_their_request(tiny, tmp_path, backend):
    weights = load_file(tiny() / "model.safetensors")
    weights["model.embed_tokens.weight"][258] = math.nan
    save_file(weights, edited_copy(tiny(), tmp_path) / "model.safetensors")
    llm = load(tmp_path, backend)
    expected = complete(llm).token_ids
    healthy = llm.stream(PROMPT, SamplingParams(temperature=0))
    tokens = next(healthy).token_ids
    with pytest.raises(GenerationError, match="not finite"):
        complete(llm, {"prompt_token_ids": [1, 258, 2]})
    assert tokens + [token for chunk in healthy for token in chunk.token_ids] == expected


@pytest.mark.parametrize(
    "params",
    [
        {"temperature": -1},
        {"temperature": math.nan},
        {"temperature": "hot"},
        {"top_p": 0},
        {"top_k": 1.5},
        {"min_p": 2},
        {"max_tokens": 0},
        {"min_tokens": 17},
        {"repetition_penalty": 0},
        {"stop": [""]},
        {"stop_token_ids": 3},
        {"logit_bias": {1: math.inf}},
        {"logprobs": -2},
        {"n": 0},
        {"max_token": 3},
    ],
    ids=str,
)
def test_bad_parameters_are_refused_by_name(params):
    with pytest.raises(ValueError, match=next(iter(params))):
        SamplingParams(**params)
