"""Plain Ulysses, the baseline: blocking all-to-alls round one kernel call.

Query, key and value travel in one message, so a step has four transfers and four copies.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from math import ceil
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from .kernels import Attend

_BLOCKING = dist.AllToAllOptions()
_BLOCKING.asyncOp = False

# torch's strided copies move one element a thread, so wider elements make them several times faster.
_WIDE = torch.int64


def ulysses(kernel: Attend, group: dist.ProcessGroup) -> Attend:
    """Attention on contiguous shards, `[batch, tokens, heads, head size]`, from a whole-sequence kernel."""

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        heads, given = q.size(2), k.size(2)
        copies, padded, kv_heads = padded_heads(heads, given, group.size())
        if copies > 1:
            k, v = (t.repeat_interleave(copies, dim=2) for t in (k, v))
        if padded == heads:
            return by_head(kernel, group, q, k, v)
        width = padded // kv_heads * copies  # Of the query heads that share one given key head.
        q = _pad(_pad(q.unflatten(2, (given, -1)), width).flatten(2, 3), padded)
        out = by_head(kernel, group, q, _pad(k, kv_heads), _pad(v, kv_heads))
        return out[:, :, : given * width].unflatten(2, (given, -1))[:, :, :, : heads // given].flatten(2, 3)

    return attend


def by_head(kernel: Callable[..., Tensor], group: dist.ProcessGroup, *shards: Tensor) -> Tensor:
    """Run the kernel on this rank's heads of all tokens. The heads must divide over the ranks."""
    out = kernel(*_Exchange.apply(_split_heads, _split_tokens, group, *shards))
    return _Exchange.apply(_split_tokens, _split_heads, group, out)[0]


@cache
def padded_heads(heads: int, kv_heads: int, world: int) -> tuple[int, int, int]:
    """How often to copy each key head, and the fewest query and key heads that then divide over the ranks."""

    def counts(copies: int) -> tuple[int, int]:
        padded = ceil(kv_heads * copies / world) * world
        return padded * ceil(heads / kv_heads / copies), padded

    copies = min(range(1, heads // kv_heads + 1), key=counts)
    return copies, *counts(copies)


def _pad(tensor: Tensor, heads: int) -> Tensor:
    missing = heads - tensor.size(-2)
    return F.pad(tensor, (0, 0, 0, missing)) if missing else tensor


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, there: Any, back: Any, group: dist.ProcessGroup, *tensors: Tensor) -> Any:
        ctx.back, ctx.group = back, group
        return there(group, tensors)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return None, None, None, *ctx.back(ctx.group, grads)


def _split_heads(group: dist.ProcessGroup, tensors: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """From this rank's tokens of all heads to all tokens of this rank's heads."""
    world, (batch, tokens, _, _) = group.size(), tensors[0].shape
    parts: Sequence[Tensor] = [_wide(t).reshape(batch, tokens, world, -1).transpose(0, 2) for t in tensors]
    received = _all_to_all(group, _join(parts).view(tensors[0].dtype)).flatten(0, 1).transpose(0, 1)
    parts = received.split_with_sizes([t.size(2) * t.size(3) // world for t in tensors], 2)
    return tuple(part.unflatten(2, (-1, t.size(3))) for part, t in zip(parts, tensors, strict=True))


def _split_tokens(group: dist.ProcessGroup, tensors: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """The inverse of `_split_heads`."""
    world, dtype = group.size(), tensors[0].dtype
    parts: Sequence[Tensor] = [_wide(t).flatten(2).transpose(0, 1) for t in tensors]
    received = _all_to_all(group, _join(parts).view(dtype).unflatten(0, (world, -1))).view(_WIDE)
    parts = received.transpose(0, 2).split_with_sizes([part.size(2) for part in parts], 3)
    return tuple(
        part.contiguous().view(dtype).flatten(2).unflatten(2, (-1, t.size(3)))
        for part, t in zip(parts, tensors, strict=True)
    )


def _wide(tensor: Tensor) -> Tensor:
    return (tensor if tensor.stride(-1) == 1 else tensor.contiguous()).view(_WIDE)


def _join(parts: Sequence[Tensor]) -> Tensor:
    return (torch.cat(parts, dim=-1) if len(parts) > 1 else parts[0]).contiguous()


def _all_to_all(group: dist.ProcessGroup, sent: Tensor) -> Tensor:
    received = torch.empty_like(sent)
    work = group.alltoall_base(received, sent, [], [], _BLOCKING)
    if work is not None:  # NCCL runs a blocking call on the current stream, and returns nothing
        work.wait()
    return received
