"""A mesh's ranks, numbered by their place in it, and the blocking collectives over all of them."""

import json
import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.weak import WeakIdKeyDictionary

from ringattn._torch.collectives import all_gather
from ringattn._torch.private import outside_transforms, unseen_by_modes
from ringattn.comm import topology
from ringattn.comm.history import History
from ringattn.comm.transport import Axis, all_to_all
from ringattn.plan.ranges import chunks

Mesh: TypeAlias = DeviceMesh | dist.ProcessGroup | None


_by_mesh = WeakIdKeyDictionary()
_WORTH_TWO_EXCHANGES = 1 << 20  # Bytes. Each rank then sums only its share.
_histories = WeakIdKeyDictionary()  # By the first axis's process group, and then by the names of all.
_topologies = WeakIdKeyDictionary()  # Likewise: where the ranks run.


class _Topology(NamedTuple):
    link_speeds: tuple[float, ...]
    neighbours: int
    nodes: list[int]


class Group:
    """One rank's view of a mesh of up to two dimensions; with none, it is a rank alone."""

    def __init__(self, axes: Sequence[Axis] = (), device_type: str = "cpu") -> None:
        self.axes = tuple(axes)
        self.device_type = device_type
        self.shape = tuple(len(axis.members) for axis in axes)
        self.size = math.prod(self.shape)
        self.rank = 0
        for axis in axes:
            self.rank = self.rank * len(axis.members) + axis.rank

    def __deepcopy__(self, memo: object) -> "Group":
        return self

    @staticmethod
    def of(mesh: "Mesh | Group") -> "Group":
        if mesh is None:
            return Group()
        if isinstance(mesh, Group):
            return mesh
        if isinstance(mesh, dist.ProcessGroup):
            members = dist.get_process_group_ranks(mesh)
            axis = Axis(mesh, members, mesh.rank(), None)
            on_gpu = dist.get_backend(mesh) != "gloo" and torch.cuda.is_available()
            return Group([axis], "cuda" if on_gpu else "cpu")
        if not isinstance(mesh, DeviceMesh):
            raise TypeError(
                f"mesh must be a DeviceMesh, a ProcessGroup that this rank belongs to, or None for one "
                f"device; got {type(mesh).__name__}."
            )
        if mesh.ndim > 2:
            raise ValueError(
                f"mesh has {mesh.ndim} dimensions; expected 1, or 2 for (ring, Ulysses). "
                'Pass a slice of it, such as mesh["cp"].'
            )
        if mesh not in _by_mesh:  # Reading a mesh is slow, and every batch has a new sharder.
            with unseen_by_modes():
                _by_mesh[mesh] = Group._of_mesh(mesh)
        return _by_mesh[mesh]

    @staticmethod
    def _of_mesh(mesh: DeviceMesh) -> "Group":
        coordinate = mesh.get_coordinate()
        if coordinate is None:
            raise ValueError(f"Rank {dist.get_rank()} is not in {mesh}. Build sharders on its ranks only.")
        axes, ranks = [], np.array(mesh.mesh.tolist())
        for dim in range(mesh.ndim):
            line = tuple(slice(None) if d == dim else place for d, place in enumerate(coordinate))
            members, group = ranks[line].tolist(), mesh.get_group(dim)
            by_group_rank = dist.get_process_group_ranks(group)
            places = None if by_group_rank == members else [members.index(r) for r in by_group_rank]
            axes.append(Axis(group, members, coordinate[dim], places))
        return Group(axes, mesh.device_type)

    def part(self, ranks: list[int]) -> "Group":
        """Some ranks of a 1-D mesh, among them this one, once all its ranks have exchanged a tensor.

        It is free to make, and its calls involve no other rank.
        """
        if len(ranks) == 1:
            return Group((), self.device_type)
        (axis,), numbers = self.axes, {rank: number for number, rank in enumerate(ranks)}
        places = [numbers.get(place, -1) for place in axis.places or range(self.size)]
        members = [axis.members[rank] for rank in ranks]
        part = Group([Axis(axis.group, members, numbers[self.rank], places, True)], self.device_type)
        part.history = History()  # The other ranks make other calls meanwhile.
        part.history.alarms = self.history.alarms
        return part

    def same_ranks(self, other: "Group") -> bool:
        return [axis.members for axis in self.axes] == [axis.members for axis in other.axes]

    @cached_property
    def backends(self) -> dict[str, str]:
        """The back end for each device type that the ranks can exchange tensors on."""
        pairs = (pair.partition(":") for pair in dist.get_backend_config(self.axes[0].group).split(","))
        return {device: backend for device, _, backend in pairs}

    @cached_property
    def _names(self) -> tuple[str, ...]:
        return tuple(axis.group.group_name for axis in self.axes)

    @cached_property
    def history(self) -> History:
        """It is shared by all sharders on the same process groups."""
        return _histories.setdefault(self.axes[0].group, {}).setdefault(self._names, History())

    def unreachable_reason(self, name: str, device: torch.device) -> str | None:
        """Why a tensor on this device cannot travel, if it cannot."""
        if self.size == 1 or device.type in self.backends:
            return None
        return (
            f"{name} is on {device}, but the mesh communicates on {', '.join(self.backends)}. "
            "Move it there, or build the mesh for its device."
        )

    def control_device(self, tensors_device: torch.device | None) -> torch.device:
        """Where small messages live: on the CPU if possible, so that reading them waits for no GPU."""
        if "cpu" in self.backends:
            return torch.device("cpu")
        if tensors_device is not None and tensors_device.type in self.backends:
            return tensors_device
        if self.device_type not in self.backends:  # torch's default, on a machine with a GPU, is NCCL alone.
            raise ValueError(
                f"The mesh is for {self.device_type}, but its process group communicates on "
                f"{', '.join(self.backends)}. Build the mesh for that, or first call init_process_group "
                f"with a back end for {self.device_type}, such as gloo."
            )
        return torch.device(self.device_type)

    @property
    def link_speeds(self) -> tuple[float, ...]:
        """GB/s along each dimension. Until the ranks have met, they are taken to share a machine."""
        return self._topology().link_speeds

    @property
    def neighbours(self) -> int:
        """How many of the ranks share this one's host, itself included."""
        return self._topology().neighbours

    @property
    def nodes(self) -> list[int]:
        """For each rank, a number that it shares with those that it reaches by a fast link."""
        return self._topology().nodes

    def _topology(self) -> "_Topology":
        known = self.size > 1 and _topologies.get(self.axes[0].group, {}).get(self._names)
        return known or _Topology((topology.WITHIN_NODE,) * len(self.axes), self.size, [0] * self.size)

    def meet(self, device: torch.device | None) -> None:
        """Learn where every rank runs. Only the first call on these process groups communicates."""
        if self.size > 1 and self._names not in (known := _topologies.setdefault(self.axes[0].group, {})):
            with outside_transforms(), unseen_by_modes():
                own = torch.tensor(topology.locate(self.device_type), device=self.control_device(device))
                locations = [topology.Location(*row) for row in self.all_gather(own).tolist()]
            neighbours = sum(location.host == locations[self.rank].host for location in locations)
            speeds = topology.link_speeds(locations, self.shape)
            known[self._names] = _Topology(speeds, neighbours, [location.domain for location in locations])

    def concatenate(self, rows: Tensor, counts: list[int]) -> Tensor:
        """Every rank's rows, in the mesh's order. `counts` says how many each has."""
        for dim in reversed(range(len(self.axes))):
            size = self.shape[dim]
            first = self.rank // math.prod(self.shape[dim:]) * size
            copies = torch.cat([rows] * size).contiguous()
            rows = _exchange(self.axes[dim], copies, [len(rows)] * size, counts[first : first + size])
            counts = [sum(counts[i : i + size]) for i in range(0, len(counts), size)]
        return rows

    def sum_scatter(self, rows: Tensor, counts: list[int]) -> Tensor:
        """The adjoint of `concatenate`: this rank's rows of the sum over ranks."""
        for axis, size in zip(self.axes, self.shape, strict=True):
            block = len(counts) // size
            sizes = [sum(counts[i : i + block]) for i in range(0, len(counts), block)]
            parts = _exchange(axis, rows.contiguous(), sizes, [sizes[axis.rank]] * size)
            rows = parts.unflatten(0, (size, sizes[axis.rank])).sum(0)
            counts = counts[axis.rank * block : (axis.rank + 1) * block]
        return rows

    def redistribution(
        self, sources: np.ndarray, targets: np.ndarray, upload: Callable[[np.ndarray], Tensor]
    ) -> Callable[[Tensor], Tensor]:
        """A function that moves row i of a table from rank `sources[i]` to `targets[i]`.

        Each rank holds its rows in order.
        """
        hops = []
        for dim, axis in enumerate(self.axes):
            size, stride = self.shape[dim], math.prod(self.shape[dim + 1 :])
            here, there = sources // stride % size, targets // stride % size
            holders = sources + (there - here) * stride  # After the exchange along this dimension.
            peers, sources = (there[sources == self.rank], here[holders == self.rank]), holders
            orders = [upload(own.argsort(kind="stable")) for own in peers]
            hops.append((axis, orders, [np.bincount(own, minlength=size).tolist() for own in peers]))

        def move(rows: Tensor) -> Tensor:
            for axis, (leaving, arriving), counts in hops:
                received = _exchange(axis, rows[leaving], *counts)
                rows = torch.empty_like(received).index_copy_(0, arriving, received)
            return rows

        return move

    def all_gather(self, tensor: Tensor) -> Tensor:
        """Every rank's tensor, stacked."""
        if self.size == 1 or self.axes[1:] or self.axes[0].places or not tensor.numel():
            return self.concatenate(tensor.unsqueeze(0), [1] * self.size)
        return all_gather(self.axes[0].group, tensor)

    def all_gather_json(self, value: Any, device: torch.device | None) -> list[Any]:
        """Every rank's value. `device` is as for `control_device`."""
        if self.size == 1:
            return [value]
        device = self.control_device(device)
        text = torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8).to(device)
        sizes = self.all_gather(torch.tensor(len(text), device=device)).tolist()
        return [
            json.loads(part.numpy().tobytes()) for part in self.concatenate(text, sizes).cpu().split(sizes)
        ]

    def exchange(self, rows: Tensor, send_counts: list[int], receive_counts: list[int]) -> Tensor:
        """An all-to-all on a 1-D mesh."""
        return _exchange(self.axes[0], rows, send_counts, receive_counts) if self.axes else rows

    def broadcast(self, tensor: Tensor, source: int = 0) -> Tensor:
        """One rank's tensor. Every rank passes one of that shape."""
        counts = [int(rank == source) for rank in range(self.size)]
        return self.concatenate(tensor[None][: counts[self.rank]], counts)[0]

    def sum_in_place(self, tensor: Tensor) -> None:
        """The back end's own all-reduce, of a contiguous tensor. Unlike `all_reduce`, it makes no copy."""
        for axis in self.axes:
            dist.all_reduce(tensor, group=axis.group)

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """The sum over ranks, bit for bit the same on each."""
        if self.size == 1 or tensor.nbytes < _WORTH_TWO_EXCHANGES:
            return self.all_gather(tensor).sum(0)
        counts = [stop - start for start, stop in chunks(0, tensor.numel(), self.size)]
        return self.concatenate(self.sum_scatter(tensor.flatten(), counts), counts).view(tensor.shape)


def _exchange(axis: Axis, sent: Tensor, send_counts: list[int], receive_counts: list[int]) -> Tensor:
    if len(axis.members) == 1:
        return sent
    received = sent.new_empty((sum(receive_counts), *sent.shape[1:]))
    all_to_all(axis, sent, received, send_counts, receive_counts, blocking=True)
    return received
