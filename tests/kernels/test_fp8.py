"""`kernel="fp8"`: on a GPU the real one, and elsewhere with its programs remade in plain torch."""

from dataclasses import replace
from functools import partial
from unittest.mock import patch

import pytest
import torch

import ringattn
from ringattn.kernels.adapters.cudnn import Cudnn
from ringattn.kernels.adapters.fp8 import TILE, Fp8
from ringattn.tensors.eight_bit import FLOAT8, dequantize, quantize
from ringattn.testing import check_kernel, reference, run_on_ranks
from tests.cases import DEVICE, ON_GPU
from tests.kernels import stand_ins
from tests.kernels.needs import need


class InPlainTorch(Fp8):
    supports = replace(Fp8.supports, devices=("cpu",))

    def load(self):
        pass

    def rounded(self, tensor):
        def in_float8(tile):
            largest = tile.abs().amax((2, 3), keepdim=True)
            scale = torch.frexp(largest / 449).exponent.clamp(min=-30).float().exp2()
            return (tile / scale).to(FLOAT8).float() * scale

        return torch.cat([in_float8(tile) for tile in tensor.float().split(TILE, 2)], 2).to(tensor.dtype)

    def forward(self, q, k, v, *, is_causal, scale):
        queries, keys, values = (self.rounded(tensor).double() for tensor in (q, k, v))
        scores = stand_ins.scores(queries, keys, scale, high=0 if is_causal else None)
        p = (scores - scores.amax(3, keepdim=True)).exp() * 448
        values = values.repeat_interleave(p.shape[1] // values.shape[1], 1)
        return (p.to(FLOAT8).double() @ values / p.sum(3, keepdim=True)).to(q.dtype), scores.logsumexp(
            3
        ).float()

    def backward(self, *tensors, is_causal, scale):
        def in_16_bits(_, *rounded, **__):
            return stand_ins.differentiate(*rounded, scale, high=0 if is_causal else None)

        with patch.object(Cudnn, "backward", in_16_bits):
            return super().backward(*tensors, is_causal=is_causal, scale=scale)


KERNEL = "fp8" if ON_GPU else InPlainTorch()


@pytest.fixture(autouse=True)
def real_kernel_on_a_gpu():
    if ON_GPU:
        need("fp8")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("head_size", [64, 128])
def test_it_keeps_the_contract(dtype, head_size):
    check_kernel(KERNEL, dtype=dtype, head_size=head_size)


def errors(mesh, strategy, key_offset=0.0, layout=None, **options):
    """Relative, of the output, the LSE if it is asked for, and dq, dk and dv."""
    layout, generator = layout or {}, torch.Generator().manual_seed(0)
    q, k, v, grad = (torch.randn(2, heads, 300, 64, generator=generator) for heads in (4, 2, 2, 4))
    k += key_offset * torch.randn(2, 2, 1, 64, generator=generator)
    q, k, v, grad = (x.to(mesh.device_type, torch.bfloat16) for x in (q, k, v, grad))
    sharder = ringattn.ZigzagSharder(mesh, 300, **layout)
    wanted = {name: options[name] for name in ("return_lse", "scale") if name in options}

    def results(inputs, grad, attend):
        outputs = attend(*(x.requires_grad_() for x in inputs))
        out, *lse = outputs if wanted.get("return_lse") else [outputs]
        lse = [each.nan_to_num(neginf=0) for each in lse]
        loss = (out * grad).sum() + sum((each * grad[..., 0]).sum() for each in lse)
        return [out, *lse, *torch.autograd.grad(loss, inputs)]

    truths = results(
        [x.double() for x in (q, k, v)], grad, lambda *x: reference(*x, is_causal=True, **layout, **wanted)
    )
    if "padding_mask" in layout:
        q, k = (
            x.masked_fill(~layout["padding_mask"].to(x.device)[:, None, :, None], torch.nan) for x in (q, k)
        )
    *shards, grad = (sharder.shard(x, 2) for x in (q, k, v, grad))
    options |= {"is_causal": True, "strategy": strategy, "kernel": KERNEL}
    found = results(shards, grad, lambda *x: ringattn.attention(*x, sharder, **options))
    return [
        ((sharder.unshard(own.detach(), 2) - truth).norm() / truth.norm()).item()
        for own, truth in zip(found, truths, strict=True)
    ]


def close_with_offset_keys(mesh, strategy):
    padded = {"padding_mask": torch.arange(300) < torch.tensor([[300], [211]])}
    for options in ({}, {"layout": {"cu_seqlens": [0, 7, 120, 300]}}, {"layout": padded, "return_lse": True}):
        found = errors(mesh, strategy, key_offset=8.0, **options)
        assert max(found) < 0.07, (options, found)
    assert max(errors(mesh, strategy, key_offset=8.0, return_lse=True, scale=-0.1)) < 0.07


@pytest.mark.parametrize("strategy", ["ring", "allgather", "ulysses"])
def test_an_offset_that_the_keys_share_costs_no_precision(strategy):
    run_on_ranks(close_with_offset_keys, 2, strategy)


def turn_error(mesh):
    q, k, v = torch.randn(3, 1, 2, 120, 64, generator=torch.Generator().manual_seed(0))
    q, k, v = (x.to(mesh.device_type, torch.bfloat16) for x in (q, k + 8, v))
    cache = ringattn.layers.KVCache(mesh)
    for span in (slice(40), slice(40, None)):
        cache.append(k[:, :, span], v[:, :, span])
    with ringattn.use_kernel(KERNEL):
        out = cache.attend(q[:, :, 40:])
    truth = reference(q.double(), k.double(), v.double(), is_causal=True)[:, :, 40:]
    return ((out - truth).norm() / truth.norm()).item()


def test_a_caches_empty_rows_do_not_count_in_the_mean():
    assert max(run_on_ranks(turn_error, 2)) < 0.07


def fail_on_one_rank(mesh, method):
    sharder = ringattn.ZigzagSharder(mesh, 40)
    q = torch.randn(1, 2, sharder.local_len, 64, device=mesh.device_type, dtype=torch.bfloat16)
    attend = partial(ringattn.attention, q, q, q, sharder, strategy="ring", kernel=KERNEL)
    attend()
    if mesh.get_local_rank() == 0:
        assert attend().isnan().all()
    else:
        with patch.object(torch.Tensor, method, side_effect=MemoryError), pytest.raises(MemoryError):
            attend()
    # A comparison says that the ranks have parted, and lets the next test start afresh.
    with pytest.raises(ValueError, match="parted ways"):
        ringattn.ZigzagSharder(mesh, 40).unshard(q, 2)


@pytest.mark.parametrize("method", ["sub_", "repeat_interleave"])
def test_a_failure_before_or_after_the_mean_leaves_no_rank_waiting(method):
    run_on_ranks(fail_on_one_rank, 2, method, timeout=60)


def under_hybrid(mesh):
    square = torch.distributed.device_mesh.init_device_mesh(mesh.device_type, (2, 2))
    assert max(errors(square, "hybrid", key_offset=8.0)) < 0.07


def test_under_hybrid():
    run_on_ranks(under_hybrid, 4)


def with_and_without_eight_bit_transport(mesh):
    return [errors(mesh, "ring", 8.0, transport_dtype=dtype)[0] for dtype in (None, FLOAT8)]


def test_eight_bit_transport_adds_no_error():
    plain, travelled = run_on_ranks(with_and_without_eight_bit_transport, 2)[0]
    assert travelled < 1.02 * plain


def rounded(tensor):
    kernel = Fp8() if ON_GPU else KERNEL
    kernel.load()
    return kernel.rounded(tensor.to(DEVICE)).cpu()


def test_what_has_travelled_is_not_rounded_again():
    sizes = torch.tensor([0.25, 1.0, 3.0])[:, None, None]
    keys = (torch.randn(1, 3, 50, 64).sign() * (torch.rand(1, 3, 50, 64) + 0.1) * sizes).bfloat16()
    arrived = dequantize(quantize(keys.flatten(), 64), 64, keys.dtype).view_as(keys)
    assert torch.equal(rounded(arrived), arrived)


@pytest.mark.parametrize("size", [0.0, 1e-9, 1e12])
def test_any_size_of_input_is_rounded_alike(size):
    tensor = (torch.randn(1, 2, 50, 64) * size).bfloat16()
    assert (rounded(tensor).float() - tensor).norm() <= 0.04 * tensor.float().norm()


@pytest.mark.parametrize("is_causal", [False, True])
def test_each_tile_is_weighed_by_its_own_scales(is_causal):
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 1, 2, 6 * TILE, 128, device=DEVICE)
    sizes = torch.tensor([1, 4, 0.25, 2, 0.5, 4], device=DEVICE).repeat_interleave(TILE)[:, None]
    q, k, v = (tensor.bfloat16() for tensor in (q / 4, k * sizes.flip(0), v * sizes))
    out = ringattn.attention(q, k, v, is_causal=is_causal, kernel=KERNEL)
    exact = reference(q.double(), k.double(), v.double(), is_causal=is_causal)
    assert (out - exact).norm() < 0.06 * exact.norm()


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
@pytest.mark.parametrize("sink", [0.0, 14.0])
def test_no_weight_is_lost_among_many_keys(sink):
    """Each key weighs too little for the tensor cores' sums, and beside the sink too little for float8."""
    q, k, v = (torch.zeros(1, 1, tokens, 128, device="cuda").bfloat16() for tokens in (64, 1 << 17, 1 << 17))
    q[..., 0], k[:, :, 0, 0], v[:, :, 1:] = 1, sink, 3
    out = ringattn.attention(q, k, v, scale=1.0, kernel="fp8")
    torch.testing.assert_close(
        out.double(), reference(q.double(), k.double(), v.double(), scale=1.0), rtol=0.02, atol=0
    )


def test_sinks_are_refused():
    q = torch.randn(1, 2, 8, 64, device=DEVICE, dtype=torch.bfloat16)
    with pytest.raises(ValueError, match="takes no sinks"):
        ringattn.attention(q, q, q, sinks=q.new_zeros(2), kernel=KERNEL)
