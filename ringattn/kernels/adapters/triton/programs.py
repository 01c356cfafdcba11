"""Device code: the three programs.

Each program owns a tile of rows and walks the spans of the other side that they see. Tiles inside
the band skip the mask. dq and dk, dv are separate passes, so neither needs atomics.
"""

import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from ringattn.kernels.adapters.triton.options import INF, LOG2E, add_mask_gradient, modify
from ringattn.kernels.adapters.triton.tiles import (
    dot,
    in_band,
    load_tile,
    place,
    plan_walk,
    statistics,
    store_tile,
    stream,
    stream_statistics,
    table_row,
    tile_start,
)
from ringattn.tensors.triton_launcher import Launcher


class Descriptor(TensorDescriptor):
    """For tiles of so many rows. It skips the base's checks, which the adapter makes once."""

    def __init__(self, tensor, rows):
        self.base, self.shape, self.strides = tensor, tensor.shape, tensor.stride()
        self.rows = rows

    @property
    def block_shape(self):
        return (
            [1, 1, self.rows, max(16, triton.next_power_of_2(self.shape[3]))]
            if self.shape[2:]
            else [1, self.rows]
        )


_jit = triton.jit(
    do_not_specialize=["batches", "heads", "key_heads", "queries", "lse_sb", "lse_sh", "lse_st"],
    do_not_specialize_on_alignment=["lse", "alibi", "mask", "mask_grad"],
)


