"""Placements: every rank's token ranges, from a sequence and a number of ranks. None needs a mesh."""

from itertools import pairwise

from ringattn.plan.ranges import Range, chunks, coalesce, split
from ringattn.plan.sequence import Sequence
from ringattn.plan.steps import Placement


def equipartition(sequence: Sequence, ranks: int) -> Placement:
    return [coalesce([chunk]) for chunk in chunks(*sequence.sharded, ranks)]


def zigzag(sequence: Sequence, ranks: int) -> Placement:
    return _zigzag_each([sequence.sharded], ranks)


def zigzag_per_document(sequence: Sequence, ranks: int) -> Placement:
    return _zigzag_each(segments(sequence, {d.start for row in sequence.samples for d in row}), ranks)


def segments(sequence: Sequence, cuts: set[int]) -> list[Range]:
    """The sharded tokens, cut at the given places. All samples share one placement, so share cuts."""
    start, stop = sequence.sharded
    return list(pairwise(sorted({start, stop} | {cut for cut in cuts if start < cut < stop})))


def split_ring_shards(placement: Placement, ulysses_ranks: int) -> Placement:
    """A ring's placement, spread over a (ring, Ulysses) mesh."""
    if ulysses_ranks == 1:
        return placement
    return [part for ranges in placement for part in split(ranges, ulysses_ranks)]


def _zigzag_each(parts: list[Range], ranks: int) -> Placement:
    cut = [chunks(start, stop, 2 * ranks) for start, stop in parts]
    return [coalesce(own for part in cut for own in (part[rank], part[-1 - rank])) for rank in range(ranks)]
