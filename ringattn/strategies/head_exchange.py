"""The all-to-alls of Ulysses: from all heads of some tokens to some heads of all tokens, and back."""

from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

from ringattn.plan.ranges import Range, length
from ringattn.plan.steps import Piece
from ringattn.runtime.schedule import Buffer, Pack, Unpack
from ringattn.strategies.builder import Builder
from ringattn.tensors import TokenIndex


class TokenOrder(NamedTuple):
    """How the tokens that arrive from the ranks, end to end, relate to the order of computation."""

    counts: list[int]  # Each rank's tokens.
    inward: TokenIndex  # Picks the arrived tokens in the order to compute in.
    outward: TokenIndex  # Picks, from that order, what goes back to each rank.

    @staticmethod
    def of_sequence(pieces_by_rank: list[list[Piece]], rank: int) -> "TokenOrder":
        """The sequence's own order, with this rank's copy of the replicated tokens."""
        counts = [length(piece.span for piece in pieces) for pieces in pieces_by_rank]
        arrived = sorted(
            (piece.start, base + piece.offset, piece.stop - piece.start)
            for peer, (base, pieces) in enumerate(zip([0, *accumulate(counts)], pieces_by_rank, strict=False))
            for piece in pieces
            if peer == rank or not piece.replicated
        )
        stops = accumulate(size for _, _, size in arrived)
        computed = {token: (stop - size, stop) for (token, _, size), stop in zip(arrived, stops, strict=True)}
        inward = TokenIndex((start, start + size) for _, start, size in arrived)
        return TokenOrder(
            counts, inward, TokenIndex(computed[p.start] for own in pieces_by_rank for p in own)
        )

    @staticmethod
    def of_arrival(counts: list[int]) -> "TokenOrder":
        return TokenOrder(counts, TokenIndex.all(sum(counts)), TokenIndex.all(sum(counts)))


class Move(NamedTuple):
    """One tensor's part in an all-to-all."""

    shard: Buffer  # All heads of this rank's tokens.
    heads_by_rank: tuple[Range, ...]
    order: TokenOrder
    adds: bool = False  # On the way back, whether several ranks return the same head.


class HeadExchange:
    """Tensors with the same tokens and dtype travel as one message."""

    def __init__(self, axis: int, rank: int) -> None:
        self._axis, self._rank = axis, rank

    def seq_to_head(self, build: Builder, moves: list[Move]) -> list[Buffer]:
        """Start sending each rank its heads. Returns, for each move, this rank's heads of all tokens."""
        results = [
            build.like(move.shard, heads=move.heads_by_rank[self._rank], tokens=move.order.inward.count)
            for move in moves
        ]
        for together, targets in _by_message(moves, results):
            shards, heads_by_rank = tuple(m.shard for m in together), tuple(m.heads_by_rank for m in together)
            pack = Pack(build.name("to_heads"), shards, TokenIndex.all(shards[0].tokens), heads_by_rank)
            received = build.exchange(pack, *self._counts(together), shards[0].batch, self._axis)
            build.defer(Unpack(received, targets, together[0].order.inward))
        return results

    def head_to_seq(self, build: Builder, moves: list[Move], results: list[Buffer]) -> None:
        """Start returning each result's tokens to their ranks, where they fill the move's shard."""
        for together, sources in _by_message(moves, results):
            shards, heads_by_rank = tuple(m.shard for m in together), tuple(m.heads_by_rank for m in together)
            pack = Pack(build.name("to_tokens"), sources, together[0].order.outward)
            by_head, by_token = self._counts(together)
            received = build.exchange(pack, by_token, by_head, shards[0].batch, self._axis)
            adds_to = tuple(move.shard.name for move in together if move.adds)
            build.defer(Unpack(received, shards, None, heads_by_rank, adds_to))

    def _counts(self, moves: list[Move]) -> tuple[list[int], list[int]]:
        """Elements of a sample for each rank: our tokens of its heads, and its tokens of our heads."""
        counts = moves[0].order.counts
        widths = [0] * len(counts)
        for move in moves:
            size = move.shard.size or 1
            widths = [
                width + (b - a) * size for width, (a, b) in zip(widths, move.heads_by_rank, strict=True)
            ]
        return [counts[self._rank] * width for width in widths], [n * widths[self._rank] for n in counts]


def _by_message(moves: list[Move], results: list[Buffer]) -> Iterator[tuple[list[Move], tuple[Buffer, ...]]]:
    messages: dict[object, list[int]] = {}
    for i, (move, result) in enumerate(zip(moves, results, strict=True)):
        # An LSE travels apart even in float32, or the heads beside it would lose their alignment.
        messages.setdefault((id(move.order), result.dtype, result.size is None), []).append(i)
    for members in messages.values():
        yield [moves[i] for i in members], tuple(results[i] for i in members)
