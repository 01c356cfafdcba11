"""Micro-batches with different packs go through torch's pipelines; and FSDP2, TP and CP work together."""

import copy
from functools import cache, partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import (
    PipelineStage,
    Schedule1F1B,
    ScheduleInterleaved1F1B,
    ScheduleInterleavedZeroBubble,
)
from torch.distributed.pipelining.microbatch import split_args_kwargs_into_chunks
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

import ringattn
from tests.cases import DEVICE, grid, on_ranks, summed
from tests.integrations import zoo

PACKS = [[0, 5, 24], [0, 20, 21, 24], [0, 24], [0, 9, 14, 24]]
SCHEDULES = {
    "1F1B": (Schedule1F1B, 2),
    "interleaved": (ScheduleInterleaved1F1B, 4),
    "zero-bubble": (ScheduleInterleavedZeroBubble, 4),
}
NEEDS_TORCH_2_13 = pytest.mark.skipif(
    torch.__version__ < "2.13", reason="needs torch 2.13, whose split backward takes more than tensors"
)
every_schedule = pytest.mark.parametrize(
    "name", ["1F1B", "interleaved", pytest.param("zero-bubble", marks=NEEDS_TORCH_2_13)]
)
close = partial(torch.testing.assert_close, rtol=1e-4, atol=1e-5)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(16, 48), nn.Linear(16, 16)

    def forward(self, x, sharder):
        q, k, v = self.qkv(x).unflatten(2, (-1, 3, 4)).unbind(3)
        return self.out(ringattn.attention(q, k, v, sharder, is_causal=True, layout="bshd").flatten(2))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.attention = nn.LayerNorm(16), Attention()

    def forward(self, x, sharder):
        return x + self.attention(self.norm(x), sharder)


