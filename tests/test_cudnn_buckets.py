"""The cuDNN adapter's buckets, with the CPU's kernel in place of the GPU's two."""

from dataclasses import replace

import pytest
import torch

from ringattn.kernels.adapters import cudnn
from ringattn.kernels.adapters.cpu_flash import CpuFlash
from tests.cases import Case, Side, actual, assert_matches, expected


class Remainder(CpuFlash):
    def forward(self, *tensors, window, scale):
        return super().forward(*tensors, is_causal=False, scale=scale)

    def backward(self, *tensors, window, scale):
        return super().backward(*tensors, is_causal=False, scale=scale)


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
        return CpuFlash().forward(q, k, v, is_causal=is_causal, scale=scale)

    monkeypatch.setattr(cudnn, "_forward", forward)
    monkeypatch.setattr(
        cudnn, "_backward", lambda *a: CpuFlash().backward(*a[:6], is_causal=a[6], scale=a[7])
    )
    monkeypatch.setattr(cudnn, "TorchFlash", Remainder)
    monkeypatch.setattr(cudnn, "_calls", cudnn.Counter())
    return seen


def check(queries, keys, is_causal):
    case = Case(Side(queries), Side(keys), batch=1, kernel=OnCpu(), options={"is_causal": is_causal})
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


def test_a_length_that_keeps_coming_gets_its_own_plan(plans, monkeypatch):
    monkeypatch.setattr(cudnn, "_CALLS_BEFORE_PLANNING", 2)
    check(50, 50, True)
    check(50, 50, True)
    assert sorted(q[2] for q, *_ in plans) == [50, 64]
