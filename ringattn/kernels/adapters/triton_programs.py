"""The device code of the Triton kernel. `triton.py` builds its tables and launches it.

Each program owns a tile of rows and walks the spans of the other side that they see. Tiles inside
the band skip the mask. dq and dk, dv are separate passes, so neither needs atomics.
"""

# fmt: off
import triton
import triton.language as tl

from ringattn.kernels import modifiers

LOG2E = tl.constexpr(1.4426950408889634)
INF = tl.constexpr(float("inf"))
MIX_A, MIX_B = (tl.constexpr(constant) for constant in modifiers.MIX)

# Places in `settings`.
HAS_ALIBI, HAS_REAL_Q, HAS_REAL_K, HAS_DROPOUT, QUERIES, KEYS, FIRST_HEAD, THRESHOLD = map(tl.constexpr, range(8))
ALIBI_STRIDES, REAL_STRIDES, MASK_STRIDES, GRAD_STRIDES = map(tl.constexpr, (8, 10, 12, 16))

_program = triton.jit(
    do_not_specialize=["batches", "heads", "key_heads", "queries"],
    do_not_specialize_on_alignment=["lse", "alibi", "mask", "mask_grad"],
)


@triton.jit
def _pointers(base, stride, start, ROWS: tl.constexpr, WIDTH: tl.constexpr):
    return base + start.to(tl.int64) * stride + (tl.arange(0, ROWS)[:, None] * stride + tl.arange(0, WIDTH)[None, :])


@triton.jit
def _load(base, stride, start, stop, ROWS: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr, EDGE: tl.constexpr):
    at = _pointers(base, stride, start, ROWS, WIDTH)
    if EDGE or SIZE != WIDTH:
        inside = (start + tl.arange(0, ROWS)[:, None] < stop) & (tl.arange(0, WIDTH)[None, :] < SIZE)
        tile = tl.load(at, inside, other=0.0)
    else:
        tile = tl.load(at)
    return tile


@triton.jit
def _store(base, stride, start, stop, tile, SIZE: tl.constexpr):
    inside = (start + tl.arange(0, tile.shape[0])[:, None] < stop) & (tl.arange(0, tile.shape[1])[None, :] < SIZE)
    tl.store(_pointers(base, stride, start, tile.shape[0], tile.shape[1]), tile.to(base.dtype.element_ty), inside)


@triton.jit
def _dot(a, b, total=None):
    if b.dtype == tl.float32:
        total = tl.dot(a, b, total, input_precision="tf32x3")
    else:
        total = tl.dot(a.to(b.dtype), b, total)
    return total


@triton.jit
def _row(table, index):
    at = table + 4 * index
    return tl.load(at), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3)


@triton.jit
def _place(batches, heads):
    """This program's row of `work`, batch row and head. Heads that share keys run side by side."""
    line = tl.program_id(0) % (batches * heads)
    return tl.program_id(0) // (batches * heads), (line // heads).to(tl.int64), (line % heads).to(tl.int64)


