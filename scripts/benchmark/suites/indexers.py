"""Suites of attention over the keys that an indexer chooses. Its weights are random, not trained."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from math import inf
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

import ringattn
from ringattn.layers.scoring import Candidates
from scripts.benchmark.cell import DEVICE, ON_GPU, Cell, random_tensor
from scripts.benchmark.contenders import OURS, Attention, Contender
from scripts.benchmark.link import Link
from scripts.benchmark.measure import Row, Step, measure, without

from .options import K, Options

INDEX_SIZE = 128
KEYS_A_QUERY = 2048


@dataclass(frozen=True)
class Family:
    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int | None  # Where the values are the start of the keys.
    index_heads: int
    group_size: int


FAMILIES = {"Qwen4": Family(16, 2, 256, None, 16, 4), "GLM-5": Family(64, 1, 576, 512, 32, 1)}
# From the queries' positions, the sequence's length and how many to choose, to the indices.
Choose = Callable[[Family, np.ndarray, int, int], Tensor]


def indexed(options: Options) -> Iterator[Row]:
    """Attention with given indices, on a link that takes no time. TRL's kernel is given all the keys."""
    effort = options.effort(ranks=(3,), ideal=False)
    for name, family in FAMILIES.items():
        count = KEYS_A_QUERY // options.shrink // family.group_size
        for source, choose in (("indexer", _by_the_indexer), ("random", _at_random)):
            for cell in _cells(options, family, f"{name}, {source}", links=(inf,)):
                pairs: list[int] = []
                ours = partial(_with_given_indices, family, choose, count, pairs)
                contenders = [Contender(f"{OURS}: {own}", partial(ours, own)) for own in _kernels(family)]
                if ON_GPU and family.value_dim is None and find_spec("trl"):
                    contenders.append(Contender("TRL", partial(_trl, family, choose, count)))
                for row in measure(cell, contenders, effort, _one_call):
                    flops = 2 * max(pairs, default=0) * cell.heads * (cell.head_dim + cell.value_size)
                    yield row | {"forward_flops": flops}


def indexer(options: Options) -> Iterator[Row]:
    """An indexer and its attention, without projections. Ideal is the same on one GPU, over the ranks."""
    effort = options.effort(ranks=(0, -1), forward=False)
    for name, family in FAMILIES.items():
        count = KEYS_A_QUERY // options.shrink // family.group_size
        layer, ideals = [Contender(f"{OURS}: auto", partial(_layer, family, count))], {}
        plain = replace(effort, ideal=False)
        for cell in _cells(options, family, name):
            whole = replace(cell, world=1, link=Link(inf))
            if effort.ideal and whole not in ideals:
                # One GPU may not hold more than 256K tokens, so it then does one rank's work, with no mesh.
                parts = 1 if cell.seq_len * options.shrink <= 256 * K else cell.world
                alone = Contender("one GPU", partial(_without_a_mesh, family, count, parts))
                (row,) = measure(whole, [alone], plain, partial(_one_call, keys=cell.seq_len))
                ideals[whole] = {"ideal_ms": row["ms"] * parts / cell.world} if "ms" in row else {}
            ideal = ideals.get(whole, {})
            for row in measure(cell, layer, plain, _one_call):
                yield without(row | ideal, "forward_flops")


def _cells(options: Options, family: Family, workload: str, **links: tuple[float]) -> list[Cell]:
    shape = {"heads": family.heads, "kv_heads": family.kv_heads, "head_dim": family.head_dim}
    return options.cells(128 * K, workload=workload, value_dim=family.value_dim, **links, **shape)


def _kernels(family: Family) -> list[str]:
    if not ON_GPU:
        return ["math"]
    return ["indexed", "cudnn_sparse"] if family.value_dim and find_spec("cudnn") else ["indexed"]


def _indexers_inputs(family: Family, queries: int, keys: int) -> tuple[Tensor, Tensor, Tensor]:
    query = random_tensor("query", 1, queries, family.index_heads, INDEX_SIZE)
    return query, random_tensor("key", 1, keys, INDEX_SIZE), random_tensor("value", *query.shape[:3])


def _by_the_indexer(family: Family, positions: np.ndarray, length: int, count: int) -> Tensor:
    """On one GPU, since the keys that the emulated link delivers repeat."""
    query, key, weights = _indexers_inputs(family, len(positions), length)
    candidates = Candidates(np.zeros_like(positions), positions + 1, family.group_size, key.device)
    keys = key.view(-1, family.group_size, INDEX_SIZE).mean(1)
    return candidates.places(candidates.best(query[0], keys, weights[0], count), True)[None]


