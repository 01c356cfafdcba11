"""The eight-bit codec as one Triton pass each way. `eight_bit.py` defines it."""

from typing import Any

import triton
import triton.language as tl

from ringattn.tensors.triton_launcher import Launcher


def describe_launch(restores: bool, groups: int, group: int, limit: float) -> tuple[Any, ...]:
    """For a `Site` that is given the values and then the codes."""
    width = triton.next_power_of_2(group)
    block = max(1, 2048 // width)
    return (
        _restore if restores else _quantize,
        -(-groups // block),
        (0, 1),
        (groups, limit, group, width, block),
    )


@triton.jit
def _place(groups, GROUP: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    rows = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[:, None]
    columns = tl.arange(0, WIDTH)[None, :]
    return rows, columns, (rows < groups) & (columns < GROUP)


@triton.jit
def power_of_two(exponent):
    return ((exponent + 127) << 23).to(tl.float32, bitcast=True)


@triton.jit
def scale_exponent(largest, limit):
    """Of the least power of two that brings `largest` below `limit`."""
    return (tl.div_rn(largest, limit).to(tl.int32, bitcast=True) >> 23) - 126


@Launcher
@triton.jit(do_not_specialize=["groups"])
def _quantize(values, codes, groups, limit, GROUP: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    rows, columns, inside = _place(groups, GROUP, WIDTH, BLOCK)
    x = tl.load(values + rows * GROUP + columns, inside, other=0.0).to(tl.float32)
    largest = tl.max(tl.abs(x), 1, keep_dims=True)
    exponent = tl.minimum(scale_exponent(largest, limit), 126)
    scaled = x * power_of_two(-exponent) + largest * 0  # An infinity becomes NaN.
    codes += rows * (GROUP + 1)
    tl.store(codes + columns, scaled.to(tl.float8e4nv).to(tl.int8, bitcast=True), inside)
    tl.store(codes + GROUP, exponent.to(tl.int8), rows < groups)


@Launcher
@triton.jit(do_not_specialize=["groups"])
def _restore(values, codes, groups, limit, GROUP: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    rows, columns, inside = _place(groups, GROUP, WIDTH, BLOCK)
    codes += rows * (GROUP + 1)
    x = tl.load(codes + columns, inside).to(tl.float8e4nv, bitcast=True).to(tl.float32)
    x *= power_of_two(tl.load(codes + GROUP, rows < groups).to(tl.int32))
    x = tl.where(tl.abs(x) > limit, tl.where(x < 0, -limit, limit), x)
    tl.store(values + rows * GROUP + columns, x.to(values.dtype.element_ty), inside)
