"""check_gpu.py's tests of each feature, on tiny models. Without a GPU they use plain torch.

They are outside tests/, whose fixtures need packages that a rented machine may lack.
"""

import subprocess
from dataclasses import replace
from functools import partial

import pytest
import torch
import transformers
from PIL import Image

from minivllm import LLM, SamplingParams
from minivllm.engine.create import create_engine
from support.commands import eventually, free_port, minivllm, record_of, spawn
from support.models import (
    BOS,
    EOS,
    EVERYTHING,
    TINY,
    assert_logprobs_match,
    byte_tokenizer,
    full_logprobs,
    load,
    random_prompt,
    save_random,
    save_tiny,
)

ON_GPU = torch.cuda.is_available()
BACKEND = "triton" if ON_GPU else "reference"
# Many tests share the card, so none may size its pool from the free memory.
SMALL = {"max_num_seqs": 4, "max_num_batched_tokens": 32, "num_kv_blocks": 128, "threads": 1}
GREEDY = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)
PROMPTS = [random_prompt(40 + 3 * seed, seed) for seed in range(3)]
WORKLOAD = ("--input-len", 24, "--output-len", 4, "--num-prompts", 4)


@pytest.fixture
def tiny(tmp_path):
    def folder(name="llama"):
        if not (tmp_path / name).exists():
            save_tiny(name, tmp_path / name)
        return tmp_path / name

    return folder


def start(folder, **options):
    return load(folder, BACKEND, **SMALL | options)


def flags(folder):
    small = [f"--{name.replace('_', '-')}={value}" for name, value in SMALL.items()]
    return ["--model", folder, "--backend", BACKEND, *small]


def tokens(llm, params=GREEDY):
    return [[one.token_ids for one in output.outputs] for output in llm.generate(PROMPTS, params)]


def expected_tokens(folder, params=GREEDY):
    return tokens(load(folder, "reference", threads=1), params)


@pytest.mark.parametrize("name", ["llama", "qwen2", "qwen3", "gpt2", "opt"])
def test_families(tiny, name):
    """The prompt comes in chunks, and its rows skip the last layer unless they give logprobs."""
    llm = start(tiny(name))
    assert_logprobs_match(llm, tiny(name))
    llm.reset_prefix_cache()
    assert tokens(llm) == expected_tokens(tiny(name))


@pytest.mark.parametrize("name", ["mistral", "phi3", "gemma3-uneven"])
def test_windows(tiny, name):
    assert_logprobs_match(start(tiny(name)), tiny(name))


@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe"])
def test_experts(tiny, name):
    assert_logprobs_match(start(tiny(name)), tiny(name))


@pytest.mark.parametrize("name", ["phi4-mini", "glm4", "olmo3", "ministral3", "opt-350m"])
def test_rope(tiny, name):
    """These have kinds of RoPE or norm that the fused QKV kernel lacks."""
    assert_logprobs_match(start(tiny(name)), tiny(name))


@pytest.mark.parametrize("name", ["gemma4", "gemma4-moe"])
def test_shared_kv(tiny, name):
    assert_logprobs_match(start(tiny(name)), tiny(name))


def test_sinks(tiny):
    assert_logprobs_match(start(tiny("gpt_oss")), tiny("gpt_oss"))


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_5_moe", "lfm2"])
def test_recurrent(tiny, name):
    """Three sequences are padded to a graph of four, and the second round finds saved states."""
    llm = start(tiny(name), num_kv_blocks=1024)
    assert_logprobs_match(llm, tiny(name))
    assert tokens(llm) == tokens(llm) == expected_tokens(tiny(name))


def test_latent(tiny):
    assert_logprobs_match(start(tiny("deepseek_v3")), tiny("deepseek_v3"))


@pytest.mark.parametrize(
    ("option", "value", "tolerance"),
    [
        *[("quantization", name, 1e-3) for name in ("int8", "int4", "fp8")],
        # A key that is rounded the other way moves by a whole step of its type.
        *[("kv_cache_dtype", name, 0.1) for name in ("int8", "fp8")],
    ],
)
def test_quantised(tiny, option, value, tolerance):
    folder, options = tiny("llama-64"), {option: value}
    [output] = start(folder, **options).generate(PROMPTS[0], EVERYTHING)
    prompt = {"prompt_token_ids": output.prompt_token_ids + output.outputs[0].token_ids[:-1]}
    reference = load(folder, "reference", threads=1, **options)
    [expected] = reference.generate(prompt, replace(EVERYTHING, max_tokens=1))
    actual = full_logprobs(output)
    torch.testing.assert_close(actual, full_logprobs(expected), atol=tolerance, rtol=0)


def test_images(tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<image>", "<fake_token_around_image>", "<global-img>"], True)
    size = {"longest_edge": 32}
    tiler = transformers.Idefics3ImageProcessorPil(max_image_size=size, do_image_splitting=False)
    processor = transformers.Idefics3Processor(tiler, tokenizer, image_seq_len=4)
    text = {"model_type": "llama", "vocab_size": 512, "bos_token_id": BOS, "eos_token_id": EOS}
    vision = {"hidden_size": 32, "intermediate_size": 32, "image_size": 32, "patch_size": 8}
    config = transformers.Idefics3Config(
        text_config=TINY["llama-64"][1] | text,
        vision_config=vision | {"num_hidden_layers": 1, "num_attention_heads": 2},
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=None,
    )
    save_random(transformers.AutoModelForImageTextToText, config, tmp_path)
    tiler.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    image = Image.linear_gradient("L").convert("RGB")
    prompt = {"prompt": "<image>What?", "multi_modal_data": {"image": image}}
    [output] = start(tmp_path).generate(prompt, replace(GREEDY, logprobs=5))

    model = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path)
    inputs = processor(text=prompt["prompt"], images=[[image]], return_tensors="pt")
    expected = model(**inputs).logits[0, -1].log_softmax(-1).tolist()
    for token, entry in output.outputs[0].logprobs[0].items():
        assert entry.logprob == pytest.approx(expected[token], abs=0.02)  # Convolutions use TF32.


