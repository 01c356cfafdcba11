"""Where a sharder cuts the documents, which is all that a convolution or a scan needs to know of it.

    documents    | a  a  a  a  a  a  a  a | b  b | c  c |
    ranks        | 0  0  0 | 1  1  1  1  1  1  1 | 0  0 |
    fragments    | a0      | a1           | b    | c    |

A *fragment* is a run of one document's tokens that a rank holds side by side. b and c are *whole*, and
need nothing from anyone. a0 and a1 are *cut*: a1 starts from what a0, its *predecessor*, leaves behind.

A *bucket* is a batch of fragments of similar length, filled up with zeros on the right. So a local scan
needs no support for packed sequences, and no state can leak from one document into the next.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ringattn._torch.private import unseen_by_modes
from ringattn.sharders.batch_plan import BatchPlan
from ringattn.tensors import upload

NONE = -1  # In a table of indices: take zeros.
_CHUNK = 64  # Scans round a length up to about this, so shorter fragments may as well share a bucket.


class Fragment(NamedTuple):
    sample: int
    start: int  # In the whole sequence.
    length: int
    offset: int  # In its rank's tokens, with the batch dimension flattened.
    continues: bool  # Its document began earlier.
    is_cut: bool


class Bucket(NamedTuple):
    fragments: list[Fragment]
    length: int
    is_cut: bool


class Selection:
    """Rows of a tensor in any order, with zeros wherever the index is NONE."""

    def __init__(self, index: np.ndarray | list[int], device: torch.device) -> None:
        index = np.asarray(index, dtype=np.int64).reshape(-1)
        self._count, self._in_order = len(index), np.array_equal(index, np.arange(len(index)))
        with unseen_by_modes():
            self.index = upload(index.clip(min=0), device)
            self._is_none = upload(index == NONE, device) if NONE in index else None

    def __call__(self, rows: Tensor) -> Tensor:
        if self._in_order and self._count == len(rows):
            return rows
        if not len(rows):  # The result stays in the autograd graph, as it does on the other ranks.
            rows = torch.cat([rows, rows.new_zeros(1, *rows.shape[1:])])
        rows = rows.index_select(0, self.index)
        return rows if self._is_none is None else _zeroed(rows, self._is_none)


class Level(NamedTuple):
    """The cut fragments that have equally many others before them in their documents."""

    size: int
    predecessors: Selection  # From the level before.


class Chains(NamedTuple):
    """All ranks' cut fragments, in an order in which their states can be computed."""

    by_level: Selection
    levels: list[Level]
    by_rank: Selection


