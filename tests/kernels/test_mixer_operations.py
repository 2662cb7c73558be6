"""The operations beyond a plain decoder's, against the reference or a formula in float64."""

import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from minivllm.core.step import Span, StateTables
from minivllm.model.rope import rope_table
from minivllm.model.spec import RopeSpec
from minivllm.runtime.inputs import InputBuffer
from minivllm_kernels.operands import QKV, Conv, DeltaRule, Router, StateCache
from minivllm_kernels.quantised import FP8
from minivllm_kernels.shapes import DeltaHeads, Heads, LatentHeads, ceil_div
from support.kernels import ROUNDING, Side, compare

BLOCK_SIZE = 5
# Two prompts, then a token beside a chunk, then two tokens and a padding sequence.
STEPS = [({0: 3, 1: 1}, 0), ({1: 1, 0: 2}, 0), ({0: 1, 1: 1}, 1)]
F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16


def floats(side, *shape):
    return side.random(*shape).to(side.ops.device, F32)


def sliced_cache(ops, heads, dtype):
    """The middle third of each block of a pool that is full of NaN, and the other two thirds."""
    [cache] = ops.allocate_cache(1, 3 * 9, BLOCK_SIZE, heads, dtype)
    pool = cache.blocks.view(torch.uint8).fill_(255).view(9, 3, -1)
    return replace(cache, blocks=pool[:, 1].view(dtype)), pool[:, ::2]


def batches(ops, steps):
    inputs, done = InputBuffer(ops.device, BLOCK_SIZE, 32, 4, 4), [0, 0]
    tables = [(7, 2, 5, 0), (3, 8, 1, 6)]
    for step, padding in steps:
        yield inputs.load(
            [Span(0, done[s], (0,) * n, (tables[s],)) for s, n in step.items()], padding
        )[0]
        done = [count + step.get(seq, 0) for seq, count in enumerate(done)]


def rope(side, width):
    return rope_table(RopeSpec("default", 100.0, {}), width, 20).to(side.ops.device)


def compare_cached(ops, dtype, cache_dtype, run):
    """An entry that is rounded the other way moves by a whole step of the cache's type."""
    compare(
        ops,
        dtype,
        run,
        max(dtype, cache_dtype if cache_dtype in ROUNDING else BF16, key=ROUNDING.get),
    )


@pytest.mark.parametrize(
    ("style", "cache_dtype"),
    [
        ("partial", F32),
        ("interleaved", BF16),
        ("norms across heads", FP8),
        ("keys as values", torch.int8),
        ("query scales", F16),
    ],
    ids=str,
)
def test_rope_cache(ops, style, cache_dtype):
    heads, width = Heads(6, 3, 22), 20

    def run(side):
        ops = side.ops
        kv_heads = heads.kv * (1 if style == "keys as values" else 2)
        linear = side.linear((heads.query + kv_heads) * heads.size, width, bias=False)
        norms = {"query_norm": side.norm(22), "key_norm": side.norm(22)}
        changes = {
            "partial": norms | {"rope": rope(side, 6)},
            "interleaved": {"rope": rope(side, 10), "interleaved": True},
            "norms across heads": {
                "norm": None,
                "query_norm": side.norm(132),
                "key_norm": side.norm(66),
            },
            "keys as values": norms | {"value_norm": side.norm(22)},
            "query scales": {"query_scales": 1 + floats(side, 20) / 4},
        }
        qkv = replace(QKV(side.norm(width), linear, None, None, rope(side, 22)), **changes[style])
        # This layer has only queries, and reads the other's cache.
        reader = replace(qkv, linear=side.linear(heads.query * heads.size, width, bias=False))
        cache, neighbours = sliced_cache(ops, heads, cache_dtype)
        for batch in batches(ops, [({0: 3}, 0), ({0: 1}, 1)]):
            hidden = side.x(len(batch.positions), width)
            yield ops.norm_qkv(hidden, qkv, cache, batch)
        yield ops.attention(ops.norm_qkv(hidden, reader, cache, batch), cache, batch, 0.1)
        assert (neighbours == 255).all() and (cache.blocks.view(torch.uint8)[4] == 255).all()

    compare_cached(ops, F32, cache_dtype, run)


