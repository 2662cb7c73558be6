"""LoRA adapters, against PEFT."""

import json
import pickle
from dataclasses import replace
from functools import partial

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from minivllm import LLM, BeamSearchParams, InputError, LoRARequest, SamplingParams, profile
from minivllm.loader.adapter import read_adapter
from minivllm.loader.checkpoint import Checkpoint
from minivllm.runtime.startup import capture_cuda_graphs
from support import gguf_models
from support import models as tiny_models
from support.adapters import SEVEN, save_adapter
from support.models import EVERYTHING, edited_copy, full_logprobs, random_prompt

pytestmark = pytest.mark.slow

PROMPTS = [random_prompt(length, seed=length) for length in (21, 3, 9)]
SAMPLED = replace(EVERYTHING, prompt_logprobs=None)  # The last layer then takes only some rows.
PATTERNS = {
    "r": 20,
    "use_rslora": True,
    "rank_pattern": {"k_proj": 3, r"1\.mlp\.up_proj": 33},
    "alpha_pattern": {"v_proj": 2},
    "layers_to_transform": [1],
    "target_modules": ["k_proj", "v_proj", "up_proj"],
}


load = partial(tiny_models.load, threads=1)


def original(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


@pytest.fixture(scope="module")
def adapters(tiny, tmp_path_factory):
    """Two requests and the base, and PEFT's model of each."""
    folders = [tmp_path_factory.mktemp("adapter") for _ in range(2)]
    models = [
        save_adapter(original(tiny()), folder, **settings)
        for folder, settings in zip(folders, ({}, PATTERNS), strict=True)
    ]
    first, second = (LoRARequest(f"a{i}", i + 1, folder) for i, folder in enumerate(folders))
    return [first, None, second], [models[0], original(tiny()), models[1]]


def sampled_logprobs(output):
    entries = output.outputs[0].logprobs
    return torch.tensor([[entry[token].logprob for token in sorted(entry)] for entry in entries])


def assert_matches(llm, requests, models, params=SAMPLED, tolerance=2e-4):
    outputs = llm.generate(PROMPTS, params, lora_request=requests)
    for output, model in zip(outputs, models, strict=True):
        tokens = output.prompt_token_ids + output.outputs[0].token_ids[:-1]
        with torch.no_grad():
            expected = model(torch.tensor([tokens])).logits[0].log_softmax(-1)
        found = full_logprobs(output) if params.prompt_logprobs else sampled_logprobs(output)
        torch.testing.assert_close(found, expected[-len(found) :], atol=tolerance, rtol=0)


@pytest.mark.parametrize("backend", ["cpu", "reference", "triton"])
def test_adapters_and_the_base_share_a_batch(tiny, adapters, backend):
    llm = load(tiny(), backend, enable_lora=True, max_loras=1, max_lora_rank=64)
    assert_matches(llm, *adapters, replace(SAMPLED, max_tokens=1 if backend == "triton" else 3))
    if backend != "triton":  # Its interpreter is slow.
        assert_matches(llm, *adapters, EVERYTHING)


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("gpt2", ["c_attn", "c_proj", "c_fc"]),
        ("phi3", "all-linear"),
        ("gemma4", r".*layers.*(_proj|per_layer_input_gate|per_layer_projection)(?<!router.proj)"),
        ("qwen3_5", "all-linear"),
        ("lfm2", "all-linear"),
        ("deepseek_v3", r".*(q_[ab]_proj|with_mqa|o_proj)"),
    ],
)
def test_families(tiny, tmp_path, family, targets):
    settings = {"target_modules": targets, "fan_in_fan_out": family == "gpt2"}
    model = save_adapter(original(tiny(family)), tmp_path, **settings)
    request = LoRARequest("a", 1, tmp_path)
    llm = load(tiny(family), block_size=4, mamba_block_size=4)
    for _ in range(2):  # The second time, each prompt has the other's prefix and states cached.
        assert_matches(llm, [request, None, request], [model, original(tiny(family)), model])
        llm.generate(PROMPTS, SAMPLED)


def test_a_gguf_file_takes_the_adapter_of_its_original(tmp_path):
    model = save_adapter(gguf_models.original("llama"), tmp_path)
    params = replace(SAMPLED, logprobs=gguf_models.VOCAB)
    llm = load(gguf_models.FIXTURES / "llama.gguf", dtype="float32")
    assert_matches(llm, LoRARequest("a", 1, tmp_path), [model] * 3, params)


