"""Device code: loading and storing tiles, and walking those of a span."""

import triton
import triton.language as tl
from triton.language.target_info import is_hip


@triton.jit
def _pointers(
    tensor, batch, head, start, stop, first, ROWS: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr
):  # fmt: skip
    base, by_batch, by_head, by_token = tensor
    rows, columns = tl.arange(0, ROWS)[:, None], first + tl.arange(0, WIDTH)[None, :]
    base += batch * by_batch + head * by_head + start.to(tl.int64) * by_token
    return base + (rows * by_token + columns), (start + rows < stop) & (columns < SIZE)


@triton.jit
def load_tile(
    tensor, batch, head, start, stop, ROWS: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr,
    EDGE: tl.constexpr = True, first=0,
):  # fmt: skip
    """`tensor` is a pointer and its three strides. A tile has `WIDTH` of a head's `SIZE` columns."""
    at, inside = _pointers(tensor, batch, head, start, stop, first, ROWS, SIZE, WIDTH)
    return tl.load(at, inside, other=0.0) if EDGE or SIZE != WIDTH else tl.load(at)


@triton.jit
def stream(
    descriptor, tensor, batch, head, start, stop, ROWS: tl.constexpr, SIZE: tl.constexpr,
    WIDTH: tl.constexpr, EDGE: tl.constexpr,
):  # fmt: skip
    """A tile of the other side. TMA, if there is a descriptor for it, needs no registers."""
    if descriptor is None:
        tile = load_tile(tensor, batch, head, start, stop, ROWS, SIZE, WIDTH, EDGE)
    else:
        tile = descriptor.load([batch.to(tl.int32), head.to(tl.int32), start, 0]).reshape(ROWS, WIDTH)
    return tile


@triton.jit
def own_slice(tile, tensor, batch, head, start, stop, SIZE: tl.constexpr, SLICES: tl.constexpr):
    """This program's columns of a tile that `stream` gave."""
    if SLICES > 1:
        WIDTH: tl.constexpr = tile.shape[1] // SLICES
        first = slice_number(SLICES) * WIDTH
        return load_tile(tensor, batch, head, start, stop, tile.shape[0], SIZE, WIDTH, True, first)
    else:
        return tile


@triton.jit
def store_slice(tensor, batch, head, start, stop, tile, SIZE: tl.constexpr, SLICES: tl.constexpr):
    first = slice_number(SLICES) * tile.shape[1]
    at, inside = _pointers(tensor, batch, head, start, stop, first, tile.shape[0], SIZE, tile.shape[1])
    tl.store(at, tile.to(at.dtype.element_ty), inside)


@triton.jit
def statistics(stats, line, queries):
    return stats + line * (tl.cdiv(queries, 4) * 4)


@triton.jit
def stream_statistics(descriptor, stats, line, queries, start, ROWS: tl.constexpr):
    if descriptor is None:
        rows = start + tl.arange(0, ROWS)
        tile = tl.load(statistics(stats, line, queries) + rows, rows < queries, other=0.0)
    else:
        tile = descriptor.load([line.to(tl.int32), start]).reshape(ROWS)
    return tile[None, :]


@triton.jit
def dot(a, b, total=None):
    if b.dtype == tl.float32:
        total = tl.dot(a, b, total, input_precision="ieee" if is_hip() else "tf32x3")  # ROCm has no tf32x3.
    else:
        total = tl.dot(a.to(b.dtype), b, total)
    return total


@triton.jit
def table_row(table, index):
    at = table + 4 * index
    return tl.load(at), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3)


@triton.jit
def place(batches, heads, SLICES: tl.constexpr):
    """This program's row of `work`, sample and head. Heads that share keys run side by side."""
    program = tl.program_id(0) // SLICES
    line = program % (batches * heads)
    return program // (batches * heads), (line // heads).to(tl.int64), (line % heads).to(tl.int64)


@triton.jit
def slice_number(SLICES: tl.constexpr):
    return tl.program_id(0) % SLICES


@triton.jit
def plan_walk(start, stop, span, BLOCK_N: tl.constexpr, EDGE: tl.constexpr):
    """A span's tiles inside the band, or on its edges: (origin, count, gap start, gap size)."""
    other_start, other_stop, low, high = span
    origin = tl.maximum(other_start, start + low) // 8 * 8  # TMA and wide loads start on 16 bytes.
    count = tl.cdiv(tl.minimum(other_stop, stop + high) - origin, BLOCK_N)
    first = tl.minimum(tl.cdiv(tl.maximum(stop - 1 + low, other_start) - origin, BLOCK_N), count)
    inner = tl.maximum((tl.minimum(other_stop, start + high + 1) - origin) // BLOCK_N - first, 0)
    if EDGE:
        count -= inner
    else:
        origin, count = origin + first * BLOCK_N, inner
    return origin, count, first, inner


@triton.jit
def tile_start(walk, tile, BLOCK_N: tl.constexpr, EDGE: tl.constexpr):
    origin, _, gap_start, gap_size = walk
    if EDGE:
        tile += tl.where(tile >= gap_start, gap_size, 0)
    return origin + tile * BLOCK_N


@triton.jit
def in_band(own, other, stop, span):
    other_start, other_stop, low, high = span
    last = tl.where(own < stop, tl.minimum(own + high, other_stop - 1), -1)
    return (other >= tl.maximum(own + low, other_start)) & (other <= last)
