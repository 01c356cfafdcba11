"""SageAttention, which quantises to 8 bits. It has no backward."""

import inspect
from dataclasses import replace
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ringattn.kernels.adapters.base import Adapter
from ringattn.kernels.contract import HALF, Problem, Support
from ringattn.tensors.hardware import Gpu, numbers, release

_QUERY_TILE, _KEY_TILE = 128, 64  # Of release 1.
_OURS = {"q", "k", "v", "tensor_layout", "is_causal", "sm_scale", "return_lse", "attn_mask", "kwargs"}


class Sage(Adapter):
    """`variant` names a function of the package, such as "sageattn_qk_int8_pv_fp8_cuda", and `settings` are
    its keywords. Release 1 has only "sageattn", and returns no log-sum-exp.
    """

    name = "sage"
    rocm_fault = "it does not run on ROCm"
    supports = Support(
        devices=("cuda",),
        capabilities=(8, 12),
        dtypes=HALF,
        head_sizes=(64, 96, 128),
        value_size=False,
        backward=False,
        approximate=True,
    )
    no_lse_reason = "sageattention returns one from release 2"

    def __init__(self, *, variant: str = "sageattn", **settings: Any) -> None:
        self._variant, self._settings = variant, settings

    def _cuda_fault(self, gpu: Gpu, problem: Problem) -> str | None:
        if gpu.capability[0] == 10 and numbers(release("sageattention") or "0") >= (2,):
            return "sageattention 2 has no kernel for compute capability 10"
        return None

    def load(self) -> None:
        self._attend = getattr(import_module("sageattention"), self._variant)
        # Its functions swallow any keyword that they do not know.
        known = inspect.signature(self._attend).parameters.keys()
        if unknown := self._settings.keys() - (known - _OURS):
            raise ValueError(
                f"{self._variant} has the settings {sorted(known - _OURS)}, not {sorted(unknown)}"
            )
        # With fewer key heads, release 2 fails to correct its log-sum-exp for the smoothing of keys.
        has_lse = "return_lse" in known
        self.supports = replace(self.supports, lse=has_lse, grouped_heads=not has_lse)

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, *, is_causal: bool, scale: float
    ) -> tuple[Tensor, Tensor | None]:
        if is_causal:  # It takes only squares, and no query sees the later keys.
            k, v = k[:, :, : q.shape[2]], v[:, :, : q.shape[2]]
        keywords = {"tensor_layout": "HND", "is_causal": is_causal, "sm_scale": scale, **self._settings}
        if self.supports.lse:
            return self._attend(q, k, v, return_lse=True, **keywords)
        return self._release_1(q, k, v, keywords), None

    def _release_1(self, q: Tensor, k: Tensor, v: Tensor, keywords: dict[str, Any]) -> Tensor:
        smooth, keywords = keywords.get("smooth_k", True), keywords | {"smooth_k": False}
        if smooth:  # It would do this in place.
            k = k - k.mean(2, keepdim=True)
        queries, keys = q.shape[2], k.shape[2]
        if keywords["is_causal"]:
            # It reads a scale for every tile of keys under the last tile of queries, present or not.
            if (missing := -queries % _QUERY_TILE) >= _KEY_TILE:
                q, k, v = (pad(tensor, (0, 0, 0, missing)) for tensor in (q, k, v))
            return self._attend(q, k, v, **keywords)[:, :, :queries]
        out = self._attend(q, k, v, **keywords)
        # The last tile's missing keys join the softmax with a score of 0. Smoothed scores have a mean
        # of 0, so they take at most missing / keys of it. Where that could show, divide their share out.
        if -keys % _KEY_TILE > (keys / 128 if smooth else 0):
            out = out / self._attend(q, k, torch.ones_like(v), **keywords)
        return out
