"""The Triton back end samples with the reference's code, so these cover that too."""

import math

import pytest
import torch
import transformers

from minivllm_kernels.operands import NO_TOKEN, RowSampling

POINTS = 2000


@pytest.mark.parametrize(
    "draw",
    [
        RowSampling(1.0),
        RowSampling(0.6, top_k=5),
        RowSampling(1.5, top_p=0.7),
        RowSampling(1.0, min_p=0.2),
        RowSampling(2.0, top_k=30, top_p=0.8, min_p=0.3),
        RowSampling(1.0, top_p=1e-6),
        RowSampling(1.0, top_k=1),
    ],
    ids=str,
)
def test_the_distribution_is_that_of_transformers(ops, draw):
    logits = torch.randn(1, 131) * 2
    filtered = logits / draw.temperature
    if draw.top_k:
        filtered = transformers.TopKLogitsWarper(draw.top_k)(None, filtered)
    filtered = transformers.TopPLogitsWarper(draw.top_p)(None, filtered)
    expected = transformers.MinPLogitsWarper(draw.min_p)(None, filtered).softmax(-1)[0]

    # Evenly spaced points give each token its share to within one.
    draws = [draw._replace(uniform=i / POINTS) for i in range(POINTS)]
    draws[-1] = draw._replace(uniform=1 - 2**-24)
    tokens = ops.sample(logits.repeat(POINTS, 1).to(ops.device), draws)
    shares = torch.tensor(tokens).bincount(minlength=131) / POINTS
    torch.testing.assert_close(shares, expected, atol=2 / POINTS, rtol=0)
    assert not shares[expected == 0].any()


def test_greedy_takes_the_first_largest_beside_a_sampled_row(ops):
    logits = torch.tensor([[0, 3, 3, -math.inf], [-math.inf, -math.inf, 0, -math.inf]])
    assert ops.sample(logits.to(ops.device), [RowSampling(), RowSampling(1.0, uniform=0.9)]) == [
        1,
        2,
    ]


@pytest.mark.parametrize("draw", [RowSampling(), RowSampling(1.0, top_p=0.5, uniform=0.3)])
def test_logits_that_are_not_finite_give_no_token(ops, draw):
    logits = torch.zeros(4, 37)
    logits[0, 36], logits[1, 5], logits[2], logits[3, 9] = math.nan, math.inf, -math.inf, 50
    assert ops.sample(logits.to(ops.device), [draw] * 4) == [NO_TOKEN, NO_TOKEN, NO_TOKEN, 9]


def test_log_softmax(ops):
    logits = torch.randn(3, 1001) * 30
    actual = ops.log_softmax(logits.to(ops.device)).cpu()
    torch.testing.assert_close(
        actual, logits.double().log_softmax(-1).float(), atol=1e-6, rtol=1e-6
    )
