"""The balanced placement for a block mask: halve the ranks, the tokens and the work, again and again.

Think of the tokens as a circle, and slide along it a window that holds half of them. On average the
window holds half the work too, so somewhere it holds exactly half. That window goes to one half of
the ranks, and the rest to the other. Each halving makes two cuts at most, so neighbouring tokens,
which mostly see the same keys, stay together. For a causal mask the result is zigzag.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ringattn.plan.limits import check_ranks
from ringattn.plan.pattern import Pattern
from ringattn.plan.ranges import Range, chunks, coalesce, length
from ringattn.plan.sequence import Sequence, Visibility
from ringattn.plan.steps import Placement

_TOLERANCE = 0.03  # How much of its work a rank may be off by, to make cheaper cuts.
_KNOTS_PER_RANK = 64


@dataclass(frozen=True)
class Halving:
    """A rule of placement, as `balanced` is."""

    pattern: Pattern

    def __call__(self, sequence: Sequence, ranks: int) -> Placement:
        check_ranks(ranks)
        if self.pattern.queries != sequence.length:
            raise ValueError(
                f"block_mask has {self.pattern.queries} queries; expected seq_len={sequence.length}."
            )
        sides = sequence, sequence
        if self.pattern.keys != sequence.length:  # Cross-attention, whose keys' documents are unknown here.
            sides = Sequence.plain(sequence.length), Sequence.plain(self.pattern.keys)
        work = _Work.of(Visibility(*sides, pattern=self.pattern), ranks)
        counts = [stop - start for start, stop in chunks(*sequence.sharded, ranks)]
        return _halve(coalesce([sequence.sharded]), counts, work, _TOLERANCE / ranks.bit_length())


class _Work(NamedTuple):
    """The visible pairs of all queries before each knot. Between two knots it is taken to grow evenly."""

    knots: np.ndarray
    before: np.ndarray

    @staticmethod
    def of(mask: Visibility, ranks: int) -> "_Work":
        tokens = mask.queries.length
        q_start, q_stop, k_start, k_stop, low, high = np.array(mask.blocks, dtype=np.int64).reshape(-1, 6).T
        base = q_start - q_start % tokens  # All samples share one placement, so their work adds up.
        q_start, q_stop, low, high = q_start - base, q_stop - base, low + base, high + base
        # Query i sees a block's keys, less those beyond either edge of the band: three terms a + b * i.
        left, right = k_start - low, k_stop - 1 - high
        starts = np.concatenate([q_start, left.clip(q_start, q_stop), q_start])
        stops = np.concatenate([q_stop, q_stop, right.clip(q_start, q_stop)])
        terms = np.concatenate([k_stop - k_start, left, -right]), np.repeat([0, -1, 1], len(left))
        grid = np.linspace(0, tokens, _KNOTS_PER_RANK * ranks + 1).round().astype(np.int64)
        knots = np.unique(np.concatenate([grid, starts, stops]))
        first, last = knots.searchsorted(starts), knots.searchsorted(stops)
        a, b = (
            (np.bincount(first, term, len(knots)) - np.bincount(last, term, len(knots))).cumsum()[:-1]
            for term in terms
        )
        pairs = np.diff(knots) * (a + b * (knots[:-1] + knots[1:] - 1) / 2)
        return _Work(knots, np.concatenate([[0], pairs.cumsum()]))

    def along(self, ranges: list[Range]) -> "_Work":
        """The same for these ranges laid end to end."""
        tokens, pairs = [np.zeros(1, dtype=np.int64)], [np.zeros(1)]
        for start, stop in ranges:
            inner = self.knots[self.knots.searchsorted(start, "right") : self.knots.searchsorted(stop)]
            knots = np.concatenate([[start], inner, [stop]])
            tokens.append(np.diff(knots))
            pairs.append(np.diff(np.interp(knots, *self)))
        return _Work(np.concatenate(tokens).cumsum(), np.concatenate(pairs).cumsum())


def _halve(ranges: list[Range], counts: list[int], work: _Work, tolerance: float) -> Placement:
    if len(counts) == 1:
        return [coalesce(sorted(ranges))]
    first, second = counts[: len(counts) // 2], counts[len(counts) // 2 :]
    taken, total = sum(first), length(ranges)
    start = _window_start(ranges, taken, work.along(ranges), tolerance) if 0 < taken < total else 0
    window = _between(ranges * 2, start, start + taken)
    rest = _between(ranges * 2, start + taken, start + total)
    return _halve(window, first, work, tolerance) + _halve(rest, second, work, tolerance)


def _window_start(ranges: list[Range], taken: int, work: _Work, tolerance: float) -> int:
    """Where on the circle of these ranges a window of so many tokens has its share of the work."""
    knots, before = work
    total, share = knots[-1], before[-1] * taken / knots[-1]
    twice = np.concatenate([knots, knots[1:] + total]), np.concatenate([before, before[1:] + before[-1]])

    def excess(starts: np.ndarray) -> np.ndarray:
        return np.interp(starts + taken, *twice) - np.interp(starts, *twice) - share

    starts = np.union1d(knots, (knots - taken) % total)
    off = excess(starts)
    i = np.flatnonzero(off[:-1] * off[1:] < 0)
    exact = starts[i] + (starts[i + 1] - starts[i]) * off[i] / (off[i] - off[i + 1])
    starts = np.concatenate([starts[:-1], exact.round().astype(np.int64) % total])
    off = np.abs(excess(starts))

    # A new cut costs about the keys that the query after it sees, since its rank must then fetch them.
    cuts = np.stack([starts, (starts + taken) % total])
    seen = (np.diff(before) / np.diff(knots))[knots.searchsorted(cuts, "right") - 1]
    is_new = ~np.isin(cuts, np.cumsum([0, *(stop - start for start, stop in ranges)]))
    cost = ((seen + 1) * is_new).sum(0)
    return int(starts[np.lexsort([off, cost, np.maximum(off, tolerance * share)])[0]])


def _between(ranges: list[Range], low: int, high: int) -> list[Range]:
    """Tokens `low` to `high` of the ranges laid end to end."""
    found, offset = [], 0
    for start, stop in ranges:
        found.append((start + max(low - offset, 0), min(stop, start + high - offset)))
        offset += stop - start
    return coalesce(span for span in found if span[0] < span[1])
