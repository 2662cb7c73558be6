import copy
import gc
import json
import pickle
import runpy
import weakref
from dataclasses import FrozenInstanceError, asdict
from pathlib import Path

import psutil
import pytest

from minivllm import LLM, EngineConfig, GenerationError, SamplingParams
from support.models import SMOL, edited_copy, load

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
        weakref.ref(llm._engine.executor.runner.decoder),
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


def test_a_model_is_freed_as_soon_as_its_llm_is_dropped(tiny):
    llm = load(tiny())
    llm.generate("Hi")
    decoder = weakref.ref(llm._engine.executor.runner.decoder)
    gc.disable()
    try:
        del llm
        assert decoder() is None
    finally:
        gc.enable()


def test_resolved_options_do_not_outlive_their_model(tiny, tmp_path):
    changes = {"dtype": "bfloat16", "max_position_embeddings": 64}
    other = edited_copy(tiny("qwen3"), tmp_path, **changes)
    first = LLM(
        tiny(), device="cpu", load_format="dummy", kv_cache_memory="1MiB", block_size="auto"
    )
    asked = {
        "device": "cpu",
        "load_format": "dummy",
        "kv_cache_memory": 2**20,
        "block_size": "auto",
    }
    assert EngineConfig.load(first.config, model=other) == EngineConfig(model=other, **asked)
    assert "auto" not in asdict(first.config).values()

    second = LLM(other, config=first.config)
    assert (first.config.dtype, first.config.max_model_len) == ("float32", 512)
    assert (second.config.dtype, second.config.max_model_len) == ("bfloat16", 64)
    assert second.config.num_kv_blocks == 2**20 // second.memory_stats()["block_bytes"]


def test_an_arithmetic_that_was_asked_for_outlives_other_changes():
    assert (
        EngineConfig.load(EngineConfig(arithmetic="float32"), dtype="bf16").arithmetic == "float32"
    )


def test_a_running_engines_config_is_still_a_plain_frozen_dataclass(tiny):
    config = LLM(tiny(), num_kv_blocks=8).config
    assert EngineConfig(**json.loads(json.dumps(vars(config)))) == config
    with pytest.raises(FrozenInstanceError):
        config.note = "mine"
    for duplicate in (pickle.loads(pickle.dumps(config)), copy.deepcopy(config)):
        assert duplicate == config
        assert EngineConfig.load(duplicate).dtype == "auto"
