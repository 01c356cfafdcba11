"""A suite of recurrent layers. On a GPU it needs attn-gym, with the compiler that flash-attn-4 uses."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from math import inf

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

import ringattn
from ringattn.layers import chunk_gated_delta_rule, plain
from scripts.benchmark.cell import ON_GPU, Cell, random_tensor
from scripts.benchmark.contenders import OURS, Attention, Contender
from scripts.benchmark.link import Link
from scripts.benchmark.measure import UNSEEN_IN_A_GRAPH, Row, Step, in_a_graph, measure, without
from scripts.benchmark.ulysses import by_head

from .options import K, Options


def delta(options: Options) -> Iterator[Row]:
    """A gated delta rule of 32 heads on contiguous shards. Ideal is the scan on one GPU, over the ranks."""
    effort = options.effort(forward=False, ideal=False)
    contenders = [Contender(f"{OURS}: states", _by_states), Contender("head all-to-all", _by_heads)]
    for name, workload, unseen in (("eager", _layer, ()), ("graph", in_a_graph(_layer), UNSEEN_IN_A_GRAPH)):
        for cell in options.cells(64 * K, kv_heads=32, workload=name):
            whole = replace(cell, world=1, link=Link(inf))
            scan = Contender("scan", lambda cell, mesh: _scan)
            (alone,) = measure(whole, [scan], replace(effort, only="", skip=None), _layer)
            ideal = {"ideal_ms": alone["ms"] / cell.world} if "ms" in alone else {}
            for row in measure(cell, contenders, effort, workload):
                yield without(row | ideal, "forward_flops", *unseen)


def _scan(*inputs: Tensor) -> Tensor:
    if not ON_GPU:
        return plain.delta_rule(*inputs)[0]
    from attn_gym.linear import chunk_gdn

    return chunk_gdn(*inputs)[0]


def _by_states(cell: Cell, mesh: DeviceMesh) -> Callable[..., Tensor]:
    sharder = ringattn.EquipartitionSharder(mesh, cell.seq_len)
    return lambda *inputs: chunk_gated_delta_rule(*inputs, sharder, scan="attn_gym" if ON_GPU else None)[0]


def _by_heads(cell: Cell, mesh: DeviceMesh) -> Callable[..., Tensor]:
    def attend(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
        gates = torch.stack([g, beta, g, beta], dim=3)  # Four fill one of the message's wide elements.
        return by_head(lambda *x: _scan(*x[:3], x[3][..., 0], x[3][..., 1]), mesh.get_group(), q, k, v, gates)

    return attend


def _layer(cell: Cell, attention: Attention) -> Step:
    shape = 1, cell.seq_len // cell.world, cell.heads
    q, k, v, grad = (
        random_tensor(role, *shape, cell.head_dim) for role in ("query", "key", "value", "gradient")
    )
    beta = random_tensor("key", *shape).sigmoid()
    inputs = [t.requires_grad_() for t in (F.normalize(q, dim=3), F.normalize(k, dim=3), v, -beta / 64, beta)]

    def step(backward: bool) -> object:
        out = attention.attend(*inputs)
        return torch.autograd.grad(out, inputs, grad) if backward else out

    return step
