"""Write a schedule. A strategy says what to do, and the builder adds the waits and the frees."""

import itertools
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from ringattn.plan.ranges import Range
from ringattn.plan.steps import Step
from ringattn.plan.traffic import Counts
from ringattn.runtime.schedule import (
    Attend,
    Buffer,
    Exchange,
    Free,
    Operands,
    Operation,
    Pack,
    Quantize,
    Schedule,
    Transfer,
    Wait,
)
from ringattn.tensors.eight_bit import CODE

T = TypeVar("T")


class Builder:
    """With `overlap`, successive attentions run on two side streams."""

    def __init__(self, overlap: bool = False, numbers: Iterator[int] | None = None) -> None:
        self.operations: list[Operation] = []
        self.outputs: tuple[str, ...] = ()
        self.lag = int(overlap)  # How many later attentions start before a result is used.
        self.numbers = numbers or itertools.count(1)  # For the names of buffers.
        self._streams = itertools.cycle((1, 2) if overlap else (0,))
        self._deferred: dict[str, list[Operation]] = {}  # By each buffer that they write.
        self._outstanding: dict[int, Operation] = {}
        self._queued: Exchange | None = None

    def add(self, op: Operation) -> None:
        for name in (*op.reads, *op.writes):
            if name in self._deferred:
                self._complete(name)
        last = self.operations[-1] if self.operations else None
        if isinstance(op, Wait) and isinstance(last, (Exchange, Attend)) and last.writes == op.writes:
            # Nothing would run beside it, so it needs no other stream.
            if isinstance(last, Exchange):
                last.in_background = False
            else:
                last.stream = 0
        else:
            self.operations.append(op)

    def defer(self, op: Operation) -> None:
        """Add the operation as late as possible: just before its results are first used."""
        self._outstanding[id(op)] = op
        for name in op.writes:
            self._deferred.setdefault(name, []).append(op)

    def name(self, kind: str) -> str:
        return f"{kind}{next(self.numbers)}"

    def like(self, buffer: Buffer, heads: Range | None = None, **changes: Any) -> Buffer:
        """A new buffer, for the heads that `buffer` uses unless others are given."""
        heads = heads or buffer.heads
        new = Buffer(self.name(buffer.kind), buffer.batch, heads, heads, *buffer[4:])
        return new._replace(**changes) if changes else new

    def exchange(
        self,
        pack: Pack,
        send_counts: Counts,
        receive_counts: Counts,
        row_size: int,
        axis: int = 0,
        relayed: list[list[int]] | None = None,
        *,
        point_to_point: bool = False,
        with_next: bool = False,
        scale_group: int = 0,
    ) -> str:
        """Pack a message and start its transfer. Returns the name of the message that arrives.

        `with_next` lets a point-to-point transfer leave in one batch with the next, if that starts
        before the next attention does. Each then fills the direction of the link that the other leaves idle.
        With a `scale_group` the message travels in float8, with a scale for each so many elements.
        """
        self.add(pack)
        received = self.name("received")
        transfer = Transfer(
            pack.message, received, send_counts, receive_counts, row_size, pack.sources[0].dtype, relayed
        )
        if scale_group:
            transfer = self._in_eight_bits(transfer, scale_group)
        op = Exchange((transfer,), axis, point_to_point)
        if self._queued and point_to_point and self._queued.axis == axis and not with_next:
            op.transfers, self._queued = self._queued.transfers + op.transfers, None
        self._start_queued()
        self._queued = op
        self._deferred[transfer.received] = []
        if not (point_to_point and with_next):
            self._start_queued()
        return received

    def attend(self, step: Step, x: Operands) -> Buffer:
        """The partial output of the step's blocks."""
        out = self.like(x.out)
        self._attend(Attend(step, Operands(x.q, x.k, x.v, out, None, x.mask)))
        return out

    def attend_backward(self, step: Step, x: Operands, grad: Operands) -> Operands:
        """`grad`, with the partial gradients of the step's queries, keys and values."""
        dq = self.like(grad.q)
        dk, dv = self.like(grad.k, tokens=x.k.tokens), self.like(grad.v, tokens=x.k.tokens)
        grad = Operands(dq, dk, dv, grad.out, grad.lse, grad.mask)
        self._attend(Attend(step, x, grad))
        return grad

    def complete(self, *outputs: Buffer | None) -> None:
        """Add whatever is still deferred, in the order that these results need it."""
        self.outputs = tuple(dict.fromkeys(buffer.name for buffer in outputs if buffer))
        self._start_queued()
        for name in (*self.outputs, *self._deferred):
            self._complete(name)

    def schedule(self) -> Schedule:
        """The operations, with every buffer that is no output freed after its last use."""
        inputs: list[str] = []
        last_use: dict[str, int] = {}
        for i, op in enumerate(self.operations):
            inputs += [name for name in op.reads if name not in last_use]
            last_use.update(dict.fromkeys((*op.reads, *op.writes), i))
        inputs += [name for name in self.outputs if last_use.pop(name, None) is None]
        dead = defaultdict(list)
        for name, i in last_use.items():
            dead[i].append(name)
        operations: list[Operation] = []
        for i, op in enumerate(self.operations):
            operations += [op, Free(tuple(dead[i]))] if i in dead else [op]
        return Schedule(tuple(inputs), operations, self.outputs)

    def _in_eight_bits(self, plain: Transfer, group: int) -> Transfer:
        """A row of the new transfer is one group and its scale."""

        def groups(rows: Iterable[int]) -> list[int]:
            return [count * plain.row_size // group for count in rows]

        sent, received = self.name("codes"), self.name("codes")
        self.add(Quantize(plain.sent, sent, group))
        self.defer(Quantize(received, plain.received, group, back_to=plain.dtype))
        sends, receives = (Counts.of(groups(own)) for own in (plain.send_counts, plain.receive_counts))
        relayed = plain.relayed and [groups(row) for row in plain.relayed]
        return Transfer(sent, received, sends, receives, group + 1, CODE, relayed)

    def _attend(self, op: Attend) -> None:
        self._start_queued()
        op.stream = next(self._streams)
        self.add(op)
        if op.stream:
            self.defer(Wait(op.writes, op.reads))

    def _start_queued(self) -> None:
        if op := self._queued:
            self._queued = None
            self.operations.append(op)
            self.defer(Wait(op.writes, op.reads))

    def _complete(self, name: str) -> None:
        if self._queued and name in self._queued.writes:
            self._start_queued()
        for op in self._deferred.pop(name, ()):
            if self._outstanding.pop(id(op), None):
                self.add(op)


def pipeline(items: Iterable[T], depth: int) -> Iterator[T]:
    """The same items, each handed over once `depth` later ones have been started.

    `items` is a generator that adds operations as it is advanced. The first `depth` start at once.
    """
    items = iter(items)
    started = deque(itertools.islice(items, depth))

    def hand_over() -> Iterator[T]:
        for item in items:
            started.append(item)
            yield started.popleft()
        yield from started

    return hand_over()
