"""cuDNN's attention, through torch."""

import math
from collections import Counter
from functools import cache, lru_cache
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from ringattn.kernels.adapters.base import Adapter
from ringattn.kernels.adapters.torch_flash import TorchFlash
from ringattn.kernels.adapters.varlen import aligned_lse
from ringattn.kernels.contract import HALF, Problem, Support, capability
from ringattn.tensors import TokenIndex, copy_into, empty_output, upload
from ringattn.tensors.hardware import Gpu, numbers, release
from ringattn.tensors.merge import merge

# torch caches a backward plan by the bytes of its arguments, but leaves out the strides of `out` and
# `grad_out`, and gives wrong gradients when those change. A dropout of minus zero keeps our plans
# apart from other callers', and `_planned_strides` keeps our own calls to one layout a plan.
_NO_DROPOUT = -0.0
_planned_strides: dict[Any, tuple[tuple[int, ...], ...]] = {}

# Planning a shape takes 0.1 s, about what running it in a bucket loses over this many calls.
_CALLS_BEFORE_PLANNING = 256
# Most programs keep to their first layer's shapes, so those of this many first calls are planned at once.
_FIRST_CALLS = 64
_ANY_SHAPE = 0, 0
_calls: Counter[tuple[int, int]] = Counter()


class Cudnn(Adapter):
    """After the first calls, new lengths that are not round run in buckets, which seldom need a new plan.

    Queries are padded, and so are keys under a causal mask, which hides the padding. Otherwise the
    last few keys go to torch's flash kernel.
    """

    name = "cudnn"
    releases: ClassVar[tuple[str, ...]] = ("cudnn",)
    rocm_fault = "it does not run on ROCm"
    _any_stream = True
    _large_heads: tuple[tuple[int, int], ...] = ((256, 256), (192, 128))
    _tflops: ClassVar = {(64, 64): 440, (96, 96): 435, (128, 128): 560, (192, 128): 515, (256, 256): 435}
    supports = Support(
        devices=("cuda",),
        capabilities=(8, 12),
        dtypes=HALF,
        head_sizes=range(8, 129, 8),
        value_size=False,
        grouped_heads=True,
        tflops=570,
    )

    def _cuda_fault(self, gpu: Gpu, problem: Problem) -> str | None:
        if gpu.capability[0] == 12:
            return "torch does not use cuDNN's attention on compute capability 12"
        if problem.head_size > 128 and not gpu.is_hopper:
            return "ringattn gives it heads above 128 only on compute capability 9"
        if (found := release("cudnn")) is None:
            return "this torch has no cuDNN"
        if numbers(found) < (9, 15, 1):
            return f"cuDNN is {found}, and its attention needs 9.15.1; install a torch built for a newer CUDA"
        return None

    def seconds(self, problem: Problem) -> float:
        # Before Hopper it is no faster than flash attention, which needs no planning.
        return math.inf if problem.ragged or capability(problem.device) < 9 else super().seconds(problem)

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, *, is_causal: bool, scale: float
    ) -> tuple[Tensor, Tensor]:
        return (_forward if _is_round(q.shape[2], k.shape[2], is_causal) else _forward_in_buckets)(
            q, k, v, is_causal, scale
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
        return (_backward if _is_round(q.shape[2], k.shape[2], is_causal) else _backward_in_buckets)(
            grad_out, q, k, v, out, lse, is_causal, scale
        )


def _forward_in_buckets(
    q: Tensor, k: Tensor, v: Tensor, is_causal: bool, scale: float
) -> tuple[Tensor, Tensor]:
    queries, keys = q.shape[2], k.shape[2]
    q_bucket, k_bucket = _buckets(queries, keys, is_causal)
    if (q_bucket, k_bucket) == (queries, keys):
        return _forward(q, k, v, is_causal, scale)
    tokens = TokenIndex.all(queries)
    parts: list[Any] = []
    if k_bucket:
        out, lse = _forward(
            _resized(q, q_bucket), _resized(k, k_bucket), _resized(v, k_bucket), is_causal, scale
        )
        parts.append((tokens, (tokens.take(out), tokens.take(lse))))
    if k_bucket < keys and not is_causal:
        rest = k[:, :, k_bucket:], v[:, :, k_bucket:]
        parts.append((tokens, TorchFlash().forward(q, *rest, window=(-1, -1), scale=scale)))
    out, lse = merge(q[..., : v.shape[3]], parts)
    return out, lse


def _backward_in_buckets(
    grad_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    is_causal: bool,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    queries, keys = q.shape[2], k.shape[2]
    q_bucket, k_bucket = _buckets(queries, keys, is_causal)
    if (q_bucket, k_bucket) == (queries, keys):
        return _backward(grad_out, q, k, v, out, lse, is_causal, scale)
    parts: tuple[list[Any], ...] = [], [], []

    def add(grads: tuple[Tensor, ...], start: int, stop: int) -> None:
        for own, grad, span in zip(parts, grads, ((0, queries), (start, stop), (start, stop)), strict=True):
            own.append((TokenIndex([span]), [grad[:, :, : span[1] - span[0]]]))

    if k_bucket:
        sizes = q_bucket, q_bucket, k_bucket, k_bucket, q_bucket
        resized = [_resized(t, size) for t, size in zip((grad_out, q, k, v, out), sizes, strict=True)]
        padded_lse = torch.nn.functional.pad(lse, (0, q_bucket - queries))
        add(_backward(*resized, padded_lse, is_causal, scale), 0, min(k_bucket, keys))  # type: ignore[call-arg,arg-type]
    if k_bucket < keys and not is_causal:
        rest = k[:, :, k_bucket:], v[:, :, k_bucket:]
        add(
            TorchFlash().backward(grad_out, q, *rest, out, lse, window=(-1, -1), scale=scale),
            k_bucket,
            keys,
        )
    dq, dk, dv = (merge(t, own)[0] for own, t in zip(parts, (q, k, v), strict=True))
    return dq, dk, dv


@lru_cache(maxsize=1024)
def _is_round(queries: int, keys: int, is_causal: bool) -> bool:
    return not (queries % _granule(queries) or keys % _granule(keys) or _has_unmasked_tail(keys, is_causal))


def _has_unmasked_tail(keys: int, is_causal: bool) -> bool:
    """Backward leaves half a tile of 128 keys unmasked, which makes dq NaN if the LSE is below -88."""
    return not is_causal and keys % 128 == 64


def _granule(tokens: int) -> int:
    return max(16, 1 << max(tokens.bit_length() - 5, 0))


def _buckets(queries: int, keys: int, is_causal: bool) -> tuple[int, int]:
    q_bucket = queries + -queries % _granule(queries)
    k_bucket = keys - keys % _granule(keys)
    if _has_unmasked_tail(k_bucket, is_causal):
        k_bucket -= 64
    if is_causal and queries <= keys:
        k_bucket = q_bucket
    elif is_causal:
        return queries, keys  # Padded keys would show. ringattn itself asks only for causal squares.
    can_run_as_is = min(queries, keys) >= 16 and not _has_unmasked_tail(keys, is_causal)
    if can_run_as_is and (q_bucket, k_bucket) != (queries, keys):
        if len(_calls) > 1 << 16:
            _calls.clear()
        _calls[_ANY_SHAPE] += 1
        _calls[queries, keys] += 1 + _CALLS_BEFORE_PLANNING * (_calls[_ANY_SHAPE] <= _FIRST_CALLS)
        if _calls[queries, keys] > _CALLS_BEFORE_PLANNING:
            return queries, keys
    return q_bucket, k_bucket


def _resized(tensor: Tensor, tokens: int) -> Tensor:
    """A copy cut or padded to this length, with strides that depend on nothing else."""
    batch, heads, given, size = tensor.shape
    result = empty_output(tensor, (batch, heads, tokens, size))
    copy_into(result[:, :, :given], tensor[:, :, :tokens])
    if given < tokens:
        result[:, :, given:].zero_()
    return result


def _forward(q: Tensor, k: Tensor, v: Tensor, is_causal: bool, scale: float) -> tuple[Tensor, Tensor]:
    no_bias, with_lse = None, True
    out, lse, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention.default(
        q, k, v, no_bias, with_lse, _NO_DROPOUT, is_causal, scale=scale
    )
    return out, lse.view(q.shape[:3])


def _backward(
    grad_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, is_causal: bool, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    plan, strides = (
        (q.shape, v.shape, q.stride(), k.stride(), v.stride(), is_causal),
        (grad_out.stride(), out.stride()),
    )
    if (planned := _planned_strides.setdefault(plan, strides)) != strides:
        grad_out, out = _with_strides(grad_out, planned[0]), _with_strides(out, planned[1])
    seed = offset = _unread_seed(q.device)
    no_bias = no_boundaries = None
    return torch.ops.aten._scaled_dot_product_cudnn_attention_backward.default(
        *(grad_out, q, k, v, out, aligned_lse(lse).unsqueeze(3), seed, offset, no_bias),
        *(no_boundaries, no_boundaries, q.shape[2], k.shape[2], _NO_DROPOUT, is_causal),
        scale=scale,
    )


@cache
def _unread_seed(device: torch.device) -> Tensor:
    return upload(np.zeros(1, dtype=np.int64), device).squeeze(0)  # Nothing reads it, so any stream will do.


def _with_strides(tensor: Tensor, strides: tuple[int, ...]) -> Tensor:
    if all(size == 1 or a == b for size, a, b in zip(tensor.shape, tensor.stride(), strides, strict=True)):
        return tensor
    result = tensor.new_empty_strided(tensor.shape, strides)
    copy_into(result, tensor)
    return result
