"""A decoding step as four Triton launches: write, attend, and merge over the splits and then the ranks.

A partial result is a row of float32: one query head's output for one token, and then its LSE.
"""

from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ringattn.comm import Group
from ringattn.kernels.adapters.triton.options import INF, LOG2E, tanh
from ringattn.kernels.adapters.triton.tilings import width
from ringattn.tensors.eight_bit import FLOAT8
from ringattn.tensors.triton_launcher import Launcher, Site

_PROGRAMS = 512  # About how many fill a GPU.
_MOST_SPLITS = 64
_TOKENS_A_WRITE = 8
# BLOCK_M, BLOCK_N, warps and stages, by the cache's element size.
_DECODE_TILES = {2: (16, 64, 4, 3), 1: (16, 64, 2, 2)}
_PREFILL_TILES = {2: (128, 128, 8, 2), 1: (128, 64, 8, 3)}
_MOST_DECODE_QUERIES = 64  # For each key head. Up to here the kernel is memory-bound.
_LARGEST = tl.constexpr(torch.finfo(FLOAT8).max)


class Decoder:
    """For a number of new tokens, and one layout of the pages. `stored` has the keys and the values."""

    def __init__(self, group: Group, stored: list[Any], table: Tensor, page_size: int, tokens: int) -> None:
        (keys, key_scales), (values, value_scales) = stored
        self._group, self._tokens, (self._batch, rounds) = group, tokens, table.shape
        self._pages = [keys, values, table]
        if key_scales is not None:
            self._pages = [keys.view(FLOAT8), values.view(FLOAT8), table, key_scales, value_scales]
        self._page_places = [*range(len(self._pages)), None, None][:5]
        self._heads, rows, size = keys.shape
        self._layout = group.rank, group.size, rounds, rows, self._batch, self._heads, tokens, page_size
        self._sizes = size, values.shape[2], width(size), width(values.shape[2])
        self._write_site = Site()
        self._sites: dict[tuple[Any, ...], tuple[Site, Site, Site]] = {}

    def write(self, key: Tensor, value: Tensor, valid: Tensor | None, lengths: Tensor) -> Tensor:
        """As `Pages.write_whole`."""
        positions = lengths.new_empty(self._batch, self._tokens)
        before = lengths if self._tokens <= _TOKENS_A_WRITE else lengths.clone()  # Several programs read it.
        tensors = [*self._pages, key, value, before, lengths, positions]
        tensors += [] if valid is None else [valid.contiguous()]
        self._write_site.launch(tensors, [], self._describe_write, key, value, valid is not None)
        return positions

    def attend(
        self,
        query: Tensor,
        positions: Tensor,
        limit: int,
        left: int,
        scale: float | None,
        softcap: float | None,
        sinks: Tensor | None,
    ) -> Tensor:
        batch, heads, tokens, size = query.shape
        key = heads, limit, left, scale, softcap, sinks is None
        sites = self._sites.get(key) or self._sites.setdefault(key, (Site(), Site(), Site()))
        rows, value_size = batch * heads * tokens, self._sizes[1]
        queries = heads // self._heads * tokens
        tilings = _DECODE_TILES if queries <= _MOST_DECODE_QUERIES else _PREFILL_TILES
        tiling = tilings[self._pages[0].element_size()]
        tiles = batch * self._heads * -(-queries // tiling[0])
        splits = min(-(-_PROGRAMS // tiles), _MOST_SPLITS)
        parts = torch.empty(splits, rows, value_size + 1, dtype=torch.float32, device=query.device)
        tensors = *self._pages, query, positions, parts
        numbers = splits, limit, left, size**-0.5 if scale is None else float(scale), float(softcap or 0)
        sites[0].launch(
            tensors, [], self._describe_attend, query, tiling, tiles * splits, numbers, bool(softcap)
        )

        local = parts.new_empty(rows, value_size + 1)
        sites[1].launch((parts, local), [], self._describe_merge, splits, rows, heads, False, False)
        out = query.new_empty(batch, heads, tokens, value_size)
        merged = [self._group.all_gather(local), out, *([] if sinks is None else [sinks.contiguous()])]
        sites[2].launch(
            merged, [], self._describe_merge, self._group.size, rows, heads, True, sinks is not None
        )
        return out

    def _describe_write(self, key: Tensor, value: Tensor, padded: bool) -> tuple[Any, ...]:
        numbers = *key.stride(), *value.stride(), *self._layout, *self._sizes, _TOKENS_A_WRITE
        programs = self._batch * -(-self._tokens // _TOKENS_A_WRITE)
        return _write, programs, (*self._pointers(5 + padded), None)[:11], numbers

    def _pointers(self, others: int) -> list[int | None]:
        return [*self._page_places, *range(len(self._pages), len(self._pages) + others)]

    def _describe_attend(
        self, query: Tensor, tiling: tuple[int, ...], programs: int, numbers: tuple[Any, ...], capped: bool
    ) -> tuple[Any, ...]:
        group = query.shape[1] // self._heads
        block_m, block_n, warps, stages = tiling
        block_n //= 1 if sum(self._sizes[2:]) <= 256 else 2
        return (
            partial(_attend, num_warps=warps, num_stages=stages),
            programs,
            self._pointers(3),
            (*query.stride(), group, *numbers, *self._layout, *self._sizes, capped, block_m, block_n),
        )

    def _describe_merge(self, parts: int, rows: int, heads: int, last: bool, sinks: bool) -> tuple[Any, ...]:
        numbers = parts, rows, heads, self._tokens, self._sizes[1], self._sizes[3], last
        return _merge, rows, (0, 1, 2 if sinks else None), numbers


@triton.jit
def _row(pages, slot, exists, head, held_rows, PAGE: tl.constexpr):
    """Where one head lies, for the `slot`-th token on this rank of the sample that has these pages."""
    return head.to(tl.int64) * held_rows + tl.load(pages + slot // PAGE, exists, other=0) * PAGE + slot % PAGE


@triton.jit
def _put(stored, scales, row, columns, source, has_head, SIZE: tl.constexpr):
    inside = has_head & (columns < SIZE)
    tile = tl.load(source, inside, other=0.0)
    if scales is not None:
        scale = tl.maximum(tl.max(tl.abs(tile.to(tl.float32)), 1, keep_dims=True), 1e-30) / _LARGEST
        tl.store(scales + row, scale, has_head)
        tile = tile / scale
    tl.store(stored + row * SIZE + columns, tile.to(stored.dtype.element_ty), inside)


@triton.jit
def _slots_before(position, rank, ranks, PAGE: tl.constexpr):
    """How many of a sample's earlier tokens this rank holds."""
    within = position % (PAGE * ranks) - rank * PAGE
    return position // (PAGE * ranks) * PAGE + tl.minimum(tl.maximum(within, 0), PAGE)


_COUNTS = ["rank", "ranks", "rounds", "held_rows", "batch", "heads", "tokens"]


@Launcher
@triton.jit(do_not_specialize=_COUNTS)
def _write(
    keys, values, table, key_scales, value_scales,
    key, value, before, lengths, positions, valid, k_sb, k_sh, k_st, k_sd, v_sb, v_sh, v_st, v_sd,
    rank, ranks, rounds, held_rows, batch, heads, tokens,
    PAGE: tl.constexpr, D: tl.constexpr, DV: tl.constexpr, W: tl.constexpr, WV: tl.constexpr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    sample, start = (tl.program_id(0) % batch).to(tl.int64), (tl.program_id(0) // batch * BLOCK).to(tl.int64)
    length = tl.load(before + sample)
    if valid is None:
        length += start
    else:
        for left in range(0, start, 1024):
            earlier = left + tl.arange(0, 1024)
            length += tl.sum(
                tl.load(valid + sample * tokens + earlier, earlier < start, other=0).to(tl.int64)
            )
    d, dv = tl.arange(0, W)[None, :], tl.arange(0, WV)[None, :]
    for token in range(start, tl.minimum(start + BLOCK, tokens)):
        position = length
        if valid is not None:
            position = tl.where(tl.load(valid + sample * tokens + token), length, -1)
        length += (position >= 0).to(tl.int64)
        tl.store(positions + sample * tokens + token, position)
        if (position >= 0) & (position // PAGE % ranks == rank) & (position < rounds * ranks * PAGE):
            slot = _slots_before(position, rank, ranks, PAGE)
            for first in range(0, heads, 8):
                head = first + tl.arange(0, 8).to(tl.int64)[:, None]
                row = _row(table + sample * rounds, slot, slot >= 0, head, held_rows, PAGE)
                at = key + sample * k_sb + head * k_sh + token * k_st + d * k_sd
                _put(keys, key_scales, row, d, at, head < heads, D)
                v_at = value + sample * v_sb + head * v_sh + token * v_st + dv * v_sd
                _put(values, value_scales, row, dv, v_at, head < heads, DV)
    tl.debug_barrier()  # Every thread must have read the old length.
    tl.store(lengths + sample, length, start + BLOCK >= tokens)


@Launcher
@triton.jit(do_not_specialize=[*_COUNTS, "group", "splits", "limit", "left"])
def _attend(
    keys, values, table, key_scales, value_scales,
    query, positions, parts, q_sb, q_sh, q_st, q_sd, group, splits, limit, left, scale, softcap,
    rank, ranks, rounds, held_rows, batch, heads, tokens,
    PAGE: tl.constexpr, D: tl.constexpr, DV: tl.constexpr, W: tl.constexpr, WV: tl.constexpr,
    CAPPED: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """The query heads that share a key head are more rows of one tile, so that a key is read once."""
    split, program = tl.program_id(0) % splits, tl.program_id(0) // splits
    tiles = tl.cdiv(group * tokens, BLOCK_M)
    sample, key_head = program // tiles // heads, program // tiles % heads
    rows = program % tiles * BLOCK_M + tl.arange(0, BLOCK_M)
    inside, head, token = rows < group * tokens, key_head * group + rows // tokens, rows % tokens
    d, dv = tl.arange(0, W)[None, :], tl.arange(0, WV)[None, :]
    query += sample.to(tl.int64) * q_sb + head.to(tl.int64) * q_sh + token.to(tl.int64) * q_st
    q_tile = tl.load(query[:, None] + d * q_sd, inside[:, None] & (d < D), other=0.0)
    if key_scales is not None:  # Float8 widens to float16 in one instruction, and to bfloat16 in several.
        largest = tl.maximum(tl.max(tl.abs(q_tile.to(tl.float32)), 1, keep_dims=True), 1e-30)
        q_tile = (q_tile / largest).to(tl.float16)
    last = tl.load(positions + sample * tokens + token, inside, other=-1).to(tl.int32)
    first = _slots_before(tl.where(left < 0, 0, tl.maximum(last - left, 0)), rank, ranks, PAGE)
    end = _slots_before(last + 1, rank, ranks, PAGE)

    # The splits share only the slots that these rows see, however large the cache is.
    stop = tl.minimum(tl.max(end), rounds * PAGE)
    start = tl.min(tl.where(last < 0, stop, first))
    start -= start % BLOCK_N
    share = tl.cdiv(tl.cdiv(tl.maximum(stop - start, 0), splits), BLOCK_N) * BLOCK_N
    start += split * share
    stop = tl.minimum(stop, start + share)
    pages, end = table + sample * rounds, tl.minimum(end, stop)
    all_see_from, all_see_until = tl.max(first), tl.min(end)  # Tiles between these need no mask.
    row_max = tl.full([BLOCK_M], -INF, tl.float32)
    row_sum = tl.zeros([BLOCK_M], tl.float32)
    total = tl.zeros([BLOCK_M, WV], tl.float32)
    for slot in range(start, stop, BLOCK_N):
        slots = slot + tl.arange(0, BLOCK_N)
        if PAGE % BLOCK_N == 0:  # The tile lies in one page, which spares a lookup for each key.
            own = _row(pages, slot, slot < stop, key_head, held_rows, PAGE) + tl.arange(0, BLOCK_N)
        else:
            own = _row(pages, slots, slots < stop, key_head, held_rows, PAGE)
        at, held = own[:, None], (slots < stop)[:, None]
        k_tile = tl.load(keys + at * D + d, held & (d < D), other=0.0).to(q_tile.dtype)
        score = tl.dot(q_tile, tl.trans(k_tile)) * scale
        if key_scales is not None:
            score *= largest * tl.load(key_scales + own, slots < stop, other=0.0)[None, :]
        if CAPPED:
            score = softcap * tanh(score / softcap, False)
        score *= LOG2E
        if (slot < all_see_from) | (slot + BLOCK_N > all_see_until):
            score = tl.where((first[:, None] <= slots) & (slots < end[:, None]), score, -INF)
        new_max = tl.maximum(row_max, tl.max(score, 1))
        shift = tl.where(new_max == -INF, 0.0, new_max)
        p, decay = tl.exp2(score - shift[:, None]), tl.exp2(row_max - shift)
        v_tile = tl.load(values + at * DV + dv, held & (dv < DV), other=0.0).to(q_tile.dtype)
        if value_scales is None:
            total = tl.dot(p.to(q_tile.dtype), v_tile, total * decay[:, None])
        else:  # The weights take the scales, as far as float16 can hold them.
            weights = p * tl.load(value_scales + own, slots < stop, other=0.0)[None, :]
            heaviest = tl.maximum(tl.max(weights, 1, keep_dims=True), 1e-37)
            total = total * decay[:, None] + heaviest * tl.dot((weights / heaviest).to(tl.float16), v_tile)
        row_sum, row_max = row_sum * decay + tl.sum(p, 1), new_max
    total *= tl.where(row_sum == 0, 0.0, 1 / row_sum)[:, None]
    lse = tl.where(last < limit, (row_max + tl.log2(row_sum)) / LOG2E, float("nan"))  # The cache was full.
    parts += (((split * batch + sample).to(tl.int64) * heads * group + head) * tokens + token) * (DV + 1)
    tl.store(parts[:, None] + dv, total, inside[:, None] & (dv < DV))
    tl.store(parts + DV, lse, inside)


@Launcher
@triton.jit(do_not_specialize=["count", "rows", "heads", "tokens"])
def _merge(
    parts, out, sinks, count, rows, heads, tokens, DV: tl.constexpr, WV: tl.constexpr, LAST: tl.constexpr
):
    """The last merge adds the sinks, and keeps no LSE."""
    row, dv = tl.program_id(0).to(tl.int64), tl.arange(0, WV)
    row_max, row_sum, total = (
        tl.full([], -INF, tl.float32),
        tl.full([], 0.0, tl.float32),
        tl.zeros([WV], tl.float32),
    )
    if sinks is not None:  # A sink takes a share of the softmax, and has no value.
        row_max = tl.load(sinks + row // tokens % heads).to(tl.float32)
        row_sum += 1
    for first in range(0, count, 32):
        part = first + tl.arange(0, 32)
        at = parts + (part.to(tl.int64) * rows + row) * (DV + 1)
        lse = tl.load(at + DV, part < count, other=-INF)
        value = tl.load(at[:, None] + dv[None, :], (part < count)[:, None] & (dv < DV)[None, :], other=0.0)
        new_max = tl.maximum(row_max, tl.max(lse))
        shift = tl.where(new_max == -INF, 0.0, new_max)
        weight, decay = tl.exp(lse - shift), tl.exp(row_max - shift)
        total = total * decay + tl.sum(value * weight[:, None], 0)
        row_sum, row_max = row_sum * decay + tl.sum(weight), new_max
    out += row * (DV if LAST else DV + 1)
    tl.store(out + dv, (total * tl.where(row_sum == 0, 0.0, 1 / row_sum)).to(out.dtype.element_ty), dv < DV)
    if not LAST:
        tl.store(out + DV, row_max + tl.log(row_sum))
