"""The all-to-alls of Ulysses: from all heads of some tokens to some heads of all tokens, and back.

A *shard* is one of the call's own tensors, with all heads of this rank's tokens.
"""

from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property, partial
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from ringattn.plan.heads import ulysses_chunks
from ringattn.plan.ranges import Range, chunks, expand, length
from ringattn.plan.sequence import Sequence
from ringattn.plan.steps import Piece, Placement
from ringattn.plan.traffic import Counts
from ringattn.runtime.schedule import Buffer, Merge, Operands, Pack, Part, Unpack, Zero
from ringattn.strategies.builder import Builder
from ringattn.strategies.job import Job
from ringattn.tensors import TokenIndex, accum_dtype

_NO_HEADS = (0, 0)
_ACTIVATIONS = ("q", "k", "v", "out")  # What may travel in eight bits.


class _Order(NamedTuple):
    """How the tokens that arrive from the ranks, end to end, relate to the order of computation."""

    counts: list[int]  # Each rank's tokens.
    inward: TokenIndex  # Picks the arrived tokens in the order to compute in.
    outward: TokenIndex  # Picks, from that order, what goes back to each rank.

    def rearranged(self, pieces: list[Piece]) -> "_Order":
        """The order of these pieces, in place of the sequence's own."""
        if len(pieces) < 2:
            return self
        index = TokenIndex((piece.start, piece.stop) for piece in pieces)
        return _Order(self.counts, _InTurn(self.inward, index), _InTurn(index.inverse(), self.outward))


class _Route(NamedTuple):
    """How one tensor travels. With GQA, a key head arrives with its first chunk and leaves with its last."""

    order: _Order
    arrivals: list[tuple[Range, ...]]  # For each chunk, the heads that each rank gets.
    departures: list[tuple[Range, ...]]
    rows: np.ndarray | None = None  # For attn_mask, each query's row of what arrives.


