"""Attention whose forward runs in float8, on a Triton program. Backward is cuDNN's, in 16 bits.

cuDNN's own float8 forward is no substitute on Hopper. It keeps its sums in the tensor cores, whose few bits
lose two thirds of an output that is the mean of 128K values.
"""

from dataclasses import replace
from importlib import import_module
from typing import NamedTuple

import torch
from einops import rearrange
from torch import Tensor

from ringattn.kernels.adapters.cudnn import Cudnn
from ringattn.kernels.adapters.triton.tilings import Tiling
from ringattn.kernels.contract import Problem
from ringattn.tensors import empty_output, triton_support
from ringattn.tensors.eight_bit import FLOAT8

_TILE = 128  # Tokens.
_TILING = Tiling(64, 128, 4, 2)


class Rounded(NamedTuple):
    """A `[batch, heads, tokens, size]` tensor as `codes * scales`."""

    codes: Tensor  # Contiguous, and padded with zeros to whole tiles.
    tokens: int
    scales: Tensor  # One a head. As powers of two, they do not round again what has travelled in float8.

    @staticmethod
    def of(tensor: Tensor) -> "Rounded":
        batch, heads, tokens, size = tensor.shape
        largest = torch.linalg.vector_norm(tensor, torch.inf, (2, 3), keepdim=True).float().contiguous()
        limit = 14 if tensor.dtype == torch.float16 else 50  # The dtype must hold the scale.
        exponents = torch.frexp(largest / (torch.finfo(FLOAT8).max + 1)).exponent.clamp(-limit, limit)
        scales = (
            exponents.float().exp2() + largest * 0
        )  # An infinity becomes NaN, and not the largest float8.
        codes = tensor.new_empty(batch, heads, tokens + -tokens % _TILE, size, dtype=FLOAT8)
        codes[:, :, :tokens] = tensor / scales.to(tensor.dtype)
        codes[:, :, tokens:].zero_()
        return Rounded(codes, tokens, scales)

    def restored(self, dtype: torch.dtype) -> Tensor:
        return self.codes[:, :, : self.tokens].to(dtype).mul_(self.scales.to(dtype))


class Fp8(Cudnn):
    """`tiling` overrides the tile sizes."""

    name = "fp8"
    releases = ("cudnn", "triton")
    needs_smooth_keys = True
    _large_heads = ()
    _tolerance = 0.25
    supports = replace(Cudnn.supports, capabilities=(9, 9), head_sizes=(64, 128), approximate=True, tflops=0)

    def __init__(self, tiling: Tiling = _TILING) -> None:
        self._tiling = tiling

    def load(self) -> None:
        self._programs = import_module(f"{__name__}.programs")

    def known_fault(self, problem: Problem) -> str | None:
        fault = super().known_fault(problem)
        return fault or (
            triton_support.unavailable_reason(problem.device) if problem.device.type == "cuda" else None
        )

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, *, is_causal: bool, scale: float
    ) -> tuple[Tensor, Tensor]:
        out, lse = empty_output(q, q.shape), q.new_empty(q.shape[:3], dtype=torch.float32)
        self._attend(Rounded.of(q), Rounded.of(k), Rounded.of(v), out, lse, is_causal, scale)
        return out, lse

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
        """On the rounded inputs: the probabilities of the exact ones would not add up to 1 under this LSE."""
        q, k, v = (Rounded.of(tensor).restored(q.dtype) for tensor in (q, k, v))
        return super().backward(grad_out, q, k, v, out, lse, is_causal=is_causal, scale=scale)

    def _attend(
        self, q: Rounded, k: Rounded, v: Rounded, out: Tensor, lse: Tensor, is_causal: bool, scale: float
    ) -> None:
        (batch, heads, q_rows, size), (_, key_heads, k_rows, _) = q.codes.shape, k.codes.shape
        (block_m, block_n, warps, stages, *_), tiles_of = self._tiling, self._programs.tiles_of
        # Tensor cores take float8 only with the summed dimension last.
        values = rearrange(
            v.codes, "b h (t half thread pair) d -> b h d (t thread half pair)", half=2, thread=4, pair=2
        )
        self._programs.forward[(batch * heads * -(-q.tokens // block_m),)](
            *(
                tiles_of(q.codes, block_m, size),
                tiles_of(k.codes, block_n, size),
                tiles_of(values, size, block_n),
            ),
            *(q.scales, k.scales, v.scales, out, lse, scale),
            *(batch * heads, heads, heads // key_heads, q.tokens, k.tokens, q_rows, k_rows),
            *(size, is_causal, block_m, block_n),
            num_warps=warps,
            num_stages=stages,
        )
