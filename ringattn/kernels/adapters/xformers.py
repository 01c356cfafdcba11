"""xformers' memory-efficient attention, which picks among its own operators."""

from importlib import import_module
from typing import Any

from torch import Tensor

from ringattn.kernels.adapters.base import Adapter
from ringattn.kernels.adapters.varlen import aligned_lse
from ringattn.kernels.contract import HALF, Support


class XFormers(Adapter):
    """`op` is a pair of its forward and backward operators, such as `MemoryEfficientAttentionCutlassOp`."""

    name = "xformers"
    releases = None
    supports = Support(
        devices=("cuda",),
        capabilities=(8, 12),
        dtypes=HALF,
        head_sizes=range(8, 257, 8),
        value_size=False,
        tflops=280,
        call_seconds=4e-4,
    )

    def __init__(self, *, op: tuple[Any, Any] = (None, None)) -> None:
        self._forward_op, self._backward_op = op

    def load(self) -> None:
        # From 0.0.36 these come from the package mslk. Without it the module imports, and is empty.
        fmha = import_module("xformers.ops.fmha")
        if not getattr(getattr(fmha, "common", None), "_built_with_cuda", True):  # Every call would fail.
            raise ImportError("its library did not load; PyPI's 0.0.35 needs CUDA 12's libcudart.so.12")
        self._forward = fmha.memory_efficient_attention_forward_requires_grad
        self._backward = fmha.memory_efficient_attention_backward
        self._masks = {False: None, True: fmha.LowerTriangularMask()}

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, *, is_causal: bool, scale: float
    ) -> tuple[Tensor, Tensor]:
        out, lse = self._forward(**self._keywords(q, k, v, is_causal), scale=scale, op=self._forward_op)
        return out.transpose(1, 2), lse[:, :, : q.shape[2]]  # Its CUTLASS operator pads to a multiple of 32.

    def backward(
        self,
        grad_out: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        *,
        is_causal: bool,
        scale: float,
    ) -> tuple[Tensor, Tensor, Tensor]:
        dq, dk, dv = self._backward(
            grad=grad_out.transpose(1, 2),
            output=out.transpose(1, 2).contiguous(),  # Its CUTLASS operator assumes these strides.
            lse=aligned_lse(lse),
            **self._keywords(q, k, v, is_causal),
            scale=scale,
            op=self._backward_op,
        )
        return dq.transpose(1, 2), dk.transpose(1, 2), dv.transpose(1, 2)

    def _keywords(self, q: Tensor, k: Tensor, v: Tensor, is_causal: bool) -> dict[str, Any]:
        q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
        return {"query": q, "key": k, "value": v, "attn_bias": self._masks[is_causal]}
