"""Device code: the forward in float8."""

import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from ringattn.kernels.adapters.triton.options import INF, LOG2E

_HEADROOM = tl.constexpr(8.807)  # In bits: a tile's largest probability becomes the largest float8.
_REACH = tl.constexpr(40.0)  # In bits: how far below a row's largest score a tile keeps its precision.


def tiles_of(tensor, rows, columns):
    """Of a contiguous `[batch, heads, ...]` tensor, whose heads are laid end to end."""
    return TensorDescriptor.from_tensor(tensor.view(-1, tensor.shape[3]), [rows, columns])


@triton.jit(do_not_specialize=["lines", "heads", "group", "queries", "keys", "q_rows", "k_rows"])
def forward(
    q, k, v, q_scales, k_scales, v_scales, out, lse, scale,
    lines, heads, group, queries, keys, q_rows, k_rows,
    D: tl.constexpr, CAUSAL: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """A *line* is one head of one sample. The last queries have most keys, so they start first."""
    line, top = (
        tl.program_id(0) % lines,
        (tl.cdiv(queries, BLOCK_M) - 1 - tl.program_id(0) // lines) * BLOCK_M,
    )
    rows, key_line = top + tl.arange(0, BLOCK_M), line // group
    q_tile = q.load([line * q_rows + top, 0])
    scale *= tl.load(q_scales + line) * tl.load(k_scales + key_line) * LOG2E
    last = tl.minimum(rows, keys - 1) if CAUSAL else tl.full([BLOCK_M], keys - 1, tl.int32)
    stop = tl.minimum(top + BLOCK_M, keys) if CAUSAL else keys
    edge = (tl.minimum(top + 1, keys) if CAUSAL else keys) // BLOCK_N * BLOCK_N

    # The sums are in units of 2 ** unit, which follows each tile's own largest score. So the small
    # probabilities beside an attention sink do not underflow.
    row_max, unit = tl.full([BLOCK_M], -INF, tl.float32), tl.full([BLOCK_M], -INF, tl.float32)
    row_sum, total = tl.zeros([BLOCK_M], tl.float32), tl.zeros([BLOCK_M, D], tl.float32)
    for EDGE in tl.static_range(2):
        for left in range(edge if EDGE else 0, stop if EDGE else edge, BLOCK_N):
            score = tl.dot(q_tile, k.load([key_line * k_rows + left, 0]).T)
            if EDGE:
                score = tl.where(left + tl.arange(0, BLOCK_N)[None, :] <= last[:, None], score, -INF)
            tile_max = tl.max(score, 1) * scale
            row_max = tl.maximum(row_max, tile_max)
            new_unit = tl.maximum(tile_max, row_max - _REACH) - _HEADROOM
            p, change = tl.exp2(score * scale - new_unit[:, None]), tl.exp2(unit - new_unit)
            row_sum, unit = row_sum * change + tl.sum(p, 1), new_unit
            # The keys in the order that each thread holds them, which the values have been given too.
            p = p.to(tl.float8e4nv).reshape(BLOCK_M, BLOCK_N // 16, 2, 4, 2).permute(0, 1, 3, 2, 4)
            # Hopper adds up float8 products in about 14 bits, so each tile must start from zero.
            part = tl.dot(p.reshape(BLOCK_M, BLOCK_N), v.load([key_line * D, left]).T)
            total = tl.fma(total, change[:, None], part)

    total *= (tl.load(v_scales + key_line) / row_sum)[:, None]
    places = ((line // heads).to(tl.int64) * queries + rows) * heads + line % heads
    tl.store(out + places[:, None] * D + tl.arange(0, D), total, (rows < queries)[:, None])
    tl.store(lse + line.to(tl.int64) * queries + rows, (unit + tl.log2(row_sum)) / LOG2E, rows < queries)
