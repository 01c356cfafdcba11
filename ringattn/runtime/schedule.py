"""A schedule: the flat list of operations that one rank runs, in order, for one pass of attention.

It is plain data. Operations name their buffers, and `str` prints one as a line. An `Exchange`, or
an attention on a side stream, runs in the background until the `Wait` for its results.
"""

from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
import torch

from ringattn.plan.heads import HeadChunk
from ringattn.plan.ranges import Range
from ringattn.plan.steps import Step
from ringattn.plan.traffic import Counts
from ringattn.tensors import TokenIndex


class Buffer(NamedTuple):
    """A `[batch, heads, tokens, size]` tensor that will exist when the schedule runs, or some of its heads.

    Heads have their numbers in the whole call, whichever of them a buffer holds.
    """

    name: str
    batch: int
    heads: Range  # Those that an operation uses.
    all_heads: Range  # Those that the tensor holds.
    tokens: int
    size: int | None  # An LSE has no last dimension.
    dtype: torch.dtype
    rows: np.ndarray | None = None  # For attn_mask, each query's row, if that is not its own position.

    def narrow(self, heads: Range) -> "Buffer":
        return Buffer(self.name, self.batch, heads, *self[3:])

    @property
    def kind(self) -> str:
        """Its name without the number, such as "q" or "dk"."""
        return self.name.rstrip("0123456789")

    @property
    def first_head(self) -> int:
        """Where `heads` begin in the tensor."""
        return self.heads[0] - self.all_heads[0] if self.heads[0] < self.heads[1] else 0

    @property
    def head_count(self) -> int:
        return self.heads[1] - self.heads[0]

    @property
    def shape(self) -> tuple[int, ...]:
        shape = self.batch, self.head_count, self.tokens
        return shape if self.size is None else (*shape, self.size)

    @property
    def nbytes(self) -> int:
        return self.batch * self.head_count * self.tokens * (self.size or 1) * self.dtype.itemsize

    def __str__(self) -> str:
        return self.name + ("" if self.heads == self.all_heads else "[heads {}:{}]".format(*self.heads))


class Operands(NamedTuple):
    """The tensors of an attention, or their gradients."""

    q: Buffer
    k: Buffer
    v: Buffer
    out: Buffer
    lse: Buffer | None
    mask: Buffer | None = None  # attn_mask, `[1 or batch, 1 or heads, rows, 1 or all keys]`; or indices.

    def narrow(self, chunk: HeadChunk) -> "Operands":
        q, k, v, out, lse, mask = self
        queries, keys = chunk.queries, chunk.keys
        if mask is not None and mask.head_count > 1:
            mask = mask.narrow(queries)
        lse = lse and lse.narrow(queries)
        return Operands(q.narrow(queries), k.narrow(keys), v.narrow(keys), out.narrow(queries), lse, mask)


def _names(*buffers: Buffer | None) -> tuple[str, ...]:
    return tuple([buffer.name for buffer in buffers if buffer is not None])


def _listed(*items: object) -> str:
    return ", ".join(str(item) for item in items if item is not None)


@dataclass(slots=True)
class Pack:
    """Copy some tokens of the sources into a message: all their heads, or for each rank some."""

    message: str
    sources: tuple[Buffer, ...]
    tokens: TokenIndex
    heads_by_rank: tuple[tuple[Range, ...], ...] | None = None  # For each source.

    reads = property(lambda self: _names(*self.sources))
    writes = property(lambda self: (self.message,))

    def __str__(self) -> str:
        return f"pack      {self.message} <- {_listed(*self.sources)}"


@dataclass(slots=True)
class Unpack:
    """The inverse of `Pack`.

    The targets are new, and are the message's tokens in the given order. With `heads_by_rank`, the
    message instead fills some heads of the targets, or is added to those named in `adds_to`.
    """

    message: str
    targets: tuple[Buffer, ...]
    order: TokenIndex | None = None
    heads_by_rank: tuple[tuple[Range, ...], ...] | None = None
    adds_to: tuple[str, ...] = ()

    reads = property(lambda self: (self.message, *self.adds_to))
    writes = property(lambda self: _names(*self.targets))

    def __str__(self) -> str:
        return f"unpack    {_listed(*self.targets)} <- {self.message}"


@dataclass(slots=True)
class Quantize:
    """Turn a message into float8, with a scale for each `group` elements. With `back_to`, the inverse."""

    source: str
    target: str
    group: int
    back_to: torch.dtype | None = None

    reads = property(lambda self: (self.source,))
    writes = property(lambda self: (self.target,))

    def __str__(self) -> str:
        return f"{'restore ' if self.back_to else 'quantize'}  {self.target} <- {self.source}"


class Transfer(NamedTuple):
    """A message that leaves and one that arrives, with how many rows go to and come from each rank."""

    sent: str
    received: str
    send_counts: Counts
    receive_counts: Counts
    row_size: int  # In elements.
    dtype: torch.dtype
    # Over a whole 2-D mesh: the counts that this rank passes on, by sender in its row and then by receiver.
    relayed: list[list[int]] | None = None

    def __str__(self) -> str:
        to, of = (
            [r for r, n in enumerate(counts) if n] for counts in (self.send_counts, self.receive_counts)
        )
        return f"{self.sent} to ranks {to}, {self.received} from ranks {of}"


@dataclass(slots=True)
class Exchange:
    """Start transfers among the ranks along one dimension of the mesh, or if they are relayed, both."""

    transfers: tuple[Transfer, ...]
    axis: int
    point_to_point: bool = False  # If not, each transfer is an all-to-all.
    in_background: bool = True

    reads = property(lambda self: tuple([transfer.sent for transfer in self.transfers]))
    writes = property(lambda self: tuple([transfer.received for transfer in self.transfers]))

    def __str__(self) -> str:
        how = "send and receive" if self.point_to_point else "all-to-all"
        how += "" if self.in_background else ", blocking"
        return f"exchange  {'; '.join(map(str, self.transfers))} ({how})"


