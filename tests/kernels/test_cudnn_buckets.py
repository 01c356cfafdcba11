"""The cuDNN adapter's buckets, with plain torch in place of the GPU's two."""

import math
from dataclasses import replace

import pytest
import torch

from ringattn.kernels.adapters import cudnn
from tests.cases import Case, Side, actual, assert_matches, expected
from tests.kernels.stand_ins import attend, differentiate, stand_in


class OnCpu(cudnn.Cudnn):
    supports = replace(cudnn.Cudnn.supports, devices=("cpu",), dtypes=(torch.float64,))

    def load(self):
        pass


@pytest.fixture
def plans(monkeypatch):
    """What cuDNN would have planned for."""
    seen = set()

    def forward(q, k, v, is_causal, scale):
        seen.add((q.shape, k.shape, q.stride(), k.stride(), v.stride()))
        return attend(q, k, v, scale, high=0 if is_causal else None)

    def backward(grad_out, q, k, v, out, lse, is_causal, scale):
        dq, dk, dv = differentiate(grad_out, q, k, v, out, lse, scale, high=0 if is_causal else None)
        has_fault = not is_causal and k.shape[2] % 128 == 64  # Taken to strike whatever the scores.
        return dq * math.nan if has_fault else dq, dk, dv

    remainder = stand_in("flash_attn_2")
    remainder.load()

    monkeypatch.setattr(cudnn, "_forward", forward)
    monkeypatch.setattr(cudnn, "_backward", backward)
    monkeypatch.setattr(cudnn, "TorchFlash", lambda: remainder)
    monkeypatch.setattr(cudnn, "_calls", cudnn.Counter())
    monkeypatch.setattr(cudnn, "_FIRST_CALLS", 0)
    return seen


def check(queries, keys, is_causal, **fields):
    case = Case(
        Side(queries), Side(keys), batch=1, kernel=OnCpu(), options={"is_causal": is_causal}, **fields
    )
    assert_matches(case, actual(None, case, "cpu"), expected(case, "cpu"))


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (5, 9), (32, 32), (33, 33), (70, 19), (16, 47)])
def test_any_lengths_are_exact(plans, queries, keys, is_causal):
    check(queries, keys, is_causal)
    assert all(q[2] % 16 == 0 and k[2] % 16 == 0 for q, k, *_ in plans)


@pytest.mark.parametrize("is_causal", [False, True])
def test_nearby_lengths_share_a_plan(plans, is_causal):
    for length in range(513, 544, 6):
        check(length, length, is_causal)
    assert len(plans) == 1


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("tokens", [5, 32, 47])
def test_values_may_be_smaller_than_keys(plans, tokens, is_causal):
    check(tokens, tokens, is_causal, sizes=(192, 128))


@pytest.mark.parametrize("keys", [64, 70, 320, 704, 1088, 2112])
def test_key_counts_that_would_give_nan_are_avoided(plans, monkeypatch, keys):
    monkeypatch.setattr(cudnn, "_CALLS_BEFORE_PLANNING", 2)
    for _ in range(2):
        check(32, keys, False)


def test_the_first_few_lengths_get_their_own_plans_at_once(plans, monkeypatch):
    monkeypatch.setattr(cudnn, "_FIRST_CALLS", 3)
    for length in (50, 51, 52, 50, 51):
        check(length, length, True)
    assert sorted(q[2] for q, *_ in plans) == [50, 51, 64]


def test_a_length_that_keeps_coming_gets_its_own_plan(plans, monkeypatch):
    monkeypatch.setattr(cudnn, "_CALLS_BEFORE_PLANNING", 2)
    check(50, 50, True)
    check(50, 50, True)
    assert sorted(q[2] for q, *_ in plans) == [50, 64]
