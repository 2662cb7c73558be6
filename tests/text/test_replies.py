"""Each family's replies are spelled as its own chat template writes them."""

import json
from dataclasses import replace
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from minivllm import StructuredOutputsParams
from minivllm.config.server_options import REASONING_PARSERS, TOOL_CALL_PARSERS
from minivllm.text.chat_formats import REASONING_FORMATS, TOOL_FORMATS, ChatFormat
from minivllm.text.grammar import GrammarCompiler
from minivllm.text.reply_grammar import reply_grammar
from minivllm.text.reply_parser import ReplyFormat, ReplyParser
from minivllm.text.tokenizer import Tokenizer
from minivllm.text.tool_prompt import with_tools
from support.models import EOS, byte_tokenizer

SCHEMA = {
    "properties": {"s": {"type": "string"}, "n": {"type": "integer"}, "o": {"$ref": "#/$defs/O"}},
    "required": ["s"],
    "$defs": {"O": {"type": "object"}},
}
TOOLS = {
    "f": {"name": "f", "parameters": SCHEMA, "strict": True},
    "g": {"name": "g", "parameters": {"properties": {}}},
}
ARGUMENTS = {"s": ' é "} </tool_call>\\', "n": 3, "o": {"k-1": [True]}}
JSON = json.dumps(ARGUMENTS, ensure_ascii=False)
CALLS = [("f", ARGUMENTS), ("g", {})]
SPECIAL = (
    *("[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]", "<|python_tag|>", "<|tool_call>", '<|"|>'),
    *("<tool_call|>", "<|channel>", "<channel|>", "<|channel|>", "<|message|>", "<|constrain|>"),
    *("<|start|>", "<|end|>"),
)
# What marks each family's template.
TEMPLATES = {
    "hermes": "<tool_call> </think>",
    "llama": "<|start_header_id|>",
    "mistral": "[TOOL_CALLS] [ARGS] [THINK]",
    "gemma": "<|tool_call> <|channel>",
    "functiongemma": "<start_function_call>",
    "harmony": "<|channel|>",
}
HERMES = f'<tool_call>\n{{"name": "f", "arguments": {JSON}}}\n</tool_call>'
XML = (
    f"<tool_call>\n<function=f>\n<parameter=s>\n{ARGUMENTS['s']}\n</parameter>\n<parameter=n>\n3\n"
    '</parameter>\n<parameter=o>\n{"k-1": [true]}\n</parameter>\n</function>\n</tool_call>'
)
LLAMA = f'{{"name": "f", "parameters": {JSON}}}'
GEMMA = f'call:f{{n:3,o:{{k-1:[true]}},s:<|"|>{ARGUMENTS["s"]}<|"|>}}'
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
FINAL = "<|channel|>final<|message|>"
# The family, its text, and then the reasoning, content and calls in it.
REPLIES = [
    (
        "hermes",
        f'{HERMES}\n<tool_call>\n{{"name": "g", "arguments": {{}}}}\n</tool_call>',
        "",
        "",
        CALLS,
    ),
    ("hermes", f"<think>\nHm.\n</think>\n\nWait.\n\n{HERMES}\n", "Hm.", "Wait.", CALLS[:1]),
    ("hermes", f"{XML}\n<tool_call>\n<function=g>\n</function>\n</tool_call>", "", "", CALLS),
    ("hermes", XML.replace('{"k-1": [true]}', "{'k-1': [True]}"), "", "", CALLS[:1]),
    ("hermes", f"<think>{HERMES}</think>No. ", HERMES, "No. ", []),
    ("hermes", "<think>\nCut sh", "Cut sh", "", []),
    ("hermes", f"<tool_call>{{ {HERMES}", "", "<tool_call>{", CALLS[:1]),
    ("llama", f'<|python_tag|>{LLAMA}; {{"name": "g", "parameters": {{}}}}', "", "", CALLS),
    ("llama", LLAMA, "", "", CALLS[:1]),
    (
        "mistral",
        f"[THINK]Hm.[/THINK]Wait.[TOOL_CALLS]f[ARGS]{JSON}[TOOL_CALLS]g[ARGS]{{}}",
        "Hm.",
        "Wait.",
        CALLS,
    ),
    ("mistral", f"[TOOL_CALLS]f[CALL_ID]a1b2c3d4e[ARGS]{JSON}", "", "", CALLS[:1]),
    (
        "mistral",
        f'[TOOL_CALLS] [{{"name": "f", "arguments": {JSON}}}, {{"name": "g", "arguments": {{}}}}]',
        "",
        "",
        CALLS,
    ),
    ("mistral", "[TOOL_CALLS]h[ARGS]{}", "", "h{}", []),
    (
        "gemma",
        f"<|channel>thought\nHm.\n<channel|><|tool_call>{GEMMA}<tool_call|>"
        "<|tool_call>call:g{}<tool_call|>",
        "Hm.",
        "",
        CALLS,
    ),
    (
        "functiongemma",
        f"<start_function_call>{GEMMA}<end_function_call>".replace('<|"|>', "<escape>"),
        "",
        "",
        CALLS[:1],
    ),
    ("harmony", f"{ANALYSIS}{FINAL}Yes.", "Hm.", "Yes.", []),
    (
        "harmony",
        f"{ANALYSIS} to=functions.f<|channel|>commentary json<|message|>{JSON}",
        "Hm.",
        "",
        CALLS[:1],
    ),
    (
        "harmony",
        "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
        "<|channel|>commentary to=functions.g <|constrain|>json<|message|>{}",
        "",
        "Wait.",
        CALLS[1:],
    ),
    ("harmony", "<|channel|>commentary to=functions.h<|message|>{}", "", "{}", []),
]
LOOKALIKES = [
    ("hermes", " Write <tool_call> or <think>, then <tool_"),
    ("hermes", HERMES.replace('"f"', '"h"')),
    ("hermes", HERMES.replace("3,", "3")),
    ("hermes", HERMES.replace("3,", "NaN,")),
    ("hermes", HERMES[:40]),
    ("hermes", XML[:60]),
    ("hermes", XML.replace("=f>", "=h>")),
    ("hermes", '<tool_call>{"name": "f", "arguments": [1]}</tool_call>'),
    ("hermes", '<tool_call>{"name": "g", "arguments": {}} is how.'),
    ("llama", f"Write {LLAMA}."),
    ("llama", '{"name": "f", "age": 3}'),
    ("llama", "[] is empty.\n"),
]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    inner, folder = byte_tokenizer(), tmp_path_factory.mktemp("tokenizer")
    inner.add_tokens(list(SPECIAL), special_tokens=True)
    inner.save_pretrained(folder)
    return Tokenizer(folder)


