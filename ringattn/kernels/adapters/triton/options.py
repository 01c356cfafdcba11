"""Device code: the score modifiers.

Each is compiled in only if it is used. What depends on a query alone, or on a key alone, is read apart
from the scores, so that a program reads its own side once.
"""

import torch
import triton
import triton.language as tl

from ringattn.kernels import modifiers

LOG2E = tl.constexpr(1.4426950408889634)
INF = tl.constexpr(float("inf"))
MIX_A, MIX_B = map(tl.constexpr, modifiers.MIX)
SAMPLE_STEP, QUERY_STEP, KEY_STEP = map(tl.constexpr, modifiers.STEPS)
HIDING = tl.constexpr(modifiers.hiding_entry(torch.float32))
HIDING_FP16 = tl.constexpr(modifiers.hiding_entry(torch.float16))

# Places in `settings`.
QUERIES, KEYS, FIRST_HEAD, THRESHOLD = map(tl.constexpr, range(4))
ALIBI_STRIDES, MASK_STRIDES, GRAD_STRIDES = map(tl.constexpr, (4, 6, 10))


@triton.jit
def _mix(x):
    x *= MIX_A
    return (x ^ (x >> 15)) * MIX_B


@triton.jit
def _offset(strides, sample, head, row):
    return sample * tl.load(strides) + head * tl.load(strides + 1) + row * tl.load(strides + 2)


@triton.jit
def _hole(valid, batch, rows, count):
    return tl.where(tl.load(valid + batch * count + tl.minimum(rows, count - 1)), 0.0, -INF)


@triton.jit
def sample_of(options, batch, row, KEYS_SIDE: tl.constexpr):
    """Where samples lie end to end, all that a program's tile sees is of the sample of its first row."""
    table = options[1 + KEYS_SIDE]
    return batch if table is None else batch + tl.load(table + row)


@triton.jit
def query_terms(options, batch, sample, head, rows):
    """What the modifiers need of each query. The compiler drops what none of them uses."""
    settings, table, _, alibi, valid, _, seed, mask, _ = options
    position, alibi_slope, hole, counter, mask_at, grad_at = 0, 0, 0, 0, 0, 0
    if settings is not None:
        count = tl.load(settings + QUERIES).to(tl.int32)
        table += tl.minimum(rows, count - 1)
        index, position = tl.load(table + count), tl.load(table + 2 * count)
        if alibi is not None:
            strides = settings + ALIBI_STRIDES
            alibi_slope = tl.load(alibi + sample * tl.load(strides) + head * tl.load(strides + 1)) * LOG2E
        if valid is not None:
            hole = _hole(valid, batch, rows, count)
        if seed is not None:
            start = _mix((tl.load(seed) ^ (head + tl.load(settings + FIRST_HEAD))).to(tl.uint32))
            counter = (start + sample.to(tl.uint32) * SAMPLE_STEP + index.to(tl.uint32)) * QUERY_STEP
        if mask is not None:
            row = tl.load(table + 3 * count)
            mask_at = _offset(settings + MASK_STRIDES, sample, head, row)
            grad_at = _offset(settings + GRAD_STRIDES, sample, head, row)
    return position, alibi_slope, hole, counter, mask_at, grad_at


@triton.jit
def key_terms(options, batch, rows, RUN: tl.constexpr):
    """Of each key. Keys lie side by side in the mask in aligned runs of `RUN`, which one load then reads."""
    settings, _, table, _, _, valid, seed, mask, _ = options
    position, hole, counter, mask_at, grad_at = 0, 0, 0, 0, 0
    if settings is not None:
        count = tl.load(settings + KEYS).to(tl.int32)
        own = table + tl.minimum(rows, count - 1)
        index, position = tl.load(own + count), tl.load(own + 2 * count)
        if valid is not None:
            hole = _hole(valid, batch, rows, count)
        if seed is not None:
            counter = (tl.load(seed + 1).to(tl.uint32) + index.to(tl.uint32)) * KEY_STEP
        if mask is not None:
            grad_at = index * tl.load(settings + GRAD_STRIDES + 3)
            if RUN > 1:
                mask_at = tl.load(table + count + tl.minimum(rows // RUN * RUN, count - RUN)) + rows % RUN
                mask_at = tl.max_contiguous(tl.multiple_of(mask_at, RUN), RUN)
            else:
                mask_at = index * tl.load(settings + MASK_STRIDES + 3)
    return position, hole, counter, mask_at, grad_at


@triton.jit
def _along(term, AXIS: tl.constexpr):
    return tl.expand_dims(term, 1 - AXIS)


@triton.jit
def tanh(x, FAST: tl.constexpr):
    if FAST:
        return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
    else:
        # The series keeps small scores exact, where the exponential form would cancel.
        series = x * (1 + x * x * (-1 / 3 + x * x * (2 / 15 - x * x * 17 / 315)))
        return tl.where(tl.abs(x) < 0.2, series, 1 - 2 / (tl.exp(2 * x) + 1))


@triton.jit
def modify(
    score, options, query, key, scale, softcap, TANH: tl.constexpr, RUN: tl.constexpr, Q: tl.constexpr
):
    """Scaled scores in base 2, with -inf where hidden, and their slope through the softcap.

    Queries lie along axis `Q`. `TANH` is None without a softcap, and else "fast" or "exact".
    """
    _, _, _, alibi, valid_q, valid_k, _, mask, _ = options
    q_position, alibi_slope, q_hole, _, q_mask_at, _ = query
    k_position, k_hole, _, k_mask_at, _ = key
    if TANH is None:
        score, slope = score * (scale * LOG2E), 1.0
    else:
        squashed = tanh(score * (scale / softcap), TANH == "fast")
        score, slope = squashed * (softcap * LOG2E), 1 - squashed * squashed
    if valid_k is not None:
        score += _along(k_hole, 1 - Q)
    if valid_q is not None:
        score += _along(q_hole, Q)
    if alibi is not None:
        distance = (_along(q_position, Q) - _along(k_position, 1 - Q)).to(tl.float32)
        score -= alibi_slope * tl.abs(distance)
    if mask is not None:
        entry = tl.load(mask + _along(q_mask_at // RUN * RUN, Q) + _along(k_mask_at, 1 - Q))
        if mask.dtype.element_ty.is_floating():
            bias = entry.to(tl.float32)
            hidden = bias <= (HIDING_FP16 if mask.dtype.element_ty.is_fp16() else HIDING)
            # A hole hides its pairs whatever their entries are, even NaN.
            if valid_q is not None or valid_k is not None:
                hidden |= score == -INF
            score = tl.where(hidden, -INF, score + bias * LOG2E)
        else:
            score = tl.where(entry != 0, score, -INF)
    return score, slope


@triton.jit
def drop(x, options, query, key, Q: tl.constexpr):
    """Zero where dropout drops the pair, as `Modifiers.keeps` defines it."""
    settings, _, _, _, _, _, seed, _, _ = options
    if seed is not None:
        bits = _mix(_along(query[3], Q) ^ _along(key[2], 1 - Q))
        x = tl.where(bits >= tl.load(settings + THRESHOLD).to(tl.uint32), x, 0.0)
    return x


@triton.jit
def add_mask_gradient(mask_grad, ds, visible, query, key):
    tl.atomic_add(mask_grad + _along(query[5], 0) + _along(key[4], 1), ds, visible, sem="relaxed")
