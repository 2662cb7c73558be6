"""Embeddings and scores, against sentence-transformers and transformers."""

import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from minivllm import LLM, InputError, PoolingParams, profile
from minivllm_bench.diagnostics.doctor.fit import check_fit
from minivllm_kernels.cpu import isa
from minivllm_kernels.cpu.backend import CpuBackend
from support import models
from support.commands import minivllm
from support.encoders import LONG, MAX_LEN, TEXTS, add_modules, save_encoder
from support.models import edited_copy, random_prompt

CUT = {"truncate_prompt_tokens": -1}


@pytest.fixture(scope="module")
def library():
    return pytest.importorskip("sentence_transformers")


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return add_modules(save_encoder(tmp_path_factory.mktemp("bert")))


def load(folder, backend="cpu", **options):
    """In float32, where an encoder would otherwise multiply in int16."""
    return models.load(folder, backend, **{"dtype": "float32", "threads": 1} | options)


def embed(llm, prompts, **options):
    return np.array([output.outputs.embedding for output in llm.embed(prompts, **options)])


def score(llm, *texts, **options):
    return np.array([output.outputs.score for output in llm.score(*texts, **options)])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "mode", "backend"),
    [
        ("bert", "mean_tokens", "cpu"),
        ("bert", "max_tokens", "triton"),
        ("bert", "weightedmean_tokens", "reference"),
        ("bert", "lasttoken", "cpu"),
        ("roberta", "cls_token", "cpu"),
        ("xlm-roberta", "mean_sqrt_len_tokens", "cpu"),
    ],
)
def test_embeddings_are_the_librarys_in_both_layouts(library, tmp_path, family, mode, backend):
    after = ["Normalize"] * (mode == "cls_token")
    old = add_modules(save_encoder(tmp_path / "old", family), mode, after, max_len=36)
    model = library.SentenceTransformer(str(old), device="cpu")
    model.save(str(tmp_path / "new"), create_model_card=False)
    texts = ["a", LONG] if backend == "triton" else [*TEXTS, LONG]
    for folder in [old, tmp_path / "new"] if backend == "cpu" else [old]:
        ours = embed(load(folder, backend), texts, **CUT)
        np.testing.assert_allclose(ours, model.encode(texts), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "identity"), [("bert", False), ("xlm-roberta", True)])
def test_scores_and_the_truncation_of_pairs_are_the_librarys(library, tmp_path, family, identity):
    folder = save_encoder(tmp_path / "old", family, scores=True)
    activation = torch.nn.Identity() if identity else None
    model = library.CrossEncoder(str(folder), device="cpu", activation_fn=activation)
    if identity:
        model.save(str(folder := tmp_path / "new"), create_model_card=False)
    texts = ["fox", LONG[:24], LONG[:30], LONG[:45]]
    pairs = [(query, document) for query in texts for document in texts] + [("fox", LONG)]
    ours = score(load(folder), *zip(*pairs, strict=True), **CUT)
    np.testing.assert_allclose(ours, model.predict(pairs), atol=1e-5)


@pytest.mark.slow
def test_a_decoder_with_no_head_pools_as_its_files_say(library, tiny, tmp_path):
    shutil.copytree(tiny("qwen3"), tmp_path, dirs_exist_ok=True)
    weights = load_file(tmp_path / "model.safetensors")
    headless = {k.removeprefix("model."): v for k, v in weights.items() if "lm_head" not in k}
    save_file(headless, tmp_path / "model.safetensors", {"format": "pt"})
    for mode in ("lasttoken", "mean_tokens"):
        model = library.SentenceTransformer(str(add_modules(tmp_path, mode)), device="cpu")
        model.tokenizer.pad_token = "<pad>"
        ours = embed(load(tmp_path), TEXTS[:3] * 2)
        np.testing.assert_allclose(ours, model.encode(TEXTS[:3] * 2), atol=1e-5)


@pytest.mark.parametrize("option", [{"runner": "pooling"}, {"convert": "embed"}])
def test_a_plain_decoder_pools_its_last_token_in_chunks_and_from_the_cache(tiny, option):
    llm = load(tiny(), max_num_batched_tokens=16, **option)
    assert llm.config.runner == "pooling"
    prompt = random_prompt(49)
    with torch.no_grad():
        model = transformers.AutoModel.from_pretrained(tiny())
        state = model(torch.tensor([prompt["prompt_token_ids"]])).last_hidden_state[0, -1]
    [first], [again] = llm.embed(prompt), llm.embed(prompt)
    np.testing.assert_allclose(first.outputs.embedding, state / state.norm(), atol=1e-5)
    assert (again.outputs, again.num_cached_tokens) == (first.outputs, 48)
    assert first.prompt_token_ids == prompt["prompt_token_ids"]


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("auto", 1e-3)])
def test_an_embedding_has_the_same_bits_in_any_batch(tmp_path, dtype, tolerance):
    folder = save_encoder(tmp_path, positions=300)  # That is past one partition of attention.
    prompts = [{"prompt_token_ids": [2 + i % 50 for i in range(n)]} for n in (300, 1, 7, 90, 260)]
    alone = load(folder, dtype=dtype, max_num_seqs=1)
    together = load(folder, dtype=dtype, threads=2, block_size=5, max_num_batched_tokens=360)
    ours = embed(together, prompts)
    assert (ours == embed(alone, prompts)).all()
    with torch.no_grad():
        ids = torch.tensor([prompts[0]["prompt_token_ids"]])
        states = transformers.AutoModel.from_pretrained(folder)(ids).last_hidden_state
    np.testing.assert_allclose(ours[0], states[0].mean(0), atol=tolerance)
    assert together.memory_stats()["free_blocks"] == 512