class HeadExchange:
    """Among all ranks, or those of a mesh's row. `chunks` are the heads that this rank computes."""

    def __init__(self, job: Job, ranks: int) -> None:
        plan, heads, self._row_length = job.plan, job.heads, job.links.shape[-1]
        self.rank, self._axis = job.rank % ranks, len(job.links.shape) - 1
        self._scale_group = heads.scale_group if ranks > 1 else 0
        # Under hybrid, chunks don't share a key head: the ring would fetch it again for each.
        table = ulysses_chunks(
            heads.heads, heads.key_heads, ranks, job.tuning.head_chunks, ranks == plan.size
        )
        self.chunks = [by_rank[self.rank] for by_rank in table]
        peers = slice(job.rank - self.rank, job.rank - self.rank + ranks)
        mask = plan.mask
        queries = keys = _sequence_order(mask.queries, plan.placements[0][peers], mask.samples, self.rank)
        if not plan.sides_match:
            keys = _sequence_order(mask.keys, plan.placements[1][peers], mask.samples, self.rank)
        if ranks == plan.size:
            whole = plan.pooled(ranks)
            queries = queries.rearranged(whole.queries[0])
            keys = queries if plan.sides_match else keys.rearranged(whole.keys[0])
        query_heads = [tuple(chunk.queries for chunk in by_rank) for by_rank in table]
        arrivals = [tuple(chunk.keys if chunk.first else _NO_HEADS for chunk in by_rank) for by_rank in table]
        departures = [
            tuple(chunk.keys if chunk.last else _NO_HEADS for chunk in by_rank) for by_rank in table
        ]
        self._routes = dict.fromkeys(("q", "out", "lse"), _Route(queries, query_heads, query_heads))
        self._routes |= dict.fromkeys(("k", "v"), _Route(keys, arrivals, departures))
        if job.mask:
            self._routes["mask"] = _mask_route(job, job.mask, queries, len(table))
        self.by_head: dict[tuple[str, int], Buffer] = {}  # For a shard and a chunk, its heads of all tokens.
        self._totals: dict[str, Buffer] = {}

    def seq_to_head(self, build: Builder, chunk: int, shards: Iterable[Buffer | None]) -> None:
        """Start sending each rank its heads of the shards, unless the forward pass has saved them."""
        moves = []
        for shard in shards:
            if shard and (shard.name, chunk) not in self.by_head:
                route = self._route(shard)
                arriving = self._new(build, shard, route.arrivals[chunk][self.rank])
                is_new = arriving.head_count or not chunk
                self.by_head[shard.name, chunk] = arriving if is_new else self.by_head[shard.name, chunk - 1]
                moves.append((route.order, shard, arriving, route.arrivals[chunk]))
        for order, sources, targets, heads, send in self._messages(build, moves, True):
            received = send(Pack(build.name("to_heads"), sources, TokenIndex.all(sources[0].tokens), heads))
            build.defer(Unpack(received, targets, order.inward))

    def operands(self, build: Builder, chunk: int, shards: Operands) -> Operands:
        """The chunk's heads of all tokens. Those that have not arrived are new, for attention to write."""
        heads = self.chunks[chunk]
        for name, shard in shards._asdict().items():
            if shard and (shard.name, chunk) not in self.by_head:
                if name != "mask":
                    new = self._new(build, shard, heads.keys if name in ("k", "v") else heads.queries)
                elif chunk:  # All chunks add to one gradient of attn_mask.
                    new = self.by_head[shard.name, 0]
                else:
                    build.add(Zero(new := self._new(build, shard, self._route(shard).arrivals[0][self.rank])))
                self.by_head[shard.name, chunk] = new
        buffers: list[Any] = [shard and self.by_head[shard.name, chunk] for shard in shards]
        return Operands(*buffers).narrow(heads)

    def head_to_seq(self, build: Builder, chunk: int, shards: Iterable[Buffer | None]) -> None:
        """Start returning the chunk's results to their tokens' ranks, where they fill the shards."""
        moves = []
        for shard in filter(None, shards):
            route = self._route(shard)
            # With fewer key heads than ranks, several ranks use one, and its owner sums their gradients.
            if not chunk and sum(map(length, route.departures)) > shard.head_count:
                self._totals[shard.name] = build.like(shard, dtype=accum_dtype(shard.dtype))
                build.add(Zero(self._totals[shard.name]))
            leaving = self._sum_over_chunks(build, shard, chunk, route.departures[chunk][self.rank])
            moves.append((route.order, self._totals.get(shard.name, shard), leaving, route.departures[chunk]))
        for order, targets, sources, heads, send in self._messages(build, moves, False):
            received = send(Pack(build.name("to_tokens"), sources, order.outward))
            adds_to = tuple(target.name for target in targets if target in self._totals.values())
            build.defer(Unpack(received, targets, None, heads, adds_to))
        for shard in filter(None, shards):
            if chunk == len(self.chunks) - 1 and shard.name in self._totals:
                build.defer(Merge(shard, (Part(self._totals[shard.name], TokenIndex.all(shard.tokens)),)))

    def _route(self, shard: Buffer) -> _Route:
        return self._routes[shard.kind.removeprefix("d")]  # A gradient travels as its tensor does.

    def _new(self, build: Builder, shard: Buffer, heads: Range) -> Buffer:
        route = self._route(shard)
        return build.like(shard, heads=heads, tokens=route.order.inward.count, rows=route.rows)

    def _sum_over_chunks(self, build: Builder, shard: Buffer, chunk: int, heads: Range) -> Buffer:
        results = {(result := self.by_head[shard.name, i]).name: result for i in range(chunk + 1)}
        parts = [Part(r, TokenIndex.all(r.tokens)) for r in results.values() if r.heads == heads != _NO_HEADS]
        if len(parts) < 2:
            return self.by_head[shard.name, chunk].narrow(heads)
        build.add(Merge(total := build.like(parts[0].buffer), tuple(parts)))
        return total

    def _messages(
        self, build: Builder, moves: list[tuple[_Order, Buffer, Buffer, tuple[Range, ...]]], to_heads: bool
    ) -> Iterable[Any]:
        """Group the tensors that can share a message, each with a function that starts its transfer."""
        groups = defaultdict(list)
        for order, shard, by_head, heads in moves:
            if length(heads):
                # An LSE travels apart even in float32, or the heads beside it would lose their alignment.
                kind = id(order), by_head.dtype, shard.size is None
                scale_group = self._scale_group * (shard.kind in _ACTIVATIONS)
                groups[kind, scale_group].append((order, shard, by_head, heads))
        for (_, scale_group), group in groups.items():
            (order, *_), shards, by_heads, heads = zip(*group, strict=True)
            sizes = [shard.size or 1 for shard in shards]
            widths = [sum(map(_width, own, sizes)) for own in zip(*heads, strict=True)]
            # Counts are of one sample's elements.
            sends, receives, relayed = self._counts(
                *((order.counts, widths) if to_heads else (widths, order.counts))
            )
            send = partial(
                build.exchange,
                send_counts=sends,
                receive_counts=receives,
                row_size=shards[0].batch,
                axis=self._axis,
                relayed=relayed,
                scale_group=scale_group,
            )
            yield order, shards, by_heads, heads, send

    def _counts(self, source: list[int], target: list[int]) -> tuple[Counts, Counts, list[list[int]] | None]:
        """What this rank sends, receives and relays, if rank i sends `source[i] * target[j]` to rank j."""
        rank, step, relayed = self.rank, self._row_length, None
        if len(source) > step:
            row = source[rank - rank % step :][:step]
            relayed = [[a * b for b in target[rank % step :: step]] for a in row]
        sends, receives = [source[rank] * b for b in target], [a * target[rank] for a in source]
        return Counts.of(sends), Counts.of(receives), relayed


