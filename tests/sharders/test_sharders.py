"""Placements, meshes, `shard` and `unshard`."""

import copy
import gc
import pickle
import weakref
from functools import cache
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

import ringattn
from ringattn import BalancedSharder, EquipartitionSharder, Sharder, ZigzagSharder
from ringattn.testing import reference
from tests.cases import (
    DEVICE,
    assert_equal,
    assert_shards_equal,
    grid,
    leaves,
    on_ranks,
    random_qkv,
    summed,
    with_gradients,
)

SHARDERS = EquipartitionSharder, ZigzagSharder, BalancedSharder


def zigzag(tokens, ranks, rank):
    chunks = tokens.tensor_split(2 * ranks)
    return torch.cat([chunks[rank], chunks[-1 - rank]])


@on_ranks(1, 2, 3, 4)
def test_placements_follow_tensor_split(mesh):
    ranks, rank = mesh.size(), mesh.get_rank()
    for length in (1, 2, 5, 8, 10, 23):
        tokens = torch.arange(length)
        for sharder, own in (
            (EquipartitionSharder(mesh, length), tokens.tensor_split(ranks)[rank]),
            (ZigzagSharder(mesh, length), zigzag(tokens, ranks, rank)),
        ):
            assert sharder.indices.tolist() == sharder.shard(tokens, 0).tolist() == own.tolist()
            assert sharder.position_ids.tolist() == [own.tolist()]
            assert (sharder.seq_len, sharder.local_len) == (length, len(own))
            assert sharder.indices.device.type == sharder.position_ids.device.type == mesh.device_type

    tokens = torch.arange(30)
    sharder = ZigzagSharder(mesh, 30, cu_seqlens=torch.tensor([0, 1, 1, 14, 30]), per_document=True)
    own = [zigzag(document, ranks, rank) for document in tokens.split([1, 0, 13, 16])]
    assert sharder.indices.tolist() == torch.cat(own).tolist()
    own = [tokens[:3], zigzag(tokens[3:28], ranks, rank), tokens[28:]]
    assert ZigzagSharder(mesh, 30, replicated=(3, 2)).indices.tolist() == torch.cat(own).tolist()


@on_ranks(4)
def test_a_2d_mesh_splits_each_ring_shard_in_order(mesh):
    tokens = torch.arange(23)
    for shape in ((2, 2), (1, 4), (4, 1)):
        plane = grid(mesh.device_type, *shape)
        row, column = plane.get_coordinate()
        for kind, ring_shard in (
            (EquipartitionSharder, tokens.tensor_split(shape[0])[row]),
            (ZigzagSharder, zigzag(tokens, shape[0], row)),
        ):
            assert kind(plane, 23).indices.tolist() == ring_shard.tensor_split(shape[1])[column].tolist()


