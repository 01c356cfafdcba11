"""`transport_dtype`: the function that it computes, that function's gradients, its error and its bytes."""

from functools import partial

import pytest
import torch

import ringattn
from ringattn.tensors.eight_bit import FLOAT8, dequantize, quantize
from ringattn.testing import reference
from tests.api.test_compile import compiled
from tests.cases import (
    DEVICE,
    assert_equal,
    every_strategy,
    leaves,
    mesh_for,
    on_ranks,
    random_qkv,
    recorded_traffic,
    summed,
    tuned,
)


def rounded(tensor, group=None):
    """As it arrives. The gradient passes straight through."""
    group = group or tensor.shape[-1]
    arrived = dequantize(quantize(tensor.detach().flatten(), group), group, tensor.dtype).view_as(tensor)
    return arrived + (tensor - tensor.detach())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_each_group_has_its_own_scale(dtype):
    largest = torch.finfo(dtype).max
    sizes = torch.tensor([0, 1e-3, 1, 1e4, largest], device=DEVICE)[:, None]
    values = (torch.linspace(0.1, 1, 64, device=DEVICE) * sizes).to(dtype)
    torch.testing.assert_close(rounded(values), values, rtol=2**-4, atol=0)


def test_an_outlier_spares_its_neighbours_and_what_is_not_finite_stays_so():
    values = torch.full((4, 8), 0.3, device=DEVICE)
    values[:3, 0] = torch.tensor([1000, torch.inf, torch.nan])
    arrived = rounded(values)
    torch.testing.assert_close(arrived[::3], values[::3], rtol=2**-4, atol=0)
    assert arrived[1:3].isnan().all()


def test_a_second_hop_loses_nothing():
    once = rounded(torch.randn(4096, 16, device=DEVICE) ** 5)
    assert torch.equal(rounded(once), once)


@every_strategy
@pytest.mark.parametrize("is_compiled", [False, True])
@on_ranks(4)
def test_backward_differentiates_what_forward_computed(mesh, strategy, is_compiled):
    attention = compiled(ringattn.attention)[0] if is_compiled else ringattn.attention
    (q, k, _), (grad, _, v) = random_qkv(29, heads=(6, 3), size=12), random_qkv(29, heads=(6, 3), seed=1)
    sinks, bias = q[0, :, 0, 0], q[0, :, None, :, 1]
    for link_speed, chunks, mask in (
        (None, 1, {}),
        (10, 2, {"is_causal": True}),
        (10, 1, {"window_size": (2, 0)}),
    ):
        sharder = ringattn.ZigzagSharder(mesh_for(mesh, strategy), 29, link_speed=link_speed)
        local = partial(sharder.shard, dim=2)
        ours, theirs = (leaves([q, k, v, sinks, bias]) for _ in range(2))
        with tuned(head_chunks=chunks):
            options = {"sinks": ours[3], "attn_mask": ours[4], "strategy": strategy, **mask}
            out = attention(*map(local, ours[:3]), sharder, transport_dtype=FLOAT8, **options)

        arrived = [rounded(tensor, 4) for tensor in theirs[:3]]
        if strategy in ("ring", "allgather"):  # Queries, and a rank's own keys, do not travel.
            own = torch.isin(torch.arange(29, device=DEVICE), sharder.indices)[:, None]
            arrived = [theirs[0], *map(partial(torch.where, own), theirs[1:3], arrived[1:])]
        truth = local(reference(*arrived, sinks=theirs[3], attn_mask=theirs[4], **mask))
        assert_equal(out, truth if strategy in ("ring", "allgather") else rounded(truth, 4))
        found, expected = (torch.autograd.grad(*pair, local(grad)) for pair in ((out, ours), (truth, theirs)))
        assert_equal([summed(mesh, g) for g in found], [summed(mesh, g) for g in expected])


@every_strategy
@on_ranks(4)
def test_bytes_and_error(mesh, strategy):
    sharder = ringattn.ZigzagSharder(mesh_for(mesh, strategy), 512)
    whole = random_qkv(512, batch=1, heads=(8, 4), size=128, dtype=torch.bfloat16)
    attend = partial(ringattn.attention, *leaves(whole, sharder), sharder, is_causal=True, strategy=strategy)
    sent = []
    for dtype in (None, FLOAT8):
        with recorded_traffic() as forward:
            out = attend(transport_dtype=dtype)
        sent.append(summed(mesh, sum(forward)).item())
    truth = reference(*whole, is_causal=True)
    error = ((sharder.unshard(out, 2) - truth).norm() / truth.norm()).item()
    print(f"{strategy}: {sent[1] / sent[0]:.1%} of the bytes, relative error {error:.3f}")
    assert 0.5 < sent[1] / sent[0] <= 0.55
    assert error < 6e-2
