"""Published checkpoints, which are downloaded on first use."""

import pytest
import torch
import transformers

from minivllm import EngineConfig, SamplingParams
from minivllm.loader.checkpoint import Checkpoint
from minivllm.text.tokenizer import Tokenizer
from minivllm.text.tokenizer_files import _TAKEN_AS_DECLARED
from minivllm_bench.diagnostics.verify.comparison import verify
from minivllm_bench.diagnostics.verify.options import VerifyOptions
from support.models import GPT2, SMOL, load

pytestmark = pytest.mark.network

PROMPTS = [
    "Why is the sky blue?",
    'def fibonacci(n):\n    """Return the n-th Fibonacci number."""\n',
    "Translate to French: The library opens at nine and closes at five.",
    "東京は日本の首都です。🙂 大阪は",
    "Q: A train covers 180 km in 2.5 hours. What is its mean speed?\nA:",
    "The harbour master kept a ledger of every ship, its cargo and its crew. " * 12 + "One day,",
]


@pytest.mark.parametrize("name", [SMOL, GPT2])
def test_greedy_output_equals_transformers_in_float32(name):
    llm = load(name, kv_cache_dtype="float32", max_num_batched_tokens=96)
    params = SamplingParams(temperature=0, max_tokens=64, ignore_eos=True)
    outputs = llm.generate(PROMPTS, params)
    if name == SMOL:
        outputs += llm.chat([[{"role": "user", "content": text}] for text in PROMPTS[:2]], params)

    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model.generation_config.eos_token_id = None
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    batch = tokenizer([output.prompt for output in outputs], padding=True, return_tensors="pt")
    expected = model.generate(**batch, do_sample=False, max_new_tokens=64, pad_token_id=0)[:, -64:]

    assert [output.outputs[0].token_ids for output in outputs] == expected.tolist()
    texts = tokenizer.batch_decode(
        expected, skip_special_tokens=True, clean_up_tokenization_spaces=False
    )
    assert [output.outputs[0].text for output in outputs] == texts


def test_the_default_precision_is_closer_to_float32_than_transformers_in_bfloat16():
    [output] = load(SMOL).generate(
        " ".join(PROMPTS), SamplingParams(prompt_logprobs=0, max_tokens=1)
    )
    ids = torch.tensor([output.prompt_token_ids])
    ours = torch.tensor(
        [next(iter(entry.values())).logprob for entry in output.prompt_logprobs[1:]]
    )
    with torch.no_grad():
        exact, rounded = (
            transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=dtype)(ids)
            .logits[0, :-1]
            .float()
            .log_softmax(-1)
            .gather(1, ids[0, 1:, None])[:, 0]
            for dtype in (torch.float32, torch.bfloat16)
        )
    errors = [float((logprobs - exact).abs().mean()) for logprobs in (ours, rounded)]
    print(f"Mean error of a log-probability: ours {errors[0]:.4f}, transformers' {errors[1]:.4f}")
    assert errors[0] < errors[1]


def test_the_default_model_is_bit_identical_across_settings():
    params = SamplingParams(seed=3, top_p=0.9, max_tokens=24, ignore_eos=True, logprobs=2)
    alone = load(SMOL, threads=1).generate(PROMPTS[-1], params)[0]
    crowded = load(SMOL, threads=3, block_size=24, num_kv_blocks=11, max_num_batched_tokens=50)
    assert crowded.generate(PROMPTS[:2] + PROMPTS[-1:], params)[-1].outputs == alone.outputs
    assert crowded._engine.core.scheduler.stats.preemptions > 0


@pytest.mark.parametrize(("family", "declared"), sorted(_TAKEN_AS_DECLARED))
def test_the_shortcut_loads_the_tokenizer_that_transformers_would(tmp_path, family, declared):
    for name in ("tokenizer.json", "tokenizer_config.json"):
        text = (Checkpoint(SMOL).folder / name).read_text()
        (tmp_path / name).write_text(text.replace('"GPT2Tokenizer"', f'"{declared}"'))
    transformers.AutoConfig.for_model(family).save_pretrained(tmp_path)
    actual = Tokenizer(tmp_path).inner
    expected = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert type(actual) is type(expected)
    assert actual(PROMPTS).input_ids == expected(PROMPTS).input_ids


def test_gpt_2_survives_8_bits():
    config = EngineConfig(model="openai-community/gpt2", quantization="fp8", device="cpu")
    assert verify(config, VerifyOptions(max_tokens=200))["kl"] < 0.02  # 0.8 with its head rounded.