@on_ranks(4, 8)
def test_balanced_token_counts_differ_by_at_most_one(mesh):
    for own_mesh in (mesh, grid(mesh.device_type, mesh.size() // 2, 2)):
        for length in range(20, 37):
            sharder = BalancedSharder(own_mesh, length, cu_seqlens=[0, 3, 17, length])
            assert sharder.local_len in (length // mesh.size(), -(-length // mesh.size()))


@on_ranks(2)
def test_positions_follow_each_row_and_ignore_padding(mesh):
    padding = torch.tensor([[0, 0, 1, 1, 1, 1], [1, 0, 1, 1, 0, 0]])
    sharder = ZigzagSharder(mesh, 6, cu_seqlens=[[0, 2, 2, 6], [0, 5, 6]], padding_mask=padding)
    assert sharder.unshard(sharder.position_ids, 1).tolist() == [[0, 1, 0, 1, 2, 3], [0, 1, 2, 3, 4, 0]]


@cache
def unusual_meshes(device):
    """Of four ranks, each with the global ranks in its order."""
    rank, larger = dist.get_rank(), init_device_mesh(device, (2, 2), mesh_dim_names=("cp", "tp"))
    return {
        "strided slice": (larger["cp"], [rank % 2, rank % 2 + 2]),
        "contiguous slice": (larger["tp"], [rank // 2 * 2, rank // 2 * 2 + 1]),
        "reversed": (DeviceMesh(device, [3, 2, 1, 0]), [3, 2, 1, 0]),
        "permuted": (DeviceMesh(device, [2, 0, 3, 1]), [2, 0, 3, 1]),
        "permuted 2-D": (DeviceMesh(device, [[3, 0], [1, 2]]), [3, 0, 1, 2]),
        "world group": (dist.group.WORLD, [0, 1, 2, 3]),
        "subgroup": (larger.get_group("cp"), [rank % 2, rank % 2 + 2]),
    }


@pytest.mark.parametrize(
    "name",
    ["strided slice", "contiguous slice", "reversed", "permuted", "permuted 2-D", "world group", "subgroup"],
)
@on_ranks(4)
def test_a_ranks_number_is_its_place_in_the_mesh(mesh, name):
    own_mesh, members = unusual_meshes(mesh.device_type)[name]
    place, tokens = members.index(dist.get_rank()), torch.arange(12)
    assert EquipartitionSharder(own_mesh, 12).indices.tolist() == tokens.chunk(len(members))[place].tolist()

    whole = leaves(random_qkv(19, seed=min(members)))  # Two slices must not mix their data.
    truth = with_gradients(reference(*whole, is_causal=True), whole)
    for strategy in ["hybrid"] if "2-D" in name else ["ring", "allgather", "ulysses"]:
        sharder = ZigzagSharder(own_mesh, 19)
        qkv = leaves(whole, sharder)
        out = sharder.unshard(ringattn.attention(*qkv, sharder, is_causal=True, strategy=strategy), 2)
        out, *grads = with_gradients(out, qkv)
        assert_equal(out, truth[0])
        assert_shards_equal(sharder, grads, truth[1:])
    (shard,) = leaves(whole[:1], sharder)
    sharder.unshard(shard, 2, sum_grad=True).backward(truth[0])
    assert_shards_equal(sharder, [shard.grad], [len(members) * truth[0]])


@on_ranks(3)
def test_a_mesh_of_only_some_ranks(mesh):
    pair = DeviceMesh(mesh.device_type, [1, 2])
    if mesh.get_rank() == 0:
        with pytest.raises(ValueError, match="Rank 0 is not in"):
            ZigzagSharder(pair, 8)
    else:
        sharder, whole = ZigzagSharder(pair, 8), random_qkv(8)
        out = ringattn.attention(*leaves(whole, sharder), sharder)
        assert_shards_equal(sharder, [out], [reference(*whole)])


DTYPES = [
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.uint16, torch.uint32, torch.uint64, torch.float8_e4m3fn, torch.float8_e5m2),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128),
]


@on_ranks(1, 3)
def test_unshard_undoes_shard_in_any_dtype_and_shape(mesh):
    for length, replicated in ((7, (0, 0)), (2, (0, 0)), (7, (1, 2)), (3, (3, 0))):
        sharder = ZigzagSharder(mesh, length, replicated=replicated)
        for shape, dim in (((length,), 0), ((2, length, 3), -2), ((1, length), 1), ((0, length), 1)):
            numbers = torch.arange(torch.Size(shape).numel(), device=DEVICE).view(shape) % 5
            for dtype in DTYPES:
                whole = numbers.to(dtype)
                again = sharder.unshard(sharder.shard(whole, dim), dim)
                assert (again.dtype, again.shape) == (dtype, whole.shape)
                assert again.tolist() == whole.tolist()


@pytest.mark.parametrize("sum_grad", [False, True])
@on_ranks(4)
def test_the_ranks_gradients_sum_or_average_to_the_true_one(mesh, sum_grad):
    for own_mesh in (mesh, grid(mesh.device_type, 2, 2)):
        for length, replicated in ((11, (0, 0)), (2, (0, 0)), (11, (2, 1)), (3, (3, 0))):
            for kind in SHARDERS:
                sharder = kind(own_mesh, length, replicated=replicated)
                (whole,) = leaves(random_qkv(length)[:1])
                sharder.unshard(sharder.shard(whole, 2).square(), 2, sum_grad=sum_grad).sin().sum().backward()
                truth = torch.autograd.grad(whole.square().sin().sum(), whole)[0]
                assert_equal(summed(mesh, whole.grad) / (4 if sum_grad else 1), truth)


@on_ranks(2)
def test_building_and_sharding_do_not_communicate(mesh):
    if mesh.get_rank() == 0:  # Alone, so a collective of any kind would hang.
        with patch.object(dist, "new_group", side_effect=AssertionError):
            for kind in SHARDERS:
                assert len(kind(mesh, 8, cu_seqlens=[0, 3, 8]).shard(torch.arange(8), 0)) == 4


@on_ranks(2)
def test_from_ranges_keeps_the_order_given(mesh):
    sharder = Sharder.from_ranges(mesh, [[(6, 8), (1, 3)], [(3, 3), (3, 6)]], replicated=(1, 1))
    assert sharder.seq_len == 9
    assert sharder.indices.tolist() == [[0, 6, 7, 1, 2, 8], [0, 3, 4, 5, 8]][mesh.get_rank()]


def test_a_sharder_is_immutable():
    boundaries, padding = [0, 3, 8], torch.tensor([[1, 1, 1, 1, 0, 1, 1, 0]] * 2, dtype=torch.bool)
    qkv = random_qkv(8)
    truth = reference(*qkv, cu_seqlens=boundaries, padding_mask=padding)
    sharder = ZigzagSharder(None, 8, cu_seqlens=boundaries, padding_mask=padding)
    boundaries[1] = 5
    for tensor in (padding, sharder.indices, sharder.position_ids):
        tensor.zero_()
    assert_equal(ringattn.attention(*leaves(qkv, sharder), sharder), truth)
    with pytest.raises(AttributeError, match="immutable"):
        sharder.seq_len = 4
    with pytest.raises(AttributeError, match="immutable"):
        del sharder.seq_len
    assert copy.copy(sharder) is copy.deepcopy(sharder) is sharder
    with pytest.raises(TypeError, match="belongs to one process"):
        pickle.dumps(sharder)


def test_a_sharder_is_freed_with_its_plans():
    sharder, qkv = ZigzagSharder(None, 8), leaves(random_qkv(8))
    out = sharder.unshard(ringattn.attention(*qkv, sharder), 2)
    alive = weakref.ref(sharder._plan)
    del sharder
    out.sum().backward()
    del out
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize(
    "arguments, error, message",
    [
        ({"mesh": 4}, TypeError, "mesh must be a DeviceMesh"),
        ({"seq_len": 0}, ValueError, "seq_len is 0"),
        ({"seq_len": 8.0}, TypeError, "seq_len must be an integer"),
        ({"seq_len": True}, TypeError, "seq_len must be an integer"),
        ({"cu_seqlens": [3, 5]}, ValueError, "rise from 0 to seq_len=8"),
        ({"cu_seqlens": [0, 5, 3, 8]}, ValueError, "rise from 0 to seq_len=8"),
        ({"cu_seqlens": [0, 3, 9]}, ValueError, "rise from 0 to seq_len=8"),
        ({"cu_seqlens": []}, ValueError, "rise from 0 to seq_len=8"),
        ({"cu_seqlens": [[0, 8], [0, 7]]}, ValueError, r"cu_seqlens is \[0, 7\]"),
        ({"cu_seqlens": torch.tensor([0.0, 8.0])}, TypeError, "cu_seqlens must be an integer"),
        ({"cu_seqlens": 8}, TypeError, "cu_seqlens must be a list"),
        ({"padding_mask": torch.ones(8)}, ValueError, r"expected \[batch, seq_len=8\]"),
        ({"padding_mask": torch.ones(2, 4)}, ValueError, "not this rank's shard"),
        ({"padding_mask": [[1] * 8, [1] * 7]}, ValueError, "padding_mask"),
        ({"padding_mask": torch.full((1, 8), -torch.inf)}, ValueError, "other than 0 and 1"),
        ({"padding_mask": torch.ones(3, 8), "cu_seqlens": [[0, 8]] * 2}, ValueError, "has 2 rows but"),
        ({"replicated": 2}, TypeError, "replicated must be a pair"),
        ({"replicated": (-1, 0)}, ValueError, "at least 0"),
        ({"replicated": (5, 4)}, ValueError, "more than seq_len=8"),
        ({"link_speed": 0}, ValueError, "link_speed is 0"),
        ({"link_speed": (300, 40)}, ValueError, "one a mesh dimension"),
        ({"check_every_call": "no"}, TypeError, "check_every_call must be True or False"),
        ({"cu_seqlen": [0, 8]}, TypeError, "no option 'cu_seqlen'"),
    ],
)
def test_bad_arguments(arguments, error, message):
    for kind in SHARDERS:
        with pytest.raises(error, match=message):
            kind(**{"mesh": None, "seq_len": 8} | arguments)


@on_ranks(2)
def test_bad_ranges_meshes_and_tensors(mesh):
    sharder, whole = ZigzagSharder(mesh, 8), torch.zeros(2, 8, device=DEVICE)
    cube = DeviceMesh(mesh.device_type, [[[0, 1]]])
    for error, message, call in [
        (ValueError, "one for each of the 2 ranks", lambda: Sharder.from_ranges(mesh, [[(0, 8)]])),
        (ValueError, "exactly one rank", lambda: Sharder.from_ranges(mesh, [[(0, 5)], [(4, 8)]])),
        (ValueError, "exactly one rank", lambda: Sharder.from_ranges(mesh, [[(0, 3)], [(4, 8)]])),
        (ValueError, "exactly one rank", lambda: Sharder.from_ranges(mesh, [[(0, 4)], [(4, 2)]])),
        (TypeError, "list of integer pairs", lambda: Sharder.from_ranges(mesh, [(0, 4), (4, 8)])),
        (TypeError, "Use EquipartitionSharder", lambda: Sharder(mesh, 8)),
        (TypeError, "per_document must be True or False", lambda: ZigzagSharder(mesh, 8, per_document="no")),
        (ValueError, "mesh has 3 dimensions", lambda: ZigzagSharder(cube, 8)),
        (ValueError, "expected seq_len=8", lambda: sharder.shard(whole, 0)),
        (ValueError, "dim is 2", lambda: sharder.shard(whole, 2)),
        (TypeError, "Expected a tensor", lambda: sharder.shard([0] * 8, 0)),
        (ValueError, "expected this rank's 4", lambda: sharder.unshard(whole, 1)),
        (ValueError, "dim is -3", lambda: sharder.unshard(whole, -3)),
        (
            TypeError,
            "sum_grad must be True or False",
            lambda: sharder.unshard(whole[:, :4], 1, sum_grad="no"),
        ),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert_equal(sharder.unshard(sharder.shard(whole, 1), 1), whole)
