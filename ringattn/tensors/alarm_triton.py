"""The alarm as one Triton program, which touches no result while the ranks are in step."""

import triton
import triton.language as tl

from ringattn.tensors.triton_launcher import Launcher


@triton.jit
def _fill(address, size):
    """A number whose bytes are all ones is NaN in every floating-point format."""
    start, lanes = address.to(tl.pointer_type(tl.int8)), tl.arange(0, 4096)
    for offset in range(0, size, 4096):
        tl.store(start + offset + lanes, -1, offset + lanes < size)


@Launcher
@triton.jit(do_not_specialize=["limit", "a", "a_size", "b", "b_size", "c", "c_size"])
def poison(
    stamp, flag, limit: tl.int64,
    a: tl.int64, a_size: tl.int64, b: tl.int64, b_size: tl.int64, c: tl.int64, c_size: tl.int64,
):  # fmt: skip
    rings = tl.load(flag) > 0
    for pair in tl.static_range(3):
        rings = rings | (tl.load(stamp + 2 * pair) + tl.load(stamp + 2 * pair + 1) > limit)
    if rings:
        tl.store(flag, 1)
        _fill(a, a_size)
        _fill(b, b_size)
        _fill(c, c_size)


@Launcher
@triton.jit(do_not_specialize=["copies", "a", "b", "c", "d", "e", "f", "g"])
def write_stamp(
    stamps, copies: tl.int64,
    a: tl.int64, b: tl.int64, c: tl.int64, d: tl.int64, e: tl.int64, f: tl.int64, g: tl.int64,
):  # fmt: skip
    place = tl.arange(0, 8)
    words = tl.where(place == 0, a, tl.where(place == 1, b, tl.where(place == 2, c, 0)))
    words += tl.where(place == 3, d, tl.where(place == 4, e, tl.where(place == 5, f, 0)))
    words += tl.where(place == 6, g, 0)
    for copy in range(copies):
        tl.store(stamps + 8 * copy + place, words)
