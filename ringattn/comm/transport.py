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

# NCCL sets up a communicator during its first operation, in which every rank must take part.
_connected: WeakKeyDictionary[dist.ProcessGroup, set[torch.device]] = WeakKeyDictionary()


class Axis(NamedTuple):
    """This rank's line along one dimension of a mesh."""

    group: dist.ProcessGroup
    members: list[int]  # Global ranks, in the mesh's order.
    rank: int
    places: list[int] | None  # Each group rank's place in the mesh, if that is not its own number.
    spread: int  # The widest gap between global ranks along this dimension, anywhere in the mesh.


class Parcel(NamedTuple):
    """Two contiguous tensors, and how many of their rows go to, and come from, each rank."""

    sent: Tensor
    received: Tensor
    send_counts: list[int]
    receive_counts: list[int]


def all_to_all(axis: Axis, parcel: Parcel, *, blocking: bool) -> list[Any]:
    """Returns what to wait for. A blocking call runs on the current stream, which saves two events."""
    sent, received, send_counts, receive_counts = parcel
    if axis.places is None:
        work = dist.all_to_all_single(
            received, sent, receive_counts, send_counts, axis.group, async_op=not blocking
        )
        return [] if work is None else [work]
    # The mesh orders its ranks otherwise than the process group does.
    outgoing, incoming = sent.split(send_counts), received.split(receive_counts)
    reordered = Parcel(
        torch.cat([outgoing[place] for place in axis.places]),
        torch.empty_like(received),
        [send_counts[place] for place in axis.places],
        [receive_counts[place] for place in axis.places],
    )
    all_to_all(axis._replace(places=None), reordered, blocking=True)
    for place, part in zip(axis.places, reordered.received.split(reordered.receive_counts), strict=True):
        incoming[place].copy_(part)
    return []


def point_to_point(axis: Axis, parcels: Sequence[Parcel]) -> list[Any]:
    """Send and receive all the parcels as one batch. Every rank calls it, even with nothing to move."""
    device = parcels[0].sent.device
    if device not in _connected.get(axis.group, ()):
        works = [work for parcel in parcels for work in all_to_all(axis, parcel, blocking=False)]
        # gloo has no point-to-point transfers for GPU tensors.
        if device.type == "cpu" or f"{device.type}:gloo" not in dist.get_backend_config(axis.group):
            _connected.setdefault(axis.group, set()).add(device)
        return works
    operations = []
    for sent, received, send_counts, receive_counts in parcels:
        for operation, tensor, counts in (
            (dist.irecv, received, receive_counts),
            (dist.isend, sent, send_counts),
        ):
            peers = [peer for peer, count in enumerate(counts) if count] if tensor.numel() else []
            parts = tensor.split_with_sizes([counts[peer] for peer in peers]) if peers[1:] else [tensor]
            for peer, part in zip(peers, parts, strict=False):
                group_peer = peer if axis.places is None else axis.places.index(peer)
                operations.append(dist.P2POp(operation, part, group=axis.group, group_peer=group_peer))
    return dist.batch_isend_irecv(operations) if operations else []
