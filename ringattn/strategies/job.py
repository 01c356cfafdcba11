"""What a strategy is given, and what it must do."""

from typing import NamedTuple, Protocol

import numpy as np

from ringattn.plan.heads import HeadChunk, head_chunks
from ringattn.plan.steps import Plan, Step
from ringattn.runtime.schedule import Operands
from ringattn.strategies.builder import Builder
from ringattn.tensors import TokenIndex


class Tuning(NamedTuple):
    """How a strategy cuts its work. The cost model chooses it, alike on all ranks."""

    head_chunks: int = 1
    ranks_per_step: int = 1  # That a ring step fetches from.
    overlap: bool = False  # Whether successive attentions run side by side, on two streams.


class Job(NamedTuple):
    """One rank's share of a call."""

    plan: Plan
    rank: int
    mesh_shape: tuple[int, ...]
    link_speeds: tuple[float, ...]  # Bytes a second, along each dimension of the mesh.
    tuning: Tuning = Tuning()
    axis: int | None = 0  # The dimension of the mesh that the plan's ranks lie along; None is all of it.
    has_sinks: bool = False
    returns_lse: bool = False
    has_lse_gradient: bool = False
    one_mask_row: bool = False  # Whether each rank has one row of attn_mask for all its queries.
    saves: bool = True  # Whether forward may keep what it received, to spare backward the transfers.
    mask_rows: np.ndarray | None = None  # Each query's row of attn_mask, if that is not its own position.

    @property
    def local_step(self) -> Step:
        return self.plan.local_step(self.rank)

    @property
    def replicated_queries(self) -> TokenIndex:
        return TokenIndex(p.span for p in self.plan.queries[self.rank] if p.replicated and self.plan.size > 1)

    def head_chunks(self, x: Operands) -> list[HeadChunk]:
        """A ring's. With nothing to fetch there is nothing to hide, and so one chunk."""
        if self.tuning.head_chunks == 1 or not self.plan.distances:
            return [HeadChunk(x.q.heads, x.k.heads)]
        per_key = x.q.head_count // x.k.head_count
        return head_chunks(x.q.heads, per_key, self.tuning.head_chunks, share_keys=False)


class Strategy(Protocol):
    """`forward` writes `x.out` and `x.lse`. `backward` comes after it, and writes the inputs' gradients."""

    def forward(self, build: Builder, x: Operands) -> None: ...

    def backward(self, build: Builder, x: Operands, grad: Operands) -> None: ...
