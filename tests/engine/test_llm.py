import contextlib
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch

from minivllm import LLM, GenerationError, SamplingParams
from minivllm.core.spans import next_span
from support.models import BOS, edited_copy, load, random_prompt

GREEDY = SamplingParams(temperature=0, max_tokens=20, ignore_eos=True)


@pytest.fixture(scope="module")
def llm(tiny):
    return load(tiny())


def assert_nothing_held(llm):
    pool = llm._engine.core.scheduler.kv.pool
    assert (
        llm._engine.core.idle
        and pool.num_free == pool.num_blocks
        and not llm._engine.num_open_requests
    )


def test_outputs_have_vllms_shape(llm):
    params = [SamplingParams(max_tokens=n, ignore_eos=True, logprobs=2) for n in (5, 1, 3)]
    prompts = ["Hi", {"prompt": "Hi"}, {"prompt_token_ids": np.array([BOS, 39, 72])}]
    outputs = llm.generate(prompts, sampling_params=params, use_tqdm=False)
    assert [output.prompt for output in outputs] == ["Hi", "Hi", None]
    assert [output.prompt_token_ids for output in outputs] == [[BOS, 39, 72]] * 3
    assert [len(output.outputs[0].token_ids) for output in outputs] == [5, 1, 3]
    first = outputs[0].outputs[0]
    assert outputs[0].finished and first.finish_reason == "length"
    chosen = [entry[token] for token, entry in zip(first.token_ids, first.logprobs, strict=True)]
    assert first.cumulative_logprob == pytest.approx(sum(one.logprob for one in chosen))
    assert "".join(one.decoded_token for one in chosen) == llm.get_tokenizer().decode(
        first.token_ids
    )
    assert all({1, 2} <= {one.rank for one in entry.values()} for entry in first.logprobs)
    assert llm.generate([]) == []


def test_a_template_that_writes_bos_gets_one(llm):
    parts = [{"type": "text", "text": "Hi"}]
    outputs = llm.chat([[{"role": "user", "content": content}] for content in ("Hi", parts)])
    assert [output.prompt for output in outputs] == ["<s>[user]Hi[assistant]"] * 2
    assert outputs[0].prompt_token_ids.count(BOS) == 1


def test_a_stream_joins_to_the_output(llm):
    prompts = ["one", "two and more"]
    chunks = list(llm.stream(prompts, GREEDY))
    for index, output in enumerate(llm.generate(prompts, GREEDY)):
        own, whole = [chunk for chunk in chunks if chunk.index == index], output.outputs[0]
        assert "".join(chunk.text for chunk in own) == whole.text
        assert whole.text == llm.get_tokenizer().decode(whole.token_ids, skip_special_tokens=True)
        assert [token for chunk in own for token in chunk.token_ids] == whole.token_ids
        assert [chunk.finish_reason for chunk in own] == [None] * 19 + ["length"]


def test_closing_a_stream_aborts_it(llm):
    stream = llm.stream(["one", "two"], GREEDY)
    next(stream)
    assert not llm.reset_prefix_cache()
    stream.close()
    assert_nothing_held(llm)


def test_a_stop_string_frees_the_request(llm):
    [output] = llm.generate("x", SamplingParams(logit_bias={64: 100}, stop=["b", "aaa"]))
    completion = output.outputs[0]
    assert (completion.text, completion.finish_reason, completion.stop_reason) == (
        "",
        "stop",
        "aaa",
    )
    assert len(completion.token_ids) == 3
    assert_nothing_held(llm)


def test_an_interrupt_leaves_the_engine_usable(llm, monkeypatch):
    expected = llm.generate("one", GREEDY)[0].outputs

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("minivllm.runtime.sampler.sample_spans", interrupt)
        llm.generate(["one", "two"], GREEDY)
    assert_nothing_held(llm)
    assert llm.generate("one", GREEDY)[0].outputs == expected


def test_an_interrupt_inside_the_pool_loses_no_block_and_ends_open_streams(llm, monkeypatch):
    other = llm.stream("two", GREEDY)
    next(other)
    allocate = llm._engine.core.scheduler.kv.pool.allocate

    def interrupt():
        allocate()
        raise KeyboardInterrupt

    monkeypatch.setattr(llm._engine.core.scheduler.kv.pool, "allocate", interrupt)
    with pytest.raises(KeyboardInterrupt):
        llm.generate("one", GREEDY)
    with pytest.raises(GenerationError, match="KeyboardInterrupt"):
        list(other)
    assert_nothing_held(llm)


def test_a_stop_string_in_the_last_held_text_is_found(llm):
    [half] = llm.get_tokenizer().encode("é", add_special_tokens=False)[:1]
    params = SamplingParams(max_tokens=1, logit_bias={half: 100}, stop="\ufffd")
    completion = llm.generate("x", params)[0].outputs[0]
    assert (completion.text, completion.finish_reason) == ("", "stop")


def test_vllm_keywords_pass_only_when_they_ask_for_nothing(tiny):
    assert load(tiny(), trust_remote_code=True, tensor_parallel_size=1, seed=None).config.seed == 0
    with pytest.raises(ValueError, match="enable_sleep_mode"):
        load(tiny(), enable_sleep_mode=True)


