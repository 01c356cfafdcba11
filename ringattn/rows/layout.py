"""Views, allocations and copies."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ringattn.plan.ranges import Range
from ringattn.replay import constant


@constant
def upload(array: np.ndarray, device: torch.device | str) -> Tensor:
    """Copy a table to the device without making the host wait."""
    with torch.inference_mode(False):  # Tables are cached, and may later be saved for backward.
        table = torch.from_numpy(np.ascontiguousarray(array))
        if torch.device(device).type == "cuda" and table.numel():
            return table.pin_memory().to(device, non_blocking=True)
        return table.to(device)


def tokens_first(tensor: Tensor) -> Tensor:
    return tensor.permute(2, 0, 1, 3)


def tokens_third(tensor: Tensor) -> Tensor:
    return tensor.permute(1, 2, 0, 3)


def empty_output(like: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    """A `[batch, heads, tokens, size]` tensor with each token's heads together, as kernels prefer."""
    _, heads, tokens, size = shape
    return like.new_empty_strided(shape, (tokens * heads * size, size, heads * size, 1), dtype=dtype)


def copy_into(target: Tensor, source: Tensor) -> None:
    """`target.copy_(source)`, in 16-byte words where possible: torch's strided copy moves one at a time."""
    if target.is_cuda and target.dtype == source.dtype and is_aligned(target) and is_aligned(source):
        target, source = target.view(torch.complex128), source.view(torch.complex128)
    target.copy_(source)


def is_aligned(tensor: Tensor) -> bool:
    """Whether each vector is contiguous and starts and ends on a 16-byte boundary."""
    *strides, last = tensor.stride()
    bits = tensor.shape[-1] | int(tensor.storage_offset())
    for stride in strides:
        bits |= stride
    return last == 1 and (bits * tensor.element_size() | tensor.data_ptr()) % 16 == 0


def heads_of(tensor: Tensor, heads: Range) -> Tensor:
    start, stop = heads
    return tensor if stop - start == tensor.shape[1] else tensor.narrow(1, start, stop - start)
