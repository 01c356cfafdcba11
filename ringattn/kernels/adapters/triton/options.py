"""Device code: the score modifiers."""

import torch
import triton
import triton.language as tl

from ringattn.kernels import modifiers

LOG2E = tl.constexpr(1.4426950408889634)
INF = tl.constexpr(float("inf"))
MIX_A, MIX_B = (tl.constexpr(constant) for constant in modifiers.MIX)
HIDING = tl.constexpr(modifiers.hiding_entry(torch.float32))
HIDING_FP16 = tl.constexpr(modifiers.hiding_entry(torch.float16))

# Places in `settings`.
HAS_ALIBI, HAS_VALID_Q, HAS_VALID_K, HAS_DROPOUT, QUERIES, KEYS, FIRST_HEAD, THRESHOLD = map(
    tl.constexpr, range(8)
)
ALIBI_STRIDES, VALID_STRIDES, MASK_STRIDES, GRAD_STRIDES = map(tl.constexpr, (8, 10, 12, 16))


@triton.jit
def _mix(x):
    x = (x ^ (x >> 16)) * MIX_A
    x = (x ^ (x >> 15)) * MIX_B
    return x ^ (x >> 15)


@triton.jit
def _tokens(options, batch, q, k):
    """The sample, and each side's index and position, and the query's row of the mask."""
    settings, q_table, k_table = options[0], options[1], options[2]
    queries, keys = tl.load(settings + QUERIES), tl.load(settings + KEYS)
    q, k = q_table + tl.minimum(q, queries - 1), k_table + tl.minimum(k, keys - 1)
    return (
        batch + tl.load(q),
        tl.load(q + queries),
        tl.load(k + keys),
        tl.load(q + 2 * queries),
        tl.load(k + 2 * keys),
        tl.load(q + 3 * queries),
    )


@triton.jit
def _mask_offsets(strides, batch, head, row, key):
    return (
        batch * tl.load(strides)
        + head * tl.load(strides + 1)
        + row * tl.load(strides + 2)
        + key * tl.load(strides + 3)
    )


@triton.jit
def modify(score, visible, options, mask, batch, head, q, k):
    """Scores in base 2 with -inf where hidden, their slope through the softcap, and 0 where dropped."""
    settings, _, _, alibi, valid_q, valid_k, seed, softcap = options
    row, q_index, k_index, q_position, k_position, mask_row = _tokens(options, batch, q, k)
    slope = tl.full(score.shape, 1.0, tl.float32)
    kept = tl.full(score.shape, 1.0, tl.float32)
    if softcap != 0:
        x = score / softcap
        # The series keeps small scores exact, where the exponential form would cancel.
        series = x * (1 + x * x * (-1 / 3 + x * x * (2 / 15 - x * x * 17 / 315)))
        squashed = tl.where(tl.abs(x) < 0.2, series, 1 - 2 / (tl.exp(2 * x) + 1))
        score, slope = softcap * squashed, 1 - squashed * squashed
    if tl.load(settings + HAS_ALIBI) != 0:
        rate = tl.load(
            alibi + row * tl.load(settings + ALIBI_STRIDES) + head * tl.load(settings + ALIBI_STRIDES + 1)
        )
        score -= rate * tl.abs(q_position - k_position).to(tl.float32)
    if mask is not None:
        entry = tl.load(
            mask + _mask_offsets(settings + MASK_STRIDES, row, head, mask_row, k_index), visible, other=0
        )
        if mask.dtype.element_ty.is_floating():
            bias = entry.to(tl.float32)
            if mask.dtype.element_ty.is_fp16():
                score += tl.where(bias <= HIDING_FP16, -INF, bias)
            else:
                score += tl.where(bias <= HIDING, -INF, bias)
        else:
            visible &= entry != 0
    if tl.load(settings + HAS_VALID_Q) != 0:
        visible &= tl.load(valid_q + row * tl.load(settings + VALID_STRIDES) + q_index) != 0
    if tl.load(settings + HAS_VALID_K) != 0:
        # The keys' own samples, so that this is one load a key and not one a pair.
        k_row = batch + tl.load(options[2] + tl.minimum(k, tl.load(settings + KEYS) - 1))
        visible &= tl.load(valid_k + k_row * tl.load(settings + VALID_STRIDES + 1) + k_index) != 0
    if tl.load(settings + HAS_DROPOUT) != 0:
        line = _mix((tl.load(seed) ^ row).to(tl.uint32))
        line = _mix(
            _mix(line ^ (head + tl.load(settings + FIRST_HEAD)).to(tl.uint32)) ^ q_index.to(tl.uint32)
        )
        bits = _mix(line ^ _mix((tl.load(seed + 1) ^ k_index).to(tl.uint32)))
        kept = tl.where(bits >= tl.load(settings + THRESHOLD).to(tl.uint32), 1.0, 0.0)
    return tl.where(visible, score * LOG2E, -INF), slope, kept


@triton.jit
def add_mask_gradient(mask_grad, ds, visible, options, batch, head, q, k):
    row, _, k_index, _, _, mask_row = _tokens(options, batch, q, k)
    at = mask_grad + _mask_offsets(options[0] + GRAD_STRIDES, row, head, mask_row, k_index)
    tl.atomic_add(at, ds, visible, sem="relaxed")
