"""A mask intersected with a placement: each rank's blocks, and the keys it must fetch for them."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ringattn.plan.blocks import Block, join
from ringattn.plan.ranges import Range, coalesce, intersect, length, union
from ringattn.plan.sequence import Sequence, Visibility
from ringattn.plan.traffic import Counts, Traffic

Placement = list[list[Range]]  # Each rank's sharded tokens, in its local order.
_NO_PEERS = Counts(0, {})


class Piece(NamedTuple):
    """Consecutive tokens of the sequence, and where they lie in a rank's tensor."""

    start: int
    stop: int
    offset: int
    replicated: bool = False

    @property
    def span(self) -> Range:
        return self.positions(self.start, self.stop)

    def positions(self, start: int, stop: int) -> Range:
        return self.offset + start - self.start, self.offset + stop - self.start


@dataclass(eq=False)
class Step:
    """One exchange of keys, and the blocks that the fetched keys serve. The local step fetches none."""

    mask: Visibility
    full_blocks: list[Block]  # In positions of the rank's queries and of the step's keys.
    partial_blocks: list[Block]  # Those in which a block mask's `mask_mod` decides.
    queries: list[Range]  # The tokens of the sequence at those positions.
    keys: list[Range]
    send: list[Range] = field(default_factory=list)  # Positions of the rank's own keys, peer after peer.
    send_counts: Counts = field(default_factory=lambda: _NO_PEERS)
    receive_counts: Counts = field(default_factory=lambda: _NO_PEERS)
    reorder: list[Range] | None = None  # The received keys in the blocks' order, if that differs.
    is_sparse: bool = False  # Whether any two ranks of the ring exchange nothing in this step.

    @cached_property
    def blocks(self) -> list[Block]:
        return self.full_blocks + self.partial_blocks

    @cached_property
    def dense_blocks(self) -> list[Block]:
        """The full blocks that span a whole sequence, as the causal part of `masks.causal` does."""
        whole = self.mask.queries.length, self.mask.keys.length
        return [b for b in self.full_blocks if (b.queries, b.keys) == whole and not b.cut_left]

    @cached_property
    def pairs(self) -> int:
        return sum(block.pairs for block in self.blocks)

    @cached_property
    def longest_block(self) -> int:
        """The most queries of one block that see the same key."""
        return max((min(b.queries, b.high - b.low + 1) for b in self.blocks), default=0)