@pytest.fixture(scope="module")
def formats(tokenizer):
    chats = {
        family: ChatFormat.choose(tokenizer, "{{ tools }}" + template)
        for family, template in TEMPLATES.items()
    }
    return {
        family: ReplyFormat(chat, chat.reasoning, tools=TOOLS, hidden=SPECIAL)
        for family, chat in chats.items()
    }


def joined(reply, text, cuts=()):
    parser = ReplyParser(reply)
    pieces = [text[start:end] for start, end in pairwise([0, *cuts, len(text)])]
    deltas = [parser.feed(piece, place == len(cuts)) for place, piece in enumerate(pieces)]
    calls = {}
    for call in (call for delta in deltas for call in delta.calls):
        assert (call.name is None) == (call.index in calls)
        calls.setdefault(call.index, [call.name, ""])[1] += call.arguments
    assert list(calls) == list(range(parser.num_calls))
    reasoning = "".join(delta.reasoning for delta in deltas)
    return reasoning, "".join(delta.content for delta in deltas), list(calls.values())


def parsed(reply, text):
    reasoning, content, calls = whole = joined(reply, text)
    assert joined(reply, text, range(len(text) + 1)) == whole
    return reasoning, content, [(name, json.loads(arguments)) for name, arguments in calls]


def test_the_flags_name_every_format():
    assert (tuple(TOOL_FORMATS), tuple(REASONING_FORMATS)) == (TOOL_CALL_PARSERS, REASONING_PARSERS)


@pytest.mark.parametrize(("family", "text", "reasoning", "content", "calls"), REPLIES)
def test_a_reply_is_split(formats, family, text, reasoning, content, calls):
    assert parsed(formats[family], text) == (reasoning, content, calls)


@pytest.mark.parametrize(("family", "text"), LOOKALIKES)
def test_text_that_only_looks_like_a_call_stays_text(formats, family, text):
    assert parsed(formats[family], text) == ("", text, [])


