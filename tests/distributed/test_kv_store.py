"""KV shared through a real Redis."""

import signal

import pytest

from minivllm import EngineConfig, SamplingParams
from minivllm.core.kv import connector
from support.commands import eventually
from support.models import edited_copy, load, random_prompt

PARAMS = SamplingParams(seed=1, max_tokens=30, ignore_eos=True, logprobs=2)
PROMPT = random_prompt(100)

pytestmark = pytest.mark.service


def answer(folder, store, prompt=PROMPT, **options):
    with load(folder, kv_store=store.url, **{"kv_store_timeout": 20} | options) as llm:
        [output] = llm.generate(prompt, PARAMS)
    return output.num_cached_tokens, output.outputs


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"kv_cache_dtype": "int8", "sliding_window": 30, "max_num_batched_tokens": 20},
        {"pipeline_parallel_size": 2},
    ],
    ids=str,
)
def test_a_prefix_that_one_engine_computed_is_a_hit_on_another(tiny, store, options):
    cached, expected = answer(tiny(), store, **options)
    assert cached == 0 and store.dbsize() == 6
    assert answer(tiny(), store, **options) == (96, expected)


def test_fetched_blocks_join_those_in_a_small_pool_and_in_swap(tiny, store):
    prompts = [random_prompt(100, seed) for seed in range(4)]
    with load(tiny(), kv_store=store.url) as llm:
        expected = [one.outputs for one in llm.generate(prompts, PARAMS)]
    with load(
        tiny(), kv_store=store.url, kv_store_timeout=20, num_kv_blocks=12, swap_space="1MiB"
    ) as llm:
        llm.generate({"prompt_token_ids": prompts[0]["prompt_token_ids"][:40]}, PARAMS)
        for _ in range(2):
            outputs = llm.generate(prompts, PARAMS)
            assert [one.outputs for one in outputs] == expected
        assert [one.num_cached_tokens for one in outputs] == [96] * 4
        llm._engine.core.scheduler.kv.pool.audit()


@pytest.mark.parametrize("name", ["llama", "mistral", "gemma3-uneven"])
def test_a_store_that_lost_a_hot_prefix_gets_it_again(tiny, store, monkeypatch, name):
    with load(tiny(name), kv_store=store.url, kv_store_timeout=20) as llm:
        llm.generate(PROMPT, PARAMS)
        eventually(lambda: store.dbsize() == 6)
        store.flushall()
        monkeypatch.setattr(connector, "REUPLOAD_SECONDS", 0)
        [expected] = llm.generate(PROMPT, PARAMS)
    assert answer(tiny(name), store) == (96, expected.outputs)


def test_other_weights_precisions_and_layouts_never_hit(tiny, store, tmp_path):
    answer(tiny(), store)
    other = edited_copy(tiny(), tmp_path / "other")
    assert answer(other, store)[0] == 96  # The same bytes under another name.
    with (other / "model.safetensors").open("r+b") as file:
        file.seek(-4, 2)
        file.write(b"\0\0\x80\x3f")
    assert answer(other, store)[0] == 0
    assert (
        answer(edited_copy(tiny(), tmp_path / "rope", rope_parameters={"rope_theta": 5.0}), store)[
            0
        ]
        == 0
    )
    for options in (
        {"backend": "reference"},
        {"quantization": "int8"},
        {"kv_cache_dtype": "float16"},
        {"block_size": 32},
    ):
        assert answer(tiny(), store, **options)[0] == 0


@pytest.mark.parametrize("damage", ["a bit", "cut short", "swapped", "another type"])
def test_a_damaged_value_costs_a_recompute_and_is_replaced(tiny, store, damage):
    _, expected = answer(tiny(), store)
    keys = store.keys()
    values = store.mget(keys)
    for key, value, other in zip(keys, values, values[1:] + values[:1], strict=True):
        store.delete(key)
        if damage == "another type":
            store.rpush(key, value)
        else:
            store.set(
                key,
                {
                    "a bit": value[:-1] + bytes([value[-1] ^ 1]),
                    "cut short": value[:-8],
                    "swapped": other,
                }[damage],
            )
    assert answer(tiny(), store) == (0, expected)
    assert answer(tiny(), store) == (96, expected)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "hung"])
def test_stopping_the_store_in_mid_run_costs_only_a_recompute(tiny, store, how):
    prompts = [random_prompt(100, seed) for seed in range(3)]
    with load(tiny(), kv_store=store.url) as llm:
        expected = [one.outputs for one in llm.generate(prompts, PARAMS)]
    with load(tiny(), kv_store=store.url, kv_store_timeout=1) as llm:
        running = llm.stream(prompts[0], PARAMS)
        assert next(running).output.num_cached_tokens == 96
        store.process.send_signal(how)
        later = llm.generate(prompts[1:], PARAMS)
        assert [list(running)[-1].output.outputs, *(one.outputs for one in later)] == expected
        assert [one.num_cached_tokens for one in later] == [0, 0]


@pytest.mark.parametrize(
    ("url", "message"),
    [("http://a", "must be a URL"), ("redis://:secret@a", "put its password in")],
)
def test_bad_addresses_are_refused(url, message):
    with pytest.raises(ValueError, match=message):
        EngineConfig(kv_store=url)


def test_a_full_store_that_refuses_writes_still_gives_hits(tiny, store, caplog):
    _, expected = answer(tiny(), store)
    store.config_set("maxmemory", 1)
    with load(tiny(), kv_store=store.url, kv_store_timeout=20) as llm:
        llm.generate(random_prompt(100, seed=9), PARAMS)
        eventually(lambda: "refuses writes" in caplog.text)
        [output] = llm.generate(PROMPT, PARAMS)
    assert (output.num_cached_tokens, output.outputs, store.dbsize()) == (96, expected, 6)
