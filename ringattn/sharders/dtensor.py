"""Where a sharder's mesh lies in a `DTensor`'s, and sharding one."""

from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from ringattn.sharders.batch_plan import BatchPlan


class SharderLike(Protocol):
    """What this file needs of the public class, which is built on it."""

    seq_len: int
    local_len: int
    _plan: BatchPlan
    _multiple_of: int
    _group_names: tuple[str, ...]
    _members: tuple[int, ...]

    def shard(self, tensor: Tensor, dim: int, *, fill: float = 0) -> Tensor: ...

    def unshard(self, tensor: Tensor, dim: int, *, sum_grad: bool = False) -> Tensor: ...


def is_dtensor(tensor: object) -> bool:
    # Importing DTensor is slow, and whoever holds one has done it.
    return type(tensor) is not Tensor and hasattr(tensor, "device_mesh") and hasattr(tensor, "placements")


def context_dims(tensor: Any, sharder: SharderLike | None) -> list[int]:
    """The dimensions of the tensor's mesh that are the sharder's; none if it spans other ranks only."""
    if sharder is None:
        return []
    mesh = tensor.device_mesh
    names = [mesh.get_group(dim).group_name for dim in range(mesh.ndim)]
    dims = [names.index(name) for name in sharder._group_names if name in names]
    if dims and (len(dims) != len(sharder._group_names) or dims != sorted(dims)):
        raise ValueError("A DTensor's mesh must hold both dimensions of the sharder's, in order, or neither.")
    if dims and sharder._multiple_of > 1:
        raise ValueError(
            "With multiple_of, a DTensor cannot span the sharder's mesh. Pass tensor.to_local()."
        )
    for dim in range(mesh.ndim):
        ranks = dist.get_process_group_ranks(mesh.get_group(dim))
        if dim not in dims and len([rank for rank in ranks if rank in sharder._members]) > 1:
            raise ValueError(
                f"Dimension {dim} of the DTensor's mesh shares ranks with the sharder's mesh, but is not it. "
                'Build the sharder on a slice of the same mesh, such as mesh["cp"].'
            )
    return dims


def shard(sharder: SharderLike, tensor: Any, dim: int, fill: float) -> Tensor:
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    dims = _checked_dims(sharder, tensor, dim, Replicate())
    if dims and not sharder._plan.is_even:
        raise ValueError(
            f"A DTensor must be sharded evenly, but this sharder gives the ranks {sharder._plan.counts} "
            f"of {sharder.seq_len} tokens. Choose a length that divides, or pass tensor.to_local()."
        )
    local = tensor.to_local(grad_placements=_replaced(tensor, dims, Partial()))
    return _wrap(
        DTensor, sharder.shard(local, dim, fill=fill), tensor, dims, Shard(dim), dim, sharder.local_len
    )


def unshard(sharder: SharderLike, tensor: Any, dim: int, sum_grad: bool, dims: list[int]) -> Tensor:
    from torch.distributed.tensor import DTensor, Replicate

    whole = sharder.unshard(tensor.to_local(), dim, sum_grad=sum_grad)
    return _wrap(DTensor, whole, tensor, dims, Replicate(), dim, sharder.seq_len)


def sharded_dims(sharder: SharderLike, tensor: Any, dim: int) -> list[int]:
    from torch.distributed.tensor import Shard

    return _checked_dims(sharder, tensor, dim, Shard(dim))


def _checked_dims(sharder: SharderLike, tensor: Any, dim: int, expected: Any) -> list[int]:
    dims = context_dims(tensor, sharder)
    for d, placement in enumerate(tensor.placements):
        if placement != expected if d in dims else placement.is_shard(dim) or placement.is_partial():
            raise ValueError(
                f"The DTensor has placements {tensor.placements}; expected {expected!r} over the sharder's "
                f"mesh, and dim {dim} whole over any other. Redistribute it first."
            )
    return dims


def _replaced(tensor: Any, dims: list[int], placement: Any) -> list[Any]:
    return [placement if d in dims else old for d, old in enumerate(tensor.placements)]


def _wrap(
    kind: Any, local: Tensor, like: Any, dims: list[int], placement: Any, dim: int, tokens: int
) -> Tensor:
    shape = [tokens if d == dim and not dims else size for d, size in enumerate(like.shape)]
    return from_local(kind, local, like.device_mesh, _replaced(like, dims, placement), shape)


def from_local(kind: Any, local: Tensor, mesh: Any, placements: list[Any], shape: list[int]) -> Tensor:
    """A DTensor of a stated shape, since heads may be sharded unevenly."""
    strides = [1]
    for size in shape[:0:-1]:
        strides.insert(0, strides[0] * size)
    return kind.from_local(
        local.contiguous(), mesh, placements, shape=torch.Size(shape), stride=tuple(strides)
    )
