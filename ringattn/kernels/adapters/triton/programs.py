"""Device code: the three programs.

Each program owns a tile of rows and walks the spans of the other side that they see. Tiles inside
the band skip the mask. dq and dk, dv are separate passes, so neither needs atomics. Where a result's
head is too wide for the registers, `SLICES` programs share it, and each computes the scores again.
"""

import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from ringattn.kernels.adapters.triton.options import (
    INF,
    LOG2E,
    add_mask_gradient,
    drop,
    key_terms,
    modify,
    query_terms,
    sample_of,
)
from ringattn.kernels.adapters.triton.tiles import (
    dot,
    in_band,
    load_tile,
    own_slice,
    place,
    plan_walk,
    slice_number,
    statistics,
    store_slice,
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
    do_not_specialize_on_alignment=["lse", "alibi", "mask_grad"],
)


@Launcher
@_jit
def forward(
    q, k, v, out, lse,
    settings, q_table, k_table, alibi, valid_q, valid_k, seed, mask, mask_grad, work, spans, k_tiles, v_tiles,
    q_sb, q_sh, q_st, k_sb, k_sh, k_st, v_sb, v_sh, v_st, out_sb, out_sh, out_st, lse_sb, lse_sh, lse_st,
    batches, heads, key_heads, queries, scale, softcap, gain,
    D: tl.constexpr, DV: tl.constexpr, W: tl.constexpr, WV: tl.constexpr, BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr, SLICES: tl.constexpr, TANH: tl.constexpr, RUN: tl.constexpr,
):  # fmt: skip
    q, k, v = (q, q_sb, q_sh, q_st), (k, k_sb, k_sh, k_st), (v, v_sb, v_sh, v_st)
    options = (settings, q_table, k_table, alibi, valid_q, valid_k, seed, mask, mask_grad)
    HIDES: tl.constexpr = mask is not None or (valid_q is not None or valid_k is not None)
    PLAIN: tl.constexpr = not HIDES and (alibi is None and TANH is None)
    item, batch, head = place(batches, heads, SLICES)
    start, stop, first_span, last_span = table_row(work, item)
    rows = start + tl.arange(0, BLOCK_M)
    key_head = head // (heads // key_heads)
    q_tile = load_tile(q, batch, head, start, stop, BLOCK_M, D, W)
    query = query_terms(options, batch, sample_of(options, batch, start, 0), head, rows)
    row_max = tl.full([BLOCK_M], -INF, tl.float32)
    row_sum = tl.zeros([BLOCK_M], tl.float32)
    total = tl.zeros([BLOCK_M, WV // SLICES], tl.float32)
    for index in range(first_span, last_span):
        span = table_row(spans, index)
        for EDGE in tl.static_range(2):
            walk = plan_walk(start, stop, span, BLOCK_N, EDGE)
            for tile in range(walk[1]):
                left = tile_start(walk, tile, BLOCK_N, EDGE)
                columns = left + tl.arange(0, BLOCK_N)
                key = key_terms(options, batch, columns, RUN)
                k_tile = stream(k_tiles, k, batch, key_head, left, span[1], BLOCK_N, D, W, EDGE)
                score = dot(q_tile, tl.trans(k_tile))
                if PLAIN and not EDGE:  # The scale then joins the subtraction below, in one instruction.
                    new_max = tl.maximum(row_max, tl.max(score, 1) * (scale * LOG2E))
                    score *= scale * LOG2E
                else:
                    score = modify(score, options, query, key, scale, softcap, TANH, RUN, 0)[0]
                    if EDGE:
                        score = tl.where(in_band(rows[:, None], columns[None, :], stop, span), score, -INF)
                    new_max = tl.maximum(row_max, tl.max(score, 1))
                shift = tl.where(new_max == -INF, 0.0, new_max) if EDGE or HIDES else new_max
                p = tl.exp2(score - shift[:, None])
                decay = tl.exp2(row_max - shift)
                row_sum = row_sum * decay + tl.sum(p, 1)
                v_tile = stream(v_tiles, v, batch, key_head, left, span[1], BLOCK_N, DV, WV, EDGE)
                v_tile = own_slice(v_tile, v, batch, key_head, left, span[1], DV, SLICES)
                total = dot(drop(p, options, query, key, 0), v_tile, total * decay[:, None])
                row_max = new_max
    # Dropout's gain comes last: rounded with the weights, it would bias them all one way.
    total *= tl.where(row_sum == 0, 0.0, gain / row_sum)[:, None]
    store_slice((out, out_sb, out_sh, out_st), batch, head, start, stop, total, DV, SLICES)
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
    D: tl.constexpr, DV: tl.constexpr, W: tl.constexpr, WV: tl.constexpr, BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr, SLICES: tl.constexpr, TANH: tl.constexpr, RUN: tl.constexpr,
):  # fmt: skip
    """Also leaves each row's base-2 log-sum-exp and `grad . out` in `stats`, for `dkv`."""
    q, k, v = (q, q_sb, q_sh, q_st), (k, k_sb, k_sh, k_st), (v, v_sb, v_sh, v_st)
    options = (settings, q_table, k_table, alibi, valid_q, valid_k, seed, mask, mask_grad)
    item, batch, head = place(batches, heads, SLICES)
    start, stop, first_span, last_span = table_row(work, item)
    rows = start + tl.arange(0, BLOCK_M)
    key_head = head // (heads // key_heads)
    q_tile = load_tile(q, batch, head, start, stop, BLOCK_M, D, W)
    grad_tile = load_tile((grad, grad_sb, grad_sh, grad_st), batch, head, start, stop, BLOCK_M, DV, WV)
    out_tile = load_tile((out, out_sb, out_sh, out_st), batch, head, start, stop, BLOCK_M, DV, WV)
    query = query_terms(options, batch, sample_of(options, batch, start, 0), head, rows)
    line = batch * heads + head
    delta = tl.sum(grad_tile.to(tl.float32) * out_tile.to(tl.float32), 1)
    lse += batch * lse_sb + head * lse_sh
    shift = tl.load(lse + rows * lse_st, rows < stop, other=-INF) * LOG2E
    shift = tl.where(shift == -INF, INF, shift)
    tl.store(statistics(stats, 2 * line, queries) + rows, shift, rows < stop)
    tl.store(statistics(stats, 2 * line + 1, queries) + rows, delta, rows < stop)
    total = tl.zeros([BLOCK_M, W // SLICES], tl.float32)
    for index in range(first_span, last_span):
        span = table_row(spans, index)
        for EDGE in tl.static_range(2):
            walk = plan_walk(start, stop, span, BLOCK_N, EDGE)
            for tile in range(walk[1]):
                left = tile_start(walk, tile, BLOCK_N, EDGE)
                columns = left + tl.arange(0, BLOCK_N)
                key = key_terms(options, batch, columns, RUN)
                k_tile = stream(k_tiles, k, batch, key_head, left, span[1], BLOCK_N, D, W, EDGE)
                v_tile = stream(v_tiles, v, batch, key_head, left, span[1], BLOCK_N, DV, WV, EDGE)
                score = dot(q_tile, tl.trans(k_tile))
                dp = dot(grad_tile, tl.trans(v_tile))
                score, slope = modify(score, options, query, key, scale, softcap, TANH, RUN, 0)
                p = tl.exp2(score - shift[:, None])
                if EDGE:
                    p = tl.where(in_band(rows[:, None], columns[None, :], stop, span), p, 0.0)
                if seed is not None:
                    dp = drop(dp, options, query, key, 0) * gain
                ds = p * (dp - delta[:, None])
                if mask_grad is not None:
                    counted = tl.where(slice_number(SLICES) == 0, stop, 0)  # Only one slice adds it.
                    visible = in_band(rows[:, None], columns[None, :], counted, span)
                    add_mask_gradient(mask_grad, ds, visible, query, key)
                total = dot(
                    ds * slope, own_slice(k_tile, k, batch, key_head, left, span[1], D, SLICES), total
                )
    store_slice((dq, dq_sb, dq_sh, dq_st), batch, head, start, stop, total * scale, D, SLICES)


@Launcher
@_jit
def dkv(
    q, k, v, grad, dk, dv, stats,
    settings, q_table, k_table, alibi, valid_q, valid_k, seed, mask, mask_grad,
    work, spans, q_tiles, grad_tiles, stats_tiles,
    q_sb, q_sh, q_st, k_sb, k_sh, k_st, v_sb, v_sh, v_st, grad_sb, grad_sh, grad_st,
    dk_sb, dk_sh, dk_st, dv_sb, dv_sh, dv_st,
    batches, heads, key_heads, queries, scale, softcap, gain,
    D: tl.constexpr, DV: tl.constexpr, W: tl.constexpr, WV: tl.constexpr, BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr, SLICES: tl.constexpr, TANH: tl.constexpr, RUN: tl.constexpr,
):  # fmt: skip
    """Scores are transposed here: keys are the rows."""
    q, grad = (q, q_sb, q_sh, q_st), (grad, grad_sb, grad_sh, grad_st)
    options = (settings, q_table, k_table, alibi, valid_q, valid_k, seed, mask, mask_grad)
    item, batch, key_head = place(batches, key_heads, SLICES)
    start, stop, first_span, last_span = table_row(work, item)
    rows = start + tl.arange(0, BLOCK_M)
    k_tile = load_tile((k, k_sb, k_sh, k_st), batch, key_head, start, stop, BLOCK_M, D, W)
    v_tile = load_tile((v, v_sb, v_sh, v_st), batch, key_head, start, stop, BLOCK_M, DV, WV)
    sample, key = sample_of(options, batch, start, 1), key_terms(options, batch, rows, RUN)
    k_total = tl.zeros([BLOCK_M, W // SLICES], tl.float32)
    v_total = tl.zeros([BLOCK_M, WV // SLICES], tl.float32)
    group = heads // key_heads
    for index in range(first_span, last_span):
        span = table_row(spans, index)
        for EDGE in tl.static_range(2):
            walk = plan_walk(start, stop, span, BLOCK_N, EDGE)
            # One loop over tiles and the group's heads, so that its pipeline fills once.
            for step in range(walk[1] * group):
                head = key_head * group + step % group
                left = tile_start(walk, step // group, BLOCK_N, EDGE)
                columns = left + tl.arange(0, BLOCK_N)
                query = query_terms(options, batch, sample, head, columns)
                q_tile = stream(q_tiles, q, batch, head, left, span[1], BLOCK_N, D, W, EDGE)
                grad_tile = stream(grad_tiles, grad, batch, head, left, span[1], BLOCK_N, DV, WV, EDGE)
                line = 2 * (batch * heads + head)
                shift = stream_statistics(stats_tiles, stats, line, queries, left, BLOCK_N)
                delta = stream_statistics(stats_tiles, stats, line + 1, queries, left, BLOCK_N)
                score = dot(k_tile, tl.trans(q_tile))
                dp = dot(v_tile, tl.trans(grad_tile))
                score, slope = modify(score, options, query, key, scale, softcap, TANH, RUN, 1)
                p = tl.exp2(score - shift)
                if EDGE:
                    p = tl.where(in_band(rows[:, None], columns[None, :], stop, span), p, 0.0)
                if seed is not None:
                    dp = drop(dp, options, query, key, 1) * gain
                ds = p * (dp - delta) * slope
                grad_tile = own_slice(grad_tile, grad, batch, head, left, span[1], DV, SLICES)
                v_total = dot(drop(p, options, query, key, 1), grad_tile, v_total)
                k_total = dot(ds, own_slice(q_tile, q, batch, head, left, span[1], D, SLICES), k_total)
    store_slice((dk, dk_sb, dk_sh, dk_st), batch, key_head, start, stop, k_total * scale, D, SLICES)
    store_slice((dv, dv_sb, dv_sh, dv_st), batch, key_head, start, stop, v_total * gain, DV, SLICES)
