"""One batch's sequence, and the mask that two of them make."""

from bisect import bisect_right
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from ringattn.plan.blocks import UNBOUNDED, Block, tight
from ringattn.plan.ranges import Range


class Document(NamedTuple):
    start: int
    stop: int
    valid_start: int  # Without the padding at either end.
    valid_stop: int


@dataclass(frozen=True)
class Sequence:
    length: int
    samples: tuple[tuple[Document, ...], ...]  # Only one, if all samples of the batch have the same.
    replicated: tuple[int, int] = (0, 0)

    @staticmethod
    def plain(length: int) -> "Sequence":
        return Sequence(length, ((Document(0, length, 0, length),),))

    @property
    def sharded(self) -> Range:
        return self.replicated[0], self.length - self.replicated[1]

    @property
    def all_replicated(self) -> bool:
        return sum(self.replicated) == self.length

    def with_replicated(self, ranges: list[Range]) -> list[Range]:
        """All that a rank with these ranges holds, in its local order."""
        start, stop = self.sharded
        return [(0, start), *ranges, (stop, self.length)]


@dataclass(frozen=True)
class Mask:
    """The visible pairs, as one block a document.

    If the samples' masks differ, the samples are laid end to end and planned as one long sequence,
    in which token i of sample b has the number b * length + i.
    """

    queries: Sequence
    keys: Sequence
    window: tuple[int, int] = (-1, -1)  # A causal mask is (-1, 0).
    bottom_right: bool = False

    @property
    def samples(self) -> int:
        return max(len(self.queries.samples), len(self.keys.samples))

    @cached_property
    def document_count(self) -> int:
        return max(sum(map(len, side.samples)) for side in (self.queries, self.keys))

    def documents(self, sample: int) -> list[tuple[Document, Document, int]]:
        """Each query document, its key document, and what alignment adds to a query's position."""
        queries, keys = (s.samples[sample % len(s.samples)] for s in (self.queries, self.keys))
        return [
            (q, k, (k.stop - k.start) - (q.stop - q.start) if self.bottom_right else 0)
            for q, k in zip(queries, keys, strict=True)
        ]

    @cached_property
    def blocks(self) -> list[Block]:
        """Sorted and disjoint, both by query and by key."""
        left, right = (UNBOUNDED if side < 0 else side for side in self.window)
        blocks = []
        for sample in range(self.samples):
            q_base, k_base = sample * self.queries.length, sample * self.keys.length
            for q, k, shift in self.documents(sample):
                diagonal = k.start - q.start + shift
                if block := tight(*q[2:], *k[2:], diagonal - left, diagonal + right):
                    blocks.append(block.shift(q_base, k_base) if sample else block)
        return blocks

    @cached_property
    def is_ragged(self) -> bool:
        """Whether it has packed documents or a sliding window."""
        return len(self.blocks) > self.samples or any(block.cut_left for block in self.blocks)

    @cached_property
    def _query_stops(self) -> list[int]:
        return [block.q_stop for block in self.blocks]

    @cached_property
    def _key_stops(self) -> list[int]:
        return [block.k_stop for block in self.blocks]

    def blocks_of_queries(self, start: int, stop: int) -> range:
        first, last = bisect_right(self._query_stops, start), bisect_right(self._query_stops, stop - 1)
        return range(first, last + (last < len(self.blocks) and self.blocks[last].q_start < stop))

    def seen_by(self, start: int, stop: int) -> list[Block]:
        """The blocks, cut to these queries. Only the first and the last can reach beyond them."""
        found = self.blocks_of_queries(start, stop)
        blocks = self.blocks[found.start : found.stop]
        for end in (0, -1)[: len(blocks)]:
            clipped = blocks[end].clip(start, stop)
            assert clipped is not None  # Every row of a block holds a pair.
            blocks[end] = clipped
        return blocks

    def blocks_of_keys(self, start: int, stop: int) -> range:
        first, last = bisect_right(self._key_stops, start), bisect_right(self._key_stops, stop - 1)
        return range(first, last + (last < len(self.blocks) and self.blocks[last].k_start < stop))