class BlockPlan:
    """Every rank derives the same plan, so each send meets its receive."""

    def __init__(self, mask: Visibility, queries: Placement, keys: Placement) -> None:
        self.mask = mask
        self.size = len(queries)
        self.placements = queries, keys
        self._pooled: dict[int, BlockPlan] = {}
        self._steps: dict[tuple[int, int], list[Step]] = {}
        self.sides_match = keys is queries and mask.keys is mask.queries
        # Each rank's tokens in one sample, with the replicated ones.
        self.query_counts = _counts(mask.queries, queries)
        self.key_counts = self.query_counts if self.sides_match else _counts(mask.keys, keys)

    @cached_property
    def queries(self) -> list[list[Piece]]:
        """Each rank's ranges, once for each sample. Ulysses does without them, as they may be very many."""
        return [_pieces(self.mask.queries, ranges, self.mask.samples) for ranges in self.placements[0]]

    @cached_property
    def keys(self) -> list[list[Piece]]:
        if self.sides_match:
            return self.queries
        return [_pieces(self.mask.keys, ranges, self.mask.samples) for ranges in self.placements[1]]

    def is_fragmented(self, affordable: int) -> bool:
        """Whether ring and allgather would plan more than is affordable, and far more than the input.

        They look at every sample's copy of each range, and at each pair of ranges within a document.
        Both explode when many samples share a placement that is cut at the documents of each.
        """
        samples, documents = self.mask.samples, self.mask.document_count
        queries, keys = (sum(map(len, placement)) for placement in self.placements)
        given = max(queries, keys) + documents + self.size * samples
        pieces = samples * max(queries, keys)
        pairs = samples**2 * queries * keys // (self.size * documents)
        return self.size > 1 and (
            pieces > max(affordable // 4, 3 * given) or pairs > max(affordable, 16 * given)
        )

    @cached_property
    def _seen(self) -> list[list[Block]]:
        """For each rank, the part of the mask that its sharded queries see."""
        return [
            [b for p in pieces if not p.replicated for b in self.mask.seen_by(p.start, p.stop)]
            for pieces in self.queries
        ]

    @cached_property
    def _needs(self) -> list[list[Range]]:
        return [union((block.k_start, block.k_stop) for block in blocks) for blocks in self._seen]

    @cached_property
    def pairs(self) -> list[int]:
        """Visible pairs in each rank's sharded queries."""
        return [sum(block.pairs for block in blocks) for blocks in self._seen]

    @cached_property
    def total_pairs(self) -> int:
        """The sum of `pairs`, from the mask alone."""
        mask, (start, stop) = self.mask, self.mask.queries.sharded
        if not any(mask.queries.replicated):
            return sum(block.pairs for block in mask.blocks)
        bases = (block.q_start - block.q_start % mask.queries.length for block in mask.blocks)
        clipped = (b.clip(base + start, base + stop) for b, base in zip(mask.blocks, bases, strict=True))
        return sum(block.pairs for block in clipped if block)

    @cached_property
    def transfers(self) -> Traffic:
        return Traffic(self._needs, [[p[:2] for p in pieces if not p.replicated] for pieces in self.keys])

    @cached_property
    def traffic(self) -> np.ndarray:
        """`[reader, owner]`: how many keys travel. A call never builds it, since it is ranks squared."""
        return self.transfers.rows(range(self.size))

    @cached_property
    def fetches_a_halo(self) -> bool:
        """Whether no rank fetches more than half a shard: little enough to keep for backward."""
        return 2 * self.size * self.transfers.most_fetched <= self.mask.samples * self.mask.keys.length

    @property
    def sent(self) -> np.ndarray:
        """Keys that each rank sends: its own, again for backward, and the gradients of those it fetched."""
        return (1 if self.fetches_a_halo else 2) * self.transfers.served + self.transfers.fetched

    @property
    def distances(self) -> list[int]:
        """The ring steps in which any rank fetches anything."""
        return self.transfers.distances

    def pooled(self, ranks: int) -> "BlockPlan":
        """The plan once every `ranks` successive ranks have pooled their tokens, as Ulysses has them do."""
        if ranks not in self._pooled:
            self._pooled[ranks] = self._pool(ranks)
        return self._pooled[ranks]

    def _pool(self, ranks: int) -> "BlockPlan":
        if ranks == self.size:
            return _WholePlan(self.mask)
        queries, keys = (
            [union(r for own in placement[i : i + ranks] for r in own) for i in range(0, self.size, ranks)]
            for placement in self.placements
        )
        return BlockPlan(self.mask, queries, keys)

    def local_step(self, rank: int) -> Step:
        if (rank, 0) not in self._steps:
            # Replicated queries meet replicated keys on every rank; only the first counts them.
            queries, keys = self.queries[rank], self.keys[rank]
            is_whole = self.size == 1 and all(piece.start == piece.offset for piece in (*queries, *keys))
            blocks = self.mask.full_blocks, self.mask.partial_blocks
            if not is_whole:
                blocks = self._blocks(queries, keys, replicated_pairs=rank == 0)
            step = Step(self.mask, *blocks, _ranges(queries), _ranges(keys))
            self._steps[rank, 0] = [step]
        return self._steps[rank, 0][0]

    def remote_steps(self, rank: int, ranks_per_step: int) -> list[Step]:
        """As many on every rank. Distances over which no rank fetches anything get no step."""
        if (rank, ranks_per_step) not in self._steps:
            self._steps[rank, ranks_per_step] = [
                self._remote_step(rank, self.distances[i : i + ranks_per_step])
                for i in range(0, len(self.distances), ranks_per_step)
            ]
        return self._steps[rank, ranks_per_step]

    def _remote_step(self, rank: int, distances: list[int]) -> Step:
        send: list[Range] = []
        keys: list[Range] = []
        send_counts, receive_counts = {}, {}
        for reader in sorted((rank + distance) % self.size for distance in distances):
            positions = [piece.positions(*tokens) for piece, tokens in self._transfer(rank, reader)]
            send += positions
            send_counts[reader] = length(positions)
        for owner in sorted((rank - distance) % self.size for distance in distances):
            fetched = [tokens for _, tokens in self._transfer(owner, rank)]
            keys += fetched
            receive_counts[owner] = length(fetched)

        queries = [piece for piece in self.queries[rank] if not piece.replicated]
        blocks, reorder = self._blocks(queries, _laid_out(keys)), None
        if (count := sum(map(len, blocks))) > 2 and keys != sorted(keys):
            # A document's keys arrive scattered over its owners. One copy may save many kernel calls.
            fewer = self._blocks(queries, _laid_out(sorted(keys)))
            if sum(map(len, fewer)) < count:
                reorder = coalesce(piece.span for piece in sorted(_laid_out(keys)))
                blocks, keys = fewer, sorted(keys)
        is_sparse = len(distances) < self.size - 1 or not self.transfers.is_dense
        sends, receives = Counts(self.size, send_counts), Counts(self.size, receive_counts)
        own = _ranges(self.queries[rank])
        return Step(self.mask, *blocks, own, keys, coalesce(send), sends, receives, reorder, is_sparse)

    def _transfer(self, owner: int, reader: int) -> list[tuple[Piece, Range]]:
        if self.transfers.is_known_empty(reader, owner):
            return []
        return [
            (piece, tokens)
            for piece in self.keys[owner]
            if not piece.replicated
            for tokens in intersect(piece.start, piece.stop, self._needs[reader])
        ]

    def _blocks(
        self, queries: list[Piece], keys: list[Piece], replicated_pairs: bool = True
    ) -> tuple[list[Block], list[Block]]:
        """The full and the partial blocks between these pieces."""
        keys_of: dict[int, list[Piece]] = defaultdict(list)  # By the number of the mask's block.
        for k in keys:
            for i in self.mask.blocks_of_keys(k.start, k.stop):
                keys_of[i].append(k)
        found: dict[int, list[Block]] = defaultdict(list)
        for q in queries:
            for i in self.mask.blocks_of_queries(q.start, q.stop):
                for k in keys_of.get(i, ()):
                    block = self.mask.blocks[i].clip(q.start, q.stop, k.start, k.stop)
                    if block and (replicated_pairs or not (q.replicated and k.replicated)):
                        found[i].append(block.shift(q.offset - q.start, k.offset - k.start))
        full: list[Block] = []
        partial: list[Block] = []
        for i, blocks in found.items():
            (full if i < len(self.mask.full_blocks) else partial).extend(join(blocks))
        return full, partial


class _WholePlan(BlockPlan):
    """One rank has every token. The padding lies last, so a varlen kernel need not gather the documents."""

    def __init__(self, mask: Visibility) -> None:
        q, k = (replace(side, replicated=(0, 0)) for side in (mask.queries, mask.keys))
        super().__init__(replace(mask, queries=q, keys=k), [[(0, q.length)]], [[(0, k.length)]])
        self.queries = [_laid_out(q.padding_last(mask.samples))]
        self.keys = self.queries if q == k else [_laid_out(k.padding_last(mask.samples))]


def _counts(sequence: Sequence, placement: Placement) -> list[int]:
    return [length(ranges) + sum(sequence.replicated) for ranges in placement]


def _ranges(pieces: list[Piece]) -> list[Range]:
    return [(piece.start, piece.stop) for piece in pieces]


def _laid_out(ranges: Iterable[Range]) -> list[Piece]:
    pieces, offset = [], 0
    for start, stop in coalesce(ranges):
        pieces.append(Piece(start, stop, offset))
        offset += stop - start
    return pieces


def _pieces(sequence: Sequence, ranges: list[Range], samples: int) -> list[Piece]:
    held = sequence.with_replicated(ranges)
    pieces, offset = [], 0
    for sample in range(samples):
        base = sample * sequence.length
        for i, (start, stop) in enumerate(held):
            if start < stop:
                pieces.append(Piece(base + start, base + stop, offset, i in (0, len(held) - 1)))
                offset += stop - start
    return pieces
