"""The merge as one Triton pass: read up to three parts, and write their total.

Absent parts and token tables are switched at run time, so that a new batch compiles nothing.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from ringattn.tensors.index import TokenIndex
from ringattn.tensors.tables import upload
from ringattn.tensors.triton_launcher import TENSORS_PER_LAUNCH, Launcher


def describe_launch(
    shape: Sequence[int],
    spans: list[tuple[TokenIndex, int]],
    in_place: bool,
    total_first_head: int,
    totals: list[Tensor],
    parts: list[Tensor],
) -> tuple[Any, ...]:
    """For a `Site` that is given the totals and then the parts."""
    (batch, heads, tokens, size), device = shape, totals[0].device
    start, stop, count, with_lse = 0, tokens, len(spans), len(totals) > 1
    if in_place:
        start, stop = min(index.start for index, _ in spans[1:]), max(index.stop for index, _ in spans[1:])
    arguments: list[Any] = [0, 1 if with_lse else None]
    numbers = [*totals[0].stride()[:3], *totals[-1].stride()[:3], total_first_head]
    for slot in range(TENSORS_PER_LAUNCH):
        i = min(slot, count - 1)  # An absent part is the last one again, with no tokens.
        index, first_head = spans[i] if i == slot else (TokenIndex.all(0), 0)
        table = _no_table(device) if index.is_slice else index.on(device, "sources")
        arguments += len(totals) + i, len(totals) + count + i if with_lse else None, table
        numbers += *parts[i].stride()[:3], *parts[i + count * with_lse].stride()[:3], first_head
        numbers += index.start, index.stop, 0 if index.is_slice else len(index.sources)
    width = triton.next_power_of_2(size)
    block = max(1, 2048 // width)
    programs = -(-(stop - start) // block) * batch * heads
    return _merge, programs, arguments, (*numbers, start, stop, heads, batch * heads, size, width, block)


@cache
def _no_table(device: torch.device) -> Tensor:
    return upload(np.zeros(1, dtype=np.int32), device)


@triton.jit
def _load(values, lses, table, strides, lse_strides, span, place, SIZE: tl.constexpr):
    """A part's values at these tokens of the total, summed over repeats, and its LSE."""
    first_head, start, stop, repeats = span
    batch, head, tokens, columns = place
    head += first_head
    values += batch * strides[0] + head * strides[1] + columns[None, :]
    inside = (tokens >= start) & (tokens < stop)
    source = tl.where(inside, tokens - start, -1)
    if repeats > 0:
        source = tl.load(table + source, inside, other=-1)
    wanted = columns[None, :] < SIZE
    at = values + source.to(tl.int64)[:, None] * strides[2]
    value = tl.load(at, (source >= 0)[:, None] & wanted, other=0.0).to(tl.float32)
    lse = tl.zeros(tokens.shape, tl.float32)
    if lses is not None:
        lses += batch * lse_strides[0] + head * lse_strides[1]
        lse = tl.load(lses + source.to(tl.int64) * lse_strides[2], source >= 0, other=-float("inf"))
        lse = tl.where(lse == float("inf"), -float("inf"), lse.to(tl.float32))
    else:
        for repeat in range(1, repeats):
            source = tl.load(table + repeat * (stop - start) + tokens - start, inside, other=-1)
            at = values + source.to(tl.int64)[:, None] * strides[2]
            value += tl.load(at, (source >= 0)[:, None] & wanted, other=0.0).to(tl.float32)
    return value, lse


@triton.jit
def _weighted(value, weight, row_sum):
    """A part that saw nothing may hold NaN."""
    return tl.where(weight[:, None] == 0, 0.0, value * (weight / row_sum)[:, None])


_PER_PART = ("lb", "lh", "lt", "head", "start", "stop", "repeats")


@Launcher
@triton.jit(
    do_not_specialize=[
        *(f"{part}_{name}" for part in "abc" for name in _PER_PART),
        *("out_lb", "out_lh", "out_lt", "out_head", "start", "stop", "heads", "lines"),
    ],
    do_not_specialize_on_alignment=["out_lse", "a_lse", "b_lse", "c_lse"],
)
def _merge(
    out, out_lse, a, a_lse, a_table, b, b_lse, b_table, c, c_lse, c_table,
    out_sb, out_sh, out_st, out_lb, out_lh, out_lt, out_head,
    a_sb, a_sh, a_st, a_lb, a_lh, a_lt, a_head, a_start, a_stop, a_repeats,
    b_sb, b_sh, b_st, b_lb, b_lh, b_lt, b_head, b_start, b_stop, b_repeats,
    c_sb, c_sh, c_st, c_lb, c_lh, c_lt, c_head, c_start, c_stop, c_repeats,
    start, stop, heads, lines,
    SIZE: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    line = (tl.program_id(0) % lines).to(tl.int64)
    batch, head = line // heads, line % heads
    tokens = start + tl.program_id(0) // lines * BLOCK + tl.arange(0, BLOCK)
    columns = tl.arange(0, WIDTH)
    place = (batch, head, tokens, columns)
    x, x_lse = _load(
        a, a_lse, a_table, (a_sb, a_sh, a_st), (a_lb, a_lh, a_lt), (a_head, a_start, a_stop, a_repeats),
        place, SIZE,
    )  # fmt: skip
    y, y_lse = _load(
        b, b_lse, b_table, (b_sb, b_sh, b_st), (b_lb, b_lh, b_lt), (b_head, b_start, b_stop, b_repeats),
        place, SIZE,
    )  # fmt: skip
    z, z_lse = _load(
        c, c_lse, c_table, (c_sb, c_sh, c_st), (c_lb, c_lh, c_lt), (c_head, c_start, c_stop, c_repeats),
        place, SIZE,
    )  # fmt: skip

    head += out_head
    if out_lse is None:
        total = x + y + z
    else:
        row_max = tl.maximum(tl.maximum(x_lse, y_lse), z_lse)
        row_max = tl.where(row_max == -float("inf"), 0.0, row_max)
        x_weight, y_weight, z_weight = (
            tl.exp(x_lse - row_max),
            tl.exp(y_lse - row_max),
            tl.exp(z_lse - row_max),
        )
        row_sum = x_weight + y_weight + z_weight
        total = _weighted(x, x_weight, row_sum) + _weighted(y, y_weight, row_sum)
        total += _weighted(z, z_weight, row_sum)
        tl.debug_barrier()  # In place, every thread must have read the old LSE.
        out_lse += batch * out_lb + head * out_lh
        tl.store(out_lse + tokens.to(tl.int64) * out_lt, row_max + tl.log(row_sum), tokens < stop)
    at = out + batch * out_sb + head * out_sh + tokens.to(tl.int64)[:, None] * out_st + columns[None, :]
    tl.store(at, total.to(out.dtype.element_ty), (tokens < stop)[:, None] & (columns[None, :] < SIZE))
