"""Lists of half-open token ranges."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise

import numpy as np

Range = tuple[int, int]


def length(ranges: Iterable[Range]) -> int:
    return sum(stop - start for start, stop in ranges)


def expand(ranges: Sequence[Range] | np.ndarray) -> np.ndarray:
    """Every number in the ranges, in order."""
    starts, stops = np.array(ranges, dtype=np.int64).reshape(-1, 2).T
    sizes = stops - starts
    return np.repeat(starts - (sizes.cumsum() - sizes), sizes) + np.arange(sizes.sum())


def chunks(start: int, stop: int, count: int) -> list[Range]:
    """Cut a range into `count` chunks, sized as `torch.tensor_split` sizes them."""
    size, extra = divmod(stop - start, count)
    return list(pairwise(start + i * size + min(i, extra) for i in range(count + 1)))


def coalesce(ranges: Iterable[Range]) -> list[Range]:
    """The same tokens in the same order, in as few ranges as possible."""
    result: list[Range] = []
    for start, stop in ranges:
        if result and result[-1][1] == start:
            result[-1] = (result[-1][0], stop)
        elif start < stop:
            result.append((start, stop))
    return result


def union(ranges: Iterable[Range]) -> list[Range]:
    """The tokens of any of the ranges, sorted, each once."""
    result: list[Range] = []
    for start, stop in sorted(ranges):
        if result and start <= result[-1][1]:
            result[-1] = (result[-1][0], max(stop, result[-1][1]))
        elif start < stop:
            result.append((start, stop))
    return result


def intersect(start: int, stop: int, ordered: Sequence[Range]) -> list[Range]:
    """The parts of one range that lie in a sorted list of disjoint ranges."""
    result = []
    for i in range(bisect_right(ordered, start, key=lambda r: r[1]), len(ordered)):
        if ordered[i][0] >= stop:
            break
        result.append((max(start, ordered[i][0]), min(stop, ordered[i][1])))
    return result


class Intervals:
    """Finds, among ranges that may overlap, those that meet another."""

    def __init__(self, starts: list[int], stops: list[int]) -> None:
        self._order = None
        if starts != sorted(starts) or stops != sorted(stops):  # Documents are in order both ways.
            self._order = np.argsort(starts, kind="stable")
            self._stops = np.array(stops)[self._order]
            starts, stops = sorted(starts), list(accumulate(self._stops.tolist(), max))
        self._starts, self._reach = starts, stops

    def meeting(self, start: int, stop: int) -> Sequence[int]:
        first, last = bisect_right(self._reach, start), bisect_left(self._starts, stop)
        if self._order is None:
            return range(first, last)
        return self._order[first:last][self._stops[first:last] > start].tolist()


def split(ranges: Sequence[Range], count: int) -> list[list[Range]]:
    """Cut the tokens of `ranges`, in their order, into `count` chunks."""
    cuts = chunks(0, length(ranges), count)
    parts: list[list[Range]] = [[] for _ in cuts]
    part = offset = 0
    for start, stop in ranges:
        while start < stop:
            while cuts[part][1] <= offset:
                part += 1
            taken = min(stop - start, cuts[part][1] - offset)
            parts[part].append((start, start + taken))
            start, offset = start + taken, offset + taken
    return parts
