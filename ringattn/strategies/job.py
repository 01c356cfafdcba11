"""What a strategy is given, and what it must do."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch

from ringattn.plan.heads import HeadChunk, head_chunks
from ringattn.plan.steps import BlockPlan, Step
from ringattn.runtime.schedule import Buffer, Operands
from ringattn.strategies.builder import Builder
from ringattn.tensors import TokenIndex


class Heads(NamedTuple):
    """A call's shapes, apart from its tokens."""

    batch: int  # One, where the plan lays the samples end to end.
    heads: int
    key_heads: int
    head_size: int
    value_size: int
    dtype: torch.dtype
    eight_bit: bool = False  # Whether q, k, v and the output travel in float8.
    shared_size: int = 0  # How much of each key is read from its value, and so is not in k.

    @property
    def key_size(self) -> int:
        return self.head_size - self.shared_size

    @property
    def scale_group(self) -> int:
        """How many of their elements share a scale, or 0. A group never spans two heads or tokens."""
        return math.gcd(self.head_size, self.key_size, self.value_size) * self.eight_bit

    @property
    def flops_per_pair(self) -> float:
        return 7.0 * self.batch * self.heads * (self.head_size + self.value_size)

    @property
    def head_bytes(self) -> int:
        """Of one token's key and value, or about those of its query and output, for one head."""
        return self.batch * (self.key_size + self.value_size) * self.dtype.itemsize


class Links(NamedTuple):
    """A mesh's shape, and the bytes a second along each of its dimensions."""

    shape: tuple[int, ...]
    speeds: tuple[float, ...]


class Tuning(NamedTuple):
    """How a strategy cuts its work. The cost model chooses it, alike on all ranks."""

    head_chunks: int = 1
    ranks_per_step: int = 1  # That a ring step fetches from.
    overlap: bool = False  # Whether successive attentions run side by side, on two streams.


class Job(NamedTuple):
    """One rank's share of a call."""

    plan: BlockPlan
    heads: Heads
    links: Links
    rank: int
    tuning: Tuning = Tuning()
    saves: bool = True  # Whether forward may keep what it received, to spare backward the transfers.
    has_sinks: bool = False
    returns_lse: bool = False
    has_lse_gradient: bool = False
    mask: Buffer | None = None  # attn_mask, or indices.
    one_mask_row: bool = False  # Whether each rank has one row of it for all its queries.
    learns_mask: bool = False

    @property
    def local_step(self) -> Step:
        return self.plan.local_step(self.rank)

    def head_chunks(self, x: Operands) -> list[HeadChunk]:
        """For ring and allgather. With nothing to fetch there is nothing to hide, and so one chunk."""
        if self.tuning.head_chunks == 1 or not self.plan.distances:
            return [HeadChunk(x.q.heads, x.k.heads)]
        return head_chunks(x.q.heads, x.q.head_count // x.k.head_count, self.tuning.head_chunks, False)


class Strategy(Protocol):
    def forward(self, build: Builder, x: Operands) -> Sequence[Buffer | None]:
        """Write `x.out` and `x.lse`, and return what backward will need."""

    def backward(self, build: Builder, x: Operands, grad: Operands) -> None:
        """Write the gradients of q, k, v and attn_mask."""


def replicated(plan: BlockPlan, rank: int, *, keys: bool = False) -> TokenIndex:
    """Where the replicated queries, or keys, lie in a rank's tensor."""
    prefix, suffix = (plan.mask.keys if keys else plan.mask.queries).replicated
    if not prefix + suffix:
        return TokenIndex.all(0)
    count = (plan.key_counts if keys else plan.query_counts)[rank]
    starts = range(0, plan.mask.samples * count, count)
    return TokenIndex(r for at in starts for r in ((at, at + prefix), (at + count - suffix, at + count)))
