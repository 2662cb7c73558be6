import logging
import re

import pytest

from support.models import edited_copy
from support.servers import serving

DIGITS = "x=[0-9]{3}"


@pytest.mark.parametrize(
    "field",
    [
        {"structured_outputs": {"regex": DIGITS}},
        {"structured_outputs": {"choice": ["x=123", "x=456"]}},
        {"guided_regex": DIGITS},
        {"guided_choice": ["x=123"]},
        {"guided_grammar": 'root ::= "x=" [0-9] [0-9] [0-9]'},
    ],
)
def test_vllms_fields(server, field):
    assert re.fullmatch(DIGITS, server.chat(extra_body=field).choices[0].message.content)


@pytest.mark.parametrize(
    ("fields", "blamed"),
    [
        ({"guided_regex": "(a"}, "guided_regex"),
        ({"guided_choice": []}, "guided_choice"),
        ({"structured_outputs": {"regex": 7}}, "structured_outputs"),
        ({"structured_outputs": {"regex": "a"}, "stop": "b"}, "structured_outputs"),
        ({"guided_json": {}, "response_format": {"type": "json_object"}}, "guided_json"),
    ],
)
def test_a_wrong_one_is_blamed(server, fields, blamed):
    status, reply = server.post("/v1/completions", {"prompt": "a", **fields})
    assert (status, reply["error"]["param"]) == (400, blamed)


@pytest.mark.parametrize("choice", ["none", "auto"])
def test_the_models_own_defaults(tiny, tmp_path, server, caplog, choice):
    edited_copy(
        tiny(), tmp_path, "generation_config.json", do_sample=True, top_k=1, max_new_tokens=5
    )
    body = {"prompt": "Hello", "seed": 0, "ignore_eos": True}
    own = {"top_k": 1, "max_tokens": 5} if choice == "auto" else {}

    def answer(running, **fields):
        return running.post("/v1/completions", body | fields)[1]["choices"]

    with (
        caplog.at_level(logging.INFO, "minivllm"),
        serving(tmp_path, {"generation_config": choice}) as other,
    ):
        assert answer(other) == answer(server, **own)
        assert answer(other, top_k=0, max_tokens=9) == answer(server, max_tokens=9)
    assert "its own sampling defaults: top_k 1, max_tokens 5." in caplog.text
