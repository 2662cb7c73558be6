"""Files that llama.cpp made, against transformers and the gguf package's dequantised weights."""

import gguf
import numpy as np
import psutil
import pytest
import torch
import transformers

from minivllm import SamplingParams
from minivllm.errors import InputError
from minivllm.loader.checkpoint import Checkpoint
from minivllm.loader.gguf.model import OWN_WIDTH
from minivllm.loader.scheme import weight_bytes
from minivllm.loader.weights import StoredWeights
from minivllm.runtime.executor import local_runner
from minivllm_kernels.ggml import BLOCK_TYPES
from minivllm_kernels.quantised import Region
from support.gguf_models import FIXTURES, ORIGINALS, VOCAB, dequantised, original, rewrite
from support.models import load, random_prompt

pytestmark = pytest.mark.slow

Q8_0 = gguf.GGMLQuantizationType.Q8_0
PROMPT = random_prompt(40)
EXACT = {"kv_cache_dtype": "float32", "threads": 1}


def logprobs(model, backend="cpu", prompt=PROMPT, **options):
    params = SamplingParams(max_tokens=1, prompt_logprobs=VOCAB)
    with load(model, backend, **EXACT | options) as llm:
        entries = llm.generate(prompt, params)[0].prompt_logprobs[1:]
    return torch.tensor([[entry[token].logprob for token in range(VOCAB)] for entry in entries])


def expected(name, prompt=PROMPT):
    with torch.no_grad():
        logits = original(name)(torch.tensor([prompt["prompt_token_ids"]])).logits
    return logits[0, :-1].log_softmax(-1)


def assert_close(actual, due, tolerance=1e-4):
    torch.testing.assert_close(actual, due, atol=tolerance, rtol=0)


@pytest.mark.parametrize("name", [name for name in ORIGINALS if name != "wide"])
def test_a_converted_model_has_the_logits_of_its_original(name):
    assert_close(logprobs(FIXTURES / f"{name}.gguf"), expected(name))


def test_transformers_takes_each_config_as_verify_needs():
    for name in ORIGINALS.keys() - {"wide"}:
        transformers.AutoConfig.for_model(**Checkpoint(str(FIXTURES / f"{name}.gguf")).gguf.config)


def test_longrope_has_its_long_factors():
    prompt = random_prompt(70)
    actual = logprobs(FIXTURES / "phi3.gguf", prompt=prompt, max_model_len=128)
    assert_close(actual, expected("phi3", prompt))


@pytest.mark.parametrize(
    "name",
    [
        *("wide-Q4_K_M", "llama-mixed", "qwen3moe-Q4_0", "mixtral-Q8_0", "gpt2-Q8_0"),
        *("qwen35-Q4_0", "gemma4-Q8_0", "gptoss-MXFP4", "deepseek-Q8_0"),
    ],
)
def test_blocks_have_the_logits_of_the_packages_weights(name, tmp_path):
    path = FIXTURES / f"{name}.gguf"
    due = logprobs(dequantised(path, tmp_path / "wide.gguf"), "reference")
    dtype = "float32" if "deepseek" in name else "auto"  # Its W_k and W_v are widened to this.
    assert_close(logprobs(path, dtype=dtype), due)
    assert_close(logprobs(path, "reference", dtype=dtype), due)


def test_blocks_with_reordered_inputs_decode_as_they_prefill():
    """Decoding takes other kernels than a prompt does, and both round their inputs."""
    params = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, logprobs=VOCAB)
    path = FIXTURES / "qwen35-Q4_0.gguf"
    with load(path, threads=1, arithmetic="int8") as llm:
        output = llm.generate(PROMPT, params)[0].outputs[0]
    due = logprobs(path, prompt={"prompt_token_ids": PROMPT["prompt_token_ids"] + output.token_ids})
    actual = [[entry[token].logprob for token in range(VOCAB)] for entry in output.logprobs]
    assert_close(torch.tensor(actual), due[-6:], 0.2)


def test_gpt_oss_does_not_truncate_yarn_though_older_files_do_not_say_so(tmp_path):
    changes = {"gpt-oss.rope.scaling.yarn_truncate": ...}
    path = rewrite(FIXTURES / "gptoss.gguf", tmp_path / "old.gguf", changes)
    assert_close(logprobs(path), expected("gptoss"))


def test_the_fixtures_have_every_type_that_keeps_its_width():
    assert set(OWN_WIDTH) == set(BLOCK_TYPES)
    files = [gguf.GGUFReader(FIXTURES / f"{name}.gguf") for name in ("wide-Q4_K_M", "llama-mixed")]
    types = {tensor.tensor_type.name for file in files for tensor in file.tensors}
    assert types == {*OWN_WIDTH, "F16", "F32"} - {"MXFP4"}


def test_blocks_keep_their_width_and_leave_the_file_unmapped():
    path = FIXTURES / "wide-Q4_K_M.gguf"
    checkpoint = Checkpoint(str(path))
    with load(path) as llm:
        loaded = llm.memory_stats()["weight_bytes"]
        assert (llm.config.quantization, llm.config.arithmetic) == ("gguf", "int8")
        maps = getattr(psutil.Process(), "memory_maps", list)()
    assert loaded < 1.15 * path.stat().st_size
    assert loaded == pytest.approx(weight_bytes(checkpoint.spec, 2, checkpoint.stored_scheme), 0.1)
    assert str(path) not in [one.path for one in maps]


