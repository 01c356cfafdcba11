"""cuDNN's attention, through torch."""

import math
from collections import Counter
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ringattn.kernels.adapters.torch_flash import TorchFlash
from ringattn.kernels.contract import HALF, Kernel, Problem, Support, capability
from ringattn.kernels.varlen import aligned_lse
from ringattn.merge import Accumulator
from ringattn.replay import opaque
from ringattn.rows import Rows, copy_into, empty_output, upload

# torch caches a backward plan by the bytes of its arguments, but leaves out the strides of `out` and
# `grad_out`, and gives wrong gradients when those change. A dropout of minus zero keeps our plans
# apart from other callers', and `_planned_strides` keeps our own calls to one layout a plan.
_NO_DROPOUT = -0.0
_planned_strides: dict[Any, tuple[tuple[int, ...], ...]] = {}

# Planning a shape takes 0.1 s, about what running it in a bucket loses over this many calls.
_CALLS_BEFORE_PLANNING = 1024
_calls: Counter[tuple[int, int]] = Counter()


class Cudnn(Kernel):
    """Lengths that are not round run in buckets, so that a new length seldom needs a new plan.

    Queries are padded, and so are keys under a causal mask, which hides the padding. Otherwise the
    last few keys go to torch's flash kernel.
    """

    name = "cudnn"
    _any_stream = _shows_its_work = True
    supports = Support(
        devices=("cuda",),
        capabilities=(8, 12),
        dtypes=HALF,
        head_sizes=range(8, 129, 8),
        value_size=False,
        grouped_heads=True,
        tflops=570,
    )

    def load(self) -> None:
        if not torch.backends.cudnn.is_available() or torch.version.hip:
            raise RuntimeError("this torch has no cuDNN")

    def seconds(self, problem: Problem) -> float:
        # Before Hopper it is no faster than flash attention, which needs no planning.
        return math.inf if problem.ragged or capability(problem.device) < 9 else super().seconds(problem)

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, *, is_causal: bool, scale: float
    ) -> tuple[Tensor, Tensor]:
        return (_forward if _is_round(q, k) else _forward_in_buckets)(q, k, v, is_causal, scale)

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
        return (_backward if _is_round(q, k) else _backward_in_buckets)(
            grad_out, q, k, v, out, lse, is_causal, scale
        )


# These two are opaque because they count their calls.
@opaque
def _forward_in_buckets(
    q: Tensor, k: Tensor, v: Tensor, is_causal: bool, scale: float
) -> tuple[Tensor, Tensor]:
    queries, keys = q.shape[2], k.shape[2]
    q_bucket, k_bucket = _buckets(queries, keys, is_causal)
    if (q_bucket, k_bucket) == (queries, keys):
        return _forward(q, k, v, is_causal, scale)
    total, rows = Accumulator(q, q.shape, softmax=True), Rows.all(queries)
    if k_bucket:
        out, lse = _forward(
            _resized(q, q_bucket), _resized(k, k_bucket), _resized(v, k_bucket), is_causal, scale
        )
        total.add(rows, rows.take(out), rows.take(lse))
    if k_bucket < keys and not is_causal:
        total.add(
            rows,
            *TorchFlash().forward(q, k[:, :, k_bucket:], v[:, :, k_bucket:], window=(-1, -1), scale=scale),
        )
    _, out, lse = total.result()  # type: ignore[assignment]
    return out, lse


@opaque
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
    dq, dk, dv = (Accumulator(tensor, tensor.shape) for tensor in (q, k, v))

    def add(grads: tuple[Tensor, ...], start: int, stop: int) -> None:
        dq.add(Rows.all(queries), grads[0][:, :, :queries])
        for total, grad in zip((dk, dv), grads[1:], strict=True):
            total.add(Rows([(start, stop)]), grad[:, :, : stop - start])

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
    return dq.result().value, dk.result().value, dv.result().value


def _is_round(*tensors: Tensor) -> bool:
    return not any(tensor.shape[2] % _granule(tensor.shape[2]) for tensor in tensors)


def _granule(tokens: int) -> int:
    return max(16, 1 << max(tokens.bit_length() - 5, 0))


def _buckets(queries: int, keys: int, is_causal: bool) -> tuple[int, int]:
    q_bucket = queries + -queries % _granule(queries)
    k_bucket = keys - keys % _granule(keys)
    if is_causal and queries <= keys:
        k_bucket = q_bucket
    elif is_causal:
        return queries, keys  # Padded keys would show. ringattn itself asks only for causal squares.
    if (q_bucket, k_bucket) != (queries, keys) and min(queries, keys) >= 16:
        if len(_calls) > 1 << 16:
            _calls.clear()
        _calls[queries, keys] += 1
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
    out, lse = _forward_operator(q, k, v, is_causal, scale)
    return out, lse.view(q.shape[:3])


def _backward(
    grad_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, is_causal: bool, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    plan = q.shape, k.shape, q.stride(), k.stride(), v.stride(), is_causal
    grad_strides, out_strides = _planned_strides.setdefault(plan, (grad_out.stride(), out.stride()))
    grad_out, out = _with_strides(grad_out, grad_strides), _with_strides(out, out_strides)
    return _backward_operator(grad_out, q, k, v, out, aligned_lse(lse).unsqueeze(3), is_causal, scale)


@opaque
def _forward_operator(
    q: Tensor, k: Tensor, v: Tensor, is_causal: bool, scale: float
) -> tuple[Tensor, Tensor]:
    return torch.ops.aten._scaled_dot_product_cudnn_attention.default(
        q,
        k,
        v,
        attn_bias=None,
        compute_log_sumexp=True,
        dropout_p=_NO_DROPOUT,
        is_causal=is_causal,
        scale=scale,
    )[:2]


@opaque
def _backward_operator(
    grad_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, is_causal: bool, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    unread = _unread_seed(q.device)
    return torch.ops.aten._scaled_dot_product_cudnn_attention_backward.default(
        grad_out,
        q,
        k,
        v,
        out,
        lse,
        philox_seed=unread,
        philox_offset=unread,
        attn_bias=None,
        cum_seq_q=None,
        cum_seq_k=None,
        max_q=q.shape[2],
        max_k=k.shape[2],
        dropout_p=_NO_DROPOUT,
        is_causal=is_causal,
        scale=scale,
    )


@cache
def _unread_seed(device: torch.device) -> Tensor:
    return upload(np.zeros(1, dtype=np.int64), device).squeeze(0)


def _with_strides(tensor: Tensor, strides: tuple[int, ...]) -> Tensor:
    if all(size == 1 or a == b for size, a, b in zip(tensor.shape, tensor.stride(), strides, strict=True)):
        return tensor
    result = tensor.new_empty_strided(tensor.shape, strides)
    copy_into(result, tensor)
    return result
