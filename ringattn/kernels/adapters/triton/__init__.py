"""ringattn's own Triton kernel: all of a step's blocks, and every tensor option, in one launch."""

from functools import lru_cache, partial
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ringattn.kernels.contract import HALF, OPTIONS, Kernel, Problem, Support, capability
from ringattn.kernels.launches import Blocks
from ringattn.kernels.modifiers import Modifiers
from ringattn.plan.blocks import Block
from ringattn.tensors import empty_output, is_aligned, upload
from ringattn.tensors.triton_launcher import Site


class Tiling(NamedTuple):
    block_m: int  # Rows that a program owns: queries, or keys for dk and dv.
    block_n: int  # Rows of the other side that it takes at a time.
    warps: int
    stages: int
    tma: bool = False  # On Hopper. Its descriptors cost CPU time, so it must gain more than that.


class Tilings(NamedTuple):
    forward: Tiling
    dq: Tiling
    dkv: Tiling


_OPTIONS = 9  # How many tensors the programs take for modifiers.
_HOPPER = Tilings(Tiling(64, 64, 4, 3, True), Tiling(128, 64, 8, 3), Tiling(64, 64, 4, 2, True))
_MODEST = Tilings(Tiling(64, 64, 4, 2), Tiling(64, 32, 4, 2), Tiling(64, 32, 4, 2))
_SMALL = Tilings(Tiling(32, 32, 4, 1), Tiling(32, 32, 4, 1), Tiling(32, 32, 4, 1))


class Triton(Kernel):
    """`tilings` overrides the tile sizes, which are tuned for the H100."""

    name = "triton"
    _any_stream = True
    supports = Support(
        devices=("cuda",),
        capabilities=(8, 99),
        dtypes=(*HALF, torch.float32),
        head_sizes=range(1, 257),
        grouped_heads=True,
        masks="blocks",
        options=tuple(option for option in OPTIONS if "_mod" not in option),
        deterministic=True,
        tflops=470,
        call_seconds=2e-4,
    )

    def __init__(self, tilings: Tilings | None = None) -> None:
        self._tilings = tilings

    def load(self) -> None:
        self._programs = import_module(f"{__name__}.programs")

    def unsupported_reason(self, problem: Problem) -> str | None:
        if problem.deterministic and "attn_mask gradient" in problem.options:
            return "its gradient of attn_mask is not deterministic"
        return super().unsupported_reason(problem)

    def seconds(self, problem: Problem) -> float:
        tuned = capability(problem.device) == 9 and problem.dtype in HALF and problem.head_size <= 128
        return super().seconds(problem) * (1 if tuned else 3.5)

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, *, blocks: Blocks, modifiers: Modifiers
    ) -> tuple[Tensor, Tensor]:
        out = empty_output(q, (*q.shape[:3], v.shape[3]))
        lse = q.new_empty(q.shape[:3], dtype=torch.float32)
        self._launch("forward", [q, k, v, out], [lse], blocks, modifiers)
        return out, lse

    def backward(
        self,
        grad_out: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        *,
        blocks: Blocks,
        modifiers: Modifiers,
    ) -> tuple[Tensor, Tensor, Tensor]:
        dq, dk, dv = (empty_output(tensor, tensor.shape) for tensor in (q, k, v))
        batch, heads, queries = lse.shape
        stats = lse.new_empty(2 * batch * heads, queries + -queries % 4)[:, :queries]
        self._launch("dq", [q, k, v, grad_out, out, dq], [lse.contiguous(), stats], blocks, modifiers)
        self._launch("dkv", [q, k, v, grad_out, dk, dv], [stats], blocks, modifiers._replace(mask_grad=None))
        return dq, dk, dv

    def _launch(
        self, program: str, tensors: list[Tensor], stats: list[Tensor], blocks: Blocks, m: Modifiers
    ) -> None:
        q, k, v = tensors[:3]
        options = _options(q, k, blocks, m)
        key = program, q.shape, v.shape, len(options), m.scale, m.softcap, m.dropout_p
        if (prepared := blocks.derived.get(key)) is None:
            tiling = getattr(self._tilings or _tilings(q, v, bool(options)), program)
            prepared = blocks.derived[key] = Site(), tiling
        site, tiling = prepared
        streamed = [q, tensors[3], *stats] if program == "dkv" else [k, v]
        # The site leaves these unused if the tensors are not aligned for TMA.
        descriptors = [self._programs.Descriptor(t, tiling.block_n) for t in streamed] if tiling.tma else []

        def describe() -> tuple[Any, ...]:
            by_key = program == "dkv"
            batch, heads, rows, _ = (k if by_key else q).shape
            tables, tiles = blocks.derive(
                (by_key, tiling.block_m), partial(_upload, blocks, rows, tiling, by_key, q.device)
            )
            places = iter(range(len(tensors + stats + options + descriptors)))
            own, own_stats, own_options, tma = (
                [next(places) for _ in some] for some in (tensors, stats, options, descriptors)
            )
            if not (tma and is_aligned(streamed[0]) and is_aligned(streamed[1])):
                tma = [None] * len(streamed)  # type: ignore[list-item]
            pointers = (
                *own,
                *tma,
                *own_stats,
                tables,
                tables[tiles:],
                *own_options,
                *[None] * (_OPTIONS - len(options)),
            )
            (_, query_heads, queries, size), (_, key_heads, _, value_size) = q.shape, v.shape
            numbers = [stride for tensor in tensors for stride in tensor.stride()[:3]]
            numbers += batch, query_heads, key_heads, queries, m.scale, m.softcap or 0.0, m.dropout_gain  # type: ignore[arg-type]
            numbers += size, value_size, _width(size), _width(value_size), tiling.block_m, tiling.block_n
            launcher = partial(
                getattr(self._programs, program), num_warps=tiling.warps, num_stages=tiling.stages
            )
            return launcher, tiles * batch * heads, pointers, numbers

        site.launch(tensors + stats + options, descriptors, describe)


