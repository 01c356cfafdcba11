"""One batch's sequence, and the mask that two of them make."""

from collections import abc
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, chain
from typing import NamedTuple

from ringattn.plan.blocks import UNBOUNDED, Block, tight
from ringattn.plan.pattern import Pattern
from ringattn.plan.ranges import Intervals, Range, coalesce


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

    def padding_last(self, samples: int) -> list[Range]:
        """So many samples' tokens, numbered end to end, with the documents' padding moved to the back."""
        valid = coalesce(
            (sample * self.length + document.valid_start, sample * self.length + document.valid_stop)
            for sample in range(samples)
            for document in self.samples[sample % len(self.samples)]
        )
        edges = [0, *chain.from_iterable(valid), samples * self.length]
        return coalesce([*valid, *zip(edges[::2], edges[1::2], strict=True)])


@dataclass(frozen=True)
class Visibility:
    """The visible pairs: one block a document, or what a pattern leaves of those.

    If the samples' masks differ, the samples are laid end to end and planned as one long sequence,
    in which token i of sample b has the number b * length + i.
    """

    queries: Sequence
    keys: Sequence
    window: tuple[int, int] = (-1, -1)  # A causal mask is (-1, 0).
    bottom_right: bool = False
    pattern: Pattern | None = None

    @property
    def samples(self) -> int:
        return max(
            len(self.queries.samples), len(self.keys.samples), len(self.pattern.full) if self.pattern else 1
        )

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
        """They are disjoint. The full ones come first."""
        return self.full_blocks + self.partial_blocks

    @cached_property
    def full_blocks(self) -> list[Block]:
        if self.pattern:
            return self._narrowed(self.pattern.full)
        return [block for sample, own in enumerate(self._documents) for block in self._shifted(own, sample)]

    @cached_property
    def partial_blocks(self) -> list[Block]:
        return self._narrowed(self.pattern.partial) if self.pattern else []

    @cached_property
    def is_ragged(self) -> bool:
        """Whether it has packed documents, a sliding window or a block mask."""
        return len(self.blocks) > self.samples or any(block.cut_left for block in self.blocks)

    @cached_property
    def layers(self) -> int:
        """The most blocks that one query lies in."""
        if not self.pattern:
            return 1
        edges = sorted(edge for b in self.blocks for edge in ((b.q_start, 1), (b.q_stop, -1)))
        return max(accumulate(step for _, step in edges), default=1)

    def blocks_of_queries(self, start: int, stop: int) -> Iterable[int]:
        return self._by_query.meeting(start, stop)

    def blocks_of_keys(self, start: int, stop: int) -> Iterable[int]:
        return self._by_key.meeting(start, stop)

    def seen_by(self, start: int, stop: int) -> list[Block]:
        """The blocks, cut to these queries."""
        blocks = self.blocks
        return [block for i in self.blocks_of_queries(start, stop) if (block := blocks[i].clip(start, stop))]

    @cached_property
    def _by_query(self) -> Intervals:
        return Intervals([block.q_start for block in self.blocks], [block.q_stop for block in self.blocks])

    @cached_property
    def _by_key(self) -> Intervals:
        return Intervals([block.k_start for block in self.blocks], [block.k_stop for block in self.blocks])

    @cached_property
    def _documents(self) -> list[list[Block]]:
        """Each sample's documents, under the window."""
        left, right = (UNBOUNDED if side < 0 else side for side in self.window)
        blocks: list[list[Block]] = [[] for _ in range(self.samples)]
        for sample, own in enumerate(blocks):
            for q, k, shift in self.documents(sample):
                diagonal = k.start - q.start + shift
                if block := tight(*q[2:], *k[2:], diagonal - left, diagonal + right):
                    own.append(block)
        return blocks

    def _narrowed(self, pattern: tuple[list[Block], ...]) -> list[Block]:
        """What each sample's documents have in common with these blocks."""
        blocks = []
        for sample, documents in enumerate(self._documents):
            if documents == [tight(0, self.queries.length, 0, self.keys.length)]:  # It hides nothing.
                blocks += self._shifted(pattern[sample % len(pattern)], sample)
                continue
            by_query = Intervals([d.q_start for d in documents], [d.q_stop for d in documents])
            by_key = Intervals([d.k_start for d in documents], [d.k_stop for d in documents])
            shared = (
                block.intersect(documents[i])
                for block in pattern[sample % len(pattern)]
                # Documents are in order both ways, so those that meet a block both ways are one run of them.
                for i in _common(
                    by_query.meeting(block.q_start, block.q_stop), by_key.meeting(block.k_start, block.k_stop)
                )
            )
            blocks += self._shifted(list(filter(None, shared)), sample)
        return blocks

    def _shifted(self, blocks: list[Block], sample: int) -> list[Block]:
        bases = sample * self.queries.length, sample * self.keys.length
        return [block.shift(*bases) for block in blocks] if sample else blocks


def _common(first: abc.Sequence[int], second: abc.Sequence[int]) -> range:
    """The numbers in both of two runs of successive numbers."""
    return range(max(first[0], second[0]), min(first[-1], second[-1]) + 1) if first and second else range(0)
