"""Combine partial results in float32 or wider: outputs by their log-sum-exp, and gradients by addition."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ringattn.tensors.index import TokenIndex
from ringattn.tensors.layout import accum_dtype, empty
from ringattn.tensors.triton_launcher import suits_triton

PARTS_PER_PASS = 3


class Partial(NamedTuple):
    """A result for some tokens: an output with its LSE, or a gradient without."""

    tokens: TokenIndex
    value: Tensor
    lse: Tensor | None = None
    writable: bool = False  # Whether a merge may overwrite it.
    first_head: int = 0  # Where the heads to merge begin, if it holds more.


def merge_stacked(outs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
    """Merge partial outputs along the first dimension.

    Kernels mark a row that saw nothing with either infinity, and may leave anything in its output.
    """
    lses = lses.masked_fill(lses == math.inf, -math.inf)
    row_max = lses.amax(0).nan_to_num(math.nan, neginf=0.0)
    weights = (lses - row_max).exp()
    row_sum = weights.sum(0)
    weights = (weights / row_sum.clamp(min=1)).unsqueeze(-1)
    return (torch.where(weights == 0, 0, outs) * weights).sum(0), row_max + row_sum.log()


def merge(
    parts: list[Partial],
    shape: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
    *,
    with_lse: bool = False,
    into: Partial | None = None,
) -> Partial:
    """The total of the parts. A token that no part has gets zeros, and an LSE of -inf.

    Without `into`, the total takes the place of a part if it can. Only the other parts' tokens are
    then touched, which makes merging a window's halo nearly free.
    """
    while len(parts) > PARTS_PER_PASS:
        total = merge(parts[:PARTS_PER_PASS], shape, accum_dtype(dtype), device, with_lse=with_lse)
        parts = [total, *parts[PARTS_PER_PASS:]]
    if into is None:
        for i, part in enumerate(parts):
            value = part.value
            if value.shape == shape and value.dtype == dtype and part.tokens.is_slice:
                if len(parts) == 1:
                    return part
                if part.writable and value.stride(3) == 1:
                    into, parts = part, [part, *parts[:i], *parts[i + 1 :]]
                    break
        else:
            lse = empty(shape[:3], accum_dtype(dtype), device) if with_lse else None
            into = Partial(TokenIndex.all(shape[2]), empty(shape, dtype, device), lse, writable=True)
    assert into is not None
    if parts and 0 not in shape and suits_triton(device, dtype):
        _triton().merge(into, parts, shape)
    else:
        _merge_in_torch(into, parts, shape)
    return into


def _merge_in_torch(into: Partial, parts: list[Partial], shape: Sequence[int]) -> None:
    def heads(tensor: Tensor, part: Partial) -> Tensor:
        return tensor.narrow(1, part.first_head, shape[1])

    total = heads(into.value, into).to(accum_dtype(into.value.dtype))
    total_lse = None if into.lse is None else heads(into.lse, into)
    if parts and parts[0] is into:
        parts = parts[1:]
    else:
        total.zero_()
        if total_lse is not None:
            total_lse.fill_(-math.inf)
    for part in parts:
        index, value = part.tokens.on(total.device), heads(part.value, part).to(total.dtype)
        if total_lse is None or part.lse is None:
            total.index_add_(2, index, value)
        else:
            outs = torch.stack([part.tokens.take(total), value])
            lses = torch.stack([part.tokens.take(total_lse), heads(part.lse, part)])
            total[:, :, index], total_lse[:, :, index] = merge_stacked(outs, lses)
    if total.dtype != into.value.dtype:
        heads(into.value, into).copy_(total)


@cache
def _triton() -> Any:
    from ringattn.tensors import merge_triton

    return merge_triton
