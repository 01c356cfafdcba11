"""How many keys travel between the ranks, without a table of every pair of ranks."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np

from ringattn.plan.ranges import Range, expand

# The readers whose rows of the table are held at a time. With no more ranks than this, that is all of it.
_READERS = 64


class Counts(Sequence[int]):
    """A count for each rank. Only those above zero are stored, since a ring step has few peers."""

    def __init__(self, ranks: int, by_rank: dict[int, int]) -> None:
        self._ranks = ranks
        self.by_rank = {rank: count for rank, count in by_rank.items() if count}  # In order of rank.
        self.total = sum(self.by_rank.values())

    @staticmethod
    def of(counts: list[int]) -> "Counts":
        return Counts(len(counts), dict(enumerate(counts)))

    def __len__(self) -> int:
        return self._ranks

    def __iter__(self) -> Iterator[int]:
        return (self.by_rank.get(rank, 0) for rank in range(self._ranks))

    def __getitem__(self, index: Any) -> Any:
        return [*self][index] if isinstance(index, slice) else self.by_rank.get(range(self._ranks)[index], 0)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and [*self] == [*other]


class Traffic:
    """From each rank's sorted, disjoint ranges: the keys that it needs, and those that it owns.

    `fetched`, `served` and `distances` are exact. `largest` and `is_dense` only tune a schedule, so
    among many ranks they come from some of the readers, which are the same on every rank.
    """

    def __init__(self, needs: list[list[Range]], owned: list[list[Range]]) -> None:
        self._size = size = len(needs)
        self._needs = needs
        by_token = sorted((*tokens, rank) for rank, own in enumerate(owned) for tokens in own)
        self._starts, self._stops, self._owners = _array(by_token, 3).T
        self._sample = self.rows(range(0, size, -(-size // _READERS)))
        self._is_whole = size <= _READERS
        # How many keys each rank fetches from the others, and how many of its own they fetch.
        totals = (self._sample.sum(1), self._sample.sum(0)) if self._is_whole else self._totals()
        self.fetched: np.ndarray = totals[0]
        self.served: np.ndarray = totals[1]

    def rows(self, readers: Sequence[int]) -> np.ndarray:
        """`[reader, owner]`: how many keys travel."""
        needs = [self._needs[reader] for reader in readers]
        starts, stops = _array([tokens for own in needs for tokens in own], 2).T
        first, last = self._stops.searchsorted(starts, "right"), self._starts.searchsorted(stops)
        row = np.arange(len(needs)).repeat([len(own) for own in needs])
        # One entry for each needed range and each owned range that it meets.
        need, met = np.arange(len(row)).repeat(last - first), expand(np.stack([first, last], 1))
        keys = np.minimum(stops[need], self._stops[met]) - np.maximum(starts[need], self._starts[met])
        table = np.bincount(row[need] * self._size + self._owners[met], keys, len(needs) * self._size)
        table = table.astype(np.int64).reshape(-1, self._size)
        table[np.arange(len(needs)), readers] = 0
        return table

    def is_known_empty(self, reader: int, owner: int) -> bool:
        return self._is_whole and not self._sample[reader, owner]

    @cached_property
    def most_fetched(self) -> int:
        return int(self.fetched.max())

    @cached_property
    def largest(self) -> int:
        """The most keys that one rank fetches from one other."""
        return int(self._sample.max() if self._is_whole else self.rows([int(self.fetched.argmax())]).max())

    @cached_property
    def is_dense(self) -> bool:
        """Whether every rank fetches from every other."""
        return np.count_nonzero(self._sample) == len(self._sample) * (self._size - 1)

    @cached_property
    def distances(self) -> list[int]:
        """How far round the ring any keys travel. The busiest readers usually show every distance."""
        size, found = self._size, np.zeros(self._size, dtype=bool)
        order = np.arange(size) if self._is_whole else np.argsort(-self.fetched)
        for start in range(0, size, _READERS):
            readers = order[start : start + _READERS]
            row, owners = (self._sample if self._is_whole else self.rows(readers.tolist())).nonzero()
            found[(readers[row] - owners) % size] = True
            if found[1:].all():
                break
        return np.flatnonzero(found).tolist()

    def _totals(self) -> tuple[np.ndarray, np.ndarray]:
        owned, owners = np.stack([self._starts, self._stops], 1), self._owners
        needs = _array([tokens for own in self._needs for tokens in own], 2)
        readers = np.arange(self._size).repeat([len(own) for own in self._needs])
        # Moved apart by rank, an owned range meets only the needs of its own rank.
        apart = max(owned.max(initial=0), needs.max(initial=0))
        local = _overlaps(owned + apart * owners[:, None], needs + apart * readers[:, None])
        local, fetched, served = (
            np.bincount(ranks, keys, self._size).astype(np.int64)
            for ranks, keys in (
                (owners, local),
                (readers, _overlaps(needs, owned)),
                (owners, _overlaps(owned, needs)),
            )
        )
        return fetched - local, served - local


def _array(rows: Sequence[tuple[int, ...]], width: int) -> np.ndarray:
    return np.fromiter(chain.from_iterable(rows), np.int64, len(rows) * width).reshape(-1, width)


def _overlaps(ranges: np.ndarray, others: np.ndarray) -> np.ndarray:
    """For each range, the sum of its overlaps with all the others."""

    def past(edges: np.ndarray) -> np.ndarray:
        """The sum of max(x - edge, 0) over the edges, for each end x of a range."""
        edges = np.sort(edges)
        below = edges.searchsorted(ranges)
        return below * ranges - np.concatenate([[0], edges.cumsum()])[below]

    covered = past(others[:, 0]) - past(others[:, 1])
    return covered[:, 1] - covered[:, 0]
