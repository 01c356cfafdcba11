"""Attention whose forward runs in float8, on a Triton program. Backward is cuDNN's, in 16 bits.

cuDNN's own float8 forward is no substitute on Hopper. It accumulates in the tensor cores' few bits, and
so loses two thirds of an output that is the mean of 128K values.
"""

from dataclasses import replace
from importlib import import_module

import torch
from torch import Tensor

from ringattn.kernels.adapters.cudnn import Cudnn
from ringattn.kernels.contract import Problem
from ringattn.tensors import empty_output, triton_support
from ringattn.tensors.eight_bit import FLOAT8
from ringattn.tensors.hardware import Gpu

TILE = 128  # Keys that a program takes at a time, and tokens that share a scale.
_QUERIES = 64  # Of a program.


class Fp8(Cudnn):
    name = "fp8"
    releases = ("cudnn", "triton")
    needs_smooth_keys = True
    _large_heads = ()
    _tolerance = 0.25
    supports = replace(Cudnn.supports, capabilities=(9, 9), head_sizes=(64, 128), approximate=True, tflops=0)

    def load(self) -> None:
        self._programs = import_module(f"{__name__}.programs")

    def _cuda_fault(self, gpu: Gpu, problem: Problem) -> str | None:
        return super()._cuda_fault(gpu, problem) or triton_support.unavailable_reason(problem.device)

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, *, is_causal: bool, scale: float
    ) -> tuple[Tensor, Tensor]:
        (batch, heads, queries, size), tiles_of = q.shape, self._programs.tiles_of
        out, lse = empty_output(q, q.shape), q.new_empty(q.shape[:3], dtype=torch.float32)
        codes, scales = zip(
            self._encoded(q), self._encoded(k), self._encoded(v, transposes=True), strict=True
        )
        self._programs.forward[(batch * heads * -(-queries // _QUERIES),)](
            *(
                tiles_of(codes[0], _QUERIES, size),
                tiles_of(codes[1], TILE, size),
                tiles_of(codes[2], size, TILE),
            ),
            *(*scales, out, lse, scale, batch * heads, heads, heads // k.shape[1], queries, k.shape[2]),
            *(size, is_causal, _QUERIES, TILE),
            num_stages=2,  # With these two limits, three programs fit on a multiprocessor.
            maxnreg=168,
        )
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
        q, k, v = map(self.rounded, (q, k, v))
        return super().backward(grad_out, q, k, v, out, lse, is_causal=is_causal, scale=scale)

    def rounded(self, tensor: Tensor) -> Tensor:
        """As forward sees it, but in its own dtype."""
        self._round(tensor, result := empty_output(tensor, tensor.shape), None, False)
        return result

    def _encoded(self, tensor: Tensor, transposes: bool = False) -> tuple[Tensor, Tensor]:
        """In float8, padded with zeros to whole tiles; and the tiles' scales."""
        batch, heads, tokens, size = tensor.shape
        tiles = -(-tokens // TILE)
        line = (size, tiles * TILE) if transposes else (tiles * TILE, size)
        codes = tensor.new_empty(batch, heads, *line, dtype=FLOAT8)
        scales = tensor.new_empty(batch, heads, tiles, dtype=torch.float32)
        self._round(tensor, codes, scales, transposes)
        return codes, scales

    def _round(self, source: Tensor, target: Tensor, scales: Tensor | None, transposes: bool) -> None:
        batch, heads, tokens, size = source.shape
        tiles = -(-tokens // TILE)
        self._programs.round_tiles[(batch * heads * tiles,)](
            source,
            target,
            scales,
            *source.stride()[:3],
            heads,
            tokens,
            tiles,
            size,
            TILE,
            transposes,
            num_warps=8,
        )
