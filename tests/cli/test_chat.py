import re
import signal
from unittest import mock

from minivllm import SamplingParams
from minivllm_cli import chat
from minivllm_reports.document import visible
from support.commands import minivllm, small
from support.models import edited_copy, load

LETTERS = '{"regex": "[a-z]{20}"}'  # Such an answer reads back as the tokens that wrote it.
FLAGS = "--temperature", 0, "--structured-outputs", LETTERS, "--system", "Be brief."


def test_each_turn_has_the_history_and_hits_the_cache(tiny):
    lines = "Hello there\n\n/help\nAnd then?\n/clear\nHello there\n/exit\nunread\n"
    run = minivllm("chat", *small(tiny()), *FLAGS, stdin=lines)

    llm = load(tiny())
    params = SamplingParams(temperature=0, max_tokens=99, structured_outputs=LETTERS)
    messages = [{"role": "system", "content": "Be brief."}]
    answers, lengths = [], []
    for text in ("Hello there", "And then?"):
        messages.append({"role": "user", "content": text})
        [result] = llm.chat(messages, params)
        answers.append(visible(result.outputs[0].text))
        lengths.append(len(result.prompt_token_ids))
        messages.append({"role": "assistant", "content": result.outputs[0].text})
    assert run.stdout.splitlines() == [*answers, answers[0]]
    assert "/clear forgets" in run.stderr
    turns = re.findall(r"(\d+) tokens in \((\d+) cached\), 21 out \| first .* tok/s", run.stderr)
    first, second = lengths
    expected = [(first, 0), (second, (first + 20) // 16 * 16), (first, (first - 1) // 16 * 16)]
    assert [tuple(map(int, turn)) for turn in turns] == expected


def test_what_cannot_be_answered(tiny, tmp_path):
    assert "512" in minivllm("chat", *small(tiny()), stdin="a" * 600, status=2).stderr
    (edited_copy(tiny(), tmp_path) / "chat_template.jinja").unlink()
    assert "no chat template" in minivllm("chat", *small(tmp_path), status=2).stderr


def test_ctrl_c_at_the_prompt_drops_only_the_line():
    with mock.patch("builtins.input", side_effect=[KeyboardInterrupt, "Hi"]):
        assert [chat._read_line(is_interactive=True) for _ in range(2)] == ["", "Hi"]


def test_a_stopped_answer_keeps_the_history_and_the_cache(tiny, capsys):
    llm = load(tiny())
    conversation = chat.Conversation(llm, SamplingParams(max_tokens=9, ignore_eos=True), None)
    runner = llm._engine.executor.runner
    execute = runner.execute

    def interrupted(plan):
        signal.raise_signal(signal.SIGINT)
        return execute(plan)

    with mock.patch("sys.stdin"), mock.patch.object(runner, "execute", interrupted):
        conversation.take_turn("A question that fills some blocks of the cache.")
        conversation.take_turn("Go on.")
    turns = re.findall(
        r"(\d+) tokens in \((\d+) cached\), 1 out \(stopped", capsys.readouterr().err
    )
    (first, _), (_, cached) = turns
    assert int(cached) == int(first) // 16 * 16 > 0
