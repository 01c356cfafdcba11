"""Fetch the tokens before a rank's own: a window of them, or the groups that an indexer pools.

Tokens are numbered through the whole batch here, with the samples end to end.
"""

from collections import defaultdict
from typing import cast

import numpy as np
import torch
from torch import Tensor

from ringattn._torch.private import unseen_by_modes
from ringattn.comm import Mesh
from ringattn.comm.route import Route
from ringattn.inference.pages import valid_tokens
from ringattn.layers.scoring import Candidates
from ringattn.plan.ranges import expand
from ringattn.sharders import Sharder
from ringattn.sharders.batch_plan import BatchPlan
from ringattn.tensors import upload


class Fetch:
    """`wanted` has each rank's tokens, in the order that it wants them."""

    def __init__(self, plan: BatchPlan, name: str, wanted: list[np.ndarray], device: torch.device) -> None:
        group, (holders, places) = plan.group, plan.locations()
        samples, tokens = np.divmod(np.concatenate(wanted), plan.sequence.length)
        sources, targets = holders[tokens], np.repeat(np.arange(group.size), list(map(len, wanted)))
        self._leaving = upload((samples * plan.local_len + places[tokens])[sources == group.rank], device)
        self._route = None
        if (sources != targets).any():
            self._route = Route.between(group, name + plan.signature, sources, targets, device)

    def __call__(self, shard: Tensor) -> Tensor:
        """From `[batch, local tokens, ...]` to `[wanted tokens, ...]`. It is differentiable."""
        rows = shard.flatten(0, 1)[self._leaving]
        return self._route(rows)[0] if self._route else rows


class Window:
    """Each of a rank's tokens, and as many as `width - 1` before it in its document."""

    def __init__(self, plan: BatchPlan, batch: int, width: int, device: torch.device) -> None:
        valid, starts = _documents(plan, batch)
        wanted = []
        for rank in range(plan.group.size):
            own = _held(plan, batch, rank)
            ordered = np.sort(own)
            firsts = ordered[np.diff(ordered, prepend=-2) > 1]
            halos = np.maximum(firsts[:, None] - np.arange(width), starts[firsts, None])
            wanted.append(np.union1d(own, halos))
        own, fetched = _held(plan, batch, plan.group.rank), wanted[plan.group.rank]
        with unseen_by_modes():
            self.fetch, self._width = Fetch(plan, f"a window of {width}", wanted, device), width
            self._rows = upload(np.searchsorted(fetched, own).astype(np.int32), device)
            self._reach, self._is_valid = upload(own - starts[own], device), upload(valid[fetched], device)

    def rows(self) -> Tensor:
        """`[local tokens, width]`: where each one's window lies in what `fetch` gives, or -1."""
        back = torch.arange(self._width, dtype=torch.int32, device=self._rows.device)
        rows = (self._rows[:, None] - back).clamp(min=0)
        return rows.where((back <= self._reach[:, None]) & self._is_valid[rows], -1)


class Groups:
    """Every `size` valid tokens of a document are a group. The rank that holds the last of them pools it.

    With `overlap`, a group comes with so many before it. A document's first token stands in for those
    that are missing. Each rank also has one spare group, so that none has nothing to compute.
    """

    def __init__(self, plan: BatchPlan, batch: int, size: int, overlap: int, device: torch.device) -> None:
        group, length, (valid, starts) = plan.group, plan.sequence.length, _documents(plan, batch)
        tokens, before = np.flatnonzero(valid), valid.cumsum() - valid  # How many valid tokens precede each.
        firsts = before[starts[tokens]]
        ends = np.flatnonzero((np.arange(len(tokens)) - firsts) % size == size - 1)
        members = tokens[
            np.maximum(ends[:, None] + np.arange(1 - size * (1 + overlap), 1), firsts[ends, None])
        ]
        owners = plan.locations()[0][tokens[ends] % length]
        wanted = [members[owners == rank].ravel() for rank in range(group.size)]

        own = _held(plan, batch, group.rank)
        first = before[starts[own]]
        self._shape = len(wanted[group.rank]) // members.shape[1], members.shape[1]
        with unseen_by_modes():
            self._fetch = Fetch(plan, f"groups of {members.shape[1]}", wanted, device)
            self._sharder = Sharder.from_ranges(
                cast(Mesh, group), _runs(np.r_[owners, : group.size], group.size)
            )
            seen = (before[own] + 1 - first) * valid[own]
            self.candidates = Candidates(np.searchsorted(ends, first), seen, size, device)
            # Where each of this rank's groups starts among its document's valid tokens.
            self.positions = upload(np.r_[(ends + 1 - size - firsts[ends])[owners == group.rank], 0], device)
            self._first = upload(first.astype(np.int32), device)
            self._tokens = upload(np.r_[tokens % length, -1].astype(np.int32), device)

    def members(self, shard: Tensor) -> Tensor:
        """From `[batch, local tokens, size]` to `[this rank's groups, members, size]`."""
        groups = self._fetch(shard).unflatten(0, self._shape)
        return torch.cat([groups, groups.new_zeros(1, *groups.shape[1:])])

    def gather(self, pooled: Tensor) -> Tensor:
        """From a row for each of this rank's groups, to one for each of all, and then the spare ones."""
        return self._sharder.unshard(pooled, 0, sum_grad=True)

    def indices(self, places: Tensor) -> Tensor:
        """From `[local tokens, n]` places among a document's valid tokens, to indices in the sequence."""
        return self._tokens[(self._first[:, None] + places).masked_fill_(places < 0, -1)]


def _documents(plan: BatchPlan, batch: int) -> tuple[np.ndarray, np.ndarray]:
    """Whether each token is valid, and its document's first token."""
    length, edges = plan.sequence.length, plan.boundaries * (batch // len(plan.boundaries))
    starts = np.concatenate([sample * length + np.array(own[:-1]) for sample, own in enumerate(edges)])
    valid = valid_tokens(plan, batch).ravel()
    return valid, np.repeat(starts, np.diff(starts, append=batch * length))


def _held(plan: BatchPlan, batch: int, rank: int) -> np.ndarray:
    return (np.arange(batch)[:, None] * plan.sequence.length + expand(plan.held_by(rank))).ravel()


def _runs(owners: np.ndarray, ranks: int) -> list[list[tuple[int, int]]]:
    starts, ranges = np.flatnonzero(np.diff(owners, prepend=-1)).tolist(), defaultdict(list)
    for start, stop in zip(starts, [*starts[1:], len(owners)], strict=True):
        ranges[owners[start]].append((start, stop))
    return [ranges[rank] for rank in range(ranks)]
