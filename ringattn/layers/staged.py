"""The gated delta rule on attention-gym's fused kernels, which can stop at the state and go on later.

Each pass then scans only once. Forward takes the fragments' summaries, and after the chain finishes
from their true initial states. Backward mirrors it: `_Finish` gives the initial states' gradients, the
chain turns those into the final states', and from them `_Start` gives the gradients of all the inputs.
"""

from functools import lru_cache
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ringattn._torch.private import unseen_by_modes
from ringattn.layers.scan import Recurrence, Started
from ringattn.tensors import upload

_SIZE = 128


def check_staged(q: Tensor, v: Tensor) -> None:
    if not (q.is_cuda and q.dtype.itemsize == 2 and q.shape[3] == v.shape[3] == _SIZE):
        raise ValueError(
            f"scan='attn_gym' takes float16 or bfloat16 on a GPU, with keys and values of size {_SIZE}; got "
            f"{q.dtype} on {q.device.type}, with sizes {q.shape[3]} and {v.shape[3]}."
        )


class StagedDeltaRule(Recurrence):
    def __init__(self) -> None:
        self._linear = import_module("attn_gym.linear")
        self._stages = import_module("attn_gym.linear.gdn.stages")

    def whole(self, *inputs: Tensor) -> Tensor:
        return self._linear.chunk_gdn(*inputs)[0]

    def start(self, *inputs: Tensor) -> Started:
        count, length = inputs[0].shape[:2]
        cu_seqlens, bounds = _boundaries(count, length, inputs[0].device)
        shared = SimpleNamespace(stages=self._stages, cu_seqlens=cu_seqlens, bounds=bounds)
        summary = _Start.apply(shared, *(tensor.flatten(0, 1)[None] for tensor in inputs))
        final_state, transition = summary.tensor_split([inputs[2].shape[3]], dim=-1)
        return Started(final_state, transition, lambda state: _Finish.apply(shared, state).view_as(inputs[2]))

    def carry(self, transition: Tensor, state: Tensor) -> Tensor:
        return transition @ state


class _Start(torch.autograd.Function):
    """attention-gym's states are `[value size, key size]`, the transpose of ours."""

    @staticmethod
    def forward(ctx: Any, shared: SimpleNamespace, *inputs: Tensor) -> Tensor:
        ctx.shared = shared
        shared.forward = shared.stages.chunk_gdn_prepare(*inputs, cu_seqlens=shared.cu_seqlens)
        return shared.forward.state_summaries(shared.bounds).mT

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_summary: Tensor) -> tuple[Tensor | None, ...]:
        backward = vars(ctx.shared).pop("backward")
        # It knows the true initial state, so this covers the transition's gradient too.
        return None, *backward.run(grad_summary[..., : backward.saved.v.shape[3]].mT)[:5]


class _Finish(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shared: SimpleNamespace, state: Tensor) -> Tensor:
        forward, state = vars(shared).pop("forward"), state.mT.contiguous()
        ctx.shared, ctx.scale = shared, forward.scale
        ctx.save_for_backward(state, *forward.saved)
        return forward.run(state)[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_out: Tensor) -> tuple[None, Tensor]:
        shared, (state, *saved) = ctx.shared, ctx.saved_tensors
        saved = shared.stages.ChunkGDNSaved(*saved)
        shared.backward = shared.stages.chunk_gdn_prepare_backward(saved, grad_out, state, scale=ctx.scale)
        return None, shared.backward.state_grad_summaries(shared.bounds)[:, :, : state.shape[2]].mT


@lru_cache(maxsize=256)
def _boundaries(count: int, length: int, device: torch.device) -> tuple[Tensor | None, Tensor]:
    """Of fragments end to end: `cu_seqlens` if there are several, and each one's start and stop."""
    edges = np.arange(count + 1, dtype=np.int32) * length
    with unseen_by_modes():
        return upload(edges, device) if count > 1 else None, upload(
            np.stack([edges[:-1], edges[1:]], 1), device
        )