def _upload(
    blocks: Blocks, rows: int, tiling: Tiling, by_key: bool, device: torch.device
) -> tuple[Tensor, int]:
    """The table of work and then that of spans, and where the second begins."""
    work, spans = work_tables(blocks.blocks, rows, tiling.block_m, by_key)
    return upload(np.concatenate([work, spans]), device), len(work)


def _width(size: int) -> int:
    return max(16, 1 << (size - 1).bit_length())


def _tilings(q: Tensor, v: Tensor, modified: bool) -> Tilings:
    if q.element_size() * max(q.shape[3], v.shape[3]) > 256 or q.dtype == torch.float32:
        return _SMALL
    return _HOPPER if not modified and capability(q.device) == 9 else _MODEST


def work_tables(blocks: list[Block], rows: int, tile: int, by_key: bool) -> tuple[np.ndarray, np.ndarray]:
    """Cut one side's rows into tiles that no block's edge crosses, longest first.

    A row of `work` is (start, stop, first span, last span). A span is a block as seen from that
    side: (start, stop, low, high) of the other side's rows.
    """
    if by_key:
        blocks = [Block(b.k_start, b.k_stop, b.q_start, b.q_stop, -b.high, -b.low) for b in blocks]
    cuts = sorted({0, rows, *(b.q_start for b in blocks), *(b.q_stop for b in blocks)})
    place = {cut: i for i, cut in enumerate(cuts)}
    covering: list[list[Block]] = [[] for _ in cuts[1:]]
    for block in blocks:
        for i in range(place[block.q_start], place[block.q_stop]):
            covering[i].append(block)
    spans = [block[2:] for own in covering for block in own]
    work, first_span = [], 0
    for start, stop, own in zip(cuts, cuts[1:], covering, strict=False):
        work.append((start, stop, first_span, first_span := first_span + len(own)))
    intervals, table = np.array(work, dtype=np.int32), np.array(spans, dtype=np.int32)

    # Each interval between two cuts becomes as many rows as it has tiles.
    tiles = (intervals[:, 1] - intervals[:, 0] + tile - 1) // tile
    tiled = intervals.repeat(tiles, 0)
    top = tiled[:, 0]
    top += tile * _counting_up_to(tiles)
    np.minimum(top + tile, tiled[:, 1], out=tiled[:, 1])

    counts = tiled[:, 3] - tiled[:, 2]
    item = np.arange(len(tiled)).repeat(counts)
    starts, stops, low, high = table[tiled[item, 2] + _counting_up_to(counts)].T
    lengths = np.minimum(stops, top[item] + tile + high) - np.maximum(starts, top[item] + low)
    return tiled[np.bincount(item, -lengths, len(tiled)).argsort(kind="stable")], table


def _counting_up_to(counts: np.ndarray) -> np.ndarray:
    """[2, 3] gives [0, 1, 0, 1, 2]."""
    starts = (counts.cumsum() - counts).repeat(counts)
    return np.arange(len(starts)) - starts


def _options(q: Tensor, k: Tensor, blocks: Blocks, m: Modifiers) -> list[Tensor]:
    """The programs' tensors for modifiers. Most are switched at run time, to keep variants few."""
    tensors = m.alibi, m.valid_queries, m.valid_keys, m.seed
    if not m.softcap and m.mask is None and all(tensor is None for tensor in tensors):
        return []
    numbers = (
        *(tensor is not None for tensor in tensors),
        q.shape[2],
        k.shape[2],
        m.first_head,
        m.dropout_threshold,
        *_broadcast_strides(m.alibi, 2),
        _broadcast_strides(m.valid_queries, 2)[0],
        _broadcast_strides(m.valid_keys, 2)[0],
        *_broadcast_strides(m.mask, 4),
        *_broadcast_strides(m.mask_grad, 4),
    )
    kinds = torch.float32, torch.bool, torch.bool, torch.int64
    present = (_absent(kind, q.device) if t is None else t for t, kind in zip(tensors, kinds, strict=True))
    settings = _settings(numbers, q.device)
    masks = [mask for mask in (m.mask, m.mask_grad) if mask is not None]
    return [settings, *blocks.tokens(q.device), *present, *masks]


def _broadcast_strides(tensor: Tensor | None, dims: int) -> list[int]:
    if tensor is None:
        return [0] * dims
    return [stride * (size > 1) for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]


@lru_cache(maxsize=1024)
def _settings(numbers: tuple[int, ...], device: torch.device) -> Tensor:
    return upload(np.array(numbers, dtype=np.int64), device)


@lru_cache
def _absent(dtype: torch.dtype, device: torch.device) -> Tensor:
    return upload(torch.zeros(2, dtype=dtype, device="cpu").numpy(), device)
