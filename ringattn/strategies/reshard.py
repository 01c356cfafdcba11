"""Ring, allgather or hybrid for a fragmented placement.

They need a block for each pair of a document's ranges. So the tokens first travel to zigzag shards,
where a document has few ranges, and the results travel back.
"""

from collections.abc import Callable

import numpy as np

from ringattn.plan.ranges import expand
from ringattn.plan.sequence import Sequence
from ringattn.plan.steps import BlockPlan, Placement
from ringattn.plan.traffic import Counts
from ringattn.runtime.schedule import Buffer, Operands, Pack, Unpack
from ringattn.sharders.placements import split_ring_shards, zigzag
from ringattn.strategies.builder import Builder
from ringattn.strategies.job import Job, Links, Strategy
from ringattn.tensors import TokenIndex

# Pairs of ranges, beyond which a placement counts as fragmented.
AFFORDABLE = 1 << 12


def is_fragmented(plan: BlockPlan, links: Links) -> bool:
    plan = plan.pooled(links.shape[1]) if len(links.shape) == 2 else plan  # As hybrid's ring sees it.
    return plan.is_fragmented(AFFORDABLE)


def reshards(strategy: str, job: Job) -> bool:
    """Ulysses sorts the tokens by itself. attn_mask's rows would have to travel too, and are large."""
    return strategy != "ulysses" and job.mask is None and is_fragmented(job.plan, job.links)


def on_zigzag_shards(plan: BlockPlan, links: Links) -> BlockPlan:
    ulysses = links.shape[1] if len(links.shape) == 2 else 1
    sides = plan.mask.queries, plan.mask.keys
    queries, keys = (split_ring_shards(zigzag(side, plan.size // ulysses), ulysses) for side in sides)
    return BlockPlan(plan.mask, queries, queries if plan.sides_match else keys)


class Resharded:
    def __init__(self, job: Job, strategy: Callable[[Job], Strategy]) -> None:
        plan = on_zigzag_shards(job.plan, job.links)
        self._attention = strategy(job._replace(plan=plan, saves=False, returns_lse=True))
        sides = [*zip((plan.mask.queries, plan.mask.keys), job.plan.placements, plan.placements, strict=True)]
        self._there = [_Move(job, sequence, given, tidy) for sequence, given, tidy in sides]
        self._back = [_Move(job, sequence, tidy, given) for sequence, given, tidy in sides]

    def forward(self, build: Builder, x: Operands) -> list[Buffer | None]:
        moved = self._on_zigzag(build, x, send=("q", "k", "v"))
        self._attention.forward(build, moved)
        _move(build, self._back, moved, x, ("out", "lse"))
        return [*x]

    def backward(self, build: Builder, x: Operands, grad: Operands) -> None:
        moved = self._on_zigzag(build, x, send=("q", "k", "v", "out", "lse"))
        moved_grad = self._on_zigzag(build, grad, send=("out", "lse"))
        self._attention.backward(build, moved, moved_grad)
        _move(build, self._back, moved_grad, grad, ("q", "k", "v"))

    def _on_zigzag(self, build: Builder, shards: Operands, send: tuple[str, ...]) -> Operands:
        """Those that are not sent are new, for attention to write."""
        buffers = {
            name: shard and build.like(shard, tokens=self._there[name in ("k", "v")].arriving.count)
            for name, shard in shards._asdict().items()
        }
        _move(build, self._there, shards, moved := Operands(**buffers), send)
        return moved


class _Move:
    """An all-to-all from one placement to another. A message has its tokens by peer, sample and index."""

    def __init__(self, job: Job, sequence: Sequence, source: Placement, target: Placement) -> None:
        rank, samples, row_length = job.rank, job.plan.mask.samples, job.links.shape[-1]
        senders, receivers = (_holders(sequence, placement, rank) for placement in (source, target))

        def by_peer(placement: Placement, peers: np.ndarray) -> tuple[np.ndarray, Counts]:
            tokens = expand(sequence.with_replicated(placement[rank]))
            sample, token = np.broadcast_arrays(np.arange(samples)[:, None], tokens)
            counts = samples * np.bincount(peers[tokens], minlength=len(placement))
            return np.lexsort([key.ravel() for key in (token, sample, peers[token])]), Counts.of(
                counts.tolist()
            )

        (leaving, self._sends), (arriving, self._receives) = (
            by_peer(source, receivers),
            by_peer(target, senders),
        )
        self.leaving, self.arriving = TokenIndex.of(leaving), TokenIndex.of(arriving.argsort())
        self._axis, self._relayed = len(job.links.shape) - 1, None
        if row_length < len(source):
            passes = (senders // row_length == rank // row_length) & (
                receivers % row_length == rank % row_length
            )
            counts = np.zeros(job.links.shape[::-1], dtype=np.int64)
            np.add.at(counts, (senders[passes] % row_length, receivers[passes] // row_length), samples)
            self._relayed = counts.tolist()

    def __call__(self, build: Builder, source: Buffer, target: Buffer) -> None:
        pack = Pack(build.name("shards"), (source,), self.leaving)
        row_size = source.batch * source.head_count * (source.size or 1)
        received = build.exchange(pack, self._sends, self._receives, row_size, self._axis, self._relayed)
        build.defer(Unpack(received, (target,), self.arriving))


def _move(
    build: Builder, moves: list[_Move], sources: Operands, targets: Operands, names: tuple[str, ...]
) -> None:
    """`moves` are for the queries' side and for the keys'."""
    for name in names:
        if source := getattr(sources, name):
            moves[name in ("k", "v")](build, source, getattr(targets, name))


def _holders(sequence: Sequence, placement: Placement, rank: int) -> np.ndarray:
    """Each token's rank. Replicated tokens stay on this one."""
    holders = np.full(sequence.length, rank)
    for holder, ranges in enumerate(placement):
        holders[expand(ranges)] = holder
    return holders
