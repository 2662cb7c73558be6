import json

import pytest
import torch
import transformers

from minivllm import BeamSearchParams, SamplingParams
from minivllm.cache_spec import CacheLayout, CacheSpec, group_layers
from minivllm.core.step import BlockTransfers
from minivllm.engine.length_history import LengthHistory
from minivllm.runtime.kv_cache import KVMemory
from minivllm.runtime.swap import HostSwap
from minivllm_kernels.reference import ReferenceBackend
from minivllm_kernels.shapes import Heads
from support.commands import minivllm, record_of, small
from support.models import EOS, TRITON_DEVICE, edited_copy, load, random_prompt

STOPS = [EOS, *range(0, 250, 9)]  # Many, so that beams end at different lengths.


@pytest.mark.parametrize(("width", "penalty"), [(1, 1.0), (3, 1.0), (4, 0.0), (5, 2.0)])
@pytest.mark.parametrize("eos", [[EOS], STOPS], ids=["rare", "common"])
def test_beam_search_equals_transformers(tiny, tmp_path, width, penalty, eos):
    folder = edited_copy(tiny(), tmp_path, "generation_config.json", eos_token_id=eos)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    prompts = [random_prompt(length, seed=length) for length in (3, 8, 13)]
    expected = []
    for prompt in prompts:
        found = model.generate(
            torch.tensor([prompt["prompt_token_ids"]]),
            max_new_tokens=12,
            pad_token_id=258,
            **{"num_beams": width, "num_return_sequences": width, "length_penalty": penalty}
            if width > 1
            else {},
        )
        expected.append([[token for token in row if token != 258] for row in found.tolist()])
    params = BeamSearchParams(width, 12, length_penalty=penalty)
    for options in (
        {},
        {"block_size": 4, "num_kv_blocks": 9, "enable_prefix_caching": False},
        {"block_size": 3, "max_num_seqs": 2, "max_num_batched_tokens": 5},
    ):
        llm = load(folder, **options)
        outputs = llm.beam_search(prompts, params)
        found = [
            [[t for t in one.tokens if t != 258] for one in output.sequences] for output in outputs
        ]
        assert found == expected, options
        stats = llm.memory_stats()
        assert (
            stats["owned_blocks"] == stats["orphaned_blocks"] == llm._engine.num_open_requests == 0
        )


def test_beams_share_blocks_and_compute_each_token_once(tiny):
    llm, tokens = load(tiny(), enable_prefix_caching=False), []
    llm._engine.core.observer.on_step = lambda plan, _: tokens.extend(
        len(s.tokens) for s in plan.spans
    )
    [output] = llm.beam_search(random_prompt(100), BeamSearchParams(4, 10, ignore_eos=True))
    assert sum(tokens) == 100 + 9 * 4
    assert llm._engine.core.scheduler.stats.peak_blocks <= 6 + 4
    best = output.sequences[0]
    assert best.score == best.cum_logprob / 10 and best.text.endswith(best.output_text)


def test_samples_stream_apart_and_stop_apart(tiny):
    llm = load(tiny())
    params = SamplingParams(n=4, seed=3, max_tokens=30, stop_token_ids=STOPS, prompt_logprobs=0)
    chunks = list(llm.stream("Hello", params))
    [output] = llm.generate("Hello", params)
    assert [one.index for one in output.outputs] == [0, 1, 2, 3] and output.finished
    assert len({len(one.token_ids) for one in output.outputs}) > 1
    assert len(output.prompt_logprobs) == len(output.prompt_token_ids)
    for one in output.outputs:
        assert "".join(chunk.text for chunk in chunks if chunk.sample == one.index) == one.text


def test_run_prints_each_sample_and_each_beam(tiny):
    flags = ["run", "a", "b", *small(tiny()), "--max-tokens", 3, "--ignore-eos"]
    for extra in (["--n", 3], ["--beam-width", 3]):
        outputs = record_of(*flags, *extra)["outputs"]
        assert [one["index"] for one in outputs] == [0, 1, 2] * 2
        assert len({tuple(one["token_ids"]) for one in outputs[:3]}) == 3
    assert (
        "does not take top_k" in minivllm(*flags, "--beam-width", 2, "--top-k", 3, status=2).stderr
    )


def test_neighbouring_slots_are_copied_together():
    swap, writes = HostSwap(8, 256), []
    layout = CacheLayout(group_layers([[CacheSpec(Heads(1, 1, 8))] * 2]), block_size=4, itemsize=2)
    ops = ReferenceBackend(torch.device(TRITON_DEVICE), 1)
    memory = KVMemory(ops, layout, 6, torch.float16, swap)
    caches = memory.caches
    for layer, cache in enumerate(caches):
        cache.blocks[:] = torch.arange(6)[:, None] + 10 * layer
    write = swap.write
    swap.write = lambda slot, data: (writes.append((slot, len(data))), write(slot, data))
    stores = ((1, 5), (2, 0), (3, 2), (7, 1))
    memory.transfer(BlockTransfers(stores, ((3, 4), (4, 3)), ((1, 0), (2, 1), (7, 5))))
    assert writes == [(1, 3), (7, 1)]
    assert [cache.blocks[:, -1].tolist() for cache in caches] == [
        [5, 0, 2, 4, 3, 1],
        [15, 10, 12, 14, 13, 11],
    ]


def test_swap_that_cannot_be_had_is_refused_at_the_start(tiny, tmp_path):
    with pytest.raises(MemoryError, match="a bare number is GiB"):
        load(tiny(), swap_space=1 << 30)
    with pytest.raises(ValueError, match="Choose another --swap-dir"):
        load(tiny(), swap_space="1MiB", swap_dir=tmp_path / "missing")
    with pytest.raises(ValueError, match="less than one block"):
        load(tiny(), swap_space="10B")


@pytest.mark.parametrize(("prompt", "size"), [(2, 8), (25, 16), (92, 32), (444, 64)])
def test_the_next_start_chooses_a_block_size_from_the_history(tiny, tmp_path, prompt, size):
    options = {"length_history": tmp_path / "lengths.json", "block_size": "auto"}
    first, second = load(tiny(), **options), load(tiny(), **options)
    assert first.config.block_size == 16
    for llm in (first, second, first):
        llm.generate(random_prompt(prompt), SamplingParams(max_tokens=3, ignore_eos=True))
    stored = json.loads(options["length_history"].read_text())
    assert (stored["lengths"], stored["output_tokens"]) == ({str(prompt + 3): 3}, 9)
    assert load(tiny(), **options).config.block_size == size


@pytest.mark.parametrize(
    "content", ["{", '{"a": 1}', '{"schema_version": 1, "kind": "length_history", "lengths": [1]}']
)
def test_a_file_that_is_no_history_is_never_overwritten(tmp_path, content):
    path = tmp_path / "lengths.json"
    path.write_text(content)
    with pytest.raises(ValueError, match=r"lengths\.json"):
        LengthHistory().move_to(path)
    assert path.read_text() == content