@pytest.mark.parametrize(
    ("heads", "rope_width", "dtype", "cache_dtype"),
    [
        (LatentHeads(5, 1, 42), 8, F32, F32),
        (LatentHeads(3, 1, 32), 8, F32, FP8),
        (LatentHeads(3, 1, 70), 6, F32, torch.int8),
        (LatentHeads(19, 1, 576), 64, F16, F16),  # Its heads fill more than one Triton program.
    ],
    ids=str,
)
def test_latent_attention(ops, few_splits, heads, rope_width, dtype, cache_dtype):
    def run(side):
        ops, size = side.ops, heads.size
        qkv = QKV(
            None, None, None, side.norm(size - rope_width), rope(side, rope_width), None, True
        )
        cache, neighbours = sliced_cache(ops, heads, cache_dtype)
        for batch in batches(ops, [({0: 5}, 0), ({0: 1}, 1)]):
            tokens = len(batch.positions)
            by_head = side.x(tokens, heads.query, size), side.x(tokens, 1, size), None
            queries = ops.rope_cache(*by_head, qkv, cache, batch)
            yield from (queries, ops.attention(queries, cache, batch, size**-0.5))
        assert (neighbours == 255).all()

    compare_cached(ops, dtype, cache_dtype, run)


@pytest.mark.parametrize(
    ("heads", "window", "cache_dtype"),
    [(Heads(6, 2, 12), None, F32), (Heads(4, 1, 64), 3, BF16), (Heads(2, 1, 512), 9, torch.int8)],
    ids=str,
)
def test_attention_with_sinks(ops, few_splits, heads, window, cache_dtype):
    def run(side):
        ops = side.ops
        sinks = 2 * floats(side, heads.query)
        sinks[0] = 100  # Its exponential is past float32's range.
        cache, _ = sliced_cache(ops, heads, cache_dtype)
        for batch in batches(ops, [({0: 17, 1: 1}, 0), ({0: 1, 1: 1}, 1)]):
            projected = side.x(len(batch.positions), (heads.query + 2 * heads.kv) * heads.size)
            qkv = QKV(None, None, None, None, None)
            queries = ops.rope_cache(*qkv.split(projected, heads), qkv, cache, batch)
            yield ops.attention_with_sinks(queries, cache, batch, heads.size**-0.5, window, sinks)

    compare_cached(ops, F32, cache_dtype, run)


def recur(ops, operation, inputs, num_floats, steps=STEPS):
    """Runs `operation` on each step's rows of two sequences' inputs. Returns their outputs.

    States straddle shuffled pages, which are slices of a pool that is full of NaN. Sequence 0
    works in place. Sequence 1 saves a state after every token, and goes on from the last.
    """
    page, first_page = 37, 2
    per_state = first_page + ceil_div(num_floats, page)
    num_blocks = (2 + len(inputs[1])) * per_state
    pool = torch.full((num_blocks, page + 3), math.nan, device=ops.device)
    cache = StateCache(pool[:, :page], first_page)
    own, *saved = map(tuple, torch.randperm(num_blocks).view(-1, per_state).tolist())
    buffer = InputBuffer(ops.device, 64, 32, 4, 1, blocks_per_state=per_state)
    outputs = [[], []]
    for step, padding in steps:
        spans, rows = [], []
        for seq, count in step.items():
            start = len(outputs[seq])
            states = StateTables(own, own)
            if seq:
                ends = range(start + 1, start + count + 1)
                states = StateTables(saved[start], own, tuple((end, saved[end]) for end in ends))
            spans.append(Span(seq, start, (0,) * count, ((0,),), states=states))
            rows.append(inputs[seq][start : start + count])
        x = F.pad(torch.cat(rows), (0, 0, 0, padding))
        out = operation(x, cache, buffer.load(spans, padding)[-1]).float().cpu()
        assert out.isfinite().all()
        for seq, part in zip(step, out[: len(x) - padding].split([*step.values()]), strict=True):
            outputs[seq] += part
    others = [*saved[0], *(block for table in (own, *saved) for block in table[:first_page])]
    assert pool[others].isnan().all() and pool[:, page:].isnan().all()
    return [torch.stack(rows) for rows in outputs]


def check_recurrence(side, operation, width, num_floats, formula):
    ops = side.ops
    inputs = [side.x(6, width), side.x(3, width)]
    outputs = recur(ops, operation, inputs, num_floats)
    for actual, x in zip(outputs, inputs, strict=True):
        expected = formula(x.double().cpu()).float()
        tolerance = ROUNDING[side.activations] * expected.abs().max()
        torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)
    if ops.name == "cpu":
        ops.threads = 1
        whole = recur(ops, operation, inputs, num_floats, [({0: 6, 1: 3}, 0)])
        assert all(map(torch.equal, whole, outputs))


@pytest.mark.parametrize(
    ("taps", "channels", "activation", "dtype"),
    [(4, 263, "silu", F32), (3, 21, None, F16)],
    ids=str,
)
def test_causal_conv(ops, taps, channels, activation, dtype):
    side = Side(ops, dtype)
    weight, bias = floats(side, taps, channels), None if activation else floats(side, channels)

    def formula(x):
        padded = F.pad(x[:, :channels].T, (taps - 1, 0))
        out = F.conv1d(padded, weight.T[:, None].to(x), groups=channels).T
        return F.silu(out) if activation else out + bias.to(x)

    def convolve(x, cache, batch):
        return ops.causal_conv(x[:, :channels], Conv(weight, bias, activation), cache, batch)

    check_recurrence(side, convolve, channels + 5, (taps - 1) * channels, formula)