class Fragments:
    """The fragments of one sharder and batch size, with their index tables on one device."""

    def __init__(self, plan: BatchPlan, batch_size: int, device: torch.device) -> None:
        self.group, self.device = plan.group, device
        self.shape = batch_size, plan.local_len
        held = [list(_held_by(plan, rank, batch_size)) for rank in range(self.group.size)]
        cut = [[fragment for fragment in own if fragment.is_cut] for own in held]
        whole = [fragment for fragment in held[self.group.rank] if not fragment.is_cut]
        # A rank with nothing to do runs an empty fragment. Then its autograd graph is like the
        # others', and it takes part in backward's exchanges.
        if any(cut):
            cut = [own or [Fragment(NONE, 0, 0, 0, False, True)] for own in cut]
        elif not whole:
            whole = [Fragment(NONE, 0, 0, 0, False, False)]
        cut_buckets = [_buckets(own) for own in cut]

        self.buckets = cut_buckets[self.group.rank] + _buckets(whole)
        self.local = [fragment for bucket in self.buckets for fragment in bucket.fragments]
        self.cut_counts = [len(own) for own in cut]
        self.cut = [fragment for own in cut_buckets for bucket in own for fragment in bucket.fragments]
        ends = {(f.sample, f.start + f.length): i for i, f in enumerate(self.cut)}
        self.predecessors = [ends[f.sample, f.start] if f.continues else NONE for f in self.cut]

        self.halos: dict[int, Any] = {}  # The convolution's tables, by its reach.
        self._is_padding = None
        if plan.valid is not None:
            with unseen_by_modes():
                self._is_padding = upload(~plan.valid[:, plan.indices], device)

    def zero_padding(self, tensor: Tensor) -> Tensor:
        return tensor if self._is_padding is None else _zeroed(tensor, self._is_padding)

    def to_buckets(self, tensor: Tensor) -> list[Tensor]:
        """`[batch, local_len, ...]` as one `[fragments, length, ...]` for each bucket."""
        shapes = [(len(bucket.fragments), bucket.length) for bucket in self.buckets]
        rows = self._bucket_tables[0](tensor.flatten(0, 1))
        parts = rows.split([count * length for count, length in shapes]) if len(shapes) > 1 else [rows]
        return [part.unflatten(0, shape) for part, shape in zip(parts, shapes, strict=True)]

    def from_buckets(self, tensors: list[Tensor]) -> Tensor:
        parts = [tensor.flatten(0, 1) for tensor in tensors]
        return self._bucket_tables[1](torch.cat(parts) if parts[1:] else parts[0]).unflatten(0, self.shape)

    @cached_property
    def _bucket_tables(self) -> tuple[Selection, Selection]:
        index = np.concatenate([first_tokens(b.fragments, b.length).ravel() for b in self.buckets])
        inverse = np.argsort(index, kind="stable")[np.count_nonzero(index == NONE) :]
        return Selection(index, self.device), Selection(inverse, self.device)

    def in_order(self) -> list[int]:
        """The numbers of the cut fragments, each after its predecessor's."""
        return sorted(range(len(self.cut)), key=lambda i: self.cut[i].start)

    @cached_property
    def chains(self) -> Chains:
        depths = {NONE: -1}
        for i in self.in_order():
            depths[i] = depths[self.predecessors[i]] + 1
        members: list[list[int]] = [[] for _ in range(max(depths.values()) + 1)]
        for i in range(len(self.cut)):
            members[depths[i]].append(i)
        places = {NONE: NONE} | {i: place for level in members for place, i in enumerate(level)}
        levels = [
            Level(len(level), Selection([places[self.predecessors[i]] for i in level], self.device))
            for level in members
        ]
        order = np.concatenate(members)
        return Chains(Selection(order, self.device), levels, Selection(np.argsort(order), self.device))


def first_tokens(fragments: list[Fragment], count: int) -> np.ndarray:
    """`[fragments, count]`: where each fragment's first tokens are on this rank, and then NONE."""
    offsets, lengths = np.array([(f.offset, f.length) for f in fragments]).T[:, :, None]
    steps = np.arange(count)
    return np.where(steps < lengths, offsets + steps, NONE)


def _held_by(plan: BatchPlan, rank: int, batch_size: int) -> Iterator[Fragment]:
    ranges = [(start, stop) for start, stop in plan.held_by(rank) if start < stop]
    offsets = list(accumulate((stop - start for start, stop in ranges), initial=0))
    for sample in range(batch_size):
        edges = plan.boundaries[sample % len(plan.boundaries)]
        for (start, stop), offset in zip(ranges, offsets, strict=False):
            near = set(edges[bisect_left(edges, start) : bisect_right(edges, stop)])
            for a, b in pairwise(sorted(near | {start, stop})):
                local = sample * offsets[-1] + offset + a - start
                yield Fragment(sample, a, b - a, local, a not in near, a not in near or b not in near)


def _buckets(fragments: list[Fragment]) -> list[Bucket]:
    """No fragment is filled up to twice its length, so there are few buckets and little is wasted."""
    groups: list[list[Fragment]] = []
    for fragment in sorted(fragments, key=lambda f: -f.length):
        if not groups or 2 * max(fragment.length, _CHUNK) <= groups[-1][0].length:
            groups.append([])
        groups[-1].append(fragment)
    return [Bucket(sorted(g, key=lambda f: f.offset), max(g[0].length, 1), g[0].is_cut) for g in groups]


def _zeroed(tensor: Tensor, where: Tensor) -> Tensor:
    return tensor.masked_fill(where.view(*where.shape, *[1] * (tensor.dim() - where.dim())), 0)
