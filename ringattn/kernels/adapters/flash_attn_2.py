"""flash-attn 2, from release 2.7."""

from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from ringattn.kernels.adapters.varlen import Flash2Kernel, Layout
from ringattn.kernels.contract import HALF, Support


class FlashAttn2(Flash2Kernel):
    name = "flash_attn_2"
    releases = None
    package = "flash-attn"
    supports = Support(
        devices=("cuda",),
        capabilities=(8, 12),
        dtypes=HALF,
        head_sizes=range(8, 257, 8),
        grouped_heads=True,
        masks="varlen",
        options=("softcap",),  # Its causal ALiBi shifts each row's log-sum-exp, so parts would not merge.
        deterministic=True,
        tflops=300,
        call_seconds=2e-4,
    )

    def load(self) -> None:
        # Its public functions give no backward from a merged log-sum-exp. This import comes first
        # because flash-attn-4 alone makes `flash_attn` importable, with none of this in it.
        self._interface = import_module("flash_attn.flash_attn_interface")
        release = import_module("flash_attn").__version__
        if tuple(map(int, release.split(".")[:2])) < (2, 7):
            raise ImportError(f"flash-attn is {release}; upgrade it to 2.7 or later")

    def flash_forward(
        self, q: Tensor, k: Tensor, v: Tensor, layout: Layout, scale: float, softcap: float
    ) -> tuple[Tensor, Tensor]:
        dense, module = layout.cu_queries is None, self._interface
        forward = module._flash_attn_forward if dense else module._flash_attn_varlen_forward
        return forward(q=q, k=k, v=v, return_softmax=False, **_keywords(layout, scale, softcap))[:2]

    def flash_backward(
        self, tensors: tuple[Tensor, ...], lse: Tensor, layout: Layout, scale: float, softcap: float
    ) -> tuple[Tensor, ...]:
        dense, module = layout.cu_queries is None, self._interface
        backward = module._flash_attn_backward if dense else module._flash_attn_varlen_backward
        grads = tuple(map(torch.empty_like, tensors[1:4]))
        backward(
            **dict(zip(("dout", "q", "k", "v", "out", "dq", "dk", "dv"), tensors + grads, strict=True)),
            softmax_lse=lse,
            deterministic=torch.are_deterministic_algorithms_enabled(),
            **_keywords(layout, scale, softcap),
        )
        return grads


def _keywords(layout: Layout, scale: float, softcap: float) -> dict[str, Any]:
    keywords = {
        "dropout_p": 0.0,
        "softmax_scale": scale,
        "causal": layout.causal,
        "window_size_left": layout.left,
        "window_size_right": layout.right,
        "softcap": softcap,
        "alibi_slopes": None,
    }
    if layout.cu_queries is None:
        return keywords
    return keywords | {
        "cu_seqlens_q": layout.cu_queries,
        "cu_seqlens_k": layout.cu_keys,
        "max_seqlen_q": layout.max_queries,
        "max_seqlen_k": layout.max_keys,
    }