@dataclass(slots=True)
class Attend:
    """Run the kernel on a step's blocks. The results are partial, and only a `Merge` may read them.

    Without `grad` this is the forward pass, which gives `x.out` with its LSE. With it, it is the
    backward pass from the merged `x.out` and `x.lse`, which gives `grad.q`, `grad.k` and `grad.v`,
    and adds to `grad.mask`.
    """

    step: Step
    x: Operands
    grad: Operands | None = None
    stream: int = 0  # 0 is the caller's.

    @property
    def reads(self) -> tuple[str, ...]:
        x, grad = self.x, self.grad
        return _names(x.q, x.k, x.v, x.mask) if grad is None else _names(*x, grad.out, grad.lse, grad.mask)

    @property
    def writes(self) -> tuple[str, ...]:
        return (self.x.out.name,) if self.grad is None else _names(self.grad.q, self.grad.k, self.grad.v)

    def __str__(self) -> str:
        inputs = _listed(*self.x[:3], self.grad and self.grad.out)
        where = f", stream {self.stream}" if self.stream else ""
        return f"attend    {_listed(*self.writes)} <- {inputs} ({len(self.step.blocks)} block(s){where})"


@dataclass(slots=True)
class Sinks:
    """Attend to the heads' sinks, each of which is one more key with no value. As `Attend` otherwise."""

    queries: TokenIndex
    x: Operands
    grad: Operands | None = None

    @property
    def reads(self) -> tuple[str, ...]:
        return () if self.grad is None else _names(self.x.out, self.x.lse, self.grad.out, self.grad.lse)

    @property
    def writes(self) -> tuple[str, ...]:
        return (self.x.out.name,) if self.grad is None else ()

    def __str__(self) -> str:
        return f"sinks     {self.x.out}" if self.grad is None else f"sinks     gradient <- {self.grad.out}"


class Part(NamedTuple):
    """What a `Merge` reads: partial results, or with `tokens` a tensor that holds those tokens."""

    buffer: Buffer
    tokens: TokenIndex | None = None


@dataclass(slots=True)
class Merge:
    """Total the parts: outputs by their LSEs, and gradients by addition. It may overwrite the parts."""

    into: Buffer
    parts: tuple[Part, ...]
    lse: Buffer | None = None  # Where the total's LSE goes, for outputs.
    is_partial: bool = False  # Whether the total is a part of a later merge, and carries its LSE along.

    reads = property(lambda self: tuple([part.buffer.name for part in self.parts]))
    writes = property(lambda self: _names(self.into, None if self.is_partial else self.lse))

    def __str__(self) -> str:
        return f"merge     {self.into} <- {_listed(*(part.buffer for part in self.parts))}"


@dataclass(slots=True)
class AllReduce:
    """Total some tokens over the ranks, for queries that every rank holds. It blocks."""

    buffer: Buffer
    tokens: TokenIndex
    axes: int  # Along how many of the mesh's first dimensions.
    lse: Buffer | None = None  # To merge by. Without it the total is a sum.

    reads = writes = property(lambda self: _names(self.buffer, self.lse))

    def __str__(self) -> str:
        return f"allreduce {_listed(self.buffer, self.lse)} ({self.tokens.count} tokens)"


@dataclass(slots=True)
class Zero:
    """Make a buffer of zeros, or with `tokens` clear those tokens of an existing one."""

    buffer: Buffer
    tokens: TokenIndex | None = None

    reads = property(lambda self: () if self.tokens is None else self.writes)
    writes = property(lambda self: (self.buffer.name,))

    def __str__(self) -> str:
        return f"zero      {self.buffer}" + (f" ({self.tokens.count} tokens)" if self.tokens else "")


@dataclass(slots=True)
class Wait:
    """Make the caller's stream wait for the background operation that writes these buffers."""

    writes: tuple[str, ...]
    reads: tuple[str, ...]  # That operation's inputs, which it needs until now.

    def __str__(self) -> str:
        return f"wait      {_listed(*self.writes)}"


@dataclass(slots=True)
class Free:
    """Drop buffers that no later operation uses."""

    buffers: tuple[str, ...]

    reads = writes = property(lambda self: ())

    def __str__(self) -> str:
        return f"free      {_listed(*self.buffers)}"


Operation: TypeAlias = (
    Pack | Quantize | Exchange | Wait | Unpack | Attend | Sinks | Merge | AllReduce | Zero | Free
)


class Schedule(NamedTuple):
    inputs: tuple[str, ...]
    operations: list[Operation]
    outputs: tuple[str, ...]

    def is_barrier(self) -> bool:
        """Whether its first exchange is an all-to-all with nothing to do meanwhile."""
        first = next((op for op in self.operations if isinstance(op, Exchange)), None)
        return first is not None and not (first.in_background or first.point_to_point)

    def sends(self) -> bool:
        """The same on every rank."""
        return any(isinstance(op, Exchange | AllReduce) for op in self.operations)

    def peers(self) -> list[int] | None:
        """The ranks that this one exchanges with, unless an operation involves all ranks."""
        peers: set[int] = set()
        for op in self.operations:
            if isinstance(op, AllReduce) or (isinstance(op, Exchange) and not op.point_to_point):
                return None
            for transfer in op.transfers if isinstance(op, Exchange) else ():
                peers.update(transfer.send_counts.by_rank, transfer.receive_counts.by_rank)
        return sorted(peers)

    def __str__(self) -> str:
        return "\n".join(map(str, self.operations))
