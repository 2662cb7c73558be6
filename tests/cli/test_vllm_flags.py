"""Command lines of `vllm bench`, with the work that its source makes of them."""

import json
import shlex
from pathlib import Path

import pytest

from minivllm_cli.vllm_flags import from_vllm
from support.commands import minivllm, record_of


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    turns = [{"from": "human", "value": "ab"}, {"from": "gpt", "value": "cde"}]
    Path("chats.json").write_text(json.dumps([{"conversations": turns}]))
    Path("custom.jsonl").write_text('{"prompt_token_ids": [1], "output_tokens": 7}\n' * 20)
    row = '{"timestamp": %d, "input_length": 32, "output_length": 1, "hash_ids": [1, 2]}\n'
    Path("timed.jsonl").write_text(row % 0 + row % 8)


CUSTOM = "--dataset-name custom --dataset-path custom.jsonl"
TIMED = "--dataset-name timed_trace --dataset-path timed.jsonl"


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (
            "--dataset-name random --random_input_len 9 --random-output-len=3 --num_prompts 2",
            {"input_lens": [9, 9], "output_lens": [3, 3]},
        ),
        (
            "--input-len 10 --output-len 5 --random-range-ratio .25 --random-prefix-len 4",
            {"input_len": [11, 17], "output_len": [3, 7], "prefix_len": 4},
        ),
        (
            """--random-range-ratio '{"input": 0.5, "output": 0}' --input-len 10""",
            {"input_len": [5, 15], "output_len": None},
        ),
        (
            "--dataset-name prefix_repetition --prefix-repetition-suffix-len 4",
            {"input_len": [260, 260], "prefix_len": 256, "num_prefixes": 10},
        ),
        ("--burstiness inf --request-rate 4 --num-prompts 3", {"arrivals": [0, 0.25, 0.5]}),
        ("--max-concurrency 0 --request-rate inf", {"max_concurrency": None, "arrivals": None}),
        ("--dataset-path chats.json", {"input_lens": [2], "output_lens": [3]}),
        ("--dataset chats.json --sharegpt-output-len 8", {"output_lens": [8]}),
        ("--dataset chats.json --random-input-len 9 --random-output-len 8", {"output_lens": [3]}),
        ("--dataset chats.json --input-len 9 --random-range-ratio 0.5", {"input_lens": [2]}),
        (
            "--dataset-name random --random-output-len 7 --sharegpt-output-len 9 --num-prompts 1",
            {"output_lens": [7]},
        ),
        (f"{CUSTOM} --custom-output-len -1 --num-prompts -1", {"output_tokens": 140}),
        (f"{CUSTOM} --custom-output-len 2 --disable-shuffle", {"output_tokens": 32}),
        (TIMED, {"arrivals": [0, 8], "prefix_block": 16}),
        (f"{TIMED} --timed-trace-sec-multiplier 0.5 --self-timed", {"arrivals": [0, 4]}),
        (
            f"{TIMED} --no-self-timed --timed-trace-chunk-hash-size 8",
            {"arrivals": None, "prefix_block": 8},
        ),
    ],
)
def test_the_workload(tiny, flags, expected):
    words = ["bench", "throughput", "--dry-run", "--model", tiny(), *shlex.split(flags)]
    workload = record_of(*words)["workload"]
    assert {key: (workload["options"] | workload)[key] for key in expected} == expected


def test_results_are_saved_and_what_is_ignored_is_said(tiny):
    flags = "--save-result --result-dir out --result-filename r.json --metadata a=1 b=2 -tp 1"
    flags += " --metric-percentiles 50,99 --goodput ttft:1e3 tpot:inf --trust-remote-code"
    run = minivllm("bench", "--dry-run", "--model", tiny(), *flags.split())
    assert run.stderr == "warning: Ignored vLLM's --metric-percentiles, --metadata.\n"
    assert json.loads(Path("out/r.json").read_text())["kind"] == "bench.workload"


