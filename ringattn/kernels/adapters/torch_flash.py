"""The FlashAttention-2 inside torch."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from ringattn.kernels.adapters.cpu_flash import CpuFlash
from ringattn.kernels.adapters.varlen import Flash2Kernel, Layout
from ringattn.kernels.contract import HALF, Kernel, Problem, Support


class TorchFlash(Flash2Kernel):
    name = "torch_flash"
    rocm_fault = "on ROCm it lays out its log-sum-exp differently"
    _any_stream = True
    _tflops: ClassVar = {(64, 64): 275, (96, 96): 270, (128, 128): 300, (192, 192): 275, (256, 256): 275}
    supports = Support(
        devices=("cuda",),
        capabilities=(8, 12),
        dtypes=HALF,
        head_sizes=range(8, 257, 8),
        grouped_heads=True,
        masks="varlen",
        deterministic=True,
        tflops=300,
        call_seconds=8e-5,
    )

    def specialize(self, problem: Problem) -> Kernel:
        return CpuFlash() if problem.device.type == "cpu" else self

    def flash_forward(
        self, q: Tensor, k: Tensor, v: Tensor, layout: Layout, scale: float, softcap: float
    ) -> tuple[Tensor, Tensor]:
        keywords = _keywords(layout, scale)
        return torch.ops.aten._flash_attention_forward.default(q, k, v, return_debug_mask=False, **keywords)[
            :2
        ]

    def flash_backward(
        self, tensors: tuple[Tensor, ...], lse: Tensor, layout: Layout, scale: float, softcap: float
    ) -> tuple[Tensor, ...]:
        no_dropout = lse.new_empty(2, dtype=torch.uint64)
        return torch.ops.aten._flash_attention_backward.default(
            *tensors, lse, rng_state=no_dropout, unused=no_dropout, **_keywords(layout, scale)
        )


def _keywords(layout: Layout, scale: float) -> dict[str, Any]:
    return {
        "cum_seq_q": layout.cu_queries,
        "cum_seq_k": layout.cu_keys,
        "max_q": layout.max_queries,
        "max_k": layout.max_keys,
        "dropout_p": 0.0,
        "is_causal": layout.causal,
        "scale": scale,
        "window_size_left": layout.left,
        "window_size_right": layout.right,
    }