def test_other_types_are_widened_with_a_warning_that_gives_the_memory(tmp_path, caplog):
    path = FIXTURES / "wide-Q3_K_M.gguf"
    actual = logprobs(path, dtype="float32")
    tensors = gguf.GGUFReader(path).tensors
    widened = [one for one in tensors if one.tensor_type.name in ("IQ4_XS", "Q2_K", "Q3_K")]
    mebibytes = 4 * sum(tensor.n_elements for tensor in widened) / 2**20
    assert (
        f"IQ4_XS, Q2_K, Q3_K weights, which are widened to 32 bits: {mebibytes:.1f}" in caplog.text
    )
    assert_close(actual, logprobs(dequantised(path, tmp_path / "wide.gguf")))


def test_small_tensors_are_not_rounded_to_the_matrices_type(tmp_path):
    def nudge(tensor):
        is_small = tensor.tensor_type.name == "F32"
        return tensor.data * np.float32(1.0003) if is_small else tensor.data, None

    for name in ("llama", "mixtral", "gpt2"):
        path = rewrite(FIXTURES / f"{name}.gguf", tmp_path / "nudged.gguf", convert=nudge)
        assert_close(logprobs(path), logprobs(path, dtype="float32"), 1e-5)


def test_gemmas_norms_are_those_in_the_file():
    tensors = {one.name: one.data for one in gguf.GGUFReader(FIXTURES / "gemma3.gguf").tensors}
    with load(FIXTURES / "gemma3.gguf") as llm:
        weight = local_runner(llm._engine.executor).decoder.final_norm.weight
        assert weight.tolist() == tensors["output_norm.weight"].tolist()


def test_any_shard_or_a_folder_and_a_type_name_the_whole_model():
    due = logprobs(FIXTURES / "llama-mixed.gguf")
    assert logprobs(FIXTURES / "split-Q8_0-00002-of-00003.gguf").equal(due)
    assert logprobs(f"{FIXTURES}:q4_k_m").equal(logprobs(FIXTURES / "wide-Q4_K_M.gguf"))


def test_a_file_of_floats_can_be_rounded_as_it_loads_and_one_of_blocks_cannot():
    assert_close(logprobs(FIXTURES / "llama.gguf", quantization="int8"), expected("llama"), 0.1)
    with pytest.raises(InputError, match="already quantised with gguf"):
        load(FIXTURES / "llama-mixed.gguf", quantization="int8")


def test_a_quantised_file_drafts_for_its_original():
    params = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)
    outputs = []
    for draft in (None, str(FIXTURES / "llama-mixed.gguf")):
        with load(FIXTURES / "mistral.gguf", speculative_model=draft) as llm:
            outputs.append(llm.generate("Hello", params)[0].outputs[0].token_ids)
    assert outputs[0] == outputs[1]


@pytest.mark.service
def test_ranks_take_their_rows_and_widen_only_the_blocks_that_they_cut():
    path = FIXTURES / "llama-mixed.gguf"  # Half of attn_output's inputs are half a block.
    actual = logprobs(path, tensor_parallel_size=2, dtype="float32")
    assert_close(actual, logprobs(path))


def test_a_rank_keeps_whole_blocks_of_value_heads_that_lie_apart(tmp_path):
    def as_q8(tensor):
        if not tensor.name.endswith("ssm_out.weight"):
            return tensor.data, tensor.tensor_type
        return gguf.quantize(tensor.data, Q8_0), Q8_0

    path = rewrite(FIXTURES / "qwen35.gguf", tmp_path / "q8.gguf", convert=as_q8)
    weights = StoredWeights(Checkpoint(str(path)))
    module = "layers.0.linear_attn.out_proj"
    half = weights.quantised(module, 32, 256, Region([range(32)], range(128, 256)))
    due = original("qwen35").model.get_submodule(module).weight.data[:, 128:]
    assert_close(half.dequantize(), due, 0.002)


@pytest.mark.parametrize(
    ("kind", "rows"), [("MEAN", slice(None)), ("CLS", [0]), ("LAST", [-1]), ("NONE", [-1])]
)
def test_embeddings_are_pooled_as_the_file_says(tmp_path, kind, rows):
    changes = {"qwen3.pooling_type": gguf.PoolingType[kind].value}
    file = rewrite(FIXTURES / "qwen3.gguf", tmp_path / "embedding.gguf", changes)
    with load(file, runner="pooling" if kind == "NONE" else "auto", **EXACT) as llm:
        found = torch.tensor(llm.embed(PROMPT)[0].outputs.embedding)
    with torch.no_grad():
        states = original("qwen3").model(torch.tensor([PROMPT["prompt_token_ids"]]))[0][0]
    pooled = states[rows].mean(0)
    torch.testing.assert_close(found, pooled / pooled.norm(), atol=1e-5, rtol=0)
    assert Checkpoint(str(file), runner="generate").spec.pooling is None