@pytest.mark.parametrize(
    ("shape", "dtype"), [(DeltaHeads(2, 4, 5, 7), F16), (DeltaHeads(1, 1, 18, 75), F32)], ids=str
)
def test_gated_delta_rule(ops, shape, dtype):
    side, heads, size = Side(ops, dtype), shape.value_heads, shape.key_size
    rule = DeltaRule(shape, floats(side, heads).abs() / 4, floats(side, heads), state_offset=11)
    widths = [shape.key_width, shape.key_width, shape.value_width, heads, heads]

    def formula(x):
        """S = decay (I - beta k k^T) S + beta k v^T, as in the paper on Gated DeltaNet."""
        state, out = x.new_zeros(heads, size, shape.value_size), []
        for *qk, v, b, a in (row.split(widths) for row in x):
            q, k = (
                one.view(-1, size, 1).repeat_interleave(heads // shape.key_heads, 0) for one in qk
            )
            q, k = F.normalize(q), F.normalize(k)
            beta = b.sigmoid()[:, None, None]
            decay = (1 + (a + rule.biases.cpu()).exp()).pow(-rule.rates.cpu())[:, None, None]
            state = decay * (torch.eye(size) - beta * k @ k.mT) @ state
            state += beta * k @ v.view(heads, 1, -1)
            out.append((q.mT @ state).flatten() / size**0.5)
        return torch.stack(out)

    def apply_rule(x, cache, batch):
        qkv, gates = (part.contiguous() for part in x.split([shape.qkv_width, 2 * heads], 1))
        return ops.gated_delta_rule(qkv, gates, rule, cache, batch)

    check_recurrence(side, apply_rule, sum(widths), 11 + size * shape.value_width, formula)


@pytest.mark.parametrize(("activation", "gated"), [("sigmoid", False), ("swiglu_oai", True)])
def test_activations(ops, activation, gated):
    def run(side):  # Many outputs pass the limit of swiglu_oai, on both sides.
        linear = side.linear(2 * 37, 24, bias=True, gated=gated)
        return [side.ops.project_activate(side.x(5, 24) * 8, linear, activation)]

    compare(ops, F32, run)


@pytest.mark.parametrize("routing", ["softmax", "groups of sigmoids"])
def test_experts_with_biases(ops, routing):
    def run(side):
        ops, count, width, inner = side.ops, 6, 24, 20

        def pack(outputs, inputs, gated):
            weight = side.random(count * outputs, inputs, scale=0.2)
            return ops.pack_linear(weight, side.vector(count * outputs), gated, count)

        router = Router(side.linear(count, width, bias=True), 2, normalise=True)
        if routing != "softmax":
            bias, scales = floats(side, 2, count)
            router = replace(router, choice_bias=bias / 4, groups=3, chosen_groups=2, scales=scales)
        mlps = pack(2 * inner, width, gated=True), pack(width, inner, gated=False)
        return [ops.experts(side.x(9, width), router, *mlps, "swiglu_oai", side.x(9, width))]

    compare(ops, F32, run)


@pytest.mark.parametrize("rows", [1, 19])
def test_project_heads(ops, dtype, rows):
    side = Side(ops, dtype)
    weights, x = side.random(3, 21, 13), side.x(rows, 3 * 13)
    actual = ops.project_heads(x, ops.pack_linear(weights.flatten(0, 1), None, experts=3))
    parts = zip(x.float().cpu().chunk(3, 1), weights.float(), strict=True)
    expected = torch.cat([part @ weight.T for part, weight in parts], 1)
    tolerance = ROUNDING[dtype] * expected.abs().max()
    torch.testing.assert_close(actual.float().cpu(), expected, atol=tolerance, rtol=0)


def test_multiply_and_scale(ops):
    side = Side(ops, F32)
    both = side.x(5, 6, 19)
    x, gates = both[:, ::2], both[:, 1::2]
    torch.testing.assert_close(ops.multiply(x, gates), (x * gates).flatten(1))
    expected = (x / (1 + (-gates[..., :1]).exp())).flatten(1)
    torch.testing.assert_close(ops.multiply(x, gates[..., :1], "sigmoid"), expected)

    ops.scale(scaled := expected.clone(), 3)
    torch.testing.assert_close(scaled, 3 * expected)
    ops.scale(scaled, 2, soft_cap=5)
    torch.testing.assert_close(scaled, 5 * (6 * expected / 5).tanh())
