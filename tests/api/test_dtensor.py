"""`DTensor` inputs, sharded on heads by tensor parallelism and on tokens by the sharder."""

from functools import cache

import pytest
import torch
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import ringattn
from ringattn.testing import reference
from tests.api.test_compile import compiled
from tests.cases import (
    assert_equal,
    every_strategy,
    leaves,
    mesh_for,
    on_ranks,
    random_qkv,
    ripple,
    summed,
    with_gradients,
)

ONE_D = pytest.mark.parametrize("strategy", ["ring", "allgather", "ulysses"])


@cache
def cp_by_tp(device):
    return init_device_mesh(device, (2, 2), mesh_dim_names=("cp", "tp"))


def spread(tensors, mesh, placements):
    return [
        distribute_tensor(t.detach(), mesh, placements, src_data_rank=None).requires_grad_() for t in tensors
    ]


def whole_results(out, inputs):
    return [result.full_tensor() for result in with_gradients(out, inputs)]


@every_strategy
@on_ranks(4)
def test_tokens_sharded_over_the_sharders_mesh(mesh, strategy):
    mesh, whole = mesh_for(mesh, strategy), leaves(random_qkv(16))
    sharder, inputs = ringattn.ZigzagSharder(mesh, 16), spread(whole, mesh, [Replicate()] * mesh.ndim)
    q, k, v = (sharder.shard(t, 2) for t in inputs)
    assert (q.placements, q.shape) == ((Shard(2),) * mesh.ndim, whole[0].shape)
    assert_equal(q.to_local(), sharder.shard(whole[0], 2), 0)
    out, lse = ringattn.attention(q, k, v, sharder, is_causal=True, strategy=strategy, return_lse=True)
    assert out.placements == lse.placements == q.placements
    out, lse = sharder.unshard(out, 2), sharder.unshard(lse, 2)
    assert out.placements == (Replicate(),) * mesh.ndim
    true_out, true_lse = reference(*whole, is_causal=True, return_lse=True)
    truth = with_gradients(true_out + true_lse[..., None], whole)
    assert_equal(whole_results(out + lse[..., None], inputs), truth)


@ONE_D
@pytest.mark.parametrize("heads", [(4, 2), (3, 3)], ids=str)
@on_ranks(4)
def test_heads_and_tokens_sharded_with_options_for_all_heads(mesh, strategy, heads):
    plane, whole = cp_by_tp(mesh.device_type), leaves(random_qkv(16, heads=heads))
    sinks, bias = leaves([whole[0][0, :, 0, 0], whole[0][0, :, None, :, 1]])
    options = {"alibi_slopes": sinks.detach().abs(), "attn_mask": bias, "score_mod": ripple}
    truth = with_gradients(reference(*whole, sinks=sinks, **options), [*whole, sinks, bias])

    sharder = ringattn.ZigzagSharder(plane["cp"], 16)
    inputs = spread([t.transpose(1, 2) for t in whole], plane, [Replicate(), Shard(2)])
    inputs += spread([sinks], plane, [Replicate(), Shard(0)])
    qkv = [sharder.shard(t, 1) for t in inputs[:3]]
    out = ringattn.attention(*qkv, sharder, sinks=inputs[3], strategy=strategy, layout="bshd", **options)
    assert out.placements == (Shard(1), Shard(2))
    *results, sinks_grad, bias_grad = with_gradients(sharder.unshard(out, 1), [*inputs, bias])
    results = [result.full_tensor().transpose(1, 2) for result in results]
    assert_equal([*results, sinks_grad.full_tensor(), summed(mesh, bias_grad)], truth)


@ONE_D
@on_ranks(4)
def test_heads_sharded_over_another_mesh_than_the_sharders(mesh, strategy):
    plane, whole = cp_by_tp(mesh.device_type), leaves(random_qkv(13))
    sharder = ringattn.ZigzagSharder(plane["cp"], 13)
    inputs = spread(leaves(whole, sharder), plane["tp"], [Shard(1)])
    out = ringattn.attention(*inputs, sharder, is_causal=True, strategy=strategy)
    assert out.placements == (Shard(1),)
    truth = with_gradients(reference(*whole, is_causal=True), whole)
    assert_equal(whole_results(out, inputs), [sharder.shard(t, 2) for t in truth])


