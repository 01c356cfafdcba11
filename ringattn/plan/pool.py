"""Place the documents of all ranks' batches so that every rank takes as long over a layer.

Documents are placed longest first, each on the rank with least work. One that would not fit there is split
over the fewest ranks that have room, within a node if it can be. Ranks that share a document form a
*subgroup*, and attention communicates only within that. A rank with much attention gets few tokens.

A split document is folded, so that its first token pairs with its last and every pair costs the same. Its
ranks are usually empty before, and so get equal shares. That matters: they wait for each other in every
attention call, and could not trade attention for other work.

Times are whole nanoseconds, so that all ranks compute the same placement.
"""

import heapq
from collections.abc import Sequence
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np

TOKEN_CAP = 1.75  # The most tokens on a rank, over the mean.
SMALLEST_CAP = 2048  # Tokens. So few are no burden on any rank's memory.
_TOLERANCE = 0.03  # By how much a rank may be late, to leave a document whole.
_RELAXATION = 1.02  # Of the time limit, whenever a document fits nowhere.
_SWAPS = 2  # The most for each rank.
_PARTNERS, _CANDIDATES = 16, 32  # A swap is sought among so many idle ranks, and so many documents of each.
_LEAST_GAIN = 5e-4  # Of a swap, as a share of the time.

# Fitted to the benchmark on an H200. Only their ratios matter.
WEIGHT_FLOPS, ATTENTION_FLOPS = 600e3, 500e3  # In a nanosecond, with norms and activations.
_SPLIT_CALL = 300e3  # Nanoseconds that a layer loses to any split document.
_SPLIT_SLOWDOWN = 0.04  # Of a split document's attention.
_KEY_BYTE = 0.011, 0.02  # Nanoseconds that a byte of its keys and values costs, within a node and beyond.


class AttentionLayer(NamedTuple):
    heads: int
    key_heads: int
    head_size: int
    window: int | None = None
    is_causal: bool = True


class Cost(NamedTuple):
    """Of a model's forward and backward."""

    weights: int  # The number that a token meets.
    layers: tuple[tuple[AttentionLayer, int], ...]  # Each kind, and how many there are of it.

    def whole(self, lengths: np.ndarray) -> np.ndarray:
        return (lengths * (6 * self.weights / WEIGHT_FLOPS)).astype(np.int64) + self.attention(lengths) + 1

    def attention(self, lengths: np.ndarray) -> np.ndarray:
        total = np.zeros(len(lengths))
        for (heads, _, size, window, is_causal), count in self.layers:
            seen = np.minimum(lengths, window or lengths)
            pairs = seen * (lengths - seen / 2) * (1 if is_causal else 2)
            total += pairs * (count * 14 * heads * size / ATTENTION_FLOPS)
        return total.astype(np.int64)

    def of_splitting(self, length: int, leaves_node: bool) -> int:
        """What each of a split document's ranks loses to transfers, however small its share."""
        keys = sum(
            count * min(length, layer.window or length) * 4 * layer.key_heads * layer.head_size
            for layer, count in self.layers
        )
        return int(
            _SPLIT_CALL * max(sum(count for _, count in self.layers), 1) + keys * _KEY_BYTE[leaves_node]
        )


class Pieces(NamedTuple):
    """Tokens `start` to `stop` of a document, on a rank. A rank holds its pieces in this order."""

    documents: np.ndarray
    starts: np.ndarray
    stops: np.ndarray
    ranks: np.ndarray


class PoolPlacement(NamedTuple):
    pieces: Pieces
    subgroups: np.ndarray  # For each rank, the first rank of its subgroup.
    times: np.ndarray  # For each rank, as predicted.


def place(lengths: np.ndarray, nodes: Sequence[int], cost: Cost) -> PoolPlacement:
    """`nodes` names each rank's node. No length is 0."""
    times = cost.whole(lengths)
    split_times = times + (_SPLIT_SLOWDOWN * cost.attention(lengths)).astype(np.int64)
    ranks = _Ranks(nodes, max(int(TOKEN_CAP * lengths.sum() / len(nodes)) + 1, SMALLEST_CAP))
    limit = _even_time(lengths, times, split_times, cost, ranks)
    order, trivial = np.argsort(-times, kind="stable"), cost.of_splitting(1, False)
    split: list[tuple[int, int, int, int]] = []
    holders = np.full(len(lengths), -1)
    for document, length, time in zip(
        *(a.tolist() for a in (order, lengths[order], times[order])), strict=True
    ):
        while True:
            rank, slack = ranks.idlest_with_room(length), max(trivial, _TOLERANCE * limit)
            if rank is not None and (time <= slack or ranks.times[rank] + time <= limit + slack):
                ranks.add_to_idlest(length, time)
                holders[document] = rank
                break
            if shares := ranks.split(length, int(split_times[document]), limit, cost):
                split += _folded(document, length, shares)
                break
            limit = int(limit * _RELAXATION) + trivial // 8 + 1
    ranks.swap_until_even(holders, lengths, times)
    whole = np.argsort(holders, kind="stable")[np.count_nonzero(holders < 0) :]
    rows = np.stack([whole, np.zeros_like(whole), lengths[whole], holders[whole]], axis=1)
    pieces = Pieces(*np.concatenate([np.array(split, dtype=np.int64).reshape(-1, 4), rows]).T)
    return PoolPlacement(pieces, ranks.subgroups, np.array(ranks.times))


