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
from ringattn.plan.ranges import expand
from ringattn.tensors import empty_output, is_aligned, upload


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


class _Prepared(NamedTuple):
    """All of a launch that does not depend on the tensors' addresses."""

    programs: int
    work: Tensor
    spans: Tensor
    descriptors: list[tuple[Any, ...]]  # The shape, strides and tile of each tensor that TMA loads.
    numbers: tuple[Any, ...]
    tiling: Tiling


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
        options=tuple(option for option in OPTIONS if option not in ("mask_mod", "score_mod")),
        deterministic=True,
        tflops=470,
        call_seconds=2e-4,
    )

    def __init__(self, tilings: Tilings | None = None) -> None:
        self._tilings = tilings

    def load(self) -> None:
        self._programs = import_module(f"{__name__}.programs")

    def misfit(self, problem: Problem) -> str | None:
        if problem.deterministic and "attn_mask gradient" in problem.options:
            return "its gradient of attn_mask is not deterministic"
        return super().misfit(problem)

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
        strides = tuple([tensor.stride() for tensor in tensors])
        key = program, q.shape, v.shape, strides, options[0] is None, m.scale, m.softcap, m.dropout_p
        prepared = blocks.derive(key, partial(self._prepare, program, tensors, stats, blocks, m, options))
        streamed = [q, tensors[3], *stats] if program == "dkv" else [k, v]
        descriptors = [None] * len(streamed)
        if prepared.descriptors and not (streamed[0].data_ptr() | streamed[1].data_ptr()) % 16:
            descriptors = [
                self._programs.Descriptor(t, *d) for t, d in zip(streamed, prepared.descriptors, strict=True)
            ]
        getattr(self._programs, program)(
            prepared.programs,
            (*tensors, *descriptors, *stats, prepared.work, prepared.spans, *options),
            prepared.numbers,
            num_warps=prepared.tiling.warps,
            num_stages=prepared.tiling.stages,
        )

    def _prepare(
        self,
        program: str,
        tensors: list[Tensor],
        stats: list[Tensor],
        blocks: Blocks,
        m: Modifiers,
        options: tuple[Any, ...],
    ) -> _Prepared:
        q, k, v = tensors[:3]
        tiling = getattr(self._tilings or _tilings(q, v, options[0] is not None), program)
        by_key = program == "dkv"
        batch, heads, rows, _ = (k if by_key else q).shape

        def upload_tables() -> tuple[Tensor, int]:
            work, spans = work_tables(blocks.blocks, rows, tiling.block_m, by_key)
            return upload(np.concatenate([work, spans]), q.device), len(work)

        tables, tiles = blocks.derive((by_key, tiling.block_m), upload_tables)
        streamed = [q, tensors[3], *stats] if by_key else [k, v]
        descriptors = []
        if tiling.tma and is_aligned(streamed[0]) and is_aligned(streamed[1]):
            for tensor in streamed:
                tile = (
                    [1, tiling.block_n]
                    if tensor.dim() == 2
                    else [1, 1, tiling.block_n, _width(tensor.shape[3])]
                )
                descriptors.append((tensor.shape, tensor.stride(), tile))
        strides = [stride for tensor in tensors for stride in tensor.stride()[:3]]
        _, query_heads, queries, size = q.shape
        _, key_heads, _, value_size = v.shape
        sizes = size, value_size, _width(size), _width(value_size), tiling.block_m, tiling.block_n
        scales = m.scale, m.softcap or 0.0, m.dropout_gain
        numbers = *strides, batch, query_heads, key_heads, queries, *scales, *sizes
        return _Prepared(tiles * batch * heads, tables, tables[tiles:], descriptors, numbers, tiling)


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
    spans = np.array([block[2:] for own in covering for block in own], dtype=np.int32)
    edges, ends = np.array(cuts), np.cumsum([0, *map(len, covering)])
    tiles = -(-np.diff(edges) // tile)
    cut = np.repeat(np.arange(len(tiles)), tiles)
    top = edges[cut] + tile * expand(np.stack([np.zeros_like(tiles), tiles], axis=1))
    work = np.stack([top, np.minimum(top + tile, edges[cut + 1]), ends[cut], ends[cut + 1]], axis=1)

    item = np.repeat(np.arange(len(work)), np.diff(ends)[cut])
    start, stop, low, high = spans[expand(work[:, 2:])].T
    lengths = np.minimum(stop, top[item] + tile + high) - np.maximum(start, top[item] + low)
    cost = np.bincount(item, lengths, len(work))
    return work[np.argsort(-cost, kind="stable")].astype(np.int32), spans


def _options(q: Tensor, k: Tensor, blocks: Blocks, m: Modifiers) -> tuple[Any, ...]:
    """The programs' tensors for modifiers. Most are switched at run time, to keep variants few."""
    tensors = m.alibi, m.valid_queries, m.valid_keys, m.seed
    if not m.softcap and m.mask is None and all(tensor is None for tensor in tensors):
        return (None,) * 9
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
    return settings, *blocks.tokens(q.device), *present, m.mask, m.mask_grad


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
