"""Placements: every rank's token ranges, from a sequence and a number of ranks. None needs a mesh."""

from itertools import pairwise

from ringattn.plan.limits import check_limit
from ringattn.plan.ranges import Range, chunks, coalesce, split
from ringattn.plan.sequence import Sequence
from ringattn.plan.steps import Placement


def equipartition(sequence: Sequence, ranks: int) -> Placement:
    return [coalesce([chunk]) for chunk in chunks(*sequence.sharded, ranks)]


def zigzag(sequence: Sequence, ranks: int) -> Placement:
    return _zigzag_each([sequence.sharded], ranks)


def zigzag_per_document(sequence: Sequence, ranks: int) -> Placement:
    return _zigzag_each(document_segments(sequence, ranks), ranks)


def document_segments(sequence: Sequence, ranks: int) -> list[Range]:
    """What `zigzag_per_document` cuts into chunks, unless those would be too many."""
    parts = segments(sequence, {d.start for row in sequence.samples for d in row})
    count = sum(min(stop - start, 2 * ranks) for start, stop in parts)
    check_limit("token ranges on all ranks", count, "Use BalancedSharder, which cuts few documents.")
    return parts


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
    placement: Placement = [[] for _ in range(ranks)]
    there_and_back = placement + placement[::-1]
    for start, stop in parts:
        # A part with fewer tokens than chunks gives one to each of the first.
        cut = chunks(start, stop, max(1, min(stop - start, 2 * ranks)))
        for own, chunk in zip(there_and_back, cut, strict=False):
            own.append(chunk)
    return [coalesce(own) for own in placement]
