"""torch's memory-efficient attention."""

from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import pad

from ringattn.kernels.adapters.base import Adapter
from ringattn.kernels.adapters.varlen import aligned_lse
from ringattn.kernels.contract import HALF, Problem, Support
from ringattn.tensors.hardware import Gpu


class Efficient(Adapter):
    name = "efficient"
    rocm_fault = "on ROCm it lays out its log-sum-exp differently"
    _tflops: ClassVar = {
        (64, 64): 97,
        (96, 96): 102,
        (128, 128): 128,
        (192, 128): 44,
        (256, 256): 47,
        (512, 512): 46,
    }
    supports = Support(
        devices=("cuda",),
        dtypes=(*HALF, torch.float32),
        head_sizes=range(8, 1025, 8),
        deterministic=True,
        tflops=130,
    )

    def _cuda_fault(self, gpu: Gpu, problem: Problem) -> str | None:
        if problem.dtype == torch.bfloat16 and gpu.capability < (8, 0):
            return "it has no bfloat16 kernel before compute capability 8.0; use float16"
        return None

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, *, is_causal: bool, scale: float
    ) -> tuple[Tensor, Tensor]:
        out, lse, _, _ = torch.ops.aten._scaled_dot_product_efficient_attention.default(
            q, k, v, attn_bias=None, compute_log_sumexp=True, is_causal=is_causal, scale=scale
        )
        return out, lse[:, :, : q.shape[2]]  # It comes padded to a multiple of 32.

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
        no_dropout = torch.empty((), dtype=torch.int64, device="cpu")
        return torch.ops.aten._scaled_dot_product_efficient_attention_backward.default(
            grad_out,
            q,
            k,
            v,
            attn_bias=None,
            out=out.transpose(1, 2).contiguous().transpose(1, 2),  # It assumes these strides.
            logsumexp=aligned_lse(pad(lse, (0, -lse.shape[2] % 32), value=torch.inf)),
            philox_seed=no_dropout,
            philox_offset=no_dropout,
            dropout_p=0.0,
            grad_input_mask=(True, True, True, False),
            is_causal=is_causal,
            scale=scale,
        )[:3]