def with_tower(text):
    """Gemma 3 as it is published, around this language model."""
    tower = {"hidden_size": 8, "intermediate_size": 8, "image_size": 8, "patch_size": 4}
    tower |= {"num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(
        text_config=text.config, vision_config=tower, mm_tokens_per_image=4
    )
    whole = transformers.Gemma3ForConditionalGeneration(config)
    whole.model.language_model, whole.lm_head = text.model, text.lm_head
    return whole


@pytest.mark.parametrize("base_has_tower", [False, True])
def test_only_one_of_the_adapter_and_the_base_was_beside_a_tower(tmp_path, base_has_tower):
    text, base = gguf_models.original("gemma3"), gguf_models.FIXTURES / "gemma3.gguf"
    if base_has_tower:
        with_tower(text).save_pretrained(base := tmp_path / "base")
    trained = text if base_has_tower else with_tower(text)
    model = save_adapter(trained, tmp_path, target_modules=["o_proj", "up_proj"])
    params = replace(SAMPLED, logprobs=gguf_models.VOCAB, max_tokens=1, detokenize=False)
    assert_matches(load(base, dtype="float32"), LoRARequest("a", 1, tmp_path), [model] * 3, params)


@pytest.mark.parametrize("options", [{}, {"dtype": "bfloat16"}, {"quantization": "int4"}])
def test_bits_do_not_depend_on_the_batch(tiny, adapters, options):
    requests, llm = adapters[0], load(tiny(), enable_prefix_caching=False, **options)
    base = llm.generate(PROMPTS[1], EVERYTHING)  # No adapter is loaded yet.
    first, second = (llm.generate(PROMPTS[i], EVERYTHING, lora_request=requests[i]) for i in (0, 2))
    options |= {"max_num_batched_tokens": 17, "speculative_model": "ngram", "threads": 2}
    together = load(tiny(), **options).generate(PROMPTS * 3, EVERYTHING, lora_request=requests * 3)
    for found, alone in zip(together, (first + base + second) * 3, strict=True):
        assert full_logprobs(found).equal(full_logprobs(alone))


def test_fused_matrices_of_mixed_types(tmp_path):
    save_adapter(gguf_models.original("llama"), tmp_path)
    requests, file = (
        [LoRARequest("a", 1, tmp_path), None],
        gguf_models.FIXTURES / "llama-mixed.gguf",
    )
    params = replace(SAMPLED, logprobs=gguf_models.VOCAB, max_tokens=1)
    options = {"dtype": "float32", "arithmetic": "float32", "enable_prefix_caching": False}
    cpu, reference = load(file, **options), load(file, "reference", **options)
    [base] = cpu.generate(PROMPTS[1], params)
    found, expected = (
        llm.generate(PROMPTS[:2], params, lora_request=requests) for llm in (cpu, reference)
    )
    torch.testing.assert_close(*map(sampled_logprobs, (found[0], expected[0])), atol=2e-4, rtol=0)
    assert sampled_logprobs(found[1]).equal(sampled_logprobs(base))


def test_a_prefix_is_cached_by_the_adapters_content(tiny, adapters, tmp_path):
    (first, _, second), llm = adapters[0], load(tiny(), block_size=4)
    same_name = LoRARequest(first.lora_name, first.lora_int_id, second.lora_path)
    copy = LoRARequest("copy", 9, edited_copy(first.lora_path, tmp_path, "adapter_config.json"))
    cached = [
        llm.generate(PROMPTS[0], SAMPLED, lora_request=request)[0].num_cached_tokens
        for request in (None, first, same_name, copy, second, None)
    ]
    assert cached == [0, 0, 0, 20, 20, 20]


def test_samples_beams_and_streams_keep_the_adapter(tiny, adapters):
    request, model, llm = adapters[0][0], adapters[1][0], load(tiny())
    ids = torch.tensor([PROMPTS[2]["prompt_token_ids"]])
    params = SamplingParams(temperature=0, max_tokens=4, n=2, ignore_eos=True)
    settings = {"max_new_tokens": 4, "do_sample": False, "eos_token_id": None}
    greedy = model.generate(ids, **settings)[0, 9:].tolist()
    [output] = llm.generate(PROMPTS[2], params, lora_request=request)
    assert [sample.token_ids for sample in output.outputs] == [greedy] * 2
    chunks = llm.stream(PROMPTS[2], replace(params, n=1), lora_request=request)
    assert [token for chunk in chunks for token in chunk.token_ids] == greedy
    beams = BeamSearchParams(beam_width=3, max_tokens=4, ignore_eos=True)
    [search] = llm.beam_search(PROMPTS[2], beams, lora_request=request)
    assert search.sequences[0].tokens == model.generate(ids, num_beams=3, **settings)[0].tolist()


