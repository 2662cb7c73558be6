import json
import math
import re
import signal
import subprocess
from pathlib import Path

import pytest
import typer

from minivllm import SamplingParams
from minivllm.text.prompt_file import parse_prompts
from minivllm_cli.app import app
from minivllm_reports.document import visible
from release.surface import commands
from support.commands import COMMAND, minivllm, record_of, small, spawn
from support.models import BOS, byte_tokenizer, edited_copy, load

SLOW_IMPORTS = {"torch", "transformers", "numpy", "pandas", "pydantic", "scipy", "ruamel", "gguf"}


def test_text_goes_to_stdout_in_order_and_speed_to_stderr(tiny):
    run = minivllm(
        "run", "a longer first prompt", "-", *small(tiny()), "--max-tokens", 9, stdin="b\n"
    )
    chats = [[{"role": "user", "content": text}] for text in ("a longer first prompt", "b")]
    outputs = load(tiny()).chat(chats, SamplingParams(temperature=0, max_tokens=9))
    assert run.stdout == "\n\n".join(visible(one.outputs[0].text) for one in outputs) + "\n"
    [summary] = run.stderr.splitlines()
    assert "tok/s" in summary and "cpu back end" in summary


def test_a_record_from_a_file_of_prompts_and_a_config(tiny, tmp_path):
    lines = [
        {"id": 7, "prompt": "Hi", "max_tokens": 2},
        {"prompt_token_ids": [5, 6], "logprobs": 1},
        {"messages": [{"role": "user", "content": "Hi"}]},
    ]
    (tmp_path / "p.jsonl").write_text("\r\n\r\n".join(map(json.dumps, lines)), "utf-16")
    (tmp_path / "c.yaml").write_text("block_size: 24\nmax_num_seqs: 2\n")
    record = record_of(
        *("run", "--file", tmp_path / "p.jsonl", "--raw", "--max-tokens", 4, "--ignore-eos"),
        *("--config", tmp_path / "c.yaml", "--max-num-seqs", 3, *small(tiny())),
    )
    assert (record["schema_version"], record["backend"]) == (1, "cpu")
    assert (record["options"]["block_size"], record["options"]["max_num_seqs"]) == (24, 3)
    first, second, third = record["outputs"]
    assert first["prompt_token_ids"] == [BOS, 39, 72] and len(first["token_ids"]) == 2
    assert len(second["logprobs"]) == 4 and third["prompt"] == "<s>[user]Hi[assistant]"


def test_the_system_message_and_errors_reach_each_line_of_a_file(tiny, tmp_path):
    path = tmp_path / "p.jsonl"
    path.write_text('{"messages": [{"role": "user", "content": "x"}], "max_new_tokens": 1}\n')
    [output] = record_of("run", "-f", path, "--system", "S", *small(tiny()))["outputs"]
    assert (output["prompt"], len(output["token_ids"])) == ("<s>[system]S[user]x[assistant]", 1)
    path.write_text('{"prompt": "a"}\n\n{"prompt_token_ids": [999]}')
    assert "line 3: Token id 999" in minivllm("run", "-f", path, *small(tiny()), status=2).stderr


