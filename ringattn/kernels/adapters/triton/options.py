"""Device code: the score modifiers.

Each is compiled in only if it is used. What depends on a query alone, or on a key alone, is read apart
from the scores, so that a program reads its own side once.
"""

import torch
import triton
import triton.language as tl

from ringattn.kernels import modifiers
from ringattn.plan import tokens

LOG2E = tl.constexpr(1.4426950408889634)
INF = tl.constexpr(float("inf"))
MIX_A, MIX_B = map(tl.constexpr, modifiers.MIX)
HIDING = tl.constexpr(modifiers.hiding_entry(torch.float32))
HIDING_FP16 = tl.constexpr(modifiers.hiding_entry(torch.float16))

INDEX, POSITION, MASK_ROW, HASH = map(tl.constexpr, (tokens.INDEX, tokens.POSITION, tokens.MASK_ROW, 4))
# Places in `settings`. The first two are the lengths of the token tables, which `tables.py` pads.
QUERIES, KEYS, FIRST_HEAD, THRESHOLD = map(tl.constexpr, range(4))
ALIBI_STRIDES, MASK_STRIDES, GRAD_STRIDES = map(tl.constexpr, (4, 6, 10))


@triton.jit
def _mix(x):
    x = (x ^ (x >> 16)) * MIX_A
    x = (x ^ (x >> 15)) * MIX_B
    return x ^ (x >> 15)


@triton.jit
def _offset(strides, sample, head, row):
    return sample * tl.load(strides) + head * tl.load(strides + 1) + row * tl.load(strides + 2)


@triton.jit
def sample_of(options, batch, row, KEYS_SIDE: tl.constexpr):
    """Where samples lie end to end, all that a program's tile sees is of the sample of its first row."""
    table = options[1 + KEYS_SIDE]
    return batch if table is None else batch + tl.load(table + row)


@triton.jit
def _terms(table, length, valid, batch, rows):
    """Of each token: its position, -inf if it is a hole, and its hash."""
    hole = 0 if valid is None else tl.where(tl.load(valid + batch * length + rows), 0.0, -INF)
    table += rows
    return tl.load(table + POSITION * length), hole, tl.load(table + HASH * length).to(tl.uint32)


@triton.jit
def query_terms(options, batch, sample, head, rows):
    """What the modifiers need of each query. The compiler drops what none of them uses."""
    settings, table, _, alibi, valid, _, seed, mask, _ = options
    position, hole, hashed, mask_at, grad_at, alibi_slope, factor = 0, 0, 0, 0, 0, 0, 0
    if settings is not None:
        length = tl.load(settings + QUERIES).to(tl.int32) // 16 * 16  # This lets Triton vectorise.
        position, hole, hashed = _terms(table, length, valid, batch, rows)
        if alibi is not None:
            strides = settings + ALIBI_STRIDES
            alibi_slope = tl.load(alibi + sample * tl.load(strides) + head * tl.load(strides + 1)) * LOG2E
        if seed is not None:
            factor = _mix((tl.load(seed) ^ sample).to(tl.uint32))
            factor = (
                _mix(factor ^ (tl.load(seed + 1) ^ (head + tl.load(settings + FIRST_HEAD))).to(tl.uint32)) | 1
            )
        if mask is not None:
            row = tl.load(table + MASK_ROW * length + rows)
            mask_at = _offset(settings + MASK_STRIDES, sample, head, row)
            grad_at = _offset(settings + GRAD_STRIDES, sample, head, row)
    return position, hole, hashed, mask_at, grad_at, alibi_slope, factor


@triton.jit
def key_terms(options, batch, rows, RUN: tl.constexpr):
    """Of each key. Keys lie side by side in the mask in aligned runs of `RUN`, which one load then reads."""
    settings, _, table, _, _, valid, _, mask, _ = options
    position, hole, hashed, mask_at, grad_at = 0, 0, 0, 0, 0
    if settings is not None:
        length = tl.load(settings + KEYS).to(tl.int32) // 16 * 16
        position, hole, hashed = _terms(table, length, valid, batch, rows)
        if mask is not None:
            index = tl.load(table + INDEX * length + rows // RUN * RUN) // RUN * RUN + rows % RUN
            grad_at = index * tl.load(settings + GRAD_STRIDES + 3)
            if RUN > 1:
                mask_at = tl.max_contiguous(tl.multiple_of(index, RUN), RUN)
            else:
                mask_at = index * tl.load(settings + MASK_STRIDES + 3)
    return position, hole, hashed, mask_at, grad_at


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
    q_position, q_hole, _, q_mask_at, _, alibi_slope, _ = query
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
        _, _, q_hash, _, _, _, factor = query
        _, _, k_hash, _, _ = key
        own, other = (k_hash, q_hash) if Q else (q_hash, k_hash)  # A thread has few of its own rows.
        bits = (own * factor)[:, None] * other[None, :]
        x = tl.where(bits >= tl.load(settings + THRESHOLD).to(tl.uint32), x, 0.0)
    return x


@triton.jit
def add_mask_gradient(mask_grad, ds, visible, query, key):
    _, _, _, _, q_at, _, _ = query
    _, _, _, _, k_at = key
    tl.atomic_add(mask_grad + q_at[:, None] + k_at[None, :], ds, visible, sem="relaxed")
