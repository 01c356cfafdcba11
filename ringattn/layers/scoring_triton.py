"""The indexer's scores in one launch, with no tensor for each head."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ringattn.kernels.adapters.triton.options import INF
from ringattn.kernels.adapters.triton.tilings import width


def fused_scores(query: Tensor, keys: Tensor, weights: Tensor, first: Tensor, stop: Tensor) -> Tensor:
    (queries, heads, size), count = query.shape, len(keys)
    scores = query.new_empty(queries, count + -count % 16, dtype=torch.float32)
    tensors = [x.contiguous() for x in (query, keys, weights.float().T, first, stop)]
    block_m, block_n = 64, 128 if size <= 128 else 64
    with torch.cuda.device_of(query):
        _score[(triton.cdiv(queries, block_m) * triton.cdiv(count, block_n),)](
            *tensors, scores, queries, count, scores.shape[1], heads, size, width(size), block_m, block_n
        )
    return scores


@triton.jit(do_not_specialize=["queries", "count"])
def _score(
    query, keys, weights, first, stop, scores, queries, count, row_size,
    HEADS: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """A program keeps one tile of keys, and the queries' heads stream past it."""
    tiles = tl.cdiv(queries, BLOCK_M)
    rows, left = (
        tl.program_id(0) % tiles * BLOCK_M + tl.arange(0, BLOCK_M),
        tl.program_id(0) // tiles * BLOCK_N,
    )
    columns, d, inside = left + tl.arange(0, BLOCK_N), tl.arange(0, WIDTH)[None, :], rows < queries
    low, high = tl.load(first + rows, inside, other=count), tl.load(stop + rows, inside, other=0)
    total = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    if (tl.min(low) < left + BLOCK_N) & (left < tl.max(high)):
        tile = tl.load(
            keys + columns.to(tl.int64)[:, None] * SIZE + d, (columns < count)[:, None] & (d < SIZE), 0.0
        )
        vectors = query + rows.to(tl.int64)[:, None] * HEADS * SIZE + d
        for head in range(HEADS):
            dots = tl.dot(tl.load(vectors + head * SIZE, inside[:, None] & (d < SIZE), 0.0), tl.trans(tile))
            total += tl.load(weights + head * queries + rows, inside, other=0.0)[:, None] * tl.maximum(
                dots, 0.0
            )
    total = tl.where((low[:, None] <= columns[None, :]) & (columns[None, :] < high[:, None]), total, -INF)
    at = scores + rows.to(tl.int64)[:, None] * row_size + columns[None, :]
    tl.store(at, total, inside[:, None] & (columns < row_size)[None, :])
