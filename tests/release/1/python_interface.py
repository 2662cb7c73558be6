"""A program written against release 1. It must never be edited.

    python python_interface.py MODEL_FOLDER SCRATCH_FOLDER
"""

import dataclasses
import pickle
import sys
from pathlib import Path

import minivllm
from minivllm import (
    LLM,
    BeamSearchParams,
    EngineConfig,
    GenerationError,
    SamplingParams,
    memory_snapshot,
    profile,
)


def refused(kind, function, *arguments, **keywords):
    try:
        function(*arguments, **keywords)
    except kind:
        return True
    return False


def configs(scratch):
    config = EngineConfig(block_size=8, kv_cache_memory="1MiB", dtype="bf16")
    assert config.changes() == {"block_size": 8, "kv_cache_memory": 2**20, "dtype": "bfloat16"}
    assert EngineConfig.load(config, block_size=4).changes()["block_size"] == 4
    assert pickle.loads(pickle.dumps(config)) == config
    (scratch / "engine.yaml").write_text("block-size: 32\nenable_prefix_caching: off\n")
    loaded = EngineConfig.load(scratch / "engine.yaml")
    assert loaded == EngineConfig(block_size=32, enable_prefix_caching=False)
    assert refused(ValueError, EngineConfig, block_size=0)
    assert refused(ValueError, EngineConfig.load, blok_size=8)
    assert refused(ValueError, SamplingParams, top_p=2)
    assert refused(dataclasses.FrozenInstanceError, setattr, config, "seed", 1)


def resolved_options(llm):
    config = llm.config
    assert isinstance(config, EngineConfig) and "back end" in llm.backend
    assert (config.dtype, config.device, config.max_model_len) == ("bfloat16", "cpu", 512)
    assert config.changes()["max_num_batched_tokens"] == 512
    assert EngineConfig(**dataclasses.asdict(config)) == config
    assert pickle.loads(pickle.dumps(config)) == config
    with LLM(config=dataclasses.replace(config, block_size=4)) as other:
        assert other.config.block_size == 4


def generation(llm):
    params = SamplingParams(seed=1, max_tokens=6, ignore_eos=True, logprobs=2, prompt_logprobs=0)
    prompts = ["Once upon a time, far away", {"prompt_token_ids": [5, 6, 7]}]
    first, second = llm.generate(prompts, params, use_tqdm=False, priority=[1, 0])
    assert (first.prompt, second.prompt_token_ids, first.finished) == (prompts[0], [5, 6, 7], True)
    assert first.request_id != second.request_id and second.prompt_logprobs[0] is None
    [completion] = first.outputs
    assert completion.finished() and completion.finish_reason == "length"
    chosen = [entry[id] for entry, id in zip(completion.logprobs, completion.token_ids, strict=True)]
    assert abs(sum(one.logprob for one in chosen) - completion.cumulative_logprob) < 1e-6
    assert all(one.rank >= 1 and isinstance(one.decoded_token, str) for one in chosen)

    params = SamplingParams(seed=1, max_tokens=6, ignore_eos=True, n=2)
    chunks = [chunk for chunk in llm.stream(prompts[0], params) if chunk.sample == 0]
    assert "".join(chunk.text for chunk in chunks) == completion.text
    assert (chunks[-1].index, chunks[-1].finish_reason) == (0, "length")
    assert chunks[-1].output.num_cached_tokens == 16
    assert llm.reset_prefix_cache() is True

    [answer] = llm.chat([{"role": "user", "content": "Hi"}], SamplingParams(max_tokens=1))
    assert answer.prompt_token_ids == llm.get_tokenizer().encode("[user]Hi[assistant]")
    [found] = llm.beam_search(["Hi"], BeamSearchParams(2, 3, True))
    best, other = found.sequences
    assert best.score >= other.score and best.tokens[-3:] == best.output_tokens
    assert refused(ValueError, llm.generate, {"prompt_token_ids": [10**6]})


def accounts(llm, scratch):
    stream = llm.stream("Hello", SamplingParams(max_tokens=50, ignore_eos=True))
    next(stream)
    assert llm.memory_stats()["running_requests"] == 1 and llm.reset_prefix_cache() is False
    stream.close()
    stats = llm.memory_stats()
    assert stats["total_blocks"] == stats["cached_blocks"] + stats["free_blocks"] == 64
    assert stats["kv_cache_bytes"] == 64 * stats["block_bytes"] and stats["resident_bytes"] > 0

    limits = {"bytes_per_second": 1e10, "flops_per_second": 1e11}
    with profile(llm, output_json=scratch / "profile.json", limits=limits) as result:
        llm.generate("Hello", SamplingParams(max_tokens=3, ignore_eos=True))
    result.save_chrome_trace(scratch / "trace.json")
    assert result.record["stages"]["decode"]["steps"] == 2 and "decode" in str(result)

    with memory_snapshot(scratch / "end.pkl", device="cpu") as recorder:
        recorder.save(scratch / "start.pkl")
        assert stats["weight_bytes"] in [
            engine["weight_bytes"] for engine in recorder.take()["minivllm"]["engines"]
        ]
    assert (scratch / "end.pkl").is_file()


def main(model, scratch):
    assert isinstance(minivllm.__version__, str)
    configs(Path(scratch))
    with LLM(model, device="cpu", num_kv_blocks=64, trust_remote_code=True, seed=None) as llm:
        resolved_options(llm)
        generation(llm)
        accounts(llm, Path(scratch))
        left_open = llm.stream("Hello", SamplingParams(max_tokens=50, ignore_eos=True))
        next(left_open)
    assert refused(GenerationError, list, left_open)
    assert refused(ValueError, llm.generate, "Hello")
    assert refused(MemoryError, LLM, model, device="cpu", kv_cache_memory="900TiB")


if __name__ == "__main__":
    main(*sys.argv[1:])