@pytest.mark.parametrize("heads", [(4, 2), (1, 1)], ids=str)
@on_ranks(2)
def test_heads_sharded_without_a_sharder_drop_out_as_on_one_device(mesh, heads):
    whole = leaves(random_qkv(8, heads=heads))
    inputs = spread(whole, mesh, [Shard(1)])
    if heads == (1, 1):
        with pytest.raises(ValueError, match="a head for each"):
            ringattn.attention(*inputs)
        return
    torch.manual_seed(0)
    truth = with_gradients(ringattn.attention(*whole, dropout_p=0.5), whole)
    torch.manual_seed(0)
    assert_equal(whole_results(ringattn.attention(*inputs, dropout_p=0.5), inputs), truth)


@on_ranks(2)
def test_sharded_queries_on_replicated_keys(mesh):
    whole = leaves([random_qkv(8)[0], *random_qkv(5)[1:]])
    sharder = ringattn.ZigzagSharder(mesh, 8)
    kv_sharder = ringattn.EquipartitionSharder(mesh, 5, replicated=(5, 0))
    q, k, v = inputs = spread(whole, mesh, [Replicate()])
    out = sharder.unshard(ringattn.attention(sharder.shard(q, 2), k, v, sharder, kv_sharder=kv_sharder), 2)
    assert_equal(whole_results(out, inputs), with_gradients(reference(*whole), whole))


@on_ranks(4)
def test_compiled(mesh):
    def block(q, k, v, sharder):
        out = ringattn.attention(*(sharder.shard(t, 2) for t in (q, k, v)), sharder, is_causal=True)
        return sharder.unshard(out, 2)

    plane, whole = cp_by_tp(mesh.device_type), leaves(random_qkv(16))
    fast, counter = compiled(block)
    for boundaries in ([0, 16], [0, 5, 16]):
        inputs = spread(whole, plane, [Replicate(), Shard(1)])
        out = fast(*inputs, ringattn.ZigzagSharder(plane["cp"], 16, cu_seqlens=boundaries))
        truth = with_gradients(reference(*whole, is_causal=True, cu_seqlens=boundaries), whole)
        assert_equal(whole_results(out, inputs), truth)
    assert counter.frame_count == 1


@on_ranks(4)
def test_what_cannot_be_right_is_refused(mesh):
    plane, whole = cp_by_tp(mesh.device_type), random_qkv(16)
    sharder = ringattn.ZigzagSharder(plane["cp"], 16)
    q, k, v = good = spread(whole, plane, [Shard(2), Shard(1)])
    partial = DTensor.from_local(q.to_local(), plane, [Shard(2), Partial()])
    one_key_head = spread(random_qkv(16, heads=(4, 1)), plane, [Shard(2), Shard(1)])
    for error, message, inputs in [
        (TypeError, "key is not one on the same mesh", (q, k.to_local(), v)),
        (TypeError, "key is a DTensor", (q.to_local(), k, v)),
        (ValueError, "query has placements", spread(whole, plane, [Replicate(), Shard(1)])),
        (ValueError, "query has placements", spread(whole, plane, [Shard(2), Shard(3)])),
        (ValueError, "query has placements", (partial, k, v)),
        (ValueError, "value has placements", (q, k, v.redistribute(placements=[Shard(2), Replicate()]))),
        (ValueError, "key's heads", one_key_head),
    ]:
        with pytest.raises(error, match=message):
            ringattn.attention(*inputs, sharder)
    with pytest.raises(ValueError, match="Redistribute it first"):
        sharder.shard(q, 2)
    with pytest.raises(ValueError, match="must be sharded evenly"):
        ringattn.ZigzagSharder(plane["cp"], 15).shard(spread(random_qkv(15), plane, [Replicate()] * 2)[0], 2)
    # Its shards would differ between ranks that it calls replicas.
    with pytest.raises(ValueError, match="shares ranks with the sharder's"):
        sharder.shard(spread(whole, DeviceMesh(mesh.device_type, [0, 1, 2, 3]), [Replicate()])[0], 2)
    assert ringattn.attention(*good, sharder).placements == q.placements
