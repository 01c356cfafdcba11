"""flash-attn 3, which is built from the `hopper` folder of flash-attention."""

import inspect
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from ringattn.kernels.adapters.varlen import Layout, VarlenKernel
from ringattn.kernels.contract import HALF, Support


class FlashAttn3(VarlenKernel):
    """`forward_settings` and `backward_settings` go to its two functions as keywords, such as `sm_margin`."""

    name = "flash_attn_3"
    releases = None
    rocm_fault = "it does not run on ROCm"
    supports = Support(
        devices=("cuda",),
        capabilities=(9, 9),
        dtypes=HALF,
        head_sizes=range(8, 257, 8),
        grouped_heads=True,
        masks="varlen",
        options=("softcap",),
        tflops=600,
        call_seconds=2e-4,
    )

    def __init__(
        self,
        *,
        forward_settings: dict[str, Any] | None = None,
        backward_settings: dict[str, Any] | None = None,
    ) -> None:
        self._forward_settings, self._backward_settings = forward_settings or {}, backward_settings or {}

    def load(self) -> None:
        # Its public functions give no backward from a merged log-sum-exp.
        interface = import_module("flash_attn_interface")
        self._forward = _Function(interface._flash_attn_forward, self._forward_settings)
        self._backward = _Function(interface._flash_attn_backward, self._backward_settings)

    def flash_forward(
        self, q: Tensor, k: Tensor, v: Tensor, layout: Layout, scale: float, softcap: float
    ) -> tuple[Tensor, Tensor]:
        return self._forward(layout, q=q, k=k, v=v, softmax_scale=scale, softcap=softcap)[:2]

    def flash_backward(
        self, tensors: tuple[Tensor, ...], lse: Tensor, layout: Layout, scale: float, softcap: float
    ) -> tuple[Tensor, ...]:
        grads = tuple(map(torch.empty_like, tensors[1:4]))
        named = dict(zip(("dout", "q", "k", "v", "out", "dq", "dk", "dv"), tensors + grads, strict=True))
        self._backward(layout, **named, softmax_lse=lse, softmax_scale=scale, softcap=softcap)
        return grads


class _Function:
    """One of its two functions. Their keywords change between commits, under one version number."""

    def __init__(self, function: Callable[..., Any], settings: dict[str, Any]) -> None:
        # Later commits wrap them as torch operators, which hide the signature.
        parameters = inspect.signature(getattr(function, "_init_fn", function)).parameters
        if unknown := settings.keys() - parameters.keys():
            raise ValueError(f"this flash-attn 3 has no setting {', '.join(sorted(unknown))}")
        self._function, self._settings = function, settings
        self._unused = {name: None for name, p in parameters.items() if p.default is p.empty}
        self._causal = "is_causal" if "is_causal" in parameters else "causal"
        self._window_is_pair = "window_size" in parameters

    def __call__(self, layout: Layout, **keywords: Any) -> Any:
        keywords[self._causal] = layout.causal
        if self._window_is_pair:
            keywords["window_size"] = layout.left, layout.right
        else:
            keywords |= {"window_size_left": layout.left, "window_size_right": layout.right}
        if layout.cu_queries is not None:
            keywords |= {"cu_seqlens_q": layout.cu_queries, "cu_seqlens_k": layout.cu_keys}
            keywords |= {"max_seqlen_q": layout.max_queries, "max_seqlen_k": layout.max_keys}
        return self._function(**self._unused | keywords, **self._settings)
