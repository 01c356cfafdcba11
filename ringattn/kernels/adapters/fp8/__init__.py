"""Attention whose forward runs in float8, on cuDNN. Backward is cuDNN's in 16 bits."""

from dataclasses import replace
from importlib import import_module
from typing import NamedTuple

import torch
from torch import Tensor

from ringattn.kernels.adapters.cudnn import Cudnn
from ringattn.tensors.eight_bit import FLOAT8

_SHORTEST = 128  # Tokens: one tile.


class Rounded(NamedTuple):
    """A tensor as `codes * scale`."""

    codes: Tensor  # Zeros pad its tokens to a power of two, since cuDNN plans each length anew.
    tokens: int
    scale: Tensor  # A power of two, so that what has travelled in float8 is not rounded again.

    @staticmethod
    def of(tensor: Tensor) -> "Rounded":
        batch, heads, tokens, size = tensor.shape
        largest = torch.linalg.vector_norm(tensor, torch.inf).float()
        limit = 14 if tensor.dtype == torch.float16 else 60  # The dtype must hold the scale.
        exponent = torch.frexp(largest / (torch.finfo(FLOAT8).max + 1)).exponent.clamp(-limit, limit)
        scale = exponent.float().exp2() + largest * 0  # An infinity becomes NaN, and not the largest float8.
        padded = max(1 << (tokens - 1).bit_length(), _SHORTEST)
        codes = tensor.new_empty(batch, padded, heads, size, dtype=FLOAT8).transpose(1, 2)
        codes[:, :, :tokens] = tensor / scale
        codes[:, :, tokens:].zero_()
        return Rounded(codes, tokens, scale)

    def restored(self, dtype: torch.dtype) -> Tensor:
        return self.codes[:, :, : self.tokens].to(dtype).mul_(self.scale)


class Fp8(Cudnn):
    name = "fp8"
    needs_smooth_keys = True
    _large_heads = ()
    _tolerance = 0.25
    supports = replace(Cudnn.supports, capabilities=(9, 9), head_sizes=(64, 128), approximate=True, tflops=0)

    def load(self) -> None:
        self._attend = import_module(f"{__name__}.graph").attend

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, *, is_causal: bool, scale: float
    ) -> tuple[Tensor, Tensor]:
        out, lse = self._attend(*map(Rounded.of, (q, k, v)), is_causal, scale)
        return out.restored(q.dtype), lse[:, :, : out.tokens]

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