def _width(heads: Range, size: int) -> int:
    return (heads[1] - heads[0]) * size


class _EverySample(TokenIndex):
    """Groups of the first sample's ranges, each repeated for every sample. It is written out only if used.

    A range is (start, stop, stride), and lies `stride` tokens further on in each later sample.
    """

    def __init__(self, groups: list[list[tuple[int, int, int]]], samples: int) -> None:
        self._groups, self._samples = [np.array(group) for group in groups if group], samples
        starts, stops, strides = np.concatenate(self._groups).T
        self.count = samples * int((stops - starts).sum())
        self.start, self.stop = int(starts.min()), int((stops + (samples - 1) * strides).max())
        self.reverse = self.is_slice = False
        self._uploaded = {}

    @cached_property
    def positions(self) -> np.ndarray:
        samples = np.arange(self._samples)[:, None]
        return np.concatenate(
            [(expand(g[:, :2]) + samples * g[:, 2].repeat(g[:, 1] - g[:, 0])).ravel() for g in self._groups]
        )


class _InTurn(TokenIndex):
    """What the second index picks from the first one's tokens. It is written out only if used."""

    def __init__(self, first: TokenIndex, second: TokenIndex) -> None:
        super().__init__(())
        self._first, self._second, self.count, self.is_slice = first, second, second.count, False

    @cached_property
    def positions(self) -> np.ndarray:
        return self._first.positions[self._second.positions]


def _sequence_order(sequence: Sequence, placement: Placement, samples: int, rank: int) -> _Order:
    """The sequence's own order, with this rank's copy of the replicated tokens."""
    held = [sequence.with_replicated(ranges) for ranges in placement]
    counts = [length(ranges) for ranges in held]
    arrived, base = [], 0  # Each range's first token, and where it arrives as (start, stop, stride).
    for peer, (ranges, count) in enumerate(zip(held, counts, strict=True)):
        offset = base
        for i, (start, stop) in enumerate(ranges):
            if start < stop and (peer == rank or 0 < i < len(ranges) - 1):
                arrived.append((start, (offset, offset + stop - start, count)))
            offset += stop - start
        base += samples * count
    arrived.sort()
    inward = [place for _, place in arrived]
    *offsets, tokens = 0, *accumulate(stop - start for start, stop, _ in inward)
    computed = {start: offset for (start, _), offset in zip(arrived, offsets, strict=True)}
    outward = [[(computed[a], computed[a] + b - a, tokens) for a, b in ranges if a < b] for ranges in held]

    def index(groups: list[list[tuple[int, int, int]]]) -> TokenIndex:
        if samples > 1 and tokens:
            return _EverySample(groups, samples)
        return TokenIndex(place[:2] for group in groups for place in group)

    return _Order([samples * count for count in counts], index([inward]), index(outward))


def _mask_route(job: Job, mask: Buffer, queries: _Order, chunk_count: int) -> _Route:
    """attn_mask arrives with the first chunk, and its rows stay in the order of their arrival."""
    heads = tuple(chunks(0, job.heads.heads, len(queries.counts)))
    if mask.head_count == 1:
        heads = tuple((0, int(first < last)) for first, last in heads)
    samples, rows = job.plan.mask.samples, []
    counts: list[int] = []
    total = 0
    for tokens in queries.counts:
        own = np.arange(tokens // samples) * (not job.one_mask_row)
        rows.append(total + np.tile(own, samples))
        counts.append(1 if job.one_mask_row else len(own))
        total += counts[-1]
    order = _Order(counts, TokenIndex.all(total), TokenIndex.all(total))
    later = [(_NO_HEADS,) * len(heads)] * (chunk_count - 1)
    return _Route(order, [heads, *later], [*later, heads], np.concatenate(rows)[queries.inward.positions])
