"""ringattn's own Triton kernel: all of a step's blocks, and every tensor option, in one launch."""

from functools import lru_cache, partial
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ringattn.kernels.adapters.triton.work import work_tables
from ringattn.kernels.contract import HALF, OPTIONS, Kernel, Problem, Support
from ringattn.kernels.launches import Blocks
from ringattn.kernels.modifiers import Modifiers
from ringattn.tensors import empty_output, hardware, is_aligned, upload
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
_TINY = Tilings(Tiling(16, 16, 4, 1), Tiling(16, 16, 4, 1), Tiling(16, 16, 4, 1))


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
        tuned = hardware.gpu(problem.device).is_hopper and problem.dtype in HALF and problem.head_size <= 128
        return super().seconds(problem) * (1 if tuned else 3.5)

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, *, blocks: Blocks, modifiers: Modifiers
    ) -> tuple[Tensor, Tensor]:
        batch, heads, queries, _ = q.shape
        out = empty_output(q, (batch, heads, queries, v.shape[3]))
        lse = q.new_empty((batch, heads, queries), dtype=torch.float32)
        self._launch("forward", [q, k, v, out, lse], [k, v], blocks, modifiers)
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
        dq, dk, dv = empty_output(q, q.shape), empty_output(k, k.shape), empty_output(v, v.shape)
        batch, heads, queries = lse.shape
        stats = lse.new_empty_strided((2 * batch * heads, queries), (queries + -queries % 4, 1))
        self._launch("dq", [q, k, v, grad_out, out, dq, lse, stats], [k, v], blocks, modifiers)
        if modifiers.mask_grad is not None:
            modifiers = modifiers._replace(mask_grad=None)
        self._launch("dkv", [q, k, v, grad_out, dk, dv, stats], [q, grad_out, stats], blocks, modifiers)
        return dq, dk, dv

    def _launch(
        self, name: str, tensors: list[Tensor], streamed: list[Tensor], blocks: Blocks, m: Modifiers
    ) -> None:
        """`streamed` are those of the tensors that a program reads tile after tile."""
        options = _options(tensors[0], tensors[1], blocks, m)
        key = name, tensors[0].shape, tensors[2].shape, len(options), m.scale, m.softcap, m.dropout_p
        if key not in blocks.derived:
            tiling = getattr(self._tilings or _tilings(tensors[0], tensors[2], bool(options)), name)
            blocks.derived[key] = Site(), tiling
        site, tiling = blocks.derived[key]
        descriptors = [self._programs.Descriptor(t, tiling.block_n) for t in streamed] if tiling.tma else []
        context = name, tiling, tensors, len(options), streamed, blocks, m
        site.launch(tensors + options, descriptors, self._describe_launch, *context)

    def _describe_launch(
        self,
        name: str,
        tiling: Tiling,
        tensors: list[Tensor],
        options: int,
        streamed: list[Tensor],
        blocks: Blocks,
        m: Modifiers,
    ) -> tuple[Any, ...]:
        (q, k, v), by_key, given = tensors[:3], name == "dkv", len(tensors) + options
        batch, heads, rows, _ = (k if by_key else q).shape

        def upload_tables() -> tuple[Tensor, int]:
            work, spans = work_tables(blocks.blocks, rows, tiling.block_m, by_key)
            return upload(np.concatenate([work, spans]), q.device), len(work)

        tables, tiles = blocks.derive((by_key, tiling.block_m), upload_tables)
        pointers: list[Any] = [*range(given), *[None] * (_OPTIONS - options), tables, tables[tiles:]]
        by_tma = tiling.tma and is_aligned(streamed[0]) and is_aligned(streamed[1])
        pointers += [given + i if by_tma else None for i in range(len(streamed))]
        numbers: list[Any] = [stride for t in tensors if t.dim() > 2 for stride in t.stride()[:3]]
        numbers += batch, q.shape[1], k.shape[1], q.shape[2], m.scale, m.softcap or 0.0, m.dropout_gain
        numbers += (
            q.shape[3],
            v.shape[3],
            _width(q.shape[3]),
            _width(v.shape[3]),
            tiling.block_m,
            tiling.block_n,
        )
        launcher = partial(getattr(self._programs, name), num_warps=tiling.warps, num_stages=tiling.stages)
        return launcher, tiles * batch * heads, pointers, numbers


def _width(size: int) -> int:
    return max(16, 1 << (size - 1).bit_length())


def _tilings(q: Tensor, v: Tensor, modified: bool) -> Tilings:
    """The tests compile each choice for each kind of GPU, to see that it fits the shared memory."""
    gpu, vector_bytes = hardware.gpu(q.device), q.element_size() * max(q.shape[3], v.shape[3])
    if vector_bytes > 512 and not gpu.has_large_shared_memory:
        return _TINY
    if vector_bytes > 256 or q.dtype == torch.float32:
        return _SMALL
    if modified and gpu.is_rocm:  # Triton 3.6 fails to compile the modifiers in more than one stage there.
        return _SMALL
    return _HOPPER if not modified and gpu.is_hopper else _MODEST


def _options(q: Tensor, k: Tensor, blocks: Blocks, m: Modifiers) -> list[Tensor]:
    """The programs' tensors for modifiers. Most are switched at run time, to keep variants few."""
    if not m.softcap and m.mask is m.alibi is m.valid_queries is m.valid_keys is m.seed is None:
        return []
    tensors = m.alibi, m.valid_queries, m.valid_keys, m.seed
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
