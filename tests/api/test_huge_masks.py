"""A huge negative number hides a pair as -inf does, so a row of them gives zeros."""

import pytest
import torch

import ringattn
from ringattn.testing import reference
from tests.cases import (
    DEVICE,
    STRATEGIES,
    TOLERANCE,
    Case,
    Side,
    assert_equal,
    check,
    leaves,
    random_qkv,
    with_gradients,
)
from tests.kernels.needs import need

KEYS = 600  # More than one tile of every kernel.


def hidden_pairs(queries):
    hidden = torch.zeros(queries, KEYS, dtype=torch.bool, device=DEVICE)
    hidden[1], hidden[2, :520], hidden[3, 5:] = True, True, True
    return hidden


def compare(kernel, dtype, options, truth):
    need(kernel)
    q, k, v = random_qkv(KEYS, batch=1, heads=(2, 2), size=32, dtype=dtype)
    qkv = leaves([q[:, :, :8], k, v])
    out, lse = ringattn.attention(*qkv, kernel=kernel, return_lse=True, **options)
    assert not out[:, :, 1].any()
    assert (lse[:, :, 1] == -torch.inf).all()
    expected = reference(*qkv, **truth)
    assert_equal(reference(*qkv, **options), expected)
    for result, right in zip(with_gradients(out, qkv), with_gradients(expected, qkv), strict=True):
        assert_equal(result.double(), right.double(), TOLERANCE[dtype] * max(1, right.abs().max().item()))


@pytest.mark.parametrize(
    ("kernel", "dtype"),
    [
        *(("math", dtype) for dtype in TOLERANCE),
        *(("triton", dtype) for dtype in (torch.float16, torch.bfloat16, torch.float32)),
        *(("flex", dtype) for dtype in (torch.float16, torch.bfloat16)),
    ],
    ids=str,
)
def test_in_a_mask(kernel, dtype):
    hidden = hidden_pairs(8)
    for number in {torch.finfo(dtype).min, max(-1e9, torch.finfo(dtype).min)}:
        mask = torch.zeros_like(hidden, dtype=dtype).masked_fill(hidden, number)
        compare(kernel, dtype, {"attn_mask": mask}, {"attn_mask": ~hidden})


@pytest.mark.parametrize("kernel", ["math", "flex"])
def test_from_score_mod(kernel):
    hidden = hidden_pairs(8)
    bias = hidden * -1e9
    options = {"score_mod": lambda s, b, h, i, j: s + bias[i, j]}
    compare(kernel, torch.bfloat16, options, {"attn_mask": ~hidden})


def test_score_mod_cannot_bring_a_hidden_pair_back():
    hidden, capped = hidden_pairs(8), {"score_mod": lambda s, b, h, i, j: s.tanh()}
    compare("math", torch.float32, capped | {"attn_mask": hidden * -1e9}, capped | {"attn_mask": ~hidden})


@pytest.mark.parametrize("number", [-1e4, -65504.0, -2.5e5])
def test_a_row_of_smaller_numbers_gives_a_mean_of_the_values(number):
    q, k, v = random_qkv(KEYS, batch=1, heads=(2, 2), size=32, dtype=torch.float32)
    out = ringattn.attention(q[:, :, :8], k, torch.ones_like(v), attn_mask=hidden_pairs(8) * number)
    assert_equal(out, torch.ones_like(out), -number * 2**-23)  # The spacing of a float32 LSE.


def test_nan_in_a_mask_is_not_hidden():
    q, k, v = random_qkv(8, size=32, dtype=torch.float32)
    assert ringattn.attention(q, k, v, attn_mask=torch.full((8, 8), torch.nan, device=DEVICE)).isnan().all()


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_under_every_strategy(strategy):
    case = Case(Side(21), strategy=strategy, sizes=(32, 32), options={"is_causal": True}, lse=True)
    masks = [("learned", (True, False, True, keys)) for keys in (True, False)]
    numbers = {torch.float32: -1e9, torch.float16: "min"}
    check(4, *(case.but(mask=mask, dtype=dtype, hiding=n) for mask in masks for dtype, n in numbers.items()))
