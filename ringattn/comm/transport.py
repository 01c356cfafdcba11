"""The two ways in which tensors travel between the ranks of one mesh dimension.

An all-to-all is one cheap call, but it is also a barrier, and NCCL sends a message even for an
empty part. Point-to-point transfers cost more CPU time, and involve only the ranks that exchange.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from ringattn._torch.private import can_send_and_receive, send_and_receive

# NCCL sets up a communicator during its first operation, in which every rank must take part.
_connected: WeakKeyDictionary[dist.ProcessGroup, set[torch.device]] = WeakKeyDictionary()


class Axis(NamedTuple):
    """This rank's line along one dimension of a mesh."""

    group: dist.ProcessGroup
    members: list[int]  # Global ranks, in the mesh's order.
    rank: int
    places: list[int] | None  # Each group rank's place in the mesh, if that is not its own number.
    is_part: bool = False  # Whether only some ranks of `group` belong to it. The others' places are -1.


def all_to_all(
    axis: Axis,
    sent: Tensor,
    received: Tensor,
    send_counts: list[int],
    receive_counts: list[int],
    *,
    blocking: bool,
) -> list[Any]:
    """The counts are of rows. Returns what to wait for. A blocking call runs on the current stream."""
    if axis.is_part:
        transfer = _AmongSome(axis, sent.split(send_counts), received.split(receive_counts))
        if blocking:
            transfer.wait()
        return [] if blocking else [transfer]
    if (places := axis.places) is None:
        work = dist.all_to_all_single(
            received, sent, receive_counts, send_counts, axis.group, async_op=not blocking
        )
        return [] if work is None else [work]
    # The mesh orders its ranks otherwise than the process group does.
    outgoing, incoming = sent.split(send_counts), received.split(receive_counts)
    counts = [[own[place] for place in places] for own in (send_counts, receive_counts)]
    sent, arrived = torch.cat([outgoing[place] for place in places]), torch.empty_like(received)
    all_to_all(axis._replace(places=None), sent, arrived, counts[0], counts[1], blocking=True)
    for place, part in zip(places, arrived.split(counts[1]), strict=True):
        incoming[place].copy_(part)
    return []


class _AmongSome:
    """An all-to-all by sends and receives, which needs no communicator of its own."""

    def __init__(self, axis: Axis, outgoing: Sequence[Tensor], incoming: Sequence[Tensor]) -> None:
        self._messages = [
            [(part, peer) for peer, part in enumerate(parts) if peer != axis.rank and part.numel()]
            for parts in (outgoing, incoming)
        ]
        self._works = point_to_point(axis, *self._messages)
        incoming[axis.rank].copy_(outgoing[axis.rank])

    def wait(self) -> None:
        for work in self._works:
            work.wait()
        self._messages, self._works = [], []


def point_to_point(
    axis: Axis, sends: list[tuple[Tensor, int]], receives: list[tuple[Tensor, int]]
) -> list[Any]:
    """Send and receive (tensor, peer) pairs as one batch. Returns what to wait for.

    The caller must keep the tensors until it has waited.
    """
    if places := axis.places:
        sends, receives = (
            [(tensor, places.index(peer)) for tensor, peer in own] for own in (sends, receives)
        )
    return send_and_receive(axis.group, sends, receives) if sends or receives else []


def can_point_to_point(axis: Axis, device: torch.device) -> bool:
    """If not, the caller must make an all-to-all instead, as every other rank does."""
    if axis.is_part or device in _connected.get(axis.group, ()):
        return True
    if can_send_and_receive(axis.group, device):
        _connected.setdefault(axis.group, set()).add(device)
    return False
