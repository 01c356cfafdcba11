"""Choosing tokens and packing them as one Triton pass."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from ringattn.rows.choice import Rows
from ringattn.triton_program import Program


def gather(buffer: Tensor, tensors: Sequence[Tensor], rows: Rows) -> None:
    count, batch, heads, total = buffer.shape
    a, b = tensors[0], tensors[-1]
    size = a.shape[3]
    width = 1 << (max(size, total - size) - 1).bit_length()
    tile = min(256, 4096 // width)
    _gather(
        -(-count // tile) * batch * heads,
        (buffer, a, b, None if rows.is_slice else rows.on(buffer.device)),
        (*a.stride(), *b.stride(), rows.start, count, heads, batch * heads, size, total - size, width, tile),
    )


@Program
@triton.jit(do_not_specialize=["start", "count", "heads", "lines"])
def _gather(
    out, a, b, table,
    a_sb, a_sh, a_st, a_sd, b_sb, b_sh, b_st, b_sd, start, count, heads, lines,
    A: tl.constexpr, B: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    line = (tl.program_id(0) % lines).to(tl.int64)
    batch, head = line // heads, line % heads
    rows = (tl.program_id(0) // lines * TILE + tl.arange(0, TILE)).to(tl.int64)[:, None]
    columns = tl.arange(0, WIDTH)[None, :]
    source = start + rows
    if table is not None:
        source = tl.load(table + rows, rows < count, other=0)
    out += (rows * lines + line) * (A + B) + columns
    inside = (rows < count) & (columns < A)
    tl.store(out, tl.load(a + batch * a_sb + head * a_sh + source * a_st + columns * a_sd, inside), inside)
    if B > 0:
        inside = (rows < count) & (columns < B)
        value = tl.load(b + batch * b_sb + head * b_sh + source * b_st + columns * b_sd, inside)
        tl.store(out + A, value, inside)
