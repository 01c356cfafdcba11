"""`context_parallel` reroutes `flex_attention` and `varlen_attn`, however they were imported or compiled."""

import warnings
from functools import partial

import pytest
import torch
from torch.nn.attention import varlen
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention
from torch.nn.attention.varlen import varlen_attn
from torch.utils.checkpoint import checkpoint

import ringattn
from ringattn.testing import reference
from tests.cases import (
    DEVICE,
    assert_equal,
    assert_shards_equal,
    leaves,
    on_ranks,
    random_qkv,
    ripple,
    with_gradients,
)

TOKENS = 24


def prefix_lm(b, h, i, j):
    return (i >= j) | (j < 9)


def block_mask(tokens=TOKENS):
    return create_block_mask(prefix_lm, None, None, tokens, tokens, DEVICE, BLOCK_SIZE=4)


def layer(flex, q, k, v, mask):
    return flex(q * 1, k, v, ripple, mask, scale=0.3, enable_gqa=True).tanh()


compile_ = partial(torch.compile, backend="aot_eager")
WAYS = {
    "eager": lambda: partial(layer, flex_attention),
    "the function compiled": lambda: partial(layer, compile_(flex_attention)),
    "the layer compiled": lambda: compile_(partial(layer, flex_attention)),
    "checkpointed": lambda: partial(checkpoint, layer, compile_(flex_attention), use_reentrant=False),
    "a compiled checkpoint": lambda: compile_(
        partial(checkpoint, layer, flex_attention, use_reentrant=False)
    ),
}


@pytest.mark.parametrize("way", WAYS)
@on_ranks(2)
def test_flex_attention(mesh, way):
    torch.compiler.reset()
    run, whole, mask = WAYS[way](), leaves(random_qkv(TOKENS)), block_mask()
    truth = with_gradients(reference(*whole, mask_mod=prefix_lm, score_mod=ripple, scale=0.3).tanh(), whole)
    for kind in (ringattn.ZigzagSharder, ringattn.EquipartitionSharder):
        sharder = kind(mesh, TOKENS)
        qkv = leaves(whole, sharder)
        with ringattn.context_parallel(sharder):
            out = run(*qkv, mask)
        assert_shards_equal(sharder, with_gradients(out, qkv), truth)


@pytest.mark.parametrize("compiled", [False, True])
@on_ranks(2)
def test_flex_attention_is_local_before_after_and_in_a_local_region(mesh, compiled):
    torch.compiler.reset()
    warnings.filterwarnings("ignore", "flex_attention called without torch.compile")
    flex = compile_(flex_attention) if compiled else flex_attention
    sharder, whole = ringattn.ZigzagSharder(mesh, TOKENS), random_qkv(TOKENS, heads=(2, 2))
    qkv = [sharder.shard(tensor, 2) for tensor in whole]
    code = flex_attention.__code__
    assert_equal(flex(*qkv), reference(*qkv))
    with ringattn.context_parallel(sharder):
        assert_shards_equal(sharder, [flex(*qkv)], [reference(*whole)])
        with ringattn.context_parallel(None):
            assert_equal(flex(*qkv), reference(*qkv))
        assert_shards_equal(sharder, [flex(*qkv)], [reference(*whole)])
    assert flex_attention.__code__ is code
    assert_equal(flex(*qkv), reference(*qkv))


@on_ranks(2)
def test_what_flex_attention_returns_and_refuses(mesh):
    sharder, whole = ringattn.ZigzagSharder(mesh, TOKENS), random_qkv(TOKENS, heads=(2, 2))
    qkv, truth = [sharder.shard(tensor, 2) for tensor in whole], reference(*whole, return_lse=True)
    with ringattn.context_parallel(sharder):
        with pytest.raises(ValueError, match="can ask only for lse"):
            flex_attention(*qkv, return_aux=AuxRequest(max_scores=True))
        with pytest.raises(ValueError, match="It is not sharded"):
            flex_attention(*qkv, block_mask=block_mask(sharder.local_len))
        assert_shards_equal(sharder, flex_attention(*qkv, return_lse=True), truth)
        out, aux = flex_attention(*qkv, return_aux=AuxRequest(lse=True))
    assert_shards_equal(sharder, [out, aux.lse], truth)


def packed(tensor):
    """`[batch, heads, tokens, size]` as `varlen_attn` takes it."""
    return tensor.transpose(1, 2).flatten(0, 1)


@pytest.mark.parametrize("window", [(-1, -1), (-1, 0), (3, 1)], ids=str)
@pytest.mark.parametrize("compiled", [False, True])
@on_ranks(2)
def test_varlen_attn(mesh, window, compiled):
    def attend(q, k, v, edges):
        aux = varlen.AuxRequest(lse=True)
        return varlen_attn(*map(packed, (q, k, v)), edges, edges, 20, 20, window_size=window, return_aux=aux)

    torch.compiler.reset()
    whole, documents = leaves(random_qkv(TOKENS)), [[0, 4, TOKENS], [0, 10, 11, TOKENS]]
    edges = torch.tensor([0, 4, TOKENS, TOKENS + 10, TOKENS + 11, 2 * TOKENS], device=DEVICE).int()
    true_out, true_lse = reference(*whole, cu_seqlens=documents, window_size=window, return_lse=True)
    sharder = ringattn.ZigzagSharder(mesh, TOKENS)
    qkv = leaves(whole, sharder)
    with ringattn.context_parallel(sharder):
        out, lse = (compile_(attend) if compiled else attend)(*qkv, edges)
    assert_equal(lse, packed(sharder.shard(true_lse, 2)).T)
    out = out.unflatten(0, (2, -1)).transpose(1, 2)
    assert_shards_equal(sharder, with_gradients(out, qkv), with_gradients(true_out, whole))


@on_ranks(2)
def test_what_varlen_attn_refuses(mesh):
    sharder = ringattn.ZigzagSharder(mesh, TOKENS)
    qkv = [packed(sharder.shard(tensor, 2)) for tensor in random_qkv(TOKENS, batch=1)]
    for edges, options, message in [
        ([0, 5, sharder.local_len], {}, "They are not sharded"),
        ([0, 9, 5, TOKENS], {}, "expected them to rise"),
        ([0, TOKENS, 2 * TOKENS], {}, "for each of 2 sample"),
        ([0, TOKENS], {"block_table": torch.zeros(1) if mesh.get_rank() else None}, "takes no block_table"),
    ]:
        edges = torch.tensor(edges, device=DEVICE).int()
        with pytest.raises(ValueError, match=message), ringattn.context_parallel(sharder):
            varlen_attn(*qkv, edges, edges, TOKENS, TOKENS, **options)
