"""The balanced placement: equal tokens, nearly equal work, and few documents cut.

Folding a document, so that its first token pairs with its last, makes every pair cost the same
under a causal mask as well as under a full one. Documents are then goods of constant density,
and each rank fills up from the dense end of the line and from the light end, in the proportion
that gives it its share of the work. That cuts at most two documents a rank.
"""

from bisect import bisect_left, bisect_right
from itertools import accumulate

from ringattn.plan.limits import check_ranks
from ringattn.plan.ranges import Range, chunks, coalesce
from ringattn.plan.sequence import Sequence
from ringattn.plan.steps import Placement
from ringattn.sharders.placements import segments

# How much of its work a rank may be off by, to leave a document whole.
_TOLERANCE = 0.03


class _Line:
    """The folded documents end to end, densest first."""

    def __init__(self, sequence: Sequence) -> None:
        cuts = {edge for row in sequence.samples for document in row for edge in document}
        parts = segments(sequence, cuts)
        by_density = sorted(zip(_densities(sequence, parts), parts, strict=True), key=lambda pair: -pair[0])
        self.densities = [density for density, _ in by_density]
        self.parts = [part for _, part in by_density]
        self.edges = [0, *accumulate(stop - start for start, stop in self.parts)]
        self._work = [0, *accumulate(density * (stop - start) for density, (start, stop) in by_density)]

    def part_at(self, place: int) -> int:
        return bisect_right(self.edges, place, 0, len(self.parts)) - 1

    def work_before(self, place: int) -> int:
        part = self.part_at(place)
        return self._work[part] + self.densities[part] * (place - self.edges[part])

    def edges_around(self, place: int) -> list[int]:
        part = self.part_at(place)
        return self.edges[part : part + 2]

    def unfold(self, stretches: list[Range]) -> list[Range]:
        """The tokens of some stretches: cut documents first, so that their rows are one slice."""
        cut: list[Range] = []
        whole: list[Range] = []
        for low, high in coalesce(stretches):
            for part in range(self.part_at(low), self.part_at(high - 1) + 1):
                (start, stop), edge = self.parts[part], self.edges[part]
                outer, inner = max(low - edge, 0), min(high - edge, stop - start)
                if inner - outer == stop - start:
                    whole.append((start, stop))
                else:
                    cut.append((start + (outer + 1) // 2, start + (inner + 1) // 2))
                    cut.append((stop - inner // 2, stop - outer // 2))
        return coalesce(cut + sorted(whole))


def balanced(sequence: Sequence, ranks: int) -> Placement:
    check_ranks(ranks)
    line = _Line(sequence)
    if not line.parts:
        return [[] for _ in range(ranks)]
    dense, light = 0, line.edges[-1]
    placement = []
    for start, stop in chunks(0, light, ranks):
        tokens = stop - start
        taken = _from_dense_end(line, dense, light, tokens) if tokens else 0
        placement.append(line.unfold([(dense, dense + taken), (light - tokens + taken, light)]))
        dense, light = dense + taken, light - tokens + taken
    return placement


def _from_dense_end(line: _Line, dense: int, light: int, tokens: int) -> int:
    """How many of its tokens the next rank takes from the dense end of what is left."""
    left = line.work_before(light) - line.work_before(dense)
    share = left * tokens / (light - dense)

    def excess(taken: int) -> float:
        return left - (line.work_before(light - tokens + taken) - line.work_before(dense + taken)) - share

    exact = max(bisect_right(range(tokens + 1), 0.0, key=excess) - 1, 0)
    dense_whole = {edge - dense for edge in line.edges_around(dense + exact)}
    light_whole = {edge - light + tokens for edge in line.edges_around(light - tokens + exact)}
    # An end from which nothing is taken is not cut again either.
    dense_whole.add(0)
    light_whole.add(tokens)
    close = [
        t for t in dense_whole | light_whole if 0 <= t <= tokens and abs(excess(t)) <= _TOLERANCE * share
    ]
    # A cut costs traffic in proportion to its document's length, so the dense end is spared first.
    return min(
        close, key=lambda t: (t not in dense_whole, t not in light_whole, abs(excess(t)), -t), default=exact
    )


def _densities(sequence: Sequence, parts: list[Range]) -> list[int]:
    """Twice each part's mean position in its document, summed over the batch's rows. Padding is free."""
    starts = [start for start, _ in parts]
    # By how much the number of documents over a part, and the sum of their starts, differ from the last's.
    documents, origins = [0] * (len(parts) + 1), [0] * (len(parts) + 1)
    for row in sequence.samples:
        for _, _, valid_start, valid_stop in row:
            first, last = bisect_left(starts, valid_start), bisect_left(starts, valid_stop)
            documents[first] += 1
            documents[last] -= 1
            origins[first] += valid_start
            origins[last] -= valid_start
    totals = zip(parts, accumulate(documents), accumulate(origins), strict=False)
    return [count * (start + stop) - 2 * origin for (start, stop), count, origin in totals]
