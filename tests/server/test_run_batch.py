import json
import signal
from unittest import mock

import pytest

from minivllm import SamplingParams
from minivllm.engine.llm_engine import LLMEngine
from minivllm.server.batch_files import BatchOutput
from minivllm.utils.files import locked
from support.commands import minivllm, small
from support.models import load

pytestmark = pytest.mark.slow

CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3, "temperature": 0}


def line(custom_id, body=CHAT, url="/v1/chat/completions", **changes):
    request = {"custom_id": custom_id, "method": "POST", "url": url, "body": body} | changes
    return json.dumps(request, ensure_ascii=False)


def completion(number, length, **fields):
    body = {
        "prompt": f"é\u2028{number}",
        "max_tokens": length,
        "temperature": 0,
        "ignore_eos": True,
    }
    return line(str(number), body | fields, "/v1/completions")


class Batch:
    def __init__(self, folder, model):
        self.input, self.output = folder / "in.jsonl", folder / "out.jsonl"
        files = "-i", self.input, "-o", self.output
        self.words = ["run-batch", *files, *small(model), "--num-kv-blocks", "256"]

    def write(self, lines):
        self.input.write_text("\n".join(lines))

    def run(self, *flags, status=0):
        return minivllm(*self.words, *flags, status=status).stderr

    def results(self):
        return [json.loads(text) for text in self.output.read_bytes().splitlines()]

    def ids(self):
        return [result["custom_id"] for result in self.results()]


@pytest.fixture
def batch(tmp_path, tiny):
    return Batch(tmp_path, tiny())


def test_results_keep_their_order_and_wait_for_slots(batch, tiny):
    lengths = [40, 2, 9, 1, 20, 3]
    batch.write(completion(number, length, n=2) for number, length in enumerate(lengths))
    config = batch.input.with_name("config.yaml")
    config.write_text("max-queue: 0\nmax-num-seqs: 4\n")
    assert "6 of 6 requests succeeded" in batch.run("--config", config, "--disable-log-requests")
    params = [SamplingParams(temperature=0, max_tokens=n, ignore_eos=True) for n in lengths]
    with load(tiny()) as llm:
        expected = llm.generate([f"é\u2028{number}" for number in range(6)], params)
    texts = [result["response"]["body"]["choices"][1]["text"] for result in batch.results()]
    assert texts == [output.outputs[0].text for output in expected]


def test_each_line_succeeds_or_fails_by_itself(batch):
    lines = {
        line("chat"): None,
        '{"custom_id": "cut': "not valid JSON",
        "[" * 5000: "nested too deep",
        "[]": "JSON object",
        line(7): "custom_id must be a string",
        line("chat", CHAT | {"seed": 1}): "repeats that of line 1",
        line("get", method="GET"): "must be POST",
        line("health", url="/health"): "url must be one of",
        line("stream", CHAT | {"stream": True}): "cannot stream",
        line("top_p", CHAT | {"top_p": 7}): "top_p",
        line("model", CHAT | {"model": "other"}): "not served here",
        line("bad", {"messages": []}, "/v1/messages"): "max_tokens is missing",
        line("messages", CHAT, "/v1/messages"): None,
        line("responses", {"input": "Hi", "max_output_tokens": 2}, "/v1/responses"): None,
        line("tokenize", {"prompt": "Hi"}, "/tokenize"): None,
    }
    batch.write(lines)
    log = batch.run()
    assert "4 of 15 requests succeeded and 11 failed" in log and "Line 10: top_p" in log
    for number, (result, fault) in enumerate(zip(batch.results(), lines.values(), strict=True), 1):
        assert (
            (result["response"]["status_code"] == 200) == (result["error"] is None) == (not fault)
        )
        if fault:
            assert fault in result["error"]["message"] and result["error"]["line"] == number
    assert "and 11 failed" in batch.run()  # A finished run has nothing to add.


def test_it_resumes_from_a_cut_and_only_its_own_output(batch):
    lines = [completion(number, 2) for number in range(3)]
    batch.write(lines)
    batch.run()
    first, second, _ = batch.output.read_bytes().splitlines(keepends=True)
    for rest in (second[:5], second[:-1]):
        batch.output.write_bytes(first + rest)
        assert "has 1 of the 3" in batch.run()
        assert batch.ids() == ["0", "1", "2"] and batch.output.read_bytes().startswith(first)

    whole = batch.output.read_bytes()
    assert "not a result of this input and model" in batch.run("--served-model-name=x", status=2)
    for other, number in (([lines[0], completion(1, 3), lines[2]], 2), (lines[:2], 3)):
        batch.write(other)
        assert f"its line {number} is not a result" in batch.run(status=2)
    with locked(batch.output):
        assert "Another command is using" in batch.run(status=2)
    assert batch.output.read_bytes() == whole
    batch.output.write_text("my notes")
    batch.run(status=2)
    assert batch.output.read_text() == "my notes"


def test_a_dead_engine_fails_no_line(batch):
    batch.write([completion(0, 2)])
    with mock.patch.object(LLMEngine, "step", side_effect=RuntimeError("broken")):
        assert "again to resume" in batch.run(status=2)
    assert not batch.output.exists()
    assert "1 of 1" in batch.run()


def test_files_that_cannot_be_used(batch):
    batch.write(["[", "{", '"custom_id": "1"', "}", "]"])
    assert "has no requests" in batch.run(status=2)
    assert "also an input" in batch.run("-o", batch.input, status=2)
    assert "on this machine" in batch.run("-i", "file://in.jsonl", status=2)
    batch.write([line("1", CHAT | {"model": "other"})])
    assert "0 of 1" in batch.run(status=1)


def test_ctrl_c_leaves_results_to_resume(batch):
    batch.write(completion(number, 30) for number in range(6))
    append = BatchOutput.append

    def interrupt(*arguments):
        append(*arguments)
        signal.raise_signal(signal.SIGINT)

    with mock.patch.object(BatchOutput, "append", interrupt):
        batch.run("--max-num-seqs=1", status=130)
    before = batch.output.read_bytes()
    assert 0 < len(batch.ids()) < 6
    batch.run()
    assert batch.ids() == list("012345") and batch.output.read_bytes().startswith(before)