@triton.jit
def _walk(start, stop, span, STEP: tl.constexpr, EDGE: tl.constexpr, MODIFIED: tl.constexpr):
    """The tiles of a span that lie inside the band, or on its edges: (origin, count, gap start, gap size)."""
    other_start, other_stop, low, high = span
    origin = tl.maximum(other_start, start + low)
    count = tl.cdiv(tl.minimum(other_stop, stop + high) - origin, STEP)
    first = tl.minimum(tl.cdiv(tl.maximum(stop - 1 + low - origin, 0), STEP), count)
    inner = tl.maximum((tl.minimum(other_stop, start + high + 1) - origin) // STEP - first, 0)
    if MODIFIED:
        inner = inner * 0
    if EDGE:
        count -= inner
    else:
        origin, count = origin + first * STEP, inner
    return origin, count, first, inner


@triton.jit
def _tile_start(walk, tile, STEP: tl.constexpr, EDGE: tl.constexpr):
    origin, _, gap_start, gap_size = walk
    if EDGE:
        tile += tl.where(tile >= gap_start, gap_size, 0)
    return origin + tile * STEP


@triton.jit
def _in_band(own, other, stop, span):
    _, other_stop, low, high = span
    return (other - own >= low) & (other - own <= high) & (other < other_stop) & (own < stop)


@triton.jit
def _mix(x):
    x = (x ^ (x >> 16)) * MIX_A
    x = (x ^ (x >> 15)) * MIX_B
    return x ^ (x >> 15)


@triton.jit
def _tokens(options, batch, q, k):
    """The batch row, and each side's index and position, and the query's row of the mask."""
    settings, q_table, k_table = options[0], options[1], options[2]
    queries, keys = tl.load(settings + QUERIES), tl.load(settings + KEYS)
    q, k = q_table + tl.minimum(q, queries - 1), k_table + tl.minimum(k, keys - 1)
    return (batch + tl.load(q), tl.load(q + queries), tl.load(k + keys), tl.load(q + 2 * queries),
            tl.load(k + 2 * keys), tl.load(q + 3 * queries))


@triton.jit
def _mask_offsets(strides, batch, head, row, key):
    return batch * tl.load(strides) + head * tl.load(strides + 1) + row * tl.load(strides + 2) + key * tl.load(strides + 3)


@triton.jit
def _modify(score, visible, options, mask, batch, head, q, k):
    """Scores in base 2 with -inf where hidden, their slope through the softcap, and dropout's factor."""
    settings, _, _, alibi, real_q, real_k, seed, softcap, gain = options
    row, q_index, k_index, q_position, k_position, mask_row = _tokens(options, batch, q, k)
    slope = tl.full(score.shape, 1.0, tl.float32)
    factor = tl.full(score.shape, 1.0, tl.float32)
    if softcap != 0:
        x = score / softcap
        # The series keeps small scores exact, where the exponential form would cancel.
        series = x * (1 + x * x * (-1 / 3 + x * x * (2 / 15 - x * x * 17 / 315)))
        squashed = tl.where(tl.abs(x) < 0.2, series, 1 - 2 / (tl.exp(2 * x) + 1))
        score, slope = softcap * squashed, 1 - squashed * squashed
    if tl.load(settings + HAS_ALIBI) != 0:
        rate = tl.load(alibi + row * tl.load(settings + ALIBI_STRIDES) + head * tl.load(settings + ALIBI_STRIDES + 1))
        score -= rate * tl.abs(q_position - k_position).to(tl.float32)
    if mask is not None:
        entry = tl.load(mask + _mask_offsets(settings + MASK_STRIDES, row, head, mask_row, k_index), visible, other=0)
        if mask.dtype.element_ty.is_floating():
            score += entry.to(tl.float32)
        else:
            visible &= entry != 0
    if tl.load(settings + HAS_REAL_Q) != 0:
        visible &= tl.load(real_q + row * tl.load(settings + REAL_STRIDES) + q_index) != 0
    if tl.load(settings + HAS_REAL_K) != 0:
        # The keys' own batch rows, so that this is one load a key and not one a pair.
        k_row = batch + tl.load(options[2] + tl.minimum(k, tl.load(settings + KEYS) - 1))
        visible &= tl.load(real_k + k_row * tl.load(settings + REAL_STRIDES + 1) + k_index) != 0
    if tl.load(settings + HAS_DROPOUT) != 0:
        line = _mix((tl.load(seed) ^ row).to(tl.uint32))
        line = _mix(_mix(line ^ (head + tl.load(settings + FIRST_HEAD)).to(tl.uint32)) ^ q_index.to(tl.uint32))
        bits = _mix(line ^ _mix((tl.load(seed + 1) ^ k_index).to(tl.uint32)))
        factor = tl.where(bits >= tl.load(settings + THRESHOLD).to(tl.uint32), gain, 0.0)
    return tl.where(visible, score * LOG2E, -INF), slope, factor


@_program
def forward(
    q, q_sb, q_sh, q_st, k, k_sb, k_sh, k_st, v, v_sb, v_sh, v_st, out, out_sb, out_sh, out_st,
    lse, work, spans, batches, heads, key_heads, queries, scale,
    settings, q_table, k_table, alibi, real_q, real_k, seed, mask, mask_grad, softcap, gain,
    D: tl.constexpr, DV: tl.constexpr, W: tl.constexpr, WV: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr,
):
    MODIFIED: tl.constexpr = settings is not None
    item, batch, head = _place(batches, heads)
    start, stop, first_span, last_span = _row(work, item)
    rows = start + tl.arange(0, OWN)
    k += batch * k_sb + head // (heads // key_heads) * k_sh
    v += batch * v_sb + head // (heads // key_heads) * v_sh
    q_tile = _load(q + batch * q_sb + head * q_sh, q_st, start, stop, OWN, D, W, True)
    top = tl.full([OWN], -INF, tl.float32)
    weight = tl.zeros([OWN], tl.float32)
    total = tl.zeros([OWN, WV], tl.float32)
    for index in range(first_span, last_span):
        span = _row(spans, index)
        for EDGE in tl.static_range(1 if MODIFIED else 0, 2):
            walk = _walk(start, stop, span, STEP, EDGE, MODIFIED)
            for tile in range(walk[1]):
                left = _tile_start(walk, tile, STEP, EDGE)
                score = _dot(q_tile, tl.trans(_load(k, k_st, left, span[1], STEP, D, W, EDGE)))
                if EDGE:
                    columns = left + tl.arange(0, STEP)[None, :]
                    visible = _in_band(rows[:, None], columns, stop, span)
                    if MODIFIED:
                        options = (settings, q_table, k_table, alibi, real_q, real_k, seed, softcap, gain)
                        score, _, factor = _modify(score * scale, visible, options, mask, batch, head, rows[:, None], columns)
                    else:
                        score = tl.where(visible, score * (scale * LOG2E), -INF)
                    new_top = tl.maximum(top, tl.max(score, 1))
                    shift = tl.where(new_top == -INF, 0.0, new_top)
                    p = tl.exp2(score - shift[:, None])
                else:
                    new_top = tl.maximum(top, tl.max(score, 1) * (scale * LOG2E))
                    shift = new_top
                    p = tl.exp2(score * (scale * LOG2E) - shift[:, None])
                decay = tl.exp2(top - shift)
                weight = weight * decay + tl.sum(p, 1)
                if MODIFIED:
                    p *= factor
                total = _dot(p, _load(v, v_st, left, span[1], STEP, DV, WV, EDGE), total * decay[:, None])
                top = new_top
    total *= tl.where(weight == 0, 0.0, 1 / weight)[:, None]
    _store(out + batch * out_sb + head * out_sh, out_st, start, stop, total, DV)
    tl.store(lse + (batch * heads + head) * queries + rows, (top + tl.log2(weight)) / LOG2E, rows < stop)


@_program
def dq(
    q, q_sb, q_sh, q_st, k, k_sb, k_sh, k_st, v, v_sb, v_sh, v_st, grad, grad_sb, grad_sh, grad_st,
    out, out_sb, out_sh, out_st, dq, dq_sb, dq_sh, dq_st,
    lse, lse2, delta, work, spans, batches, heads, key_heads, queries, scale,
    settings, q_table, k_table, alibi, real_q, real_k, seed, mask, mask_grad, softcap, gain,
    D: tl.constexpr, DV: tl.constexpr, W: tl.constexpr, WV: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr,
):
    """Also leaves each row's base-2 log-sum-exp and `grad . out` in `lse2` and `delta`, for `dkv`."""
    MODIFIED: tl.constexpr = settings is not None
    item, batch, head = _place(batches, heads)
    start, stop, first_span, last_span = _row(work, item)
    rows = start + tl.arange(0, OWN)
    k += batch * k_sb + head // (heads // key_heads) * k_sh
    v += batch * v_sb + head // (heads // key_heads) * v_sh
    q_tile = _load(q + batch * q_sb + head * q_sh, q_st, start, stop, OWN, D, W, True)
    grad_tile = _load(grad + batch * grad_sb + head * grad_sh, grad_st, start, stop, OWN, DV, WV, True)
    out_tile = _load(out + batch * out_sb + head * out_sh, out_st, start, stop, OWN, DV, WV, True)
    line = (batch * heads + head) * queries + rows
    mean = tl.sum(grad_tile.to(tl.float32) * out_tile.to(tl.float32), 1)
    shift = tl.load(lse + line, rows < stop, other=-INF) * LOG2E
    shift = tl.where(shift == -INF, INF, shift)
    tl.store(delta + line, mean, rows < stop)
    tl.store(lse2 + line, shift, rows < stop)
    total = tl.zeros([OWN, W], tl.float32)
    for index in range(first_span, last_span):
        span = _row(spans, index)
        for EDGE in tl.static_range(1 if MODIFIED else 0, 2):
            walk = _walk(start, stop, span, STEP, EDGE, MODIFIED)
            for tile in range(walk[1]):
                left = _tile_start(walk, tile, STEP, EDGE)
                columns = left + tl.arange(0, STEP)[None, :]
                k_tile = _load(k, k_st, left, span[1], STEP, D, W, EDGE)
                score = _dot(q_tile, tl.trans(k_tile))
                dp = _dot(grad_tile, tl.trans(_load(v, v_st, left, span[1], STEP, DV, WV, EDGE)))
                if MODIFIED:
                    options = (settings, q_table, k_table, alibi, real_q, real_k, seed, softcap, gain)
                    visible = _in_band(rows[:, None], columns, stop, span)
                    score, slope, factor = _modify(score * scale, visible, options, mask, batch, head, rows[:, None], columns)
                    ds = tl.exp2(score - shift[:, None]) * (dp * factor - mean[:, None])
                    if mask_grad is not None:
                        row, _, k_index, _, _, mask_row = _tokens(options, batch, rows[:, None], columns)
                        at = mask_grad + _mask_offsets(settings + GRAD_STRIDES, row, head, mask_row, k_index)
                        tl.atomic_add(at, ds, visible, sem="relaxed")
                    ds *= slope
                else:
                    p = tl.exp2(score * (scale * LOG2E) - shift[:, None])
                    if EDGE:
                        p = tl.where(_in_band(rows[:, None], columns, stop, span), p, 0.0)
                    ds = p * (dp - mean[:, None])
                total = _dot(ds, k_tile, total)
    _store(dq + batch * dq_sb + head * dq_sh, dq_st, start, stop, total * scale, D)


@_program
def dkv(
    q, q_sb, q_sh, q_st, k, k_sb, k_sh, k_st, v, v_sb, v_sh, v_st, grad, grad_sb, grad_sh, grad_st,
    dk, dk_sb, dk_sh, dk_st, dv, dv_sb, dv_sh, dv_st,
    lse, delta, work, spans, batches, heads, key_heads, queries, scale,
    settings, q_table, k_table, alibi, real_q, real_k, seed, mask, mask_grad, softcap, gain,
    D: tl.constexpr, DV: tl.constexpr, W: tl.constexpr, WV: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr,
):
    """Scores are transposed here: keys are the rows."""
    MODIFIED: tl.constexpr = settings is not None
    item, batch, key_head = _place(batches, key_heads)
    start, stop, first_span, last_span = _row(work, item)
    rows = start + tl.arange(0, OWN)[:, None]
    k_tile = _load(k + batch * k_sb + key_head * k_sh, k_st, start, stop, OWN, D, W, True)
    v_tile = _load(v + batch * v_sb + key_head * v_sh, v_st, start, stop, OWN, DV, WV, True)
    k_total = tl.zeros([OWN, W], tl.float32)
    v_total = tl.zeros([OWN, WV], tl.float32)
    group = heads // key_heads
    for index in range(first_span, last_span):
        span = _row(spans, index)
        for EDGE in tl.static_range(1 if MODIFIED else 0, 2):
            walk = _walk(start, stop, span, STEP, EDGE, MODIFIED)
            # One loop over tiles and the group's heads, so that its pipeline fills once.
            for step in range(walk[1] * group):
                head = key_head * group + step % group
                left = _tile_start(walk, step // group, STEP, EDGE)
                columns = left + tl.arange(0, STEP)
                q_tile = _load(q + batch * q_sb + head * q_sh, q_st, left, span[1], STEP, D, W, EDGE)
                grad_tile = _load(grad + batch * grad_sb + head * grad_sh, grad_st, left, span[1], STEP, DV, WV, EDGE)
                line = (batch * heads + head) * queries + columns
                if EDGE:
                    shift = tl.load(lse + line, columns < span[1], other=INF)[None, :]
                    mean = tl.load(delta + line, columns < span[1], other=0.0)[None, :]
                else:
                    shift, mean = tl.load(lse + line)[None, :], tl.load(delta + line)[None, :]
                score = _dot(k_tile, tl.trans(q_tile))
                dp = _dot(v_tile, tl.trans(grad_tile))
                if MODIFIED:
                    options = (settings, q_table, k_table, alibi, real_q, real_k, seed, softcap, gain)
                    visible = _in_band(rows, columns[None, :], stop, span)
                    score, slope, factor = _modify(score * scale, visible, options, mask, batch, head, columns[None, :], rows)
                    p = tl.exp2(score - shift)
                    ds = p * (dp * factor - mean) * slope
                    p *= factor
                else:
                    p = tl.exp2(score * (scale * LOG2E) - shift)
                    if EDGE:
                        p = tl.where(_in_band(rows, columns[None, :], stop, span), p, 0.0)
                    ds = p * (dp - mean)
                v_total = _dot(p, grad_tile, v_total)
                k_total = _dot(ds, q_tile, k_total)
    _store(dk + batch * dk_sb + key_head * dk_sh, dk_st, start, stop, k_total * scale, D)
    _store(dv + batch * dv_sb + key_head * dv_sh, dv_st, start, stop, v_total, DV)