def test_padded_graphs_follow_the_batchs_adapters(tiny, adapters):
    """A replay here reruns the captured call, as a CUDA graph would."""
    llm = load(tiny(), "reference", max_num_seqs=4)
    capture_cuda_graphs(llm._engine.executor.runner, lambda run: (run(), run)[1])
    requests, models = adapters
    assert_matches(llm, requests[0], [models[0]] * 3)
    assert_matches(llm, requests[::-1], models[::-1])


def test_a_decode_step_gains_five_launches_a_layer_and_only_with_an_adapter(tiny, adapters):
    llm = load(tiny())
    runner = llm._engine.executor.runner

    def launches(request, max_tokens):
        runner.decoder.ops.log = log = bytearray()
        params = SamplingParams(max_tokens=max_tokens, ignore_eos=True)
        llm.generate(PROMPTS[1], params, lora_request=request)
        return len(log) // 32

    before, adapted, after = (
        launches(request, 2) - launches(request, 1) for request in (None, adapters[0][0], None)
    )
    assert adapted - 5 * len(runner.decoder.layers) == before == after


def test_an_adapter_can_be_sent_to_a_worker(tiny, adapters):
    """A worker's pipe would send a tensor as a handle to shared memory, which it cannot open."""
    adapter = read_adapter(str(adapters[0][0].lora_path), Checkpoint(str(tiny())).spec, None)
    assert b"torch" not in pickle.dumps(adapter)


def test_a_profile_names_the_adapters_kernels(tiny, adapters):
    llm = load(tiny())
    with profile(llm) as result:
        llm.generate(PROMPTS, SAMPLED, lora_request=adapters[0])
    assert '"lora"' in json.dumps(result.record)


LAYER = "base_model.model.model.layers.0."
ONES = torch.ones(8, 4)


@pytest.mark.parametrize(
    ("settings", "tensors", "message"),
    [
        ({"use_dora": True}, {}, "DoRA"),
        ({"modules_to_save": ["lm_head"]}, {}, "modules_to_save"),
        ({"bias": "all"}, {}, "biases"),
        ({"peft_type": "IA3"}, {}, "IA3"),
        ({"init_lora_weights": "pissa"}, {}, "pissa"),
        ({"r": "x"}, {}, "no valid r"),
        ({"r": 5}, {}, "has shape"),
        ({"r": 128}, {}, "max_lora_rank"),
        ({"target_modules": SEVEN[1:]}, {}, "q_proj, which adapter_config.json leaves out"),
        ({"layers_to_transform": 0}, {}, "layers.1"),
        ({}, {"base_model.model.lm_head.lora_A.weight": ONES}, "lm_head"),
        ({}, {"base_model.model.model.embed_tokens.lora_embedding_A": ONES}, "embed_tokens"),
        ({}, {LAYER + "mlp.experts.0.up_proj.lora_A.weight": ONES}, "experts.0"),
        ({}, {LAYER + "mlp.up_proj.lora_B.weight": None}, "lacks .*up_proj.lora_B"),
        ({"lora_alpha": 1e30}, {}, "not finite"),
    ],
)
def test_refusals(tiny, adapters, tmp_path, settings, tensors, message):
    folder = edited_copy(adapters[0][0].lora_path, tmp_path, "adapter_config.json", **settings)
    file = folder / "adapter_model.safetensors"
    edited = {
        key: one.clone() for key, one in (load_file(file) | tensors).items() if one is not None
    }
    save_file(edited, file)
    with pytest.raises(InputError, match=f"Cannot load the adapter bad.*{message}"):
        load(tiny(), max_lora_rank=64).generate("Hi", lora_request=LoRARequest("bad", 1, folder))


@pytest.mark.parametrize("options", [{"tensor_parallel_size": 2}, {"compile": True}])
def test_what_cannot_run_adapters_is_refused_at_start_up(options):
    with pytest.raises(InputError, match=next(iter(options))):
        LLM(enable_lora=True, **options)
