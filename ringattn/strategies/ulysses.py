"""DeepSpeed-Ulysses (Jacobs et al., 2023).

An all-to-all gives each rank some heads of all the tokens. It attends to them as one device would,
and a second all-to-all returns the output. Here the heads need not divide over the ranks, and they
go in chunks, so that one chunk travels while another is computed.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ringattn.plan.heads import HeadChunk, ulysses_chunks
from ringattn.plan.ranges import Range, chunks, length
from ringattn.plan.steps import Piece
from ringattn.runtime.schedule import Buffer, Merge, Operands, Part, Zero
from ringattn.strategies.builder import Builder, pipeline
from ringattn.strategies.head_exchange import HeadExchange, Move, TokenOrder
from ringattn.strategies.job import Job, Tuning
from ringattn.strategies.ring import Ring
from ringattn.tensors import TokenIndex, accum_dtype

_NO_HEADS = (0, 0)


class _Chunk(NamedTuple):
    """One chunk of heads. With GQA, a key head arrives with its first chunk and returns with its last."""

    local: HeadChunk
    queries: tuple[Range, ...]  # For each rank.
    keys_in: tuple[Range, ...]
    keys_out: tuple[Range, ...]

    @staticmethod
    def of(by_rank: list[HeadChunk], rank: int) -> "_Chunk":
        keys_in = tuple(chunk.keys if chunk.first else _NO_HEADS for chunk in by_rank)
        keys_out = tuple(chunk.keys if chunk.last else _NO_HEADS for chunk in by_rank)
        return _Chunk(by_rank[rank], tuple(chunk.queries for chunk in by_rank), keys_in, keys_out)


def ulysses(job: Job, x: Operands) -> "Ulysses":
    return Ulysses(job, x, job._replace(plan=job.plan.pooled(job.plan.size), rank=0))


class Ulysses:
    """Among the ranks of the mesh's last dimension.

    `inner` is the attention on their pooled tokens. It runs as a ring, which has one rank unless
    the strategy is hybrid.
    """

    def __init__(self, job: Job, x: Operands, inner: Job) -> None:
        plan, ranks = job.plan, job.mesh_shape[-1]
        rank, peers = job.rank % ranks, slice(inner.rank * ranks, (inner.rank + 1) * ranks)
        self.job, self._rank = job, rank
        self._exchange = HeadExchange(len(job.mesh_shape) - 1, rank)
        self._queries = TokenOrder.of_sequence(plan.queries[peers], rank)
        self._keys = (
            self._queries if plan.keys is plan.queries else TokenOrder.of_sequence(plan.keys[peers], rank)
        )
        # A ring around several ranks would fetch a shared key head again for each chunk.
        by_chunk = ulysses_chunks(
            x.q.head_count, x.k.head_count, ranks, job.tuning.head_chunks, share_keys=ranks == plan.size
        )
        self._chunks = [_Chunk.of(by_rank, rank) for by_rank in by_chunk]
        self._mask, mask_rows = (None, None) if x.mask is None else self._mask_move(x, x.mask)
        self._ring = Ring(inner._replace(tuning=Tuning(), saves=False, mask_rows=mask_rows))
        self._saved: list[Operands] = []
        self._saved_mask: Buffer | None = None

    def forward(self, build: Builder, x: Operands) -> None:
        mask = self._saved_mask = self._spread_mask(build)

        def attend(chunk: _Chunk, q: Buffer, k: Buffer, v: Buffer) -> Operands:
            assert x.lse is not None
            out, lse = (build.like(b, heads=q.heads, tokens=q.tokens) for b in (x.out, x.lse))
            heads = Operands(q, k, v, out, lse, mask).narrow(chunk.local)
            self._ring.forward(build, heads)
            return heads

        arriving = pipeline(self._seq_to_head(build, [x.q], [x.k, x.v]), 1)
        attended = pipeline((attend(chunk, *buffers) for chunk, buffers in arriving), build.lag)
        for chunk, heads in zip(self._chunks, attended, strict=True):
            results = [(x.out, heads.out), (x.lse, heads.lse)][: 1 + self.job.returns_lse]
            moves = [Move(shard, chunk.queries, self._queries) for shard, _ in results if shard]
            self._exchange.head_to_seq(build, moves, [result for _, result in results if result])
            if self.job.saves:
                self._saved.append(heads)

    def backward(self, build: Builder, x: Operands, grad: Operands) -> None:
        assert x.lse is not None
        mask = self._saved_mask if self._saved else self._spread_mask(build)
        mask_grad = grad.mask and mask and build.like(grad.mask, heads=mask.heads, tokens=mask.tokens)
        if mask_grad:
            build.add(Zero(mask_grad))
        incoming = [grad.out, grad.lse] if grad.lse else [grad.out]
        if self._saved:
            arriving = self._seq_to_head(build, incoming, [])
        else:
            arriving = self._seq_to_head(build, [*incoming, x.q, x.out, x.lse], [x.k, x.v])

        def attend(i: int, chunk: _Chunk, buffers: list[Buffer]) -> Operands:
            if self._saved:
                heads = self._saved[i]
            else:
                q, out, lse, k, v = buffers[len(incoming) :]
                heads = Operands(q, k, v, out, lse, mask).narrow(chunk.local)
            dq, dk, dv = (
                build.like(g, heads=b.heads, tokens=b.tokens) for g, b in zip(grad[:3], heads, strict=False)
            )
            partial = Operands(dq, dk, dv, buffers[0], buffers[1] if grad.lse else None, mask_grad)
            self._ring.backward(build, heads, partial.narrow(chunk.local))
            return partial

        attended = (attend(i, *arrived) for i, arrived in enumerate(pipeline(arriving, 1)))
        self._return_gradients(build, grad, pipeline(attended, build.lag))
        if mask_grad and grad.mask and self._mask:
            self._exchange.head_to_seq(build, [self._mask._replace(shard=grad.mask, adds=True)], [mask_grad])

    def _seq_to_head(
        self, build: Builder, by_query: list[Buffer], by_key: list[Buffer]
    ) -> Iterator[tuple[_Chunk, list[Buffer]]]:
        """Each chunk, with this rank's heads of the given buffers for all tokens."""
        keys: list[Buffer] = []
        for chunk in self._chunks:
            moves = [Move(buffer, chunk.queries, self._queries) for buffer in by_query]
            if length(chunk.keys_in):
                moves += [Move(buffer, chunk.keys_in, self._keys) for buffer in by_key]
            arrived = self._exchange.seq_to_head(build, moves)
            if length(chunk.keys_in) and chunk.local.first:
                keys = arrived[len(by_query) :]
            yield chunk, [*arrived[: len(by_query)], *keys]

    def _return_gradients(self, build: Builder, grad: Operands, partials: Iterator[Operands]) -> None:
        # With fewer key heads than ranks, several ranks use one, and its owner sums their gradients.
        shared = sum(length(chunk.keys_out) for chunk in self._chunks) > grad.k.head_count
        shards = [build.like(g, dtype=accum_dtype(g.dtype)) if shared else g for g in (grad.k, grad.v)]
        for shard in shards if shared else ():
            build.add(Zero(shard))

        parts: list[Operands] = []
        for chunk, partial in zip(self._chunks, partials, strict=True):
            parts = [partial] if chunk.local.first else [*parts, partial]
            moves, results = [Move(grad.q, chunk.queries, self._queries)], [partial.q]
            if length(chunk.keys_out):
                moves += [Move(shard, chunk.keys_out, self._keys, adds=shared) for shard in shards]
                heads = chunk.keys_out[self._rank]
                results += [
                    _sum(build, [p.k for p in parts], heads),
                    _sum(build, [p.v for p in parts], heads),
                ]
            self._exchange.head_to_seq(build, moves, results)

        for shard, into in zip(shards, (grad.k, grad.v), strict=True) if shared else ():
            build.defer(Merge(into, (Part(shard, TokenIndex.all(shard.tokens)),)))
        if self._rank:  # Every rank has received the replicated tokens' gradients, and the first keeps them.
            plan, rank = self.job.plan, self.job.rank
            for into, pieces in ((grad.q, plan.queries), (grad.k, plan.keys), (grad.v, plan.keys)):
                if (replicated := _replicated(pieces[rank])).count:
                    build.add(Zero(into, replicated))

    def _spread_mask(self, build: Builder) -> Buffer | None:
        return self._mask and self._exchange.seq_to_head(build, [self._mask])[0]

    def _mask_move(self, x: Operands, mask: Buffer) -> tuple[Move, np.ndarray]:
        """How attn_mask travels, and each query's row of what arrives. Its rows stay in arrival order."""
        heads_by_rank = chunks(*x.q.heads, len(self._queries.counts))
        if mask.head_count == 1:
            heads_by_rank = [(0, int(first < last)) for first, last in heads_by_rank]
        samples = self.job.plan.mask.samples
        queries = [count // samples for count in self._queries.counts]
        rows = [1 if self.job.one_mask_row else count for count in queries]
        row_of_arrived = np.concatenate(
            [
                first + np.tile(np.arange(n) % max(own, 1), samples)
                for first, own, n in zip(np.cumsum([0, *rows]), rows, queries, strict=False)
            ]
        )
        move = Move(mask, tuple(heads_by_rank), TokenOrder.of_arrival(rows))
        return move, row_of_arrived[self._queries.inward.positions]


def _sum(build: Builder, parts: list[Buffer], heads: Range) -> Buffer:
    """The total of these heads' gradients over the chunks that shared them."""
    if len(parts) == 1 or heads == _NO_HEADS:
        return parts[-1].narrow(heads)
    total = build.like(parts[0])
    build.add(Merge(total, tuple(Part(part, TokenIndex.all(part.tokens)) for part in parts)))
    return total


def _replicated(pieces: list[Piece]) -> TokenIndex:
    return TokenIndex(piece.span for piece in pieces if piece.replicated)
