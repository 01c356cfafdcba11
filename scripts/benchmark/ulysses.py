"""Plain Ulysses, the baseline: blocking all-to-alls round one kernel call.

Query, key and value travel in one message, so a step has four transfers and four copies.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .kernels import Attend

_BLOCKING = dist.AllToAllOptions()
_BLOCKING.asyncOp = False

# torch's strided copies move one element a thread, so wider elements make them several times faster.
_WIDE = torch.int64


def ulysses(kernel: Attend, group: dist.ProcessGroup) -> Attend:
    """Attention on contiguous shards, `[1, tokens, heads, head size]`, from a whole-sequence kernel."""
    world = group.size()

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if k.size(2) < world:
            k, v = (t.repeat_interleave(world // t.size(2), dim=2) for t in (k, v))
        out = kernel(*_Exchange.apply(_split_heads, _split_tokens, group, q, k, v))
        return _Exchange.apply(_split_tokens, _split_heads, group, out)[0]

    return attend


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
    world, (_, tokens, _, size) = group.size(), tensors[0].shape
    parts = [t.reshape(tokens, world, -1, size).view(_WIDE).transpose(0, 1) for t in tensors]
    received = _all_to_all(group, _join(parts).view(tensors[0].dtype))
    return received.view(1, world * tokens, -1, size).split_with_sizes([part.size(2) for part in parts], 2)


def _split_tokens(group: dist.ProcessGroup, tensors: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """The inverse of `_split_heads`."""
    world, (_, tokens, _, size), dtype = group.size(), tensors[0].shape, tensors[0].dtype
    sent = _join([t.view(_WIDE) for t in tensors]).view(dtype).view(world, tokens // world, -1, size)
    parts = _all_to_all(group, sent).view(_WIDE).transpose(0, 1)
    return tuple(
        part.contiguous().view(dtype).view(1, tokens // world, -1, size)
        for part in parts.split_with_sizes([t.size(2) for t in tensors], 2)
    )


def _join(parts: list[Tensor]) -> Tensor:
    return (torch.cat(parts, dim=2) if len(parts) > 1 else parts[0]).contiguous()


def _all_to_all(group: dist.ProcessGroup, sent: Tensor) -> Tensor:
    received = torch.empty_like(sent)
    work = group.alltoall_base(received, sent, [], [], _BLOCKING)
    if work is not None:  # NCCL runs a blocking call on the current stream, and returns nothing
        work.wait()
    return received
