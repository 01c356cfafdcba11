"""With `multiple_of`, shards end with filler that nothing sees."""

import pytest
import torch

import ringattn
from ringattn import layers
from ringattn.testing import reference
from tests.cases import DEVICE, assert_equal, on_ranks, random_qkv, summed

KINDS = ringattn.EquipartitionSharder, ringattn.ZigzagSharder, ringattn.BalancedSharder


def spoiled(sharder, tensor, dim):
    return sharder.shard(tensor, dim, fill=torch.nan)


@on_ranks(1, 3)
def test_attention_and_its_gradients(mesh):
    torch.manual_seed(0)
    for kind in KINDS:
        sharder = kind(mesh, 37, cu_seqlens=[0, 30, 37], replicated=(1, 2), multiple_of=8)
        assert sharder.local_len % 8 == 0 and sharder.indices[-1] == -1 and sharder.position_ids[0, -1] == 0
        whole = [tensor.requires_grad_() for tensor in random_qkv(37)]
        mask = torch.rand(37, 37, device=DEVICE) < 0.8
        shards = [spoiled(sharder, tensor, 2) for tensor in whole]
        out, lse = ringattn.attention(*shards, sharder, attn_mask=sharder.shard(mask, 0), return_lse=True)
        assert not out[:, :, sharder.indices < 0].any() and (lse[..., -1] == -torch.inf).all()
        out, truth = sharder.unshard(out, 2), reference(*whole, attn_mask=mask, cu_seqlens=[0, 30, 37])
        assert_equal(out, truth)
        grads, expected = (torch.autograd.grad(own.sin().sum(), whole) for own in (out, truth))
        assert_equal([summed(mesh, grad) for grad in grads], list(expected))


@on_ranks(2)
def test_every_layer_and_the_cache(mesh):
    torch.manual_seed(0)
    x, weight, A = (torch.rand(shape, device=DEVICE) for shape in ((1, 21, 2, 8), (8, 3), (2,)))

    def cached(sharder, x):
        (cache := layers.KVCache(mesh, page_size=4)).append(*[x.transpose(1, 2)] * 2, sharder)
        return (cache.attend(x.transpose(1, 2)) + cache.attend(x.transpose(1, 2))).transpose(1, 2)

    for layer in (
        lambda s, x: layers.causal_conv1d(x[:, :, 0], weight, s)[0],
        lambda s, x: layers.chunk_gated_delta_rule(x, x / 4, x, -x[..., 0], x[..., 1], sharder=s)[0],
        lambda s, x: layers.chunk_kda(x, x / 4, x, -x, x[..., 1], s)[0],
        lambda s, x: layers.mamba_chunk_scan_combined(x, x[..., 0], -A, x, x, s, z=x),
        lambda s, x: ringattn.attention(
            x, x, 8, s, indices=layers.top_keys(x, x[:, :, 0], x[..., 0], s, 3), layout="bshd"
        ),
        cached,
    ):
        sharders = [ringattn.ZigzagSharder(mesh, 21, multiple_of=multiple) for multiple in (1, 8)]
        outs = [layer(sharder, spoiled(sharder, x, 1)) for sharder in sharders]
        assert outs[1].shape[1] == 16
        assert_equal(
            *(sharder.unshard(out, 1) for sharder, out in zip(sharders, outs, strict=True)), atol=1e-5
        )


@on_ranks(2)
def test_compiled(mesh):
    @torch.compile(backend="aot_eager", fullgraph=True)
    def attend(sharder, *whole):
        return sharder.unshard(ringattn.attention(*(sharder.shard(t, 2) for t in whole), sharder), 2)

    for length in (21, 32, 27):
        whole = random_qkv(length)
        assert_equal(attend(ringattn.ZigzagSharder(mesh, length, multiple_of=4), *whole), reference(*whole))


def test_bad_values():
    for value, error in ((0, ValueError), (2.0, TypeError)):
        with pytest.raises(error, match="multiple_of"):
            ringattn.ZigzagSharder(None, 5, multiple_of=value)
