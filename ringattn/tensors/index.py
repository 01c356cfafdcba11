"""A selection of a tensor's tokens."""

from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache

import numpy as np
import torch
from torch import Tensor

from ringattn.plan.ranges import Range, coalesce, expand, length, union
from ringattn.tensors.layout import tokens_first, tokens_third
from ringattn.tensors.tables import upload_soon


class TokenIndex:
    """Token positions in a tensor: usually one slice, but any order, with repeats, will do."""

    def __init__(self, ranges: Iterable[Range], *, reverse: bool = False) -> None:
        self.ranges = coalesce(ranges)
        self.reverse = reverse
        self.count = length(self.ranges)
        self.start = min((start for start, _ in self.ranges), default=0)
        self.stop = max((stop for _, stop in self.ranges), default=0)
        self.is_slice = len(self.ranges) <= 1 and not reverse
        self._uploaded: dict[tuple[str, torch.device], Tensor] = {}

    @staticmethod
    @lru_cache(maxsize=256)
    def all(tokens: int) -> "TokenIndex":
        return TokenIndex([(0, tokens)])

    @staticmethod
    def of(positions: np.ndarray) -> "TokenIndex":
        """For an order whose ranges would be too many. It serves only to pack and unpack."""
        index = TokenIndex(())
        index.positions, index.count, index.is_slice = positions, len(positions), not len(positions)
        return index

    @cached_property
    def positions(self) -> np.ndarray:
        return expand(self.ranges)[:: -1 if self.reverse else 1].copy()

    @cached_property
    def sources(self) -> np.ndarray:
        """`[repeats, stop - start]`: where each position of the span comes in this index, or -1."""
        if are_disjoint([self]):  # The usual case needs no sort.
            table = np.full((1, self.stop - self.start), -1, dtype=np.int32)
            table[0, self.positions - self.start] = np.arange(self.count)
            return table
        order = np.argsort(self.positions, kind="stable")
        columns = self.positions[order] - self.start
        counts = np.bincount(columns)
        repeat = np.arange(self.count) - (counts.cumsum() - counts)[columns]
        table = np.full((counts.max(), len(counts)), -1, dtype=np.int32)
        table[repeat, columns] = order
        return table

    def on(self, device: torch.device, table: str = "positions") -> Tensor:
        if (table, device) not in self._uploaded:
            self._uploaded[table, device] = upload_soon(getattr(self, table), device)
        return self._uploaded[table, device]

    def prepare(self, device: torch.device, table: str = "positions") -> None:
        """Upload now what a first use would."""
        if not self.is_slice:
            self.on(device, table)

    def covers(self, tokens: int) -> bool:
        return self.is_slice and self.count == tokens

    def select(self, tensor: Tensor, dim: int = 0) -> Tensor:
        if self.is_slice:
            return tensor if self.count == tensor.shape[dim] else tensor.narrow(dim, self.start, self.count)
        return tensor.index_select(dim, self.on(tensor.device))

    def take(self, tensor: Tensor) -> Tensor:
        """These tokens of a `[batch, heads, tokens, ...]` tensor: a view if they are a slice.

        A tensor with only as many tokens as the slice is taken to be that view already.
        """
        if self.is_slice:
            return tensor if self.count == tensor.shape[2] else tensor.narrow(2, self.start, self.count)
        if tensor.dim() == 3:
            return self.select(tensor, 2)
        return tokens_third(self.select(tokens_first(tensor)))

    def inverse(self) -> "TokenIndex":
        """The index that undoes this one, which must be a permutation."""
        placed, offset = [], 0
        for start, stop in self.ranges:
            placed.append((start, offset, offset + stop - start))
            offset += stop - start
        return TokenIndex((start, stop) for _, start, stop in sorted(placed))


def are_disjoint(indices: Sequence[TokenIndex]) -> bool:
    return length(union(r for index in indices for r in index.ranges)) == sum(i.count for i in indices)
