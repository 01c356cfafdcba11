"""From a strategy's name to the schedules of a call's forward and backward pass."""

from typing import NamedTuple

import torch

from ringattn.runtime.schedule import AllReduce, Buffer, Operands, Schedule, Zero
from ringattn.strategies.allgather import AllGather
from ringattn.strategies.builder import Builder
from ringattn.strategies.hybrid import hybrid
from ringattn.strategies.job import Job, Strategy
from ringattn.strategies.ring import Ring
from ringattn.strategies.ulysses import ulysses
from ringattn.tensors import accum_dtype


class Heads(NamedTuple):
    """A call's shapes, apart from its tokens."""

    batch: int  # One, where the plan lays the samples end to end.
    heads: int
    key_heads: int
    head_size: int
    value_size: int
    dtype: torch.dtype

    @property
    def flops_per_pair(self) -> float:
        return 7.0 * self.batch * self.heads * (self.head_size + self.value_size)

    @property
    def head_bytes(self) -> int:
        """Of one token's key and value, or query and output, for one head."""
        return self.batch * (self.head_size + self.value_size) * self.dtype.itemsize


class Passes:
    """One rank's operations for a call. `mask` describes attn_mask."""

    def __init__(
        self, strategy: str, job: Job, heads: Heads, mask: Buffer | None = None, learns_mask: bool = False
    ) -> None:
        x, grad = _operands(job, heads, mask, learns_mask)
        self._results = ("out", "lse") if job.returns_lse else ("out",)
        self._gradients = ("dq", "dk", "dv", "dmask") if learns_mask else ("dq", "dk", "dv")
        writer = _strategy(strategy, job, x)
        overlap = job.tuning.overlap and strategy != "hybrid"

        self.forward = Builder(overlap)
        writer.forward(self.forward, x)
        self.forward.complete(self._results)

        self.backward = Builder(overlap, self.forward.numbers)
        if (replicated := job.replicated_queries).count:  # Each rank has only a share of their gradient.
            for buffer in filter(None, (grad.out, grad.lse)):
                self.backward.add(AllReduce(buffer, replicated, None))
        if grad.mask:
            self.backward.add(Zero(grad.mask))
        writer.backward(self.backward, x, grad)
        self.backward.complete(self._gradients)

    def schedules(self) -> tuple[Schedule, Schedule]:
        """Forward's outputs include whatever backward needs from it."""
        backward = self.backward.schedule(self._gradients)
        written = {name for op in self.forward.operations for name in op.writes}
        saved = [name for name in backward.inputs if name in written]
        return self.forward.schedule(tuple(dict.fromkeys([*self._results, *saved]))), backward


def _strategy(name: str, job: Job, x: Operands) -> Strategy:
    if name == "ring":
        return Ring(job)
    if name == "allgather":
        return AllGather(job)
    return ulysses(job, x) if name == "ulysses" else hybrid(job, x)


def _operands(job: Job, heads: Heads, mask: Buffer | None, learns_mask: bool) -> tuple[Operands, Operands]:
    """The call's own tensors on this rank, and their gradients."""
    queries, keys = (
        sum(p.stop - p.start for p in side[job.rank]) for side in (job.plan.queries, job.plan.keys)
    )
    accum = accum_dtype(heads.dtype)

    def buffers(prefix: str) -> list[Buffer]:
        return [
            Buffer(prefix + name, heads.batch, (0, count), (0, count), tokens, size, dtype)
            for name, count, tokens, size, dtype in (
                ("q", heads.heads, queries, heads.head_size, heads.dtype),
                ("k", heads.key_heads, keys, heads.head_size, heads.dtype),
                ("v", heads.key_heads, keys, heads.value_size, heads.dtype),
                ("out", heads.heads, queries, heads.value_size, heads.dtype),
                ("lse", heads.heads, queries, None, accum),
            )
        ]

    q, k, v, out, lse = buffers("")
    dq, dk, dv, dout, dlse = buffers("d")
    dmask = mask._replace(name="dmask", dtype=accum) if mask and learns_mask else None
    return Operands(q, k, v, out, lse, mask), Operands(
        dq, dk, dv, dout, dlse if job.has_lse_gradient else None, dmask
    )