def test_linear_rope_stretches_the_limit(tiny):
    assert load(tiny("llama-linear")).config.max_model_len == 4 * 512


def test_threads_share_engines(llm, tiny):
    prompts, other = [random_prompt(20 + i, seed=i) for i in range(12)], load(tiny(), threads=3)
    expected = [output.outputs for output in llm.generate(prompts, GREEDY)]
    with ThreadPoolExecutor(4) as threads:
        outputs = threads.map(lambda i: (llm, other)[i % 2].generate(prompts[i], GREEDY), range(12))
    assert [output.outputs for [output] in outputs] == expected


@pytest.mark.parametrize(
    ("prompts", "params", "message"),
    [
        (["fine", ""], None, "Prompt 2 of 2: The prompt is empty"),
        ("x" * 600, None, "601 tokens, and max_model_len is 512"),
        ("\ud800", None, "not valid Unicode"),
        ([3, 4], None, "A prompt is text"),
        ({"messages": [{"role": "user"}]}, None, "A message needs"),
        (["a", "b"], [GREEDY], "one for each of the 2 prompts"),
    ],
)
def test_a_bad_call_starts_nothing(llm, prompts, params, message):
    with pytest.raises(ValueError, match=message):
        llm.generate(prompts, params)
    assert_nothing_held(llm)


def test_output_ends_at_max_model_len(tiny):
    llm = load(tiny(), max_model_len=10)
    [output] = llm.generate(random_prompt(7), SamplingParams(max_tokens=None, ignore_eos=True))
    assert (len(output.outputs[0].token_ids), output.outputs[0].finish_reason) == (3, "length")


def test_the_pool_takes_memory_only_as_it_fills(tiny):
    before = psutil.Process().memory_info().rss
    llm = LLM(tiny(), device="cpu", kv_cache_memory="1GiB")
    llm.generate(random_prompt(100), GREEDY)
    assert llm.config.num_kv_blocks == 2**30 // (2 * 2 * 3 * 16 * 8 * 4)
    assert psutil.Process().memory_info().rss - before < 2**28


def test_truncated_weights_are_named(tiny, tmp_path):
    weights = edited_copy(tiny(), tmp_path) / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(ValueError, match=r"model\.safetensors is truncated"):
        load(tmp_path)


def test_without_the_c_kernels_auto_warns_and_cpu_refuses(tiny, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "minivllm_kernels.cpu._native", None)
    assert LLM(tiny(), device="cpu").config.backend == "reference"
    assert "slow reference back end" in caplog.text
    with pytest.raises(ValueError, match="were not built"):
        load(tiny())


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_can_generate(tiny):
    script = f"""
import os
from minivllm import LLM, SamplingParams
llm, params = LLM({str(tiny())!r}, device="cpu", threads=2), SamplingParams(seed=1)
expected = llm.generate("x" * 99, params)[0].outputs
if os.fork() == 0:
    os._exit(llm.generate("x" * 99, params)[0].outputs != expected)
raise SystemExit(os.wait()[1] != 0)
"""
    assert subprocess.run([sys.executable, "-c", script], timeout=120).returncode == 0


def test_an_interrupt_at_any_moment_leaves_the_engine_sound(tiny):
    """Raised at the start of every 97th Python call in turn, which is where signals are handled."""
    llm = load(tiny(), enable_prefix_caching=False)
    params = SamplingParams(temperature=0, max_tokens=3, prompt_logprobs=0)
    prompts = [random_prompt(5), random_prompt(9)]
    expected = [one.outputs for one in llm.generate(prompts, params)]
    for moment in range(300, 2500, 97):
        calls = iter(range(moment, -1, -1))

        def interrupt(frame, event, argument, calls=calls):
            if next(calls) == 0:
                raise KeyboardInterrupt

        with contextlib.suppress(KeyboardInterrupt):
            sys.settrace(interrupt)
            try:
                llm.generate(prompts, SamplingParams(max_tokens=3))
            finally:
                sys.settrace(None)
        assert [one.outputs for one in llm.generate(prompts, params)] == expected


def test_a_settled_config_can_start_an_engine_of_another_precision(tiny):
    config = load(tiny(), dtype="bfloat16").config
    assert LLM(config=config).config == config
    assert LLM(config=config, kv_cache_dtype="float32").config.arithmetic == "float32"
    assert LLM(config=config, backend="reference").config.backend == "reference"


def test_calls_inside_and_outside_inference_mode_share_an_engine(tiny):
    llm, params = load(tiny()), SamplingParams(temperature=0, logit_bias={5: 1}, logprobs=1)
    with torch.inference_mode():
        [inside] = llm.generate("Hi", params)
    assert llm.generate("Hi", params)[0].outputs == inside.outputs


def test_a_stream_that_is_collected_during_a_step_is_aborted_after_it(llm, monkeypatch):
    expected = llm.generate("one", GREEDY)[0].outputs
    streams = [llm.stream("two", GREEDY)]
    next(streams[0])

    def drop_the_stream(request, budget):
        streams.clear()  # The scheduler is walking its running requests.
        return next_span(request, budget)

    monkeypatch.setattr("minivllm.core.scheduler.next_span", drop_the_stream)
    assert llm.generate("one", GREEDY)[0].outputs == expected
    assert_nothing_held(llm)