def _even_time(
    lengths: np.ndarray, times: np.ndarray, split_times: np.ndarray, cost: Cost, ranks: "_Ranks"
) -> int:
    """A rank's share of all the work, with what splitting the longest documents will add to it."""
    count = len(ranks.times)
    share = int(times.sum()) // count + 1
    for _ in range(2):
        total = int(times.sum())
        for document in np.flatnonzero(times > share * (1 + _TOLERANCE)).tolist():
            over = min(-(-int(split_times[document]) // share), count)
            total += int(split_times[document] - times[document])
            total += over * cost.of_splitting(int(lengths[document]), over > ranks.node_size)
        share = total // count + 1
    return share


def _folded(document: int, length: int, shares: dict[int, int]) -> list[tuple[int, int, int, int]]:
    pieces = []
    for rank, (outer, inner) in zip(shares, pairwise(np.cumsum([0, *shares.values()]).tolist()), strict=True):
        front, back = ((outer + 1) // 2, (inner + 1) // 2), (length - inner // 2, length - outer // 2)
        pieces += [(document, start, stop, rank) for start, stop in (front, back) if start < stop]
    return pieces


class _Ranks:
    """What each rank has been given so far."""

    def __init__(self, nodes: Sequence[int], cap: int) -> None:
        self._nodes = np.unique(nodes, return_inverse=True)[1]
        self.node_size = int(np.bincount(self._nodes).max())
        self.times, self._room = [0] * len(nodes), [cap] * len(nodes)
        self.subgroups = np.arange(len(nodes))
        self._sort()

    def idlest_with_room(self, length: int) -> int | None:
        while self._full and -self._full[0][0] >= length:
            rank = heapq.heappop(self._full)[1]
            heapq.heappush(self._by_time, (self.times[rank], rank))
        while self._by_time and self._room[self._by_time[0][1]] < length:
            rank = heapq.heappop(self._by_time)[1]
            heapq.heappush(self._full, (-self._room[rank], rank))
        return self._by_time[0][1] if self._by_time else None

    def add_to_idlest(self, length: int, time: int) -> None:
        rank = self._by_time[0][1]
        self.times[rank] += time
        self._room[rank] -= length
        heapq.heapreplace(self._by_time, (self.times[rank], rank))

    def split(self, length: int, time: int, limit: int, cost: Cost) -> dict[int, int] | None:
        """Give out a document's tokens, if some ranks can take them within the limit."""
        times, room = np.array(self.times), np.array(self._room)
        is_alone = np.bincount(self.subgroups, minlength=len(room))[self.subgroups] == 1
        # It is better to be a little late than to join two subgroups, whose ranks would then all wait.
        attempts = (is_alone, limit), (is_alone, int(limit * _RELAXATION**2)), (True, limit)
        for (is_candidate, latest), leaves_node in product(attempts, (False, True)):
            lost = cost.of_splitting(length, leaves_node)
            takes = ((latest - times - lost) * (length / time)).astype(np.int64).clip(0, room) * is_candidate
            if len(chosen := self._fewest(takes, length, leaves_node)) > 1:
                break
        else:
            return None
        edges = takes[chosen].cumsum() * length // takes[chosen].sum()
        shares = dict(zip(chosen.tolist(), np.diff(edges, prepend=0).tolist(), strict=True))
        for rank, share in shares.items():
            self.times[rank] += lost + time * share // length
            self._room[rank] -= share
        joined = np.isin(self.subgroups, self.subgroups[chosen])
        self.subgroups[joined] = joined.argmax()
        self._sort()
        return shares

    def swap_until_even(self, holders: np.ndarray, lengths: np.ndarray, times: np.ndarray) -> None:
        """Let the busiest rank trade a whole document for a shorter one, for as long as that helps."""
        whole, totals, room = np.flatnonzero(holders >= 0), np.array(self.times), np.array(self._room)
        held = np.split(
            whole[holders[whole].argsort(kind="stable")],
            np.bincount(holders[whole], minlength=len(room)).cumsum(),
        )
        for _ in range(_SWAPS * len(room)):
            busiest, idlest = totals.argmax(), np.argsort(totals, kind="stable")[:_PARTNERS]
            given, taken = (
                held[busiest][:_CANDIDATES, None],
                np.concatenate([held[rank][:_CANDIDATES] for rank in idlest]),
            )
            saved, partners = times[given] - times[taken], holders[taken]
            gains = np.minimum(saved, totals[busiest] - totals[partners] - saved)
            gains *= lengths[given] - lengths[taken] <= room[partners]
            if not gains.size or gains.max() < _LEAST_GAIN * totals[busiest]:
                break
            row, column = np.unravel_index(gains.argmax(), gains.shape)
            a, b, partner = given[row, 0], taken[column], partners[column]
            for rank, old, new in ((busiest, a, b), (partner, b, a)):
                held[rank][held[rank] == old], holders[new] = new, rank
                totals[rank] += times[new] - times[old]
                room[rank] -= lengths[new] - lengths[old]
        self.times = totals.tolist()

    def _fewest(self, takes: np.ndarray, length: int, leaves_node: bool) -> np.ndarray:
        """The fewest ranks, on the fewest nodes, that take so many tokens together. There may be none."""
        by_node = np.bincount(self._nodes, takes).astype(np.int64)
        if not leaves_node:  # The fullest node that will do, which leaves the others for longer documents.
            node = np.where(by_node >= length, by_node, by_node.max() + 1).argmin()
            takes = takes * (self._nodes == node)
        order = np.lexsort([self._nodes, -by_node[self._nodes], -takes])
        count = int(takes[order].cumsum().searchsorted(length)) + 1
        return np.sort(order[: count if count <= len(order) else 0])

    def _sort(self) -> None:
        self._by_time = sorted(zip(self.times, range(len(self.times)), strict=True))
        self._full: list[tuple[int, int]] = []  # Those without room for the last document, roomiest first.