def test_a_model_cannot_send_the_terminal_an_escape(tiny):
    [escape] = byte_tokenizer().encode("\x1b", add_special_tokens=False)
    run = minivllm("run", "x", *small(tiny()), "--max-tokens", 2, "--logit-bias", f"{escape}=99")
    assert run.stdout == "\\x1b\\x1b\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["x", "--model", "/no/such/folder"], "is not a folder"),
        (["x", "--model", "nobody/nothing"], "could not be downloaded"),
        (["x", "--block-size", "300"], "block_size must be a whole number from 1 to 256"),
        (["x", "--blok-size", "3"], "--block-size"),
        (["x", "--top-p", "2"], "top_p must be"),
        (["x", "--output-json", "/no/such/r.json"], "there is no folder"),
        (["--file", "/no/such.txt"], "Cannot read /no/such.txt"),
        ([], "The prompt is empty"),
        (["x" * 600], "max_model_len is 512"),
        (["x", "--kv-cache-memory", "900TiB"], "free. Lower --kv-cache-memory"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_mistake_gets_a_line_or_two(tiny, arguments, message, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    run = minivllm("run", *small(tiny()), *arguments, status=2)
    errors = [line for line in run.stderr.splitlines() if not line.startswith("Fetching")]
    assert run.stdout == "" and message in errors[0] and len(errors) <= 2


def test_debug_shows_the_traceback(tiny, tmp_path):
    folder = edited_copy(tiny(), tmp_path, model_type="mamba")
    run = minivllm("run", "x", "--model", folder, status=2, MINIVLLM_LOG_LEVEL="DEBUG")
    assert "Traceback" in run.stderr and "'mamba' is not supported" in run.stderr


@pytest.mark.slow
@pytest.mark.parametrize(("how", "status"), [("interrupt", 130), ("close the pipe", 141)])
def test_stopping_early_is_clean(tiny, tmp_path, how, status):
    (tmp_path / "p.txt").write_text("x\n" * 2000)
    arguments = ["run", "--file", tmp_path / "p.txt", *small(tiny()), "--max-num-seqs", "1"]
    arguments += ["--logit-bias", "64=99", "--output-json", tmp_path / "r.json"]
    with subprocess.Popen(
        [*COMMAND, *arguments],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    ) as process:
        assert process.stdout.read(1) == b"a"
        process.send_signal(signal.SIGINT) if how == "interrupt" else process.stdout.close()
        assert process.wait(60) == status
        assert b"Traceback" not in process.stderr.read()
    assert [path.name for path in tmp_path.iterdir()] == ["p.txt"]


def output_without_slow_imports(*arguments):
    """What Typer imports is left out: some of its versions parse every flag with pydantic."""
    run = spawn(*arguments, PYTHONPROFILEIMPORTTIME="1")
    imported = set()
    typer_depth = math.inf
    # A module is listed after those that it imports, and is indented less.
    for indent, module in reversed(re.findall(r"(?m)\|( +)(\S+)$", run.stderr)):
        if len(indent) <= typer_depth:
            imported.add(module)
            typer_depth = len(indent) if module.startswith("typer") else math.inf
    assert {"typer", "minivllm.config"} <= imported
    assert not imported & SLOW_IMPORTS
    return run.stdout


@pytest.mark.slow
@pytest.mark.parametrize("command", commands(typer.main.get_command(app)))
def test_help_loads_no_torch(command):
    _, *words = command.split()
    text = output_without_slow_imports(*words, "--help")
    assert f"Usage: {command}" in text
    assert not re.search(r"(?m)…|\w\.\.\.$", text)  # Nothing is cut short.


def test_memdiff_loads_no_torch():
    folder = Path(__file__).parents[1] / "release" / "1"
    snapshots = folder / "before.pkl.gz", folder / "after.pkl.gz"
    assert "train.py:3" in output_without_slow_imports("memdiff", *snapshots)


def test_exported_numbers_are_numbers():
    [entry] = parse_prompts('{"text": "a", "max_tokens": 8.0, "top_p": "0.5", "stop": "8"}', "p")
    assert repr(entry.sampling) == repr({"max_tokens": 8, "top_p": 0.5, "stop": "8"})


def test_text_lines_keep_what_looks_like_a_line_break_to_python():
    entries = parse_prompts("a\u2028b\n\n {c} \n", "p")
    assert [(one.where, one.prompt["prompt"]) for one in entries] == [
        ("p, line 1", "a\u2028b"),
        ("p, line 3", " {c}"),
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"prompt": "a"}\n{"prompt": \n', "line 2: not valid JSON"),
        ('{"prompt": "a"}\n\n{"question": "b"}', 'line 3: expected an object with "prompt"'),
        ('{"prompt": "a", "max_token": 3}', "line 1: unknown key 'max_token'. Did you mean"),
        ("\n \n", "holds no prompts"),
    ],
)
def test_a_wrong_prompt_file_names_the_line(text, message):
    with pytest.raises(ValueError, match=message):
        parse_prompts(text, "p.jsonl")


def test_the_fields_of_a_file_that_are_ignored_are_named_once(tiny):
    row = '{"prompt_token_ids": [1, 2], "max_tokens": 1, "output_tokens": 3, "system": "x"}\n'
    run = minivllm("run", "--file", "-", *small(tiny()), stdin=row * 2)
    assert run.stderr.count("warning: Ignored the field(s) output_tokens, system.\n") == 1
