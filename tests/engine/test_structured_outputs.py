"""Structured outputs from Python, checked by `re` and `jsonschema`; a model's own defaults."""

import json
import re
from dataclasses import replace

import jsonschema
import pytest

from minivllm import InputError, SamplingParams, StructuredOutputsParams
from support.commands import record_of, small
from support.models import edited_copy, load

SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}, "n": {"enum": [1, 22]}},
    "required": ["ok", "n"],
    "additionalProperties": False,
}
REPEATING = r"(ab[cd], ){8}[0-9]{2}"


@pytest.fixture(scope="module")
def llm(tiny):
    return load(tiny())


def texts(llm, **structure):
    params = SamplingParams(max_tokens=60, n=4, seed=0, structured_outputs=structure)
    [result] = llm.generate("Hello", params)
    assert {output.finish_reason for output in result.outputs} == {"stop"}
    return [output.text for output in result.outputs]


def test_each_kind(llm):
    assert all(re.fullmatch(REPEATING, text) for text in texts(llm, regex=REPEATING))
    assert set(texts(llm, choice=["yes", 'a "no"', "née 🦙"])) <= {"yes", 'a "no"', "née 🦙"}
    for grammar in ('root ::= "x=" [0-9] [0-9]', 'start: "x=" /[0-9]{2}/'):
        assert all(re.fullmatch(r"x=\d\d", text) for text in texts(llm, grammar=grammar))
    for schema in (SCHEMA, json.dumps(SCHEMA)):
        for text in texts(llm, json=schema):
            jsonschema.validate(json.loads(text), SCHEMA)


@pytest.mark.parametrize("drafter", ["ngram", "llama", "gpt2"])
def test_drafts_change_no_bit_of_a_constrained_output(tiny, llm, drafter):
    structure = StructuredOutputsParams(regex=REPEATING)
    params = SamplingParams(max_tokens=60, n=2, seed=1, logprobs=2, structured_outputs=structure)
    requests = ["Hello", "ab"], [params, replace(params, temperature=0, frequency_penalty=0.2)]
    drafting = load(tiny(), speculative_model=drafter if drafter == "ngram" else tiny(drafter))
    speculator = drafting._engine.core.speculator
    speculator.proposer.cost, speculator.ridge_point = 0, 1e6
    expected = [result.outputs for result in llm.generate(*requests)]
    assert [result.outputs for result in drafting.generate(*requests)] == expected
    stats = drafting._engine.core.scheduler.stats
    assert stats.accepted_tokens > 20
    assert (stats.draft_tokens == stats.accepted_tokens) == (drafter == "llama")  # It is the model.


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"structured_outputs": {}}, "exactly one of"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "exactly one of"),
        ({"structured_outputs": {"regexp": "a"}}, "Did you mean 'regex'"),
        ({"structured_outputs": {"choice": "ab"}}, "choice must be a list"),
        ({"structured_outputs": {"json": "{"}}, "json must be a JSON schema"),
        ({"structured_outputs": {"json": {"enum": [object()]}}}, "schema cannot be used"),
        ({"structured_outputs": {"regex": "(a"}}, "regex cannot be used"),
        ({"structured_outputs": {"grammar": "root ::= missing"}}, "grammar cannot be used"),
        ({"structured_outputs": {"regex": "a"}, "ignore_eos": True}, "Drop ignore_eos"),
    ],
)
def test_what_cannot_be_followed_is_refused(llm, options, message):
    with pytest.raises(InputError, match=message):
        llm.generate("Hello", SamplingParams(**options))


def test_the_models_own_defaults_apply_only_when_asked_for(tiny, tmp_path, llm):
    own = {"do_sample": True, "temperature": 0.6, "top_k": 1, "max_new_tokens": 5}
    edited_copy(tiny(), tmp_path, "generation_config.json", **own)
    assert load(tmp_path).get_default_sampling_params() == SamplingParams()
    [greedy] = llm.generate("Hello", SamplingParams(temperature=0, max_tokens=5))
    [found] = load(tmp_path, generation_config="auto").generate("Hello")
    assert found.outputs == greedy.outputs

    flags = "run", "Hi", *small(tmp_path), "--generation-config", "auto", "--top-k", 2
    [row] = record_of(*flags, "--structured-outputs", '{"choice": ["a", "b"]}')["outputs"]
    assert [row["sampling"][key] for key in ("temperature", "top_k", "max_tokens")] == [0.6, 2, 5]
    assert row["text"] in ("a", "b")

    edited_copy(tiny(), tmp_path, "generation_config.json", top_p=7)
    load(tmp_path)
    with pytest.raises(InputError, match="sampling defaults, top_p must be"):
        load(tmp_path, generation_config="auto")
