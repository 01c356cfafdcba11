"""One batch's plan: which rank holds which token, and all that follows from it.

A sharder is its public face. The plan owns attention's schedules, the routes of `unshard`, the recurrent
layers and the KV cache, and the record of what the ranks have compared. All of it goes with the batch.
"""

import hashlib
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import torch

from ringattn.comm import Group, agreement
from ringattn.comm.history import signature
from ringattn.plan.ranges import Range, expand, length
from ringattn.plan.steps import Placement
from ringattn.sharders.describe import Description
from ringattn.tensors import is_capturing

T = TypeVar("T")

RECENT_BATCHES = 8
# Equal batches, as in training at a fixed length, share their schedules. The least recent comes first.
_recent_calls: dict[bytes, dict[Hashable, Any]] = {}


class BatchPlan:
    def __init__(
        self,
        group: Group,
        description: Description,
        placement: Placement,
        kind: str = "Sharder",
        link_speed: tuple[float, ...] | None = None,
        check_every_call: bool = False,
    ) -> None:
        self.group = group
        self.sequence, self.batch, self.boundaries, self.valid, self.has_holes = description
        self.placement = placement
        self.kind = kind
        self.link_speed = link_speed  # As the user stated it.
        self.check_every_call = check_every_call
        self.counts = [length(ranges) + sum(self.sequence.replicated) for ranges in placement]
        self.local_len = self.counts[group.rank]
        self.is_even = all(count * group.size == self.sequence.length for count in self.counts)
        self.calls_made: dict[Any, None] = {}  # The next batch will probably make the same.
        # Whether forward saves what it received, which it does if its first call was not compiled. That
        # decides what the ranks exchange, so it must not change if one of them falls back to eager mode.
        self.saves_received = False
        self._agreed: set[str] = set()
        self._inherited: set[str] = set()
        self._derived: dict[Hashable, Any] = {}

    @property
    def link_speeds(self) -> tuple[float, ...]:
        return self.link_speed or self.group.link_speeds

    def held_by(self, rank: int) -> list[Range]:
        return self.sequence.with_replicated(self.placement[rank])

    @cached_property
    def indices(self) -> np.ndarray:
        return expand(self.held_by(self.group.rank))

    @cached_property
    def positions(self) -> np.ndarray:
        starts = [np.array(row) for row in self.boundaries]
        return np.stack(
            [self.indices - s[np.searchsorted(s, self.indices, side="right") - 1] for s in starts]
        )

    def locations(self) -> tuple[np.ndarray, np.ndarray]:
        """For each token, the first rank that holds it, and its place in that rank's shard."""
        ranks, places = np.zeros((2, self.sequence.length), dtype=np.int64)
        for rank in reversed(range(self.group.size)):
            tokens = expand(self.held_by(rank))
            ranks[tokens], places[tokens] = rank, np.arange(len(tokens))
        return ranks, places

    def derive(self, make: Callable[..., T], *arguments: Hashable) -> T:
        """`make(plan, *arguments)`, made once for this batch. The result must not hold the plan."""
        if (key := (make, *arguments)) not in self._derived:
            self._derived[key] = make(self, *arguments)
        return self._derived[key]

    @cached_property
    def calls(self) -> dict[Hashable, Any]:
        """The planned calls of attention, by their arguments. They hold no process group."""
        calls = _recent_calls[self.key] = _recent_calls.pop(self.key, {})
        if len(_recent_calls) > RECENT_BATCHES:
            del _recent_calls[next(iter(_recent_calls))]
        return calls

    def must_compare(self, operation: str, compiled: bool = False) -> bool:
        """A compiled call exchanges other tensors, so an earlier batch's eager ones do not vouch for it."""
        is_known = operation in self._agreed or (operation in self._inherited and not compiled)
        return self.group.size > 1 and (self.check_every_call or not is_known)

    def agreement(
        self, operation: str, device: torch.device | None, compare: bool | None = None
    ) -> AbstractContextManager[dict[str, str]]:
        """`comm.agreement` on a call and on this batch. By default only a first call is compared."""
        compare = self.must_compare(operation) if compare is None else compare
        if compare and device is not None and is_capturing(device):
            raise RuntimeError(
                "The ranks cannot compare their arguments while a CUDA graph is being captured. Make this "
                "sharder's first call before the capture, and leave check_every_call off."
            )
        fields = {"the call": operation} | self.fields if compare else None
        return agreement(self.group, device, compare=compare, fields=fields)

    def has_agreed(self, operation: str) -> bool:
        return operation in self._agreed

    def mark_agreed(self, operation: str) -> None:
        self._agreed.add(operation)

    def operations(self) -> list[str]:
        """Those that the ranks have run on this batch, and that a later one need not compare again."""
        return sorted(self._agreed if self.saves_received else self._agreed - {"attention"})

    def inherit(self, operations: list[str]) -> None:
        """Once the ranks have compared this batch, stamps are enough to keep these operations in step."""
        self._inherited.update(operations)

    @cached_property
    def key(self) -> bytes:
        """Equal for two batches exactly if a call plans the same for both, on this rank."""
        group = self.group
        ranks = [axis.members for axis in group.axes], group.rank, group.size > 1 and group.backends
        value = ranks, self.link_speed, self.sequence.replicated, self.batch, self.boundaries, self.placement
        padding = b"" if self.valid is None else self.valid.tobytes()
        return hashlib.blake2b(repr(value).encode() + padding, digest_size=16).digest()

    @cached_property
    def fields(self) -> dict[str, str]:
        padding = "none"
        if self.valid is not None:
            padding = f"{self.valid.size - self.valid.sum()} padded tokens (#{digest(self.valid.tobytes())})"
        return {
            "seq_len": str(self.sequence.length),
            "the sharder's placement": f"{self.kind} {_summary(self.placement)}",
            "the documents (cu_seqlens)": _summary([list(row) for row in self.boundaries]),
            "the padding (padding_mask)": padding,
            "replicated": str(self.sequence.replicated),
            "link_speed": str(self.link_speed),
            "check_every_call": str(self.check_every_call),
        }

    @cached_property
    def signature(self) -> str:
        """For the group's history: those of `fields` that are equal whenever `key` is."""
        fields = {name: text.removeprefix(f"{self.kind} ") for name, text in self.fields.items()}
        del fields["check_every_call"]
        return signature(fields)


def forget_recent_batches() -> None:
    """For measuring a first call."""
    for calls in _recent_calls.values():
        calls.clear()


def digest(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=4).hexdigest()


def _summary(value: object) -> str:
    whole = repr(value)
    return whole if len(whole) <= 80 else f"{whole[:80]}... (#{digest(whole.encode())})"
