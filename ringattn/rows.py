"""A choice of tokens, and the memory layouts that make moving them cheap.

Tensors inside ringattn are indexed `[batch, heads, tokens, size]`, whatever their strides.
"""

from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ringattn.plan.ranges import Range, coalesce, length


def upload(array: np.ndarray, device: torch.device | str) -> Tensor:
    """Copy a table to the device without making the host wait."""
    with torch.inference_mode(False):  # Tables are cached, and may later be saved for backward.
        table = torch.from_numpy(np.ascontiguousarray(array))
        if torch.device(device).type == "cuda" and table.numel():
            return table.pin_memory().to(device, non_blocking=True)
        return table.to(device)


def expand(ranges: Sequence[Range]) -> np.ndarray:
    """Every number in the ranges, in order."""
    starts, stops = np.array(ranges, dtype=np.int64).reshape(-1, 2).T
    sizes = stops - starts
    return np.repeat(starts - (sizes.cumsum() - sizes), sizes) + np.arange(sizes.sum())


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


class Rows:
    """Token positions in a tensor: usually one slice, but any order, with repeats, will do."""

    def __init__(self, ranges: Iterable[Range], *, reverse: bool = False) -> None:
        self.ranges = coalesce(ranges)
        self.reverse = reverse
        self.count = length(self.ranges)
        self.start = min((start for start, _ in self.ranges), default=0)
        self.stop = max((stop for _, stop in self.ranges), default=0)
        self.is_slice = len(self.ranges) <= 1 and not reverse
        self._uploaded: dict[tuple[str, torch.device], Tensor] = {}

    @cached_property
    def positions(self) -> np.ndarray:
        return expand(self.ranges)[:: -1 if self.reverse else 1].copy()

    @cached_property
    def sources(self) -> np.ndarray:
        """`[repeats, stop - start]`: where each position of the span comes in these rows, or -1."""
        order = np.argsort(self.positions, kind="stable")
        columns = self.positions[order] - self.start
        counts = np.bincount(columns)
        repeat = np.arange(self.count) - (counts.cumsum() - counts)[columns]
        table = np.full((counts.max(), len(counts)), -1, dtype=np.int32)
        table[repeat, columns] = order
        return table

    def on(self, device: torch.device, table: str = "positions") -> Tensor:
        if (table, device) not in self._uploaded:
            self._uploaded[table, device] = upload(getattr(self, table), device)
        return self._uploaded[table, device]

    def covers(self, tokens: int) -> bool:
        return self.is_slice and self.count == tokens

    def select(self, tensor: Tensor, dim: int = 0) -> Tensor:
        if self.is_slice:
            return tensor if self.count == tensor.shape[dim] else tensor.narrow(dim, self.start, self.count)
        return tensor.index_select(dim, self.on(tensor.device))

    def take(self, tensor: Tensor) -> Tensor:
        """These tokens of a `[batch, heads, tokens, ...]` tensor: a view if they are a slice."""
        if self.is_slice or tensor.dim() == 3:
            return self.select(tensor, 2)
        return tokens_third(self.select(tokens_first(tensor)))

    def inverse(self) -> "Rows":
        """The rows that undo these, which must be a permutation."""
        placed, offset = [], 0
        for start, stop in self.ranges:
            placed.append((start, offset, offset + stop - start))
            offset += stop - start
        return Rows((start, stop) for _, start, stop in sorted(placed))


def pack(tensors: Sequence[Tensor]) -> Tensor:
    """A contiguous `[tokens, batch, heads, sizes]` buffer of tensors side by side, whose rows can be sent."""
    if len(tensors) == 1 and (buffer := tokens_first(tensors[0])).is_contiguous():
        return buffer
    batch, heads, tokens, _ = tensors[0].shape
    sizes = [tensor.shape[3] for tensor in tensors]
    buffer = tensors[0].new_empty((tokens, batch, heads, sum(sizes)))
    for target, tensor in zip(unpack(buffer, sizes), tensors, strict=True):
        copy_into(target, tensor)
    return buffer


def unpack(buffer: Tensor, sizes: Sequence[int]) -> Sequence[Tensor]:
    return tokens_third(buffer).split_with_sizes(sizes, 3)


def heads_of(tensor: Tensor, heads: Range) -> Tensor:
    start, stop = heads
    return tensor if stop - start == tensor.shape[1] else tensor.narrow(1, start, stop - start)