@Launcher
@_jit
def forward(
    q, k, v, out, lse,
    settings, q_table, k_table, alibi, valid_q, valid_k, seed, mask, mask_grad, work, spans, k_tiles, v_tiles,
    q_sb, q_sh, q_st, k_sb, k_sh, k_st, v_sb, v_sh, v_st, out_sb, out_sh, out_st, lse_sb, lse_sh, lse_st,
    batches, heads, key_heads, queries, scale, softcap, gain,
    D: tl.constexpr, DV: tl.constexpr, W: tl.constexpr, WV: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    MODIFIED: tl.constexpr = settings is not None
    item, batch, head = place(batches, heads)
    start, stop, first_span, last_span = table_row(work, item)
    rows = start + tl.arange(0, BLOCK_M)
    key_head = head // (heads // key_heads)
    q_tile = load_tile(q + batch * q_sb + head * q_sh, q_st, start, stop, BLOCK_M, D, W, True)
    row_max = tl.full([BLOCK_M], -INF, tl.float32)
    row_sum = tl.zeros([BLOCK_M], tl.float32)
    total = tl.zeros([BLOCK_M, WV], tl.float32)
    for index in range(first_span, last_span):
        span = table_row(spans, index)
        for EDGE in tl.static_range(1 if MODIFIED else 0, 2):
            walk = plan_walk(start, stop, span, BLOCK_N, EDGE, MODIFIED)
            for tile in range(walk[1]):
                left = tile_start(walk, tile, BLOCK_N, EDGE)
                k_tile = stream(
                    k_tiles, k, k_sb, k_sh, k_st, batch, key_head, left, span[1], BLOCK_N, D, W, EDGE
                )
                score = dot(q_tile, tl.trans(k_tile))
                if EDGE:
                    columns = left + tl.arange(0, BLOCK_N)[None, :]
                    visible = in_band(rows[:, None], columns, stop, span)
                    if MODIFIED:
                        options = (settings, q_table, k_table, alibi, valid_q, valid_k, seed, softcap)
                        score, _, kept = modify(
                            score * scale, visible, options, mask, batch, head, rows[:, None], columns
                        )
                    else:
                        score = tl.where(visible, score * (scale * LOG2E), -INF)
                    new_max = tl.maximum(row_max, tl.max(score, 1))
                    shift = tl.where(new_max == -INF, 0.0, new_max)
                    p = tl.exp2(score - shift[:, None])
                else:
                    new_max = tl.maximum(row_max, tl.max(score, 1) * (scale * LOG2E))
                    shift = new_max
                    p = tl.exp2(score * (scale * LOG2E) - shift[:, None])
                decay = tl.exp2(row_max - shift)
                row_sum = row_sum * decay + tl.sum(p, 1)
                if MODIFIED:
                    p *= kept
                v_tile = stream(
                    v_tiles, v, v_sb, v_sh, v_st, batch, key_head, left, span[1], BLOCK_N, DV, WV, EDGE
                )
                total = dot(p, v_tile, total * decay[:, None])
                row_max = new_max
    # Dropout's gain comes last: rounded with the weights, it would bias them all one way.
    total *= tl.where(row_sum == 0, 0.0, gain / row_sum)[:, None]
    store_tile(out + batch * out_sb + head * out_sh, out_st, start, stop, total, DV)
    lse += batch * lse_sb + head * lse_sh
    tl.store(lse + rows * lse_st, (row_max + tl.log2(row_sum)) / LOG2E, rows < stop)


@Launcher
@_jit
def dq(
    q, k, v, grad, out, dq, lse, stats,
    settings, q_table, k_table, alibi, valid_q, valid_k, seed, mask, mask_grad, work, spans, k_tiles, v_tiles,
    q_sb, q_sh, q_st, k_sb, k_sh, k_st, v_sb, v_sh, v_st, grad_sb, grad_sh, grad_st,
    out_sb, out_sh, out_st, dq_sb, dq_sh, dq_st, lse_sb, lse_sh, lse_st,
    batches, heads, key_heads, queries, scale, softcap, gain,
    D: tl.constexpr, DV: tl.constexpr, W: tl.constexpr, WV: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """Also leaves each row's base-2 log-sum-exp and `grad . out` in `stats`, for `dkv`."""
    MODIFIED: tl.constexpr = settings is not None
    item, batch, head = place(batches, heads)
    start, stop, first_span, last_span = table_row(work, item)
    rows = start + tl.arange(0, BLOCK_M)
    key_head = head // (heads // key_heads)
    q_tile = load_tile(q + batch * q_sb + head * q_sh, q_st, start, stop, BLOCK_M, D, W, True)
    grad_tile = load_tile(
        grad + batch * grad_sb + head * grad_sh, grad_st, start, stop, BLOCK_M, DV, WV, True
    )
    out_tile = load_tile(out + batch * out_sb + head * out_sh, out_st, start, stop, BLOCK_M, DV, WV, True)
    line = batch * heads + head
    delta = tl.sum(grad_tile.to(tl.float32) * out_tile.to(tl.float32), 1)
    lse += batch * lse_sb + head * lse_sh
    shift = tl.load(lse + rows * lse_st, rows < stop, other=-INF) * LOG2E
    shift = tl.where(shift == -INF, INF, shift)
    tl.store(statistics(stats, 2 * line, queries) + rows, shift, rows < stop)
    tl.store(statistics(stats, 2 * line + 1, queries) + rows, delta, rows < stop)
    total = tl.zeros([BLOCK_M, W], tl.float32)
    for index in range(first_span, last_span):
        span = table_row(spans, index)
        for EDGE in tl.static_range(1 if MODIFIED else 0, 2):
            walk = plan_walk(start, stop, span, BLOCK_N, EDGE, MODIFIED)
            for tile in range(walk[1]):
                left = tile_start(walk, tile, BLOCK_N, EDGE)
                columns = left + tl.arange(0, BLOCK_N)[None, :]
                k_tile = stream(
                    k_tiles, k, k_sb, k_sh, k_st, batch, key_head, left, span[1], BLOCK_N, D, W, EDGE
                )
                v_tile = stream(
                    v_tiles, v, v_sb, v_sh, v_st, batch, key_head, left, span[1], BLOCK_N, DV, WV, EDGE
                )
                score = dot(q_tile, tl.trans(k_tile))
                dp = dot(grad_tile, tl.trans(v_tile))
                if MODIFIED:
                    options = (settings, q_table, k_table, alibi, valid_q, valid_k, seed, softcap)
                    visible = in_band(rows[:, None], columns, stop, span)
                    score, slope, kept = modify(
                        score * scale, visible, options, mask, batch, head, rows[:, None], columns
                    )
                    ds = tl.exp2(score - shift[:, None]) * (dp * kept * gain - delta[:, None])
                    if mask_grad is not None:
                        add_mask_gradient(
                            mask_grad, ds, visible, options, batch, head, rows[:, None], columns
                        )
                    ds *= slope
                else:
                    p = tl.exp2(score * (scale * LOG2E) - shift[:, None])
                    if EDGE:
                        p = tl.where(in_band(rows[:, None], columns, stop, span), p, 0.0)
                    ds = p * (dp - delta[:, None])
                total = dot(ds, k_tile, total)
    store_tile(dq + batch * dq_sb + head * dq_sh, dq_st, start, stop, total * scale, D)


@Launcher
@_jit
def dkv(
    q, k, v, grad, dk, dv, stats,
    settings, q_table, k_table, alibi, valid_q, valid_k, seed, mask, mask_grad,
    work, spans, q_tiles, grad_tiles, stats_tiles,
    q_sb, q_sh, q_st, k_sb, k_sh, k_st, v_sb, v_sh, v_st, grad_sb, grad_sh, grad_st,
    dk_sb, dk_sh, dk_st, dv_sb, dv_sh, dv_st,
    batches, heads, key_heads, queries, scale, softcap, gain,
    D: tl.constexpr, DV: tl.constexpr, W: tl.constexpr, WV: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """Scores are transposed here: keys are the rows."""
    MODIFIED: tl.constexpr = settings is not None
    item, batch, key_head = place(batches, key_heads)
    start, stop, first_span, last_span = table_row(work, item)
    rows = start + tl.arange(0, BLOCK_M)[:, None]
    k_tile = load_tile(k + batch * k_sb + key_head * k_sh, k_st, start, stop, BLOCK_M, D, W, True)
    v_tile = load_tile(v + batch * v_sb + key_head * v_sh, v_st, start, stop, BLOCK_M, DV, WV, True)
    k_total = tl.zeros([BLOCK_M, W], tl.float32)
    v_total = tl.zeros([BLOCK_M, WV], tl.float32)
    group = heads // key_heads
    for index in range(first_span, last_span):
        span = table_row(spans, index)
        for EDGE in tl.static_range(1 if MODIFIED else 0, 2):
            walk = plan_walk(start, stop, span, BLOCK_N, EDGE, MODIFIED)
            # One loop over tiles and the group's heads, so that its pipeline fills once.
            for step in range(walk[1] * group):
                head = key_head * group + step % group
                left = tile_start(walk, step // group, BLOCK_N, EDGE)
                columns = left + tl.arange(0, BLOCK_N)
                q_tile = stream(q_tiles, q, q_sb, q_sh, q_st, batch, head, left, span[1], BLOCK_N, D, W, EDGE)
                grad_tile = stream(
                    grad_tiles,
                    grad,
                    grad_sb,
                    grad_sh,
                    grad_st,
                    batch,
                    head,
                    left,
                    span[1],
                    BLOCK_N,
                    DV,
                    WV,
                    EDGE,
                )
                line = 2 * (batch * heads + head)
                shift = stream_statistics(stats_tiles, stats, line, queries, left, BLOCK_N)
                delta = stream_statistics(stats_tiles, stats, line + 1, queries, left, BLOCK_N)
                score = dot(k_tile, tl.trans(q_tile))
                dp = dot(v_tile, tl.trans(grad_tile))
                if MODIFIED:
                    options = (settings, q_table, k_table, alibi, valid_q, valid_k, seed, softcap)
                    visible = in_band(rows, columns[None, :], stop, span)
                    score, slope, kept = modify(
                        score * scale, visible, options, mask, batch, head, columns[None, :], rows
                    )
                    p = tl.exp2(score - shift)
                    ds = p * (dp * kept * gain - delta) * slope
                    p *= kept
                else:
                    p = tl.exp2(score * (scale * LOG2E) - shift)
                    if EDGE:
                        p = tl.where(in_band(rows, columns[None, :], stop, span), p, 0.0)
                    ds = p * (dp - delta)
                v_total = dot(p, grad_tile, v_total)
                k_total = dot(ds, q_tile, k_total)
    store_tile(dk + batch * dk_sb + key_head * dk_sh, dk_st, start, stop, k_total * scale, D)
    store_tile(dv + batch * dv_sb + key_head * dv_sh, dv_st, start, stop, v_total * gain, DV)
