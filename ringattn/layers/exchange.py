"""Let the ranks' cut fragments meet, differentiably.

Heads and channels are independent. So each rank receives a slice of them from every fragment, works out
that slice of every fragment's start, and sends it back. Unlike an all-gather, what a rank sends and
computes does not grow with the number of ranks.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from ringattn.comm import Group, Turn, seal_again
from ringattn.comm.transport import Axis, all_to_all
from ringattn.layers.call import LayerCall


def across_ranks(call: LayerCall, rows: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
    """This rank's rows of `function(all ranks' rows)`. Both are `[cut fragments, heads, ...]`."""
    group, counts, heads = call.fragments.group, call.fragments.cut_counts, rows.shape[1]
    if heads % group.size:
        rows = F.pad(rows, (0, 0) * (rows.dim() - 2) + (0, -heads % group.size))
    transfers = []
    for dim, size in reversed(list(enumerate(group.shape))):
        first = group.rank // math.prod(group.shape[dim:]) * size
        if size > 1:
            own, theirs = [len(rows)] * size, counts[first : first + size]
            transfers.append(_Transfer(group, group.axes[dim], own, theirs, call.signature))
            rows = rows.unflatten(1, (size, -1)).transpose(0, 1).flatten(0, 1)
            rows = _AllToAll.apply(rows, transfers[-1], len(transfers) == 1, False)
        counts = [sum(counts[i : i + size]) for i in range(0, len(counts), size)]
    rows = function(rows)
    for transfer in reversed(transfers):
        rows = _AllToAll.apply(rows, transfer.back(), False, transfer is transfers[0])
        rows = rows.unflatten(0, (len(transfer.send_counts), -1)).transpose(0, 1).flatten(1, 2)
    return rows[:, :heads] if heads % group.size else rows


class _Transfer(NamedTuple):
    group: Group
    axis: Axis
    send_counts: list[int]
    receive_counts: list[int]
    signature: str

    def back(self) -> "_Transfer":
        return self._replace(send_counts=self.receive_counts, receive_counts=self.send_counts)

    def run(self, sent: Tensor, is_first: bool, is_last: bool, forward: int | None = None) -> Tensor:
        """A pass's first transfer carries its stamp, and its last gives NaN if the stamps differed."""
        received = sent.new_empty(sum(self.receive_counts), *sent.shape[1:])
        with Turn(self.group, self.signature, sent.device, forward, sends=is_first, is_barrier=True) as turn:
            counts = self.send_counts, self.receive_counts
            all_to_all(self.axis, sent.contiguous(), received, *counts, blocking=True)
            turn.seal([received])
        if is_last:
            seal_again(self.group, [received])
        return received


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sent: Tensor, transfer: _Transfer, is_first: bool, is_last: bool) -> Tensor:
        received = transfer.run(sent, is_first, is_last)
        ctx.transfer, ctx.place = transfer, (is_last, is_first, transfer.group.history.last_forward)
        # A checkpoint recomputes up to its last saved tensor, which must include this on every rank.
        ctx.save_for_backward(sent.new_empty(0))
        return received

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        _ = ctx.saved_tensors  # Any recomputation's exchanges come first, on every rank.
        return ctx.transfer.back().run(grad, *ctx.place), None, None, None
