"""Smooth the keys for a kernel that rounds them: subtract their mean, which would use up its precision.

That shifts all of a query's scores alike, so only the LSE changes. All ranks take out the same mean, before
the keys travel. A mean for each block would have to be put back in backward, where it magnifies dq's error.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ringattn.api.arguments import Callbacks, Config, Inputs, from_bhsd, to_bhsd
from ringattn.api.call import Call
from ringattn.comm import Group
from ringattn.plan.sequence import Visibility
from ringattn.runtime.executor import running
from ringattn.sharders.batch_plan import BatchPlan
from ringattn.tensors import upload


class SmoothedCall(Call):
    def __init__(
        self,
        inputs: Inputs,
        queries: BatchPlan,
        keys: BatchPlan,
        config: Config,
        callbacks: Callbacks,
        saves_received: bool,
    ) -> None:
        # The LSE's gradient needs the mean again, and so the keys themselves.
        super().__init__(inputs, queries, keys, config, callbacks, saves_received and not config.return_lse)
        if inputs.sinks is not None:
            raise ValueError(
                f"The kernel {self.kernel.name!r} takes no sinks, since it shifts the scores beside them. "
                "Use another kernel."
            )
        self.sends, self.peers = queries.group.size > 1, None
        self._scale = self._sign * self._fixed_modifiers.scale
        unseen = ~_seen_keys(self.job.plan.mask)[:, None, keys.indices, None]
        self._unseen = upload(unseen, self.device) if unseen.any() else None

    def forward(
        self, inputs: Inputs, callbacks: Callbacks, group: Group
    ) -> tuple[Tensor, Tensor, list[Tensor]]:
        with running(self.forward_schedule, group, self.device):
            inputs, scaled_mean = self._smoothed(inputs, group)
        out, lse, received = super().forward(inputs, callbacks, group)
        return out, lse + self._shift(inputs, scaled_mean) if self.config.return_lse else lse, received

    def backward(
        self,
        grad_out: Tensor,
        grad_lse: Tensor | None,
        saved: Sequence[Any],
        callbacks: Callbacks,
        group: Group,
    ) -> list[Tensor | None]:
        if not self._saves_shards:  # What it has saved is smooth.
            return super().backward(grad_out, grad_lse, saved, callbacks, group)
        with running(self.backward_schedule, group, self.device):
            (inputs, scaled_mean), (out, lse, *received) = (
                self._smoothed(Inputs(*saved[:7]), group),
                saved[7:],
            )
            lse = lse - self._shift(inputs, scaled_mean) if self.config.return_lse else lse
        dq, *grads = super().backward(grad_out, grad_lse, [*inputs, out, lse, *received], callbacks, group)
        if dq is not None and grad_lse is not None and self.config.return_lse:
            more = grad_lse.masked_fill(lse == -torch.inf, 0)[..., None] * scaled_mean
            dq = (dq + from_bhsd(more, self.config.layout)).to(dq.dtype)
        return [dq, *grads]

    def _smoothed(self, inputs: Inputs, group: Group) -> tuple[Inputs, Tensor]:
        """Also the mean key times the softmax scale, for each query head: `[batch, heads, 1, size]`."""
        layout, unseen = self.config.layout, self._unseen
        key = to_bhsd(inputs.key, layout)
        sums = key.new_full((2, *key.shape[:2], 1, key.shape[3]), torch.nan, dtype=torch.float32)
        try:
            sums[0] = (key if unseen is None else key.masked_fill(unseen, 0)).sum(2, True, dtype=sums.dtype)
            sums[1].fill_(key.shape[2]).sub_(0 if unseen is None else unseen.sum(2, True))
        finally:  # The other ranks are waiting for it.
            total, count = group.all_reduce(sums)
        mean = (total / count.clamp(min=1)).to(key.dtype)
        scaled_mean = (
            mean.float().repeat_interleave(self.job.heads.heads // key.shape[1], dim=1) * self._scale
        )
        return inputs._replace(key=from_bhsd(key - mean, layout)), scaled_mean

    def _shift(self, inputs: Inputs, scaled_mean: Tensor) -> Tensor:
        shift, padded = (to_bhsd(inputs.query, self.config.layout) * scaled_mean).sum(3), self._padded[0]
        return shift if padded is None else shift.masked_fill(padded[..., 0], 0)


def _seen_keys(mask: Visibility) -> np.ndarray:
    """`[samples, keys]`: those that some query sees. A cache's empty rows would dilute the mean."""
    seen = np.zeros(mask.samples * mask.keys.length, dtype=bool)
    for block in mask.blocks:
        seen[block.k_start : block.k_stop] = True
    return seen.reshape(mask.samples, -1)
