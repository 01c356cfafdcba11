"""Two collectives that every call may make, without the checks that take most of torch's time for them."""

from functools import cache
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import AllgatherOptions


def all_reduce_maximum(group: Any, tensor: Tensor, blocking: bool) -> list[Any]:
    """In place. Returns what to wait for. A blocking call runs on the current stream."""
    work = group.allreduce([tensor], _maximum(blocking))
    if blocking and work is not None:
        work.wait()
    return [] if blocking else [work]


def all_gather(group: Any, tensor: Tensor) -> Tensor:
    """Stacked in the order of the group's ranks, on the current stream."""
    stacked = tensor.new_empty(group.size(), *tensor.shape)
    if (
        work := group._allgather_base(stacked.view(-1), tensor.contiguous().view(-1), _in_stream())
    ) is not None:
        work.wait()
    return stacked


@cache
def _maximum(blocking: bool) -> Any:
    options: Any = dist.AllreduceOptions()
    options.reduceOp, options.asyncOp = dist.ReduceOp.MAX, not blocking
    return options


@cache
def _in_stream() -> Any:
    options: Any = AllgatherOptions()
    options.asyncOp = False
    return options
