"""The merge and the gradient sum as one Triton pass: read two parts, write their total."""

from typing import Any

import triton
import triton.language as tl

from ringattn.merge.part import Part
from ringattn.triton_program import Program


def combine(target: Part, parts: list[Part]) -> None:
    batch, heads, tokens, size = target.value.shape
    span = parts[1].rows if parts[0] is target else target.rows  # In place, other rows keep their value.
    width = 1 << (size - 1).bit_length()
    tile = max(1, 4096 // width)
    (a, a_numbers), (b, b_numbers) = _arguments(parts[0]), _arguments(parts[-1])
    sizes = span.start, span.stop, tokens, heads, batch * heads
    _combine(
        -(-(span.stop - span.start) // tile) * batch * heads,
        (target.value, target.lse, *a, *b),
        (*target.value.stride()[:3], *a_numbers, *b_numbers, *sizes, len(parts) == 2, size, width, tile),
    )


def _arguments(part: Part) -> tuple[tuple[Any, ...], tuple[int, ...]]:
    rows, value, lse = part
    table = None if rows.is_slice else rows.on(value.device, "sources")
    if value.stride(3) != 1:
        value = value.contiguous()
    repeats = 1 if table is None else len(rows.sources)
    tensors = value, None if lse is None else lse.contiguous(), table
    return tensors, (*value.stride()[:3], rows.start, rows.stop, rows.count, repeats)


@triton.jit
def _load(values, lses, table, stride, start, stop, repeats, rows, columns, SIZE: tl.constexpr):
    """A part's values at these rows of the total, summed over repeats, and its log-sum-exp."""
    inside = (rows >= start) & (rows < stop)
    source = rows - start
    if table is not None:
        source = tl.load(table + source, inside, other=-1)
    found = inside & (source >= 0)
    wanted = columns[None, :] < SIZE
    at = values + source.to(tl.int64)[:, None] * stride + columns[None, :]
    value = tl.load(at, found[:, None] & wanted, other=0.0).to(tl.float32)
    lse = tl.zeros(rows.shape, tl.float32)
    if lses is not None:
        lse = tl.load(lses + source, found, other=-float("inf"))
        lse = tl.where(lse == float("inf"), -float("inf"), lse)
    elif table is not None:
        for repeat in range(1, repeats):
            source = tl.load(table + repeat * (stop - start) + rows - start, inside, other=-1)
            at = values + source.to(tl.int64)[:, None] * stride + columns[None, :]
            value += tl.load(at, (source >= 0)[:, None] & wanted, other=0.0).to(tl.float32)
    return value, lse


_SIZES = [f"{part}_{name}" for part in "ab" for name in ("start", "stop", "count", "repeats")]


@Program
@triton.jit(
    do_not_specialize=[*_SIZES, "start", "stop", "tokens", "heads", "lines"],
    do_not_specialize_on_alignment=["out_lse", "a_lse", "b_lse"],
)
def _combine(
    out, out_lse, a, a_lse, a_table, b, b_lse, b_table,
    out_sb, out_sh, out_st,
    a_sb, a_sh, a_st, a_start, a_stop, a_count, a_repeats,
    b_sb, b_sh, b_st, b_start, b_stop, b_count, b_repeats,
    start, stop, tokens, heads, lines,
    TWO: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    line = (tl.program_id(0) % lines).to(tl.int64)
    batch, head = line // heads, line % heads
    rows = start + tl.program_id(0) // lines * TILE + tl.arange(0, TILE)
    columns = tl.arange(0, WIDTH)
    if out_lse is not None:
        a_lse += line * a_count
        b_lse += line * b_count
    a += batch * a_sb + head * a_sh
    total, lse = _load(a, a_lse, a_table, a_st, a_start, a_stop, a_repeats, rows, columns, SIZE)
    other, other_lse = tl.zeros_like(total), tl.full([TILE], -float("inf"), tl.float32)
    if TWO:
        b += batch * b_sb + head * b_sh
        other, other_lse = _load(b, b_lse, b_table, b_st, b_start, b_stop, b_repeats, rows, columns, SIZE)

    if out_lse is None:
        total += other
    else:
        top = tl.maximum(lse, other_lse)
        top = tl.where(top == -float("inf"), 0.0, top)
        weight, other_weight = tl.exp(lse - top), tl.exp(other_lse - top)
        both = weight + other_weight
        total = tl.where(weight[:, None] == 0, 0.0, total * (weight / both)[:, None])
        total += tl.where(other_weight[:, None] == 0, 0.0, other * (other_weight / both)[:, None])
        tl.debug_barrier()  # In place, every thread must have read the old log-sum-exp.
        tl.store(out_lse + line * tokens + rows, top + tl.log(both), rows < stop)
    at = out + batch * out_sb + head * out_sh + rows.to(tl.int64)[:, None] * out_st + columns[None, :]
    tl.store(at, total.to(out.dtype.element_ty), (rows < stop)[:, None] & (columns[None, :] < SIZE))