@pytest.mark.parametrize(
    ("flags", "ours"),
    [
        ("--port 9", "--base-url=http://127.0.0.1:9"),
        ("--host ::1 --backend vllm", "--base-url=http://[::1]:8000"),
        ("--backend cpu", "--backend=cpu"),
        ("--chat-template-kwargs {}", ""),
        ("--api-key --a_b --label -q", "--api-key=--a_b --label=-q"),
        ("--base-url U --model a --tokenizer b", "--base-url=U --model=b --served-model-name=a"),
    ],
)
def test_the_server(flags, ours):
    assert set(from_vllm(["bench", "serve", *flags.split()])[2:]) == set(ours.split())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--dataset-name hf", "Unknown --dataset-name 'hf'. Use one of: random"),
        ("--dataset-name sharegpt", "needs a --dataset-path"),
        ("--random-range-ratio 1", "from 0 to below 1"),
        ("--input-len 1:9 --random-range-ratio 0.5", "--input-len is one number"),
        ("throughput --n 2", "one output for each prompt"),
        ("latency --model a --tokenizer b", "its own tokenizer"),
        ("--no-enable-chunked-prefill", "Chunked prefill is always on"),
        ("serve --header x", "header must be NAME=VALUE"),
        ("--random-prefix-len", "expected one argument"),
    ],
)
def test_a_mistake_gets_one_line(flags, message):
    [line] = minivllm("bench", *flags.split(), status=2).stderr.splitlines()
    assert message in line


def test_a_flag_of_another_data_set_is_said_to_be_ignored(tiny):
    flags = [*CUSTOM.split(), "--random-output-len", 8, "--skip-chat-template"]
    run = minivllm("bench", "--dry-run", "--model", tiny(), *flags)
    assert run.stderr == "warning: --dataset-name custom ignores --random-output-len.\n"


def test_the_sides_of_ab_may_be_spelled_as_flags():
    words = from_vllm(["bench", "ab", "-a", "--backend=cpu", "--b", "--backend=reference"])
    assert words[2:] == ["--a=--backend=cpu", "--b=--backend=reference"]


@pytest.mark.parametrize(("flag", "value"), [("", "true"), ("--no-self-timed", "false")])
def test_a_sweep_is_given_a_value_for_trace_times(flag, value):
    words = from_vllm(["bench", "sweep", *f"{TIMED} {flag}".split()])
    assert [word for word in words if "trace-times" in word] == [f"--trace-times={value}"]


def test_logprobs_are_asked_for_as_the_chat_route_spells_them():
    words = from_vllm(["bench", "serve", "--backend", "openai-chat", "--logprobs", "2"])
    assert '--extra-body={"logprobs": true, "top_logprobs": 2}' in words


def test_engine_flags_that_ask_for_what_we_do_and_results_that_are_appended(tiny):
    flags = "--n 1 --enable-chunked-prefill --max-model-len -1"
    flags += " --append-result --result-filename r.json"
    words = ["bench", "throughput", "--dry-run", "--model", tiny(), "--tokenizer", tiny()]
    for count in (1, 2):
        run = minivllm(*words, *flags.split(), "--num-prompts", count)
    assert "r-2.json" in run.stderr
    records = [json.loads(Path(name).read_text()) for name in ("r.json", "r-2.json")]
    assert [len(record["workload"]["input_lens"]) for record in records] == [1, 2]


@pytest.mark.parametrize(
    ("flags", "ours"),
    [
        ("m -tp 1 --max_model_len -1", "m --tensor-parallel-size 1 --max-model-len -1"),
        ("m --tokenizer m --enable-chunked-prefill --trust-remote-code", "m"),
        ("--enable-log-requests", "--log-requests"),
        ("m --served-model-name a", "--served-model-name=a m"),
        ("--served-model-name a m", "--served-model-name a m"),
    ],
)
def test_the_flags_of_vllm_serve(flags, ours):
    assert from_vllm(["serve", *flags.split()]) == ["serve", *ours.split()]


def test_several_names_on_the_command_line_are_pointed_to_the_file():
    with pytest.raises(ValueError, match="List several in a --config file"):
        from_vllm(["serve", "m", "--served-model-name", "a", "b"])
