"""The ring's transfers: fetching other ranks' keys step by step, and returning their gradients."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import islice, product
from typing import NamedTuple

from torch import Tensor

from ringattn.comm import Group, Transfer
from ringattn.kernels.launches import Launch
from ringattn.merge import Accumulator
from ringattn.plan.heads import HeadGroup
from ringattn.plan.ring import Stage
from ringattn.rows import Rows, are_disjoint, heads_of, pack, tokens_third, unpack


class Step:
    """A remote stage of the plan, ready to run."""

    def __init__(self, stage: Stage, calls: list[Launch]) -> None:
        self.launches = calls
        self.send = Rows(stage.send)
        self.send_counts, self.receive_counts = stage.send_counts, stage.receive_counts
        self.reorder = Rows(stage.reorder or [(0, sum(stage.receive_counts))])
        self.restore = self.reorder.inverse()
        # When each fetched key is in one call, gradients can go into the return buffer as they are.
        self.keys_used_once = all(call.keys.is_slice for call in calls) and are_disjoint(
            [c.keys for c in calls]
        )


class Fetched(NamedTuple):
    head_group: int
    step: Step
    k: Tensor
    v: Tensor


def fetch(
    group: Group, steps: list[Step], head_groups: list[HeadGroup], k: Tensor, v: Tensor
) -> Iterator[Fetched]:
    """Allgather's one step starts for all heads now. A ring starts each as the one before is asked for."""
    sizes = k.shape[3], v.shape[3]

    def start_each() -> Iterator[tuple[int, Step, Transfer]]:
        for i, heads in enumerate(head_groups):
            own = [heads_of(k, heads.keys), heads_of(v, heads.keys)]
            if len(steps) > 1:  # Packed once, since most steps send a slice.
                own = [tokens_third(pack(own))]
            for step in steps:
                yield i, step, group.exchange(pack(own, step.send), step.send_counts, step.receive_counts)

    def arrivals() -> Iterator[Fetched]:
        while under_way:
            under_way.extend(islice(starts, 1))
            i, step, transfer = under_way.pop(0)
            yield Fetched(i, step, *unpack(step.reorder.select(transfer.wait()), sizes))

    starts = start_each()
    under_way = list(islice(starts, 1 if len(steps) > 1 else None))
    return arrivals()


def already_fetched(
    steps: list[Step], head_groups: list[HeadGroup], kept: Sequence[Tensor]
) -> Iterator[Fetched]:
    """From the keys and values that `fetch` gave, in turn."""
    places = product(range(len(head_groups)), steps)
    return (Fetched(*place, k, v) for place, k, v in zip(places, kept[::2], kept[1::2], strict=True))


class KeyGradients:
    """The gradients of one step's fetched keys and values, in the buffer that takes them home."""

    def __init__(self, step: Step, k: Tensor, v: Tensor) -> None:
        self._step, self._like, self._sizes = step, k, (k.shape[3], v.shape[3])
        self._totals = [] if step.keys_used_once else [Accumulator(t, t.shape) for t in (k, v)]

    @cached_property
    def _buffer(self) -> Tensor:
        """Made late, when the kernel's workspace is free again."""
        batch, heads, tokens, _ = self._like.shape
        return self._like.new_empty((tokens, batch, heads, sum(self._sizes)))

    def add(self, rows: Rows, grads: Sequence[Tensor]) -> None:
        for total, grad in zip(self._totals, grads, strict=False):
            total.add(rows, grad)
        if not self._totals:
            pack(grads, into=rows.select(self._buffer))

    def send(self, group: Group) -> Transfer:
        """What arrives is the gradients of the rows that this rank sent in the step."""
        if self._totals:
            for target, total in zip(unpack(self._buffer, self._sizes), self._totals, strict=True):
                total.result(into=target)
        step = self._step
        return group.exchange(step.restore.select(self._buffer), step.receive_counts, step.send_counts)
