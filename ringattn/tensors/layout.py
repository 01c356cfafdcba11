"""Views, allocations and copies."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ringattn._torch.private import unseen_by_modes
from ringattn.plan.ranges import Range


class Field(NamedTuple):
    """One tensor's share of a message."""

    size: int | None  # Of a head. An LSE has none.
    heads: tuple[Range, ...]  # For each section of the message.
    adds: bool = False  # Whether unpacking adds to the tensor, since several ranks return the same head.
    is_strided: bool = False  # Whether its last dimension may have any stride, as attn_mask's may.


def accum_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of sums and log-sum-exps, for inputs of this one."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def tokens_first(tensor: Tensor) -> Tensor:
    return tensor.permute(2, 0, 1, 3)


def tokens_third(tensor: Tensor) -> Tensor:
    return tensor.permute(1, 2, 0, 3)


def empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Callable[[], Tensor]:
    """A function that allocates a contiguous LSE, or a tensor as `empty_output` does."""
    _, heads, tokens, *size = shape
    strides = (tokens * heads * size[0], size[0], heads * size[0], 1) if size else (heads * tokens, tokens, 1)
    return partial(torch.empty_strided, shape, strides, dtype=dtype, device=device)


def empty_output(like: Tensor, shape: Sequence[int]) -> Tensor:
    """With each token's heads together, as kernels prefer."""
    _, heads, tokens, size = shape
    return like.new_empty_strided(shape, (tokens * heads * size, size, heads * size, 1))


def copy_into(target: Tensor, source: Tensor) -> None:
    """`target.copy_(source)`, in 16-byte words where possible: torch's strided copy moves one at a time."""
    target, source = _in_words(target, source)
    target.copy_(source)


def with_zeros(tensor: Tensor, hidden: Tensor) -> Tensor:
    """A copy laid out as `empty_output` does, with zeros for the hidden vectors, made in one pass."""
    result = empty_output(tensor, tensor.shape)
    target, source = _in_words(result, tensor)
    torch.where(hidden, source.new_zeros(()), source, out=target)
    return result


def _in_words(target: Tensor, source: Tensor) -> tuple[Tensor, Tensor]:
    if target.is_cuda and target.dtype == source.dtype and is_aligned(target) and is_aligned(source):
        return target.view(torch.complex128), source.view(torch.complex128)
    return target, source


def is_aligned(tensor: Tensor) -> bool:
    """Whether each vector is contiguous and starts and ends on a 16-byte boundary."""
    *strides, last = tensor.stride()
    elements = math.gcd(tensor.shape[-1], tensor.storage_offset(), *strides)
    return last == 1 and (elements * tensor.element_size() | tensor.data_ptr()) % 16 == 0


def heads_of(tensor: Tensor, heads: Range) -> Tensor:
    start, stop = heads
    return tensor if stop - start == tensor.shape[1] else tensor.narrow(1, start, stop - start)


def stand_in(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """For planning, which reads no values. It takes one element of memory."""
    with unseen_by_modes():
        return torch.empty((), dtype=dtype, device=device).expand(*shape)
