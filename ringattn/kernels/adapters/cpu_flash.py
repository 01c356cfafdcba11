"""torch's flash attention for the CPU."""

import torch
from torch import Tensor

from ringattn.kernels.adapters.base import Adapter
from ringattn.kernels.contract import Support


class CpuFlash(Adapter):
    name = "torch_flash"
    supports = Support(devices=("cpu",), value_size=False, grouped_heads=True, deterministic=True, tflops=0.1)

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, *, is_causal: bool, scale: float
    ) -> tuple[Tensor, Tensor]:
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default(
            q, k, v, is_causal=is_causal, scale=scale
        )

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
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default(
            grad_out, q, k, v, out, lse, dropout_p=0.0, is_causal=is_causal, scale=scale
        )
