"""The transfers of ring and allgather: fetching keys and values, and returning their gradients."""

from functools import cached_property
from typing import NamedTuple

from ringattn.plan.heads import HeadChunk
from ringattn.plan.steps import Step
from ringattn.runtime.schedule import Buffer, Merge, Operands, Pack, Part, Unpack
from ringattn.strategies.builder import Builder
from ringattn.strategies.job import Job
from ringattn.strategies.totals import Gradients
from ringattn.tensors import TokenIndex

# An all-to-all waits for every rank and pays for each empty part. That is cheaper than the CPU time
# of point-to-point transfers only among a few ranks on a fast link.
_SLOW_LINK = 100e9
_FEW_RANKS = 16


class Fetched(NamedTuple):
    """One step's work for one chunk of heads."""

    exchange: "KVExchange"
    chunk: HeadChunk
    x: Operands  # With the fetched keys and values.

    @property
    def step(self) -> Step:
        return self.exchange.step


class KVExchange:
    """The transfers of one step."""

    def __init__(self, job: Job, step: Step) -> None:
        is_slow = job.links.speeds[0] <= _SLOW_LINK or job.plan.size > _FEW_RANKS
        self.step, self._point_to_point = step, step.is_sparse and is_slow
        self._scale_group = job.heads.scale_group
        self._sent, self._received = TokenIndex(step.send), step.receive_counts.total
        self._order = None if step.reorder is None else TokenIndex(step.reorder)

    def fetch(self, build: Builder, x: Operands, chunk: HeadChunk) -> Fetched:
        """Start sending the keys and values that other ranks need, and receiving those that this one does."""
        x, counts = x.narrow(chunk), (self.step.send_counts, self.step.receive_counts)
        pack = Pack(build.name("kv"), (x.k, x.v), self._sent)
        received = build.exchange(
            pack, *counts, _row_size(x), point_to_point=self._point_to_point, scale_group=self._scale_group
        )
        k, v = build.like(x.k, tokens=self._received), build.like(x.v, tokens=self._received)
        build.defer(Unpack(received, (k, v), self._order))
        return Fetched(self, chunk, Operands(x.q, k, v, x.out, x.lse, x.mask))

    def send_back(self, build: Builder, partial: Operands, totals: Gradients) -> None:
        """Return the fetched keys' gradients to their owners, and add those that arrive to the totals."""
        dk, dv = _merged(build, partial.k), _merged(build, partial.v)
        pack = Pack(build.name("dkv"), (dk, dv), self._arrival_order)
        counts = self.step.receive_counts, self.step.send_counts, _row_size(partial)
        received = build.exchange(pack, *counts, point_to_point=self._point_to_point, with_next=True)
        dk, dv = build.like(dk, tokens=self._sent.count), build.like(dv, tokens=self._sent.count)
        build.defer(Unpack(received, (dk, dv)))
        totals.k.add(dk, self._sent)
        totals.v.add(dv, self._sent)

    @cached_property
    def _arrival_order(self) -> TokenIndex:
        return TokenIndex.all(self._received) if self._order is None else self._order.inverse()


def exchanges(job: Job, ranks_per_step: int) -> list[KVExchange]:
    return [KVExchange(job, step) for step in job.plan.remote_steps(job.rank, ranks_per_step)]


def _row_size(x: Operands) -> int:
    """The elements of one token's keys and values."""
    return x.k.batch * x.k.head_count * (x.k.shape[3] + x.v.shape[3])


def _merged(build: Builder, partial: Buffer) -> Buffer:
    total = build.like(partial)
    build.add(Merge(total, (Part(partial),)))
    return total
