"""Play single ranks of a pool, and time one layer's forward and backward on each."""

import math
from collections.abc import Callable
from itertools import accumulate
from statistics import median
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

import ringattn
from ringattn.comm import Group
from ringattn.plan.pool import place
from ringattn.sharders.pool import Pool
from scripts.benchmark import llama
from scripts.benchmark.cell import Cell, random_tensor
from scripts.benchmark.contenders import Attention
from scripts.benchmark.link import Link
from scripts.benchmark.ranks import clock, play
from scripts.pool.documents import LLAMA_LAYER, LONGEST

RANKS, LAYERS = 64, 32
NODES = [rank // 8 for rank in range(RANKS)]


class Timer:
    """All times are in ms."""

    def __init__(self, shrink: int) -> None:
        self._shrink = shrink
        self._cell = Cell(RANKS, Link(40, node_speed=300), RANKS, head_dim=max(128 // shrink, 2))
        self._layer = llama.TrainingStep(self._cell, layers=1)

    def step(self, lengths: np.ndarray) -> dict[str, Any]:
        pieces, subgroups, predicted = place(lengths, NODES, LLAMA_LAYER)
        sizes = pieces.stops - pieces.starts
        tokens, is_alone = np.bincount(pieces.ranks, sizes, RANKS), np.bincount(subgroups)[subgroups] == 1
        attention = np.bincount(pieces.ranks, sizes**2, RANKS)
        ranks = {int((own * is_alone).argmax()) for own in (predicted, tokens, attention)}
        for subgroup in set(subgroups[~is_alone]):
            ranks |= set(np.flatnonzero(subgroups == subgroup)[[0, -1]].tolist())
        played = {rank: self._play(lengths, rank) for rank in sorted(ranks)}
        planning = median(own["planning"] for own in played.values())
        for rank, own in played.items():
            own |= {"predicted": predicted[rank] / 1e6, "tokens": tokens[rank]}
        return {
            "lengths": lengths.tolist(),
            "ms": max(own["ms"] for own in played.values()) + planning / LAYERS,
            "planning ms": planning,
            "rest ms": self._rest(math.ceil(lengths.sum() / RANKS)),
            "split": sizes[sizes < lengths[pieces.documents]].sum() / lengths.sum(),
            "ranks": played,
        }

    def beside_ddp(self, lengths: np.ndarray) -> tuple[float, float]:
        """Under DDP the ranks have equal packs, with documents cut to fit. The slowest counts."""
        ends, size = lengths.cumsum(), lengths.sum() // RANKS
        packs = [np.unique(np.append(ends - rank * size, 0).clip(0, size)) for rank in range(RANKS)]
        pack = max(packs, key=lambda edges: (np.diff(edges) ** 2).sum())
        sharder = ringattn.BalancedSharder(None, int(size), cu_seqlens=pack)
        return self.step(lengths)["ms"], _time(self._on(sharder))[0]

    def rates(self) -> dict[str, list[tuple[int, float]]]:
        """By length: the time of a document's attention in a pack, and of the rest of the layer."""
        lengths = [max(LONGEST // self._shrink >> power, 1) for power in reversed(range(11))]
        rest = [(tokens, self._rest(tokens)) for tokens in lengths[3:-2]]
        return {"attention": [(length, self._attention(length)) for length in lengths], "rest": rest}

    def _play(self, lengths: np.ndarray, rank: int) -> dict[str, Any]:
        by_rank = [own.tolist() for own in np.array_split(lengths, RANKS)]
        with play(self._cell, rank) as (mesh, _), patch.multiple(Group, nodes=NODES, link_speeds=40.0):
            Group.of(mesh).meet(None)
            start, pool = clock(), Pool(Group.of(mesh), by_rank, LLAMA_LAYER)
            pooling = 1e3 * (clock() - start)
            later, first = _time(self._on(pool.sharder))
        return {"ms": later, "planning": pooling + max(first - later, 0), "subgroup": pool.subgroup.size}

    def _on(self, sharder: ringattn.Sharder) -> Callable[[bool], object]:
        def attend(*qkv: torch.Tensor) -> torch.Tensor:
            return ringattn.attention(*qkv, sharder, is_causal=True, layout="bshd")

        return self._layer(self._cell, Attention(attend, tokens=sharder.local_len))

    def _rest(self, tokens: int) -> float:
        return _time(self._layer(self._cell, Attention(_NoAttention.apply, tokens=tokens)))[0]

    def _attention(self, length: int) -> float:
        count = max(LONGEST // 4 // self._shrink // length, 1)
        edges = list(accumulate([length] * count + [1], initial=0))
        sharder, cell = ringattn.BalancedSharder(None, edges[-1], cu_seqlens=edges), self._cell
        roles = {"query": cell.heads, "key": cell.kv_heads, "value": cell.kv_heads, "gradient": cell.heads}
        *qkv, grad = (
            random_tensor(role, 1, edges[-1], heads, cell.head_dim) for role, heads in roles.items()
        )
        qkv = [tensor.requires_grad_() for tensor in qkv]

        def call(_: bool) -> object:
            return torch.autograd.grad(
                ringattn.attention(*qkv, sharder, is_causal=True, layout="bshd"), qkv, grad
            )

        return _time(call)[0] / count


class _NoAttention(torch.autograd.Function):
    """It costs nothing, but the projections before it still get gradients."""

    @staticmethod
    def forward(ctx: Any, *qkv: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(*qkv)
        return qkv[0].view_as(qkv[0])

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return grad, *ctx.saved_tensors[1:]


def _time(step: Callable[[bool], object]) -> tuple[float, float]:
    """The faster of two later calls, since a machine sometimes stalls; and the first."""
    with torch.autograd.set_multithreading_enabled(False):
        times = [clock()]
        for _ in range(3):
            step(True)
            times.append(clock())
    first, *later = 1e3 * np.diff(times)
    return float(min(later)), float(first)
