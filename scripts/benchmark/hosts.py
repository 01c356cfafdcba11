"""Attention as Megatron-Core and torchtitan call it: through our adapters, directly, and torchtitan's own."""

from __future__ import annotations

from functools import partial
from itertools import pairwise
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

import ringattn

from .cell import DEVICE, DTYPE, ON_GPU, Cell
from .contenders import OURS, Attention, Contender, plain_ulysses_on_each_kernel
from .older_torch import admit_torchtitans_attention


def megatron_contenders(cell: Cell) -> list[Contender]:
    return [Contender(f"{OURS}: adapter", _megatron), Contender("direct call", _directly_on_megatrons_shards)]


def torchtitan_contenders(cell: Cell) -> list[Contender]:
    admit_torchtitans_attention()
    from ringattn.integrations.torchtitan import FlexAttention
    from ringattn.integrations.torchtitan import cp_attention as theirs

    kinds: list[tuple[str, Any, bool]] = [(f"{OURS}: adapter", FlexAttention, True)]
    kinds += [(f"{OURS}: adapter, no balancer", FlexAttention, False)] if not cell.dense else []
    if ON_GPU:  # They have no backward on the CPU.
        kinds.append(("torchtitan: allgather", theirs.AllGatherKVFlexInnerAttention, True))
        kinds.append(("torchtitan: Ulysses", theirs.UlyssesFlexInnerAttention, False))
    direct = Contender("direct call", partial(_torchtitan, FlexAttention, True, directly=True))
    # Plain Ulysses stands for torchtitan's on its varlen kernel, which needs flash-attn 3.
    others = [direct, *plain_ulysses_on_each_kernel(cell)]
    return [Contender(name, partial(_torchtitan, *kind)) for name, *kind in kinds] + others


def _megatron(cell: Cell, mesh: DeviceMesh) -> Attention:
    from megatron.core.packed_seq_params import PackedSeqParams
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.enums import AttnMaskType

    from ringattn.integrations.megatron import CoreAttention

    sizes = {"num_layers": 32, "hidden_size": cell.heads * cell.head_dim, "num_attention_heads": cell.heads}
    config = TransformerConfig(**sizes, attention_dropout=0.0, params_dtype=DTYPE)
    groups = SimpleNamespace(cp=mesh.get_group())
    layers = [
        CoreAttention(config, 1 + i, AttnMaskType.causal, "self", pg_collection=groups) for i in range(32)
    ]
    for layer in layers:
        layer.link_speed = cell.link.speed
    edges = torch.tensor(cell.boundaries, dtype=torch.int32, device=DEVICE)
    pack = None if cell.dense else PackedSeqParams("thd", edges, edges)

    def attend(*inputs: Tensor) -> Tensor:
        layers.append(layer := layers.pop(0))  # They take turns, as in a model.
        shards = [_as_megatrons(cell, tensor) for tensor in inputs]
        return layer(*shards, None, packed_seq_params=pack).view_as(inputs[0])

    return Attention(attend)


def _directly_on_megatrons_shards(cell: Cell, mesh: DeviceMesh) -> Attention:
    options: Any = {"cu_seqlens": list(cell.boundaries), "link_speed": cell.link.speed}
    sharder = ringattn.ZigzagSharder(mesh, cell.seq_len, per_document=True, **options)
    attend = partial(
        ringattn.attention, sharder=sharder, is_causal=True, layout="sbhd" if cell.dense else "thd"
    )
    return Attention(lambda *inputs: attend(*(_as_megatrons(cell, x) for x in inputs)).view_as(inputs[0]))


def _as_megatrons(cell: Cell, tensor: Tensor) -> Tensor:
    return tensor.transpose(0, 1) if cell.dense else tensor.squeeze(0)


def _torchtitan(kind: Any, is_balanced: bool, cell: Cell, _: DeviceMesh, directly: bool = False) -> Attention:
    from torchtitan.distributed import context_parallel
    from torchtitan.distributed.spmd_types import set_current_spmd_mesh

    mesh = DeviceMesh(DEVICE, range(cell.world), mesh_dim_names=("cp",))
    positions = torch.cat([torch.arange(b - a, device=DEVICE) for a, b in pairwise(cell.boundaries)])
    balancer: Any = context_parallel.HeadTailCPLoadBalancer
    if not cell.dense:
        balancer = context_parallel.PTRRFlexAttentionCPLoadBalancer
    with set_current_spmd_mesh(mesh):
        metadata, order = (config := kind.Config()).build_attention_metadata(positions), None
        if is_balanced:
            order = balancer(None, seq_len=cell.seq_len, attention_metadata=metadata).generate_permutation()
        on_this_link: Any = type(kind.__name__, (kind,), {"link_speed": cell.link.speed})
        local = on_this_link.prepare_cp_metadata(metadata, permutation=order)
    layer = partial(config.build(), attention_metadata=local, enable_gqa=True)
    if directly:
        layer = partial(ringattn.attention, sharder=local.sharder, is_causal=True, layout="thd")
    return Attention(
        lambda *inputs: layer(*(x.squeeze(0) for x in inputs)).unsqueeze(0),
        context=partial(set_current_spmd_mesh, mesh),
    )
