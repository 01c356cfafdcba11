"""Banded rectangles of the score matrix, and their geometry."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Literal, NamedTuple

UNBOUNDED = 1 << 62


class Block(NamedTuple):
    """The pairs (q, k) of a rectangle with `low <= k - q <= high`.

    Blocks are tight: every row and column holds a pair, and so do both edges of the band.
    """

    q_start: int
    q_stop: int
    k_start: int
    k_stop: int
    low: int
    high: int

    @property
    def queries(self) -> int:
        return self.q_stop - self.q_start

    @property
    def keys(self) -> int:
        return self.k_stop - self.k_start

    @property
    def cut_left(self) -> bool:
        """Whether the band hides the bottom-left corner, as a sliding window does."""
        return self.low > self.k_start - self.q_stop + 1

    @property
    def cut_right(self) -> bool:
        """Whether the band hides the top-right corner, as a causal mask does."""
        return self.high < self.k_stop - 1 - self.q_start

    @property
    def pairs(self) -> int:
        q_start, q_stop, k_start, k_stop, low, high = self
        left, right = low - (k_start - q_stop + 1), k_stop - 1 - q_start - high
        return (q_stop - q_start) * (k_stop - k_start) - (left * (left + 1) + right * (right + 1)) // 2

    def clip(self, q_start: int, q_stop: int, k_start: int = 0, k_stop: int = UNBOUNDED) -> "Block | None":
        if (
            q_start <= self.q_start
            and self.q_stop <= q_stop
            and k_start <= self.k_start
            and self.k_stop <= k_stop
        ):
            return self  # Most documents are whole.
        return tight(
            max(q_start, self.q_start),
            min(q_stop, self.q_stop),
            max(k_start, self.k_start),
            min(k_stop, self.k_stop),
            self.low,
            self.high,
        )

    def intersect(self, other: "Block") -> "Block | None":
        return tight(
            max(self.q_start, other.q_start),
            min(self.q_stop, other.q_stop),
            max(self.k_start, other.k_start),
            min(self.k_stop, other.k_stop),
            max(self.low, other.low),
            min(self.high, other.high),
        )

    def shift(self, q_by: int, k_by: int) -> "Block":
        q_start, q_stop, k_start, k_stop, low, high = self
        by = k_by - q_by
        return Block(q_start + q_by, q_stop + q_by, k_start + k_by, k_stop + k_by, low + by, high + by)


def tight(
    q_start: int, q_stop: int, k_start: int, k_stop: int, low: int = -UNBOUNDED, high: int = UNBOUNDED
) -> Block | None:
    """The smallest block that holds these pairs, or None if there are none."""
    q_start, q_stop = max(q_start, k_start - high), min(q_stop, k_stop - low)
    k_start, k_stop = max(k_start, q_start + low), min(k_stop, q_stop + high)
    if q_start >= q_stop or k_start >= k_stop or low > high:
        return None
    return Block(
        q_start, q_stop, k_start, k_stop, max(low, k_start - q_stop + 1), min(high, k_stop - 1 - q_start)
    )


def first_overlap(blocks: list[Block]) -> tuple[int, int] | None:
    """The numbers of two blocks that share a pair, if any do.

    It sweeps down the rows. Until two blocks meet, those that cross a row keep their order from left to
    right, so only neighbours need to be compared.
    """

    def place(block: int, row: int) -> int:
        def first_key(i: int) -> int:
            return max(blocks[i].k_start, row + blocks[i].low)

        return bisect_left(crossing, first_key(block), key=first_key)

    crossing: list[int] = []
    starts = [(block.q_start, False, i) for i, block in enumerate(blocks)]
    for row, is_last_row, i in sorted(starts + [(b.q_stop - 1, True, i) for i, b in enumerate(blocks)]):
        at = place(i, row)
        if is_last_row:
            del crossing[at]
        else:
            crossing.insert(at, i)
        for left, right in pairwise(crossing[max(at - 1, 0) : at + 2]):
            if blocks[left].intersect(blocks[right]):
                return left, right
    return None


def join(blocks: Iterable[Block]) -> list[Block]:
    """Join successive disjoint blocks wherever together they are one block."""
    joined: list[Block] = []
    for block in blocks:
        while joined:
            last = joined[-1]
            hull = Block(
                min(last.q_start, block.q_start),
                max(last.q_stop, block.q_stop),
                min(last.k_start, block.k_start),
                max(last.k_stop, block.k_stop),
                min(last.low, block.low),
                max(last.high, block.high),
            )
            if hull.pairs != last.pairs + block.pairs:
                break
            block = hull
            joined.pop()
        joined.append(block)
    return joined


def strips(block: Block) -> list[Block]:
    """Cut between the rows where an edge of the band meets an edge of the rectangle."""
    cuts = {block.q_start, block.q_stop}
    if block.cut_left:
        cuts.add(block.k_start - block.low)
    if block.cut_right:
        cuts.add(block.k_stop - block.high)
    return [strip for rows in pairwise(sorted(cuts)) if (strip := block.clip(*rows))]


Shape = Literal["full", "lower", "upper"]


def rectangles_and_triangles(block: Block) -> Iterator[tuple[Shape, int, int, int, int]]:
    """Tile a block with whole rectangles and square triangles: (shape, q range, k range)."""
    for strip in strips(block):
        q_start, q_stop, k_start, k_stop, low, high = strip
        # Between two slanted edges, a slab must be low enough for its triangles not to meet.
        height = max(high - low, 1) if strip.cut_left and strip.cut_right else strip.queries
        for top in range(q_start, q_stop, height):
            bottom = min(top + height, q_stop)
            left, right = max(k_start, top + low), min(k_stop, bottom + high)
            if strip.cut_left and bottom - top > 1:
                yield "upper", top, bottom, left, left + bottom - top
                left += bottom - top
            if strip.cut_right and bottom - top > 1:
                yield "lower", top, bottom, right - (bottom - top), right
                right -= bottom - top
            if left < right:
                yield "full", top, bottom, left, right