def test_engine_swaps(tiny):
    """The pool holds one request, so the second round's hits come from swap."""
    llm, expected = start(tiny(), num_kv_blocks=4, swap_space="1MiB"), expected_tokens(tiny())
    assert tokens(llm) == expected and llm.memory_stats()["swapped_blocks"]
    again = llm.generate(PROMPTS, GREEDY)
    assert [[output.outputs[0].token_ids] for output in again] == expected
    assert all(output.num_cached_tokens >= 32 for output in again)


def test_engine_forks(tiny):
    params = replace(GREEDY, n=3, temperature=1, top_k=1)
    assert tokens(start(tiny()), params) == [one * 3 for one in expected_tokens(tiny())]


@pytest.mark.parametrize("drafter", ["ngram", "model"])
def test_engine_speculates(tiny, drafter):
    llm = start(tiny(), speculative_model=tiny() if drafter == "model" else drafter)
    core = llm._engine.core
    core.speculator.proposer.cost, core.speculator.ridge_point = 0, 1e6  # It then always drafts.
    # Text of two tokens soon repeats, as ngram drafts need.
    params = replace(GREEDY, logit_bias={5: 100, 6: 100}) if drafter == "ngram" else GREEDY
    assert tokens(llm, params) == expected_tokens(tiny(), params)
    assert core.scheduler.stats.accepted_tokens


def test_engine_copies_blocks_as_a_store_does(tiny):
    executor = (llm := start(tiny()))._engine.executor
    tokens(llm)
    [value] = executor.read_blocks([[0]])
    executor.write_blocks([[100]], [value])
    assert any(value) and executor.read_blocks([[100]]) == [value]


def test_compile(tiny):
    assert tokens(start(tiny(), compile=True)) == expected_tokens(tiny())


def test_profile(tiny, tmp_path):
    """On a GPU each operation is also an NVTX range, which only Nsight can read back."""
    snapshot = tmp_path / "snapshot.pkl"
    files = ("--snapshot", snapshot, "--chrome-trace", tmp_path / "trace.json")
    record = record_of("profile", *flags(tiny()), *WORKLOAD, *files)
    assert (record["kernel_source"] == "torch.profiler") == ON_GPU
    for stage in ("prefill", "decode"):
        assert sum(row["seconds"] for row in record["stages"][stage]["kernels"]) > 0
    minivllm("memdiff", snapshot, snapshot)


def test_verify(tiny):
    minivllm("verify", *flags(tiny()), "--max-tokens", 50)


def test_tune(tiny, tmp_path):
    options = ("--model", tiny(), "--backend", BACKEND, "--kv-cache-memory", "16MiB")
    search = ("--candidates", "16,32", "--measure-seconds", 2, "--max-num-seqs", 4)
    minivllm("tune", "block-size", *options, *search, *WORKLOAD, XDG_CACHE_HOME=str(tmp_path))


def test_serve(tiny):
    assert record_of("bench", "serve", *flags(tiny()), *WORKLOAD, "--repeats", 1)["completed"] == 4


def test_kv_store(tiny, tmp_path):
    port = str(free_port())
    command = ["redis-server", "--port", port, "--bind", "127.0.0.1", "--save", ""]
    with (log := tmp_path / "log").open("w") as file:
        server = subprocess.Popen(command, cwd=tmp_path, stdout=file)
    try:
        eventually(lambda: "ready to accept" in log.read_text().lower())
        for cached in (0, 32):
            with start(tiny(), kv_store=f"redis://127.0.0.1:{port}", kv_store_timeout=20) as llm:
                [output] = llm.generate(PROMPTS[0], GREEDY)
            assert output.num_cached_tokens == cached
            assert [output.outputs[0].token_ids] == expected_tokens(tiny())[0]
    finally:
        server.kill()
        server.wait()


def test_one_rank(tiny, monkeypatch):
    """A replica is a worker, so one card is enough to place it and to start NCCL."""
    options = {"backend": BACKEND, "data_parallel_size": 2} | SMALL
    expected = expected_tokens(tiny())
    monkeypatch.setattr("minivllm.llm.create_engine", partial(create_engine, replica=0))
    with LLM(tiny(), **options) as llm:
        assert tokens(llm) == expected
        assert llm._engine.executor.workers[0].device == ("cuda:0" if ON_GPU else "cpu")


@pytest.mark.parametrize("size", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_two_ranks(tiny, size):
    with start(tiny("llama-64"), **{size: 2}) as llm:
        assert_logprobs_match(llm, tiny("llama-64"))
        devices = [worker.device for worker in llm._engine.executor.workers]
        assert devices == (["cuda:0", "cuda:1"] if ON_GPU else ["cpu", "cpu"])


def test_warm_cache(tiny, tmp_path):
    """After `build`, the engine compiles no kernel."""
    cache = tmp_path / "triton"
    options = ("--model", tiny("llama-64"), "--dtype", "bfloat16")

    def binaries():
        return {*cache.rglob("*.cubin"), *cache.rglob("*.hsaco")}

    spawn("build", *options, TRITON_CACHE_DIR=str(cache))
    built = binaries()
    run = ("run", "Why is the sky blue?", "--max-tokens", 4, "--num-kv-blocks", 128)
    spawn(*run, *options, TRITON_CACHE_DIR=str(cache))
    assert built and binaries() == built