@pytest.mark.slow
@settings(max_examples=150, deadline=None)
@given(st.data())
def test_pieces_join_to_the_whole_wherever_they_are_cut(formats, data):
    family, text, *_ = data.draw(st.sampled_from(REPLIES + LOOKALIKES))
    for _ in range(data.draw(st.integers(0, 3))):  # A model repeats, skips and stops short.
        places = st.integers(0, len(text))
        noise = st.sampled_from(["", " ", "\n", '"', "\\", "{", "}", "</think>", *SPECIAL])
        text = text[: data.draw(places)] + data.draw(noise) + text[data.draw(places) :]
    names = "in_reasoning", "must_call", "allows_several"
    reply = replace(formats[family], **{name: data.draw(st.booleans()) for name in names})
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=30)))
    whole = joined(reply, text)
    assert joined(reply, text, cuts) == whole
    assert joined(reply, text, range(len(text))) == whole


@pytest.fixture(scope="module")
def accepts(tokenizer):
    compiler = GrammarCompiler(tokenizer, len(tokenizer.inner), {EOS})

    def check(reply, text, **answer):
        grammar = reply_grammar(reply, StructuredOutputsParams(**answer) if answer else None)
        matcher = compiler.compile(StructuredOutputsParams(grammar=grammar))
        for token in [*tokenizer.encode(text, add_special_tokens=False), EOS]:
            if not matcher.bitmask()[token // 8] >> token % 8 & 1:
                return False
            matcher.accept(token)
        return True

    return check


@pytest.mark.parametrize("must_call", [True, False], ids=["forced", "strict"])
@pytest.mark.parametrize("family", TEMPLATES)
def test_the_grammar_admits_only_valid_calls(formats, accepts, family, must_call):
    reply = replace(formats[family], must_call=must_call)
    style = reply.chat.tools
    calls = CALLS[: 1 if family == "harmony" else 2]
    thought = "Hm.".join(reply.reasoning or ())
    text = thought + style.write([(name, json.dumps(a, ensure_ascii=False)) for name, a in calls])
    assert accepts(reply, text)
    assert parsed(reply, text) == ("Hm." if thought else "", "", calls)
    for name, arguments in [
        ("f", '{"s": 1}'),
        ("f", "{}"),
        ("f", '{"s": "", "x": 1}'),
        ("h", "{}"),
    ]:
        assert not accepts(reply, thought + style.write([(name, arguments)]))
    assert accepts(reply, f"{FINAL if family == 'harmony' else ''}Yes <b>.") != must_call
    assert not accepts(replace(reply, allows_several=False), style.write([("g", "{}")] * 2))


@pytest.mark.parametrize(
    "answer",
    [
        {"json": {"type": "array"}},
        {"regex": r"\[\d/?\]"},
        {"choice": ["[1]", "é"]},
        {"grammar": 'root ::= "[" [0-9] "]"'},
        {"grammar": 'start: "[" TEXT "]"\nTEXT: /[0-9]/'},
    ],
)
def test_a_format_applies_to_the_answer_only(formats, accepts, answer):
    reply = replace(formats["hermes"], tools={})
    opened = replace(reply, in_reasoning=True)
    assert accepts(reply, "[1]", **answer)
    assert accepts(reply, "<think>\nA < b.\n</think>\n\n[1]", **answer)
    assert not accepts(reply, "<think>\nHm.\n</think>\n\nYes", **answer)
    assert accepts(opened, "Hm.</think>[1]", **answer)
    assert not accepts(opened, "[1]", **answer)
    assert accepts(formats["hermes"], HERMES, **answer)
    assert accepts(formats["harmony"], f"{ANALYSIS}{FINAL}[1]", **answer)


def test_a_template_that_takes_one_call_a_turn_gets_each_before_its_result(formats):
    calls = [{"id": name, "function": {"name": name}} for name in "fg"]
    results = [{"role": "tool", "tool_call_id": name, "content": name} for name in "gf"]
    messages = [{"role": "assistant", "tool_calls": calls}, *results]
    f, g = ({"role": "assistant", "tool_calls": [call]} for call in calls)
    assert with_tools(messages, [], formats["llama"].chat)[0] == [g, results[0], f, results[1]]