@pytest.mark.parametrize("name", ["avx2", "avx512_vnni", "avx512_bf16"])
def test_int16_sums_do_not_overflow_and_keep_a_nan(name):
    if name not in isa.listed():
        pytest.skip(f"this processor has no {name}")
    ops = CpuBackend(torch.device("cpu"), 1, name).with_arithmetic("int16", torch.float32)
    weight = torch.randn(21, 4099, generator=torch.Generator().manual_seed(0))
    weight[0], weight[1], weight[2, 5] = 1, 0, 1e4  # Even, empty, and with an outlier.
    x = torch.cat([weight, -weight])  # A row times itself is the largest sum that there can be.
    x[-1, 7] = torch.nan
    out = ops.project(x, ops.pack_for_layer(weight, None, torch.float32))
    lengths = x.norm(dim=1, keepdim=True) * weight.norm(dim=1)
    assert ((out - x @ weight.T).abs() <= 2e-3 * lengths)[:-1].all()
    assert out[-1].isnan().all()


def test_dimensions_are_cut_before_the_norm_and_an_embedder_scores_by_cosine(bert):
    llm = load(bert)
    whole = embed(llm, TEXTS)
    start = whole[:, :5] / np.linalg.norm(whole[:, :5], axis=1, keepdims=True)
    short = embed(llm, TEXTS, pooling_params=PoolingParams(dimensions=5))
    np.testing.assert_allclose(short, start, atol=1e-6)
    np.testing.assert_allclose(score(llm, TEXTS[1], TEXTS), whole @ whole[1], atol=1e-6)


def test_bad_calls_are_refused(bert, tiny):
    llm = load(bert)
    for call, message in [
        (lambda: llm.embed(["a", LONG]), f"2 of 2: .* {MAX_LEN} tokens.*truncate_prompt_tokens"),
        (lambda: llm.embed("a", truncate_prompt_tokens=MAX_LEN + 1), "the limit is 40"),
        (lambda: llm.embed("a b", truncate_prompt_tokens=2), "leaves no text"),
        (lambda: llm.embed("\ud800"), "Unicode"),
        (lambda: llm.embed({"prompt_token_ids": [999]}), "outside the vocabulary"),
        (lambda: llm.embed("a", pooling_params=PoolingParams(dimensions=49)), "has 48"),
        (lambda: llm.score(["a", "b"], TEXTS), "one for each of the 4"),
        (lambda: llm.chat([{"role": "user", "content": "a"}]), "generates no text"),
        (lambda: profile(llm).__enter__(), "cannot be profiled"),
        (lambda: load(tiny(), arithmetic="int16"), "for encoders"),
        (lambda: load(tiny()).embed("a"), "--runner pooling"),
        (lambda: load(bert, runner="generate"), "cannot generate"),
        (lambda: load(bert, max_num_batched_tokens=8), "in one step"),
        (lambda: load(bert, tensor_parallel_size=2), "--tensor-parallel-size"),
    ]:
        with pytest.raises(InputError, match=message):
            call()


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("config.json", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ("config.json", {"architectures": ["BertForTokenClassification"]}, "TokenClassification"),
        ("1_Pooling/config.json", {"pooling_mode_max_tokens": True}, "Pooling by"),
        ("sentence_bert_config.json", {"max_seq_length": "long"}, "max_seq_length"),
    ],
)
def test_settings_that_we_would_ignore_are_refused(bert, tmp_path, file, changes, message):
    with pytest.raises(InputError, match=message):
        load(edited_copy(bert, tmp_path, file, **changes))


def test_a_module_that_we_would_ignore_is_refused_by_name(bert, tmp_path):
    with pytest.raises(InputError, match="has Dense"):
        load(add_modules(edited_copy(bert, tmp_path), after=["Dense", "Normalize"]))


@pytest.mark.parametrize("command", ["bench throughput", "verify", "profile"])
def test_commands_that_generate_refuse_an_encoder(bert, command):
    result = minivllm(*command.split(), "--model", bert, status=2)
    assert "gives embeddings or scores" in result.stderr


@pytest.mark.network
@pytest.mark.parametrize("dtype", ["auto", "float32"])
def test_doctor_sizes_an_encoder(dtype):
    llm = load("sentence-transformers/all-MiniLM-L6-v2", dtype=dtype)
    fit, _ = check_fit(llm.config.requested, CpuBackend(torch.device("cpu"), threads=1))
    assert fit["fits"] and fit["max_model_len"] == llm.config.max_model_len
    assert fit["weight_bytes"] == pytest.approx(llm.memory_stats()["weight_bytes"], rel=0.01)


@pytest.mark.network
def test_the_published_models_agree_with_the_library(library):
    texts = ["Berlin has 3.5 million people.", "A man eats.", "Berlin is known for its museums."]
    name = "sentence-transformers/all-MiniLM-L6-v2"
    theirs = library.SentenceTransformer(name).encode([*texts, LONG])
    assert (embed(LLM(name), [*texts, LONG], **CUT) * theirs).sum(1).min() > 0.9999
    name, query = "cross-encoder/ms-marco-MiniLM-L6-v2", "How many live in Berlin?"
    theirs = library.CrossEncoder(name).predict([(query, text) for text in texts])
    np.testing.assert_allclose(score(LLM(name), query, texts), theirs, atol=1e-4)
