"""Combine partial results in float32 or wider: outputs by their log-sum-exp, and gradients by addition."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ringattn.tensors.index import TokenIndex
from ringattn.tensors.layout import accum_dtype, empty_output
from ringattn.tensors.triton_launcher import TENSORS_PER_LAUNCH, Site
from ringattn.tensors.triton_support import sample, suits_triton, trial

PARTS_PER_PASS = TENSORS_PER_LAUNCH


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


class Merger:
    """Totals up to three parts. A token that no part has gets zeros, and an LSE of -inf.

    Args:
        shape: Of the total, or of those of its heads that begin at `first_head`.
        spans: For each part, which tokens it holds, and where the heads to merge begin in it.
        in_place: Whether the first part is the total itself. Only the others' tokens are then touched.
    """

    def __init__(
        self,
        shape: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
        spans: list[tuple[TokenIndex, int]],
        in_place: bool = False,
        first_head: int = 0,
    ) -> None:
        self.shape, self.spans, self.in_place, self.first_head = shape, spans, in_place, first_head
        self._site = Site() if spans and 0 not in shape and suits_triton(device, dtype) else None
        for tokens, _ in spans if self._site else ():
            tokens.prepare(device, "sources")

    def __call__(self, totals: list[Tensor], parts: list[Tensor]) -> None:
        """`totals` is the total, and an output's LSE. `parts` are the parts, and then their LSEs."""
        if self._site:
            self._site.launch(totals + parts, [], self._describe_launch, totals, parts)
            return
        into, *total_lse = (total.narrow(1, self.first_head, self.shape[1]) for total in totals)
        total = into.to(accum_dtype(into.dtype))
        if not self.in_place:
            total.zero_()
            for own in total_lse:
                own.fill_(-math.inf)
        for i, (tokens, first_head) in list(enumerate(self.spans))[self.in_place :]:
            value, *lse = (part.narrow(1, first_head, self.shape[1]) for part in parts[i :: len(self.spans)])
            index, value = tokens.on(total.device), value.to(total.dtype)
            if total_lse:
                outs, lses = [tokens.take(total), value], [tokens.take(total_lse[0]), lse[0]]
                total[:, :, index], total_lse[0][:, :, index] = merge_stacked(
                    torch.stack(outs), torch.stack(lses)
                )
            else:
                total.index_add_(2, index, value)
        if total is not into:
            into.copy_(total)

    def _describe_launch(self, totals: list[Tensor], parts: list[Tensor]) -> Any:
        from ringattn.tensors.merge_triton import describe_launch

        return describe_launch(self.shape, self.spans, self.in_place, self.first_head, totals, parts)


def merge(like: Tensor, parts: list[tuple[TokenIndex, Sequence[Tensor]]]) -> Sequence[Tensor]:
    """A new total of parts that are each `[gradient]` or `[output, LSE]`, for a merge that happens once."""
    tokens, tensors = zip(*parts, strict=True)
    if len(parts) == 1 and tokens[0].covers(like.shape[2]):
        return tensors[0]
    totals = [empty_output(like, like.shape), *(lse.new_empty(like.shape[:3]) for lse in tensors[0][1:])]
    merger = Merger(like.shape, like.dtype, like.device, [(own, 0) for own in tokens])
    merger(totals, [tensor for kind in zip(*tensors, strict=True) for tensor in kind])
    return totals


@trial
def _small_merge(device: torch.device) -> dict[str, Tensor]:
    shape, some = (2, 3, 50, 24), TokenIndex([(31, 50), (2, 13)])
    outs = [sample(*shape, device=device), sample(2, 3, some.count, 24, device=device)]
    lses = [sample(*out.shape[:3], device=device, dtype=torch.float32) for out in outs]
    merger = Merger(shape, torch.bfloat16, device, [(TokenIndex.all(50), 0), (some, 0)])
    for _ in range(2):  # A second launch takes a short cut through Triton's internals.
        merger(totals := [torch.zeros_like(outs[0]), torch.zeros_like(lses[0])], outs + lses)
    return {"output": totals[0], "LSE": totals[1]}
