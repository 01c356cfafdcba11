"""What a sharder knows, as the layers below `attention` see it."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

import numpy as np
import torch

from ringattn.comm import Group, agreement
from ringattn.comm.history import signature
from ringattn.comm.topology import BETWEEN_NODES, WITHIN_NODE
from ringattn.plan.ranges import Range, expand, length
from ringattn.plan.steps import Placement
from ringattn.sharders.describe import Description
from ringattn.tensors import is_capturing

__all__ = ["BETWEEN_NODES", "WITHIN_NODE", "Sharding", "digest"]


class Sharding:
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
        # Whether forward saves what it received, which it does if its first call was not compiled. That
        # decides what the ranks exchange, so it must not change if one of them falls back to eager mode.
        self.saves_received = False
        self._agreed: set[str] = set()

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

    def must_compare(self, operation: str) -> bool:
        return self.group.size > 1 and (self.check_every_call or operation not in self._agreed)

    @contextmanager
    def agreement(
        self, operation: str, device: torch.device | None, compare: bool | None = None
    ) -> Iterator[dict[str, str]]:
        """`comm.agreement` on a call and on this sharder. By default only a first call is compared."""
        compare = self.must_compare(operation) if compare is None else compare
        if compare and device is not None and is_capturing(device):
            raise RuntimeError(
                "The ranks cannot compare their arguments while a CUDA graph is being captured. Make this "
                "sharder's first call before the capture, and leave check_every_call off."
            )
        with agreement(self.group, device, compare=compare) as fields:
            if compare:
                fields.update({"the call": operation} | self.fields)
            yield fields

    def compare(
        self, operation: str, fields: dict[str, str], error: Exception | None, device: torch.device | None
    ) -> None:
        with self.agreement(operation, device, compare=True) as own:
            own.update(fields)
            if error:
                raise error

    def has_agreed(self, operation: str) -> bool:
        return operation in self._agreed

    def mark_agreed(self, operation: str) -> None:
        self._agreed.add(operation)

    @cached_property
    def key(self) -> bytes:
        """Equal for two shardings exactly if a call plans the same for both, on this rank."""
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


def digest(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=4).hexdigest()


def _summary(value: object) -> str:
    whole = repr(value)
    return whole if len(whole) <= 80 else f"{whole[:80]}... (#{digest(whole.encode())})"
