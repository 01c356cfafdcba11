"""Device code: rounding to float8, and the forward. A *line* is one head of one sample."""

import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from ringattn.kernels.adapters.triton.options import INF, LOG2E
from ringattn.tensors import eight_bit
from ringattn.tensors.eight_bit_triton import power_of_two, scale_exponent

_HEADROOM = tl.constexpr(8.807)  # In bits: a tile's largest probability becomes the largest float8.
_REACH = tl.constexpr(30.0)  # In bits: how far below a row's largest score a tile keeps its precision.
_LIMIT = tl.constexpr(eight_bit.LIMIT)


def tiles_of(codes, rows, columns):
    """Of a contiguous tensor, whose lines are laid end to end."""
    return TensorDescriptor.from_tensor(codes.view(-1, codes.shape[3]), [rows, columns])


@triton.jit
def _in_threads_order(tile):
    """Permute the keys, so that an accumulator's register layout is already that of a float8 operand."""
    ROWS: tl.constexpr = tile.shape[0]
    return (
        tile.reshape(ROWS, tile.shape[1] // 16, 2, 4, 2).permute(0, 1, 3, 2, 4).reshape(ROWS, tile.shape[1])
    )


@triton.jit(do_not_specialize=["heads", "tokens", "tiles"])
def round_tiles(
    source, target, scales, by_sample, by_head, by_token, heads, tokens, tiles,
    D: tl.constexpr, TILE: tl.constexpr, TRANSPOSES: tl.constexpr,
):  # fmt: skip
    """Each tile gets a scale. A `target` in 16 bits gets the rounded numbers themselves."""
    line, tile = (tl.program_id(0) // tiles).to(tl.int64), tl.program_id(0) % tiles
    rows, columns = (tile * TILE + tl.arange(0, TILE)).to(tl.int64), tl.arange(0, D)
    source += line // heads * by_sample + line % heads * by_head
    x = tl.load(source + rows[:, None] * by_token + columns, (rows < tokens)[:, None], other=0.0).to(
        tl.float32
    )
    largest = tl.max(tl.abs(x))
    # The scales are chosen as for eight-bit transport, so what has travelled is not rounded again.
    exponent = tl.maximum(scale_exponent(largest, _LIMIT), -30)
    scale = power_of_two(exponent) + largest * 0  # An infinity becomes NaN.
    codes = (x * (1 / scale)).to(tl.float8e4nv)
    if scales is None:
        places = (line // heads * tokens + rows[:, None]) * heads + line % heads
        tl.store(target + places * D + columns, codes.to(tl.float32) * scale, (rows < tokens)[:, None])
    else:
        tl.store(scales + tl.program_id(0), scale)
        target += line * tiles * TILE * D
        if TRANSPOSES:  # Tensor cores take float8 only with the summed dimension last.
            tl.store(target + columns[:, None] * tiles.to(tl.int64) * TILE + rows, _in_threads_order(codes.T))
        else:
            tl.store(target + rows[:, None] * D + columns, codes)


@triton.jit(do_not_specialize=["lines", "heads", "group", "queries", "keys"])
def forward(
    q, k, v, q_scales, k_scales, v_scales, out, lse, scale, lines, heads, group, queries, keys,
    D: tl.constexpr, CAUSAL: tl.constexpr, BLOCK_M: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """The last queries have most keys, so they start first."""
    line, top = (
        tl.program_id(0) % lines,
        (tl.cdiv(queries, BLOCK_M) - 1 - tl.program_id(0) // lines) * BLOCK_M,
    )
    rows, first_query = top + tl.arange(0, BLOCK_M), line * tl.cdiv(queries, TILE) * TILE + top
    key_line, first_tile = line // group, line // group * tl.cdiv(keys, TILE)
    q_tile = q.load([first_query, 0])
    scale *= tl.load(q_scales + first_query // TILE) * LOG2E
    stop = tl.cdiv(tl.minimum(top + BLOCK_M, keys) if CAUSAL else keys, TILE)
    edge = (tl.minimum(top + 1, keys) if CAUSAL else keys) // TILE

    # The sums are in units of 2 ** unit, which follows each tile's own largest score. So the small
    # probabilities beside an attention sink do not underflow. The total is in the tile's value scale too.
    row_max, unit = tl.full([BLOCK_M], -INF, tl.float32), tl.full([BLOCK_M], -INF, tl.float32)
    row_sum, total = tl.zeros([BLOCK_M], tl.float32), tl.zeros([BLOCK_M, D], tl.float32)
    factor, v_ratio = scale * tl.load(k_scales + first_tile), tl.full([], 1.0, tl.float32)
    for EDGE in tl.static_range(2):
        for tile in tl.range(edge if EDGE else 0, stop if EDGE else edge, num_stages=1 if EDGE else None):
            ahead = first_tile + tl.minimum(tile + 1, stop - 1)  # Nothing then waits for the scales.
            next_factor = scale * tl.load(k_scales + ahead)
            next_v_ratio = tl.load(v_scales + first_tile + tile) / tl.load(v_scales + ahead)
            score = tl.dot(q_tile, k.load([(first_tile + tile) * TILE, 0]).T)
            if EDGE:
                last = tl.minimum(rows, keys - 1) if CAUSAL else tl.full([BLOCK_M], keys - 1, tl.int32)
                score = tl.where(tile * TILE + tl.arange(0, TILE)[None, :] <= last[:, None], score, -INF)
            tile_max = tl.max(score, 1) * factor
            row_max = tl.maximum(row_max, tile_max)
            new_unit = tl.maximum(tile_max, row_max - _REACH) - _HEADROOM
            p, change = tl.exp2(score * factor - new_unit[:, None]), tl.exp2(unit - new_unit)
            row_sum = row_sum * change + tl.sum(p, 1)  # Before the product, which needs p's registers.
            # Hopper adds up float8 products in about 14 bits, so each tile must start from zero.
            part = tl.dot(_in_threads_order(p.to(tl.float8e4nv)), v.load([key_line * D, tile * TILE]).T)
            total = tl.fma(total, (change * v_ratio)[:, None], part)
            unit, factor, v_ratio = new_unit, next_factor, next_v_ratio

    total *= (tl.load(v_scales + first_tile + stop - 1) / row_sum)[:, None]
    places = ((line // heads).to(tl.int64) * queries + rows) * heads + line % heads
    tl.store(out + places[:, None] * D + tl.arange(0, D), total, (rows < queries)[:, None])
    tl.store(lse + line.to(tl.int64) * queries + rows, (unit + tl.log2(row_sum)) / LOG2E, rows < queries)