@cache
def named_mesh(device_type, **sizes):
    return init_device_mesh(device_type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def schedule_for(name, modules, axes, loss):
    """This rank's share of the modules as stages, and their numbers."""
    kind, count = SCHEDULES[name]
    own = range(axes["pp"].get_local_rank(), count, 2)
    stages = [
        PipelineStage(modules[i], i, count, torch.device(DEVICE), group=axes["pp"].get_group()) for i in own
    ]
    return kind(stages if stages[1:] else stages[0], len(PACKS), loss_fn=loss, scale_grads=False), own


@on_ranks(4)
@every_schedule
def test_your_own_model(mesh, name):
    axes = grid(mesh.device_type, names=("pp", "cp"))
    torch.manual_seed(0)
    blocks = [Block().to(DEVICE) for _ in range(SCHEDULES[name][1])]
    references, (xs, targets) = copy.deepcopy(blocks), torch.randn(2, 4, 1, 24, 16, device=DEVICE)
    schedule, own = schedule_for(name, blocks, axes, partial(F.mse_loss, reduction="sum"))
    for packs in (PACKS, PACKS[::-1]):
        sharders = [ringattn.BalancedSharder(axes["cp"], 24, cu_seqlens=edges) for edges in packs]
        x, target = (
            torch.cat([s.shard(t, 1) for s, t in zip(sharders, ts, strict=True)]) for ts in (xs, targets)
        )
        schedule.step(*[x] * (0 in own), sharder=ringattn.microbatches(sharders), target=target)
        for edges, x, target in zip(packs, xs, targets, strict=True):
            for block in references:
                x = block(x, ringattn.BalancedSharder(None, 24, cu_seqlens=edges))
            F.mse_loss(x, target, reduction="sum").backward()
    for i in own:
        for ours, theirs in zip(blocks[i].parameters(), references[i].parameters(), strict=True):
            close(summed(axes["cp"], ours.grad), theirs.grad, atol=1e-3)


class Stage(nn.Module):
    """One layer of a transformers model, with its embeddings if it is the first and its head if the last."""

    def __init__(self, model, number, count):
        super().__init__()
        self.is_last, model = number == count - 1, copy.deepcopy(model)
        model.model.layers = model.model.layers[number : number + 1]
        if not self.is_last:
            model.model.norm = nn.Identity()
        self.model = model if self.is_last else model.model

    def forward(self, hidden=None, **batch):
        if hidden is not None and hidden.is_floating_point():
            batch |= {"input_ids": None, "inputs_embeds": hidden}
        output = self.model(**batch)
        return output.loss[None] if self.is_last else output.last_hidden_state


@on_ranks(4)
@every_schedule
def test_after_shard_batch(mesh, name):
    axes, count = named_mesh(mesh.device_type, pp=2, dp=1, cp=2), SCHEDULES[name][1]
    reference = zoo.build("llama", DEVICE, num_hidden_layers=count)
    stages = [Stage(reference, i, count) for i in range(count)]
    schedule, own = schedule_for(name, stages, axes, lambda loss, _: loss.sum())
    cp, *_ = handles = [ringattn.parallelize(stages[i].model, axes["cp"], dp_mesh=axes["dp"]) for i in own]

    ids = torch.randint(3, 40, (4, 1, 24), generator=torch.Generator().manual_seed(0)).to(DEVICE)
    batches = []
    for tokens, edges in zip(ids, PACKS, strict=True):
        positions = torch.cat([torch.arange(n) for n in torch.tensor(edges).diff()]).to(DEVICE)[None]
        batches.append(
            {"input_ids": tokens, "labels": tokens.where(positions > 0, -100), "position_ids": positions}
        )
    items, losses = cp.count_labels(batches), []
    shards = ringattn.microbatches([cp.shard_batch(batch, num_items_in_batch=items) for batch in batches])
    schedule.step(*[shards["input_ids"]] * (0 in own), **shards, target=torch.zeros(4), losses=losses)

    expected = [reference(**batch, num_items_in_batch=items, use_cache=False).loss for batch in batches]
    sum(expected).backward()
    if count - 1 in own:
        close([cp.global_loss(loss) for loss in losses], expected)
    optimizer = torch.optim.SGD([parameter for i in own for parameter in stages[i].parameters()])
    if name == "zero-bubble":  # It sets the weights' gradients without their hooks.
        with pytest.raises(ValueError, match="average_gradients"):
            optimizer.step()
        for handle in handles:
            handle.average_gradients()
    optimizer.step()
    for i in own:
        layers = stages[i].model.base_model.layers[0], reference.model.layers[i]
        close(*([parameter.grad for parameter in layer.parameters()] for layer in layers))


@on_ranks(2)
def test_sharders_with_unequal_shares_raise_on_every_rank(mesh):
    uneven = ringattn.Sharder.from_ranges(mesh, [[(0, 11)], [(11, 24)]])
    with pytest.raises(ValueError, match="different numbers of tokens"):
        ringattn.microbatches([ringattn.ZigzagSharder(mesh, 24), uneven])


def test_the_counts_must_fit():
    with pytest.raises(ValueError, match="got 4 items, but the schedule has fewer"):
        split_args_kwargs_into_chunks((), {"edges": ringattn.microbatches(PACKS)}, 2)
    with pytest.raises(ValueError, match="keys differ"):
        ringattn.microbatches([{"a": 1}, {"b": 1}])
    assert split_args_kwargs_into_chunks((), {"edges": ringattn.microbatches(PACKS[:1])}, 1)[1] == [
        {"edges": PACKS[0]}
    ]


@on_ranks(8)
def test_fsdp_tensor_and_sequence_parallelism_on_ragged_lengths(mesh):
    axes = named_mesh(mesh.device_type, dp=2, cp=2, tp=2)
    torch.manual_seed(0)
    model, tp = Block().to(DEVICE), axes["tp"]
    reference = copy.deepcopy(model)
    plan = {
        "norm": SequenceParallel(),
        "attention": PrepareModuleInput(
            input_layouts=(Shard(1), None), desired_input_layouts=(Replicate(), None)
        ),
        "attention.qkv": ColwiseParallel(),
        "attention.out": RowwiseParallel(output_layouts=Shard(1)),
    }
    fully_shard(parallelize_module(model, tp, plan), mesh=axes["dp", "cp"]._flatten())
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.01) for each in (model, reference)]
    for lengths in ((23, 37), (30, 5), (1, 18)):
        xs = [torch.randn(1, length, 16, device=DEVICE) for length in lengths]
        x = xs[axes["dp"].get_local_rank()]
        sharder = ringattn.ZigzagSharder(axes["cp"], x.shape[1], multiple_of=2)
        own, is_real = (
            t.chunk(2, 1)[tp.get_local_rank()] if t.numel() else t
            for t in (sharder.shard(x, 1), sharder.indices[None] >= 0)
        )
        loss = model(own, sharder)[is_real].sin().sum()
        (4 * loss).backward()  # FSDP averages over four ranks.
        expected = sum(reference(x, None).sin().sum() for x in xs)
        expected.backward()
        dist.all_reduce(loss.detach())
        close(loss, expected, atol=1e-4)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    close([parameter.full_tensor() for parameter in model.parameters()], list(reference.parameters()))