def _at_random(family: Family, positions: np.ndarray, length: int, count: int) -> Tensor:
    """One group from each of `count` equal stretches of a query's past."""
    groups = ((torch.from_numpy(positions).to(DEVICE) + 1) // family.group_size)[:, None]
    edges = groups * torch.arange(count + 1, device=DEVICE) // count
    widths = edges.diff()
    chosen = edges[:, :-1] + torch.randint(1 << 30, widths.shape, device=DEVICE) % widths.clamp(min=1)
    keys = chosen[..., None] * family.group_size + torch.arange(family.group_size, device=DEVICE)
    return keys.masked_fill(widths[..., None] == 0, -1).flatten(1).int()[None]


def _sharder(cell: Cell, mesh: DeviceMesh) -> ringattn.Sharder:
    return ringattn.ZigzagSharder(mesh, cell.seq_len, link_speed=min(cell.link.speed, 1e6))


def _attend(cell: Cell, tokens: int, indices: Callable[[], Tensor], **options: Any) -> Attention:
    def attend(q: Tensor, k: Tensor, v: Tensor | None = None) -> Tensor:
        value = cell.value_size if v is None else v
        return ringattn.attention(q, k, value, indices=indices(), layout="bshd", **options)

    return Attention(attend, tokens=tokens)


def _with_given_indices(
    family: Family, choose: Choose, count: int, pairs: list[int], kernel: str, cell: Cell, mesh: DeviceMesh
) -> Attention:
    sharder = _sharder(cell, mesh)
    indices = choose(family, sharder.indices.numpy(force=True), cell.seq_len, count)
    pairs.append(int((indices >= 0).sum()))
    return _attend(cell, sharder.local_len, lambda: indices, sharder=sharder, is_causal=True, kernel=kernel)


def _layer(family: Family, count: int, cell: Cell, mesh: DeviceMesh) -> Attention:
    sharder = _sharder(cell, mesh)
    query, key, weights = _indexers_inputs(family, sharder.local_len, sharder.local_len)
    # A group's mean must be as large as the emulated link's noise, or a rank would never choose its own keys.
    inputs = query, key * family.group_size**0.5, weights
    indices = partial(ringattn.layers.top_keys, *inputs, sharder, count, group_size=family.group_size)
    return _attend(cell, sharder.local_len, indices, sharder=sharder, is_causal=True)


def _without_a_mesh(family: Family, count: int, parts: int, cell: Cell, _: DeviceMesh) -> Attention:
    """One of so many equal parts of the work: the first and the last queries."""
    half = cell.seq_len // parts // 2
    positions = np.concatenate([np.arange(half), np.arange(cell.seq_len - half, cell.seq_len)])
    return _attend(cell, len(positions), partial(_by_the_indexer, family, positions, cell.seq_len, count))


def _trl(family: Family, choose: Choose, count: int, cell: Cell, mesh: DeviceMesh) -> Attention:
    from trl.kernels.sparse_attention import sparse_attention

    indices = choose(family, _sharder(cell, mesh).indices.numpy(force=True), cell.seq_len, count)
    whole = [random_tensor(role, 1, cell.seq_len, cell.kv_heads, cell.head_dim) for role in ("key", "value")]
    k, v = (tensor.transpose(1, 2).requires_grad_() for tensor in whole)

    def attend(q: Tensor, *_: Tensor) -> Tensor:  # Its backward finds dk and dv, asked for or not.
        return sparse_attention(q.transpose(1, 2), k, v, indices, cell.head_dim**-0.5)

    return Attention(attend, tokens=indices.shape[1])


def _one_call(cell: Cell, attention: Attention, keys: int | None = None) -> Step:
    assert attention.tokens is not None
    tokens = {"query": attention.tokens, "key": keys or attention.tokens, "value": keys or attention.tokens}
    heads = {"query": cell.heads, "key": cell.kv_heads} | ({} if cell.value_dim else {"value": cell.kv_heads})
    inputs = [
        random_tensor(role, 1, tokens[role], count, cell.head_dim).requires_grad_()
        for role, count in heads.items()
    ]
    grad = random_tensor("gradient", 1, attention.tokens, cell.heads, cell.value_size)

    def step(backward: bool) -> object:
        out = attention.attend(*inputs)
        return torch.autograd.grad(out, inputs, grad, allow_unused=True) if backward else out

    return step
