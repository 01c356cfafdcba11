"""No cache keeps a user's model or tensors alive, and a graph keeps its kernel until backward."""

import gc
import weakref

import pytest
import torch
from torch import nn

import ringattn
from ringattn.kernels.vetting import verdicts
from ringattn.testing import check_kernel, reference
from tests.cases import DEVICE, ON_GPU, assert_equal, leaves, random_qkv, with_gradients
from tests.kernels.samples import Plain, TwoMethods, with_lse


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("ones", torch.ones(4, device=DEVICE))

    def forward(self, q, k, v, **mask):
        return with_lse(q * self.ones[0], k, v, **mask)

    def score_mod(self, score, b, h, i, j):
        return score * self.ones[h]


def holding(kernel, model):
    kernel.model = model
    return kernel


KERNELS = {
    "module": lambda model: model,
    "method": lambda model: model.forward,
    "closure": lambda model: lambda *qkv, **mask: model(*qkv, **mask),
    "object": lambda model: holding(TwoMethods(), model),
    "subclass": lambda model: holding(Plain(), model),
}


@pytest.mark.parametrize("name", KERNELS)
def test_a_kernel_lives_until_backward_and_no_longer(qkv, name):
    model = Model()
    alive = weakref.ref(model), weakref.ref(model.ones)
    out = ringattn.attention(*qkv, window_size=(3, 0), kernel=KERNELS[name](model))
    del model
    gc.collect()
    assert_equal(with_gradients(out, qkv), with_gradients(reference(*qkv, window_size=(3, 0)), qkv))
    del out
    gc.collect()
    assert [reference() for reference in alive] == [None, None]


def test_nor_do_use_kernel_and_check_kernel_hold_it(qkv):
    model = Model()
    alive = weakref.ref(model)
    check_kernel(model.forward, dtype=torch.float32, head_size=8)
    with ringattn.use_kernel(model.forward):
        ringattn.attention(*qkv).sum().backward()
    del model
    gc.collect()
    assert alive() is None


def test_a_callback_is_not_held():
    model, qkv = Model(), leaves(random_qkv(12, size=32, dtype=torch.float32))
    alive = weakref.ref(model), weakref.ref(model.ones)
    ringattn.attention(*qkv, score_mod=model.score_mod, kernel="flex" if ON_GPU else "math").sum().backward()
    del model
    gc.collect()
    assert [reference() for reference in alive] == [None, None]


def test_a_new_kernel_at_a_dead_ones_address_is_not_taken_for_it(qkv):
    for _ in range(5):
        kernel = Plain()
        ringattn.attention(*qkv, kernel=kernel)
        assert kernel.forwards == 1
        del kernel


def test_a_kernel_carries_no_verdict_and_the_table_forgets_it(qkv):
    kernel = Plain()
    state = set(vars(kernel))
    ringattn.attention(*qkv, window_size=(3, 0), kernel=kernel)
    key = id(kernel)
    assert set(vars(kernel)) == state and "load" in verdicts._table[key]
    del kernel
    gc.collect()
    assert key not in verdicts._table
