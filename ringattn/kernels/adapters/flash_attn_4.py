"""flash-attn 4."""

from importlib import import_module
from inspect import signature
from typing import Any, ClassVar

from torch import Tensor

from ringattn.kernels.adapters.varlen import Layout, VarlenKernel
from ringattn.kernels.contract import HALF, Problem, Support
from ringattn.tensors.hardware import Gpu, numbers, release

# It compiles apart for sequences that fit in one tile. A stated maximum may be too high, so keep it above.
_LEAST_MAXIMUM = 512
_GATHERS = 3e-4  # Seconds of CPU overhead, to lay documents end to end and to merge several calls.


class FlashAttn4(VarlenKernel):
    """`forward_settings` and `backward_settings` go to its two functions as keywords, such as `pack_gqa`."""

    name = "flash_attn_4"
    releases = ("flash-attn-4",)
    package = "flash-attn-4"
    rocm_fault = "it does not run on ROCm"
    _any_stream = True
    _large_heads = ((256, 256), (192, 128))
    _tflops: ClassVar = {(64, 64): 515, (96, 96): 540, (128, 128): 630, (192, 128): 545, (256, 256): 365}
    _option_costs: ClassVar = {"softcap": 0.8}
    supports = Support(
        devices=("cuda",),
        capabilities=(9, 11),
        dtypes=HALF,
        head_sizes=(64, 96, 128),
        value_size=False,
        grouped_heads=True,
        masks="varlen",
        options=("softcap",),
        tflops=630,
        call_seconds=2.5e-4,
    )

    def __init__(
        self,
        *,
        forward_settings: dict[str, Any] | None = None,
        backward_settings: dict[str, Any] | None = None,
    ) -> None:
        self._forward_settings, self._backward_settings = forward_settings or {}, backward_settings or {}

    def _cuda_fault(self, gpu: Gpu, problem: Problem) -> str | None:
        found = release("flash-attn-4") or ""
        is_early = found.startswith("4.0.0b") and numbers(found)[3] <= 8
        if is_early and problem.backward and "softcap" in problem.options:
            return f"flash-attn-4 {found} ignores softcap in backward; upgrade it to 4.0.0b43 or later"
        return None

    def seconds(self, problem: Problem) -> float:
        return super().seconds(problem) + _GATHERS * problem.ragged * problem.layers

    def load(self) -> None:
        # Its public functions give no backward from a merged log-sum-exp.
        interface = import_module("flash_attn.cute.interface")
        self._forward, self._backward = interface._flash_attn_fwd, interface._flash_attn_bwd
        if "return_lse" not in signature(self._forward).parameters:
            raise ImportError("this flash_attn.cute is the early one in flash-attn 2.8; install flash-attn-4")

    def flash_forward(
        self, q: Tensor, k: Tensor, v: Tensor, layout: Layout, scale: float, softcap: float
    ) -> tuple[Tensor, Tensor]:
        keywords = _keywords(layout, scale) | self._forward_settings
        # It returns four or five values, by release.
        return self._forward(q=q, k=k, v=v, softcap=softcap or None, return_lse=True, **keywords)[:2]

    def flash_backward(
        self, tensors: tuple[Tensor, ...], lse: Tensor, layout: Layout, scale: float, softcap: float
    ) -> tuple[Tensor, ...]:
        named = dict(zip(("dout", "q", "k", "v", "out"), tensors, strict=True))
        q, k, v = tensors[1:4]
        # On Hopper its backward takes GQA only if keys and values have the same head size.
        repeats = q.shape[-2] // k.shape[-2] if k.shape[-1] != v.shape[-1] else 1
        if repeats > 1:
            named |= {name: named[name].repeat_interleave(repeats, -2) for name in "kv"}
        keywords = _keywords(layout, scale) | self._backward_settings
        dq, dk, dv = self._backward(**named, lse=lse, softcap=softcap, **keywords)[:3]
        if repeats > 1:
            dk, dv = (grad.unflatten(-2, (-1, repeats)).sum(-2) for grad in (dk, dv))
        return dq, dk, dv


def _keywords(layout: Layout, scale: float) -> dict[str, Any]:
    keywords = {
        "softmax_scale": scale,
        "causal": layout.causal,
        "window_size_left": None if layout.left < 0 else layout.left,
        "window_size_right": None if layout.right < 0 or layout.causal else layout.right,
    }
    if layout.cu_queries is None:
        return keywords
    return keywords | {
        "cu_seqlens_q": layout.cu_queries,
        "cu_seqlens_k": layout.cu_keys,
        "max_seqlen_q": max(layout.max_queries, _LEAST_MAXIMUM),
        "max_seqlen_k": max(layout.max_keys, _LEAST_MAXIMUM),
    }
