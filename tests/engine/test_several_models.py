import runpy
import weakref
from pathlib import Path

import psutil
import pytest

from minivllm import GenerationError, SamplingParams
from support.models import SMOL, load

EXAMPLE = Path(__file__).parents[2] / "examples" / "cascade.py"


def test_unsure_answers_go_to_the_second_model_and_closing_frees_it(tiny):
    cascade, questions = (
        runpy.run_path(EXAMPLE)["cascade"],
        ["Say hello.", "What is 2 + 2?", "Name a fruit."],
    )
    with load(tiny()) as small, load(SMOL) as large:
        first = cascade(small, large, questions, threshold=0)
        assert {answer.model for answer in first} == {str(tiny())}
        middle = sorted(answer.confidence for answer in first)[1]
        second = cascade(small, large, questions, threshold=middle)
        [(question, passed)] = [
            pair for pair in zip(questions, second, strict=True) if pair[1].model == SMOL
        ]
        assert passed.confidence < middle
        [direct] = large.chat(
            [{"role": "user", "content": question}], SamplingParams(temperature=0, max_tokens=64)
        )
        assert passed.text == direct.outputs[0].text
        weights, resident = large.memory_stats()["weight_bytes"], psutil.Process().memory_info().rss
    assert resident - psutil.Process().memory_info().rss > 0.9 * weights


def test_closing_ends_open_streams_and_later_calls(tiny):
    llm = load(tiny())
    decoder, stream = (
        weakref.ref(llm._engine.executor.decoder),
        llm.stream("Hi", SamplingParams(ignore_eos=True)),
    )
    next(stream)
    llm.close()
    llm.close()
    assert decoder() is None
    with pytest.raises(GenerationError, match="closed"):
        list(stream)
    with pytest.raises(ValueError, match="closed"):
        llm.generate("Hi")
