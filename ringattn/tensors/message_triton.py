"""Packing or unpacking up to three tensors as one Triton pass."""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ringattn.tensors.index import TokenIndex
from ringattn.tensors.layout import Field
from ringattn.tensors.triton_launcher import TENSORS_PER_LAUNCH, Launcher


def describe_launch(
    tensors: Sequence[Tensor],
    fields: Sequence[Field],
    table: Tensor,
    tokens: TokenIndex,
    alignment: int,
    packing: bool,
) -> tuple[Any, ...]:
    """For a `Site` that is given the message and then the tensors."""
    strides: list[int] = []
    constants: list[Any] = []
    for tensor, field in zip(tensors, fields, strict=True):
        strides += tensor.stride()[:3]
        constants += field.size or 1, field.adds
    absent = TENSORS_PER_LAUNCH - len(tensors)
    width = triton.next_power_of_2(max(constants[::2]))
    block = min(256, 4096 // width)
    batch, heads = tensors[0].shape[0], table.shape[0]
    # A slice needs no index. The table stands in for it, so that both compile to one variant.
    index = table if tokens.is_slice else tokens.on(table.device)
    sizes = tokens.start if tokens.is_slice else -1, tokens.count, batch, heads
    numbers = (
        *strides,
        *[0] * 3 * absent,
        *sizes,
        *constants,
        *[0] * 2 * absent,
        width,
        block,
        alignment,
        packing,
    )
    return (
        _copy,
        -(-tokens.count // block) * batch * heads,
        (*range(1 + len(tensors)), *[None] * absent, table, index),
        numbers,
    )


@triton.jit
def _copy_head(
    packed, tensor, strides, place, SIZE: tl.constexpr, ADDS: tl.constexpr, PACKING: tl.constexpr
):  # fmt: skip
    sample, head, tokens, inside, columns = place
    at = tensor + sample * strides[0] + head * strides[1] + tokens[:, None] * strides[2] + columns
    wanted = inside[:, None] & (columns < SIZE)
    if PACKING:
        tl.store(packed, tl.load(at, wanted), wanted)
    elif ADDS:
        tl.store(at, tl.load(at, wanted) + tl.load(packed, wanted), wanted)
    else:
        tl.store(at, tl.load(packed, wanted), wanted)


@Launcher
@triton.jit(do_not_specialize=["start", "count", "batch", "heads"])
def _copy(
    message, a, b, c, table, index,
    a_sb, a_sh, a_st, b_sb, b_sh, b_st, c_sb, c_sh, c_st, start, count, batch, heads,
    A: tl.constexpr, A_ADDS: tl.constexpr, B: tl.constexpr, B_ADDS: tl.constexpr,
    C: tl.constexpr, C_ADDS: tl.constexpr,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, ALIGNMENT: tl.constexpr, PACKING: tl.constexpr,
):  # fmt: skip
    table += 5 * (tl.program_id(0) % heads)
    which, head = tl.load(table), tl.load(table + 1)
    # The table's offsets are multiples of ALIGNMENT. Dividing and multiplying tells the compiler so.
    section_start = tl.load(table + 2) // ALIGNMENT * ALIGNMENT
    column = tl.load(table + 3) // ALIGNMENT * ALIGNMENT
    width = tl.load(table + 4) // ALIGNMENT * ALIGNMENT
    sample = (tl.program_id(0) // heads % batch).to(tl.int64)
    rows = (tl.program_id(0) // heads // batch * BLOCK + tl.arange(0, BLOCK)).to(tl.int64)
    inside, columns = rows < count, tl.arange(0, WIDTH)[None, :]
    tokens = start + rows
    if start < 0:
        tokens = tl.load(index + rows, inside, other=0)
    packed = (
        message + section_start * count * batch + (rows[:, None] * batch + sample) * width + column + columns
    )
    place = (sample, head, tokens, inside, columns)
    if which == 0:
        _copy_head(packed, a, (a_sb, a_sh, a_st), place, A, A_ADDS, PACKING)
    if b is not None:  # noqa: SIM102 (the first test is made by the compiler)
        if which == 1:
            _copy_head(packed, b, (b_sb, b_sh, b_st), place, B, B_ADDS, PACKING)
    if c is not None:  # noqa: SIM102
        if which == 2:
            _copy_head(packed, c, (c_sb, c_sh, c_st), place, C, C_ADDS, PACKING)
