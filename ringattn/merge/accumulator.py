"""A running total of partial results, in float32 or wider."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ringattn.merge.part import Part
from ringattn.rows import Rows, copy_into, empty_output
from ringattn.triton_program import suits_triton


def wide(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def merge_stacked(outs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
    """Merge partial outputs along the first dimension.

    Kernels mark a row that saw nothing with either infinity, and may leave anything in its output.
    """
    lses = lses.masked_fill(lses == math.inf, -math.inf)
    top = lses.amax(0).nan_to_num(math.nan, neginf=0.0)
    weights = (lses - top).exp()
    total = weights.sum(0)
    weights = (weights / total.clamp(min=1)).unsqueeze(-1)
    return (torch.where(weights == 0, 0, outs) * weights).sum(0), top + total.log()


class Accumulator:
    """Parts wait in pairs, so that two need no wide buffer and the last is fused with the final cast.

    With `owns_parts`, the last pass may write into a part, and then touches only the other's rows.
    """

    def __init__(
        self, like: Tensor, shape: Sequence[int], *, softmax: bool = False, owns_parts: bool = False
    ) -> None:
        self._like, self._shape, self._softmax, self._owns_parts = like, tuple(shape), softmax, owns_parts
        self._parts: list[Part] = []
        self._total: Part | None = None

    def add(self, rows: Rows, value: Tensor, lse: Tensor | None = None) -> None:
        if rows.count:
            self.settle()
            self._parts.append(Part(rows, value, lse))

    def settle(self) -> None:
        """Fold what waits into the total, which frees its memory."""
        if len(self._parts) == 2:
            if self._total is None:
                self._total = self._new_part(empty_output(self._like, self._shape, wide(self._like.dtype)))
            _combine(self._total, self._parts)
            self._parts = [self._total]

    def result(self, into: Tensor | None = None) -> Part:
        """The total, in the dtype of `like`. Rows that got no part are zero, with a log-sum-exp of -inf."""
        if len(self._parts) == 1 and self._parts[0].rows.covers(self._shape[2]):
            only = self._parts[0]
            if into is None:
                dtype = self._like.dtype
                return only if only.value.dtype == dtype else only._replace(value=only.value.to(dtype))
            copy_into(into, only.value)
            return only._replace(value=into)
        if into is None and self._owns_parts and len(self._parts) == 2 and suits_triton(self._like):
            for (rows, value, lse), other in (self._parts, self._parts[::-1]):
                if rows.covers(self._shape[2]) and value.dtype == self._like.dtype and value.stride(3) == 1:
                    result = Part(rows, value, None if lse is None else lse.contiguous())
                    _combine(result, [result, other])
                    return result
        result = self._new_part(empty_output(self._like, self._shape) if into is None else into)
        _combine(result, self._parts)
        return result

    def _new_part(self, value: Tensor) -> Part:
        lse = value.new_empty(self._shape[:3], dtype=wide(value.dtype)) if self._softmax else None
        return Part(Rows.all(self._shape[2]), value, lse)


def _combine(target: Part, parts: list[Part]) -> None:
    """Overwrite `target` with the total of up to two parts. The first may be `target` itself."""
    value = target.value
    if parts and suits_triton(value):
        from ringattn.merge.fused import combine

        combine(target, parts)
        return
    total = target
    if parts and parts[0] is target:
        parts = parts[1:]
    else:
        total = target._replace(value=torch.zeros_like(value, dtype=wide(value.dtype)))
        if total.lse is not None:
            total.lse.fill_(-math.inf)
    for rows, part, lse in parts:
        index = rows.on(value.device)
        part = part.to(total.value.dtype)
        if total.lse is None or lse is None:
            total.value.index_add_(2, index, part)
        else:
            outs, lses = torch.stack([rows.take(total.value), part]), torch.stack([rows.take(total.lse), lse])
            total.value[:, :, index], total.lse[:, :, index] = merge_stacked(outs, lses)
    if total is not target:
        value.copy_(total.value)
