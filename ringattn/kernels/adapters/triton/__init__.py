"""ringattn's own Triton kernel: all of a step's blocks, and every tensor option, in one launch."""

from functools import partial
from importlib import import_module
from itertools import count
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from ringattn.kernels.adapters.base import Adapter
from ringattn.kernels.adapters.triton.tables import modifier_tensors, run_length
from ringattn.kernels.adapters.triton.tilings import Tiling, Tilings, is_tuned, tilings, width
from ringattn.kernels.adapters.triton.work import work_tables
from ringattn.kernels.contract import DENSE_OPTIONS, HALF, Problem, Support
from ringattn.kernels.launches import Blocks
from ringattn.kernels.modifiers import Modifiers
from ringattn.tensors import empty_output, hardware, is_aligned, triton_support, upload_soon
from ringattn.tensors.triton_launcher import Site


class Triton(Adapter):
    """`tilings` overrides the tile sizes, which are tuned for the H100."""

    name = "triton"
    releases = ("triton",)
    _any_stream = True
    _tflops: ClassVar = {(64, 64): 415, (128, 128): 470, (192, 128): 325, (256, 256): 310, (512, 512): 100}
    _option_costs: ClassVar = {
        "softcap": 0.25,
        "alibi_slopes": 0.3,
        "attn_mask": 0.7,
        "holes": 0.3,
        "dropout": 0.3,
    }
    supports = Support(
        devices=("cuda",),
        capabilities=(8, 99),
        dtypes=(*HALF, torch.float32),
        head_sizes=range(1, 513),
        grouped_heads=True,
        masks="blocks",
        options=tuple(option for option in DENSE_OPTIONS if "_mod" not in option),
        deterministic=True,
        tflops=470,
        call_seconds=2e-4,
    )

    def __init__(self, tilings: Tilings | None = None) -> None:
        self._tilings = tilings

    def load(self) -> None:
        self._programs = import_module(f"{__name__}.programs")

    def known_fault(self, problem: Problem) -> str | None:
        return triton_support.unavailable_reason(problem.device) if problem.device.type == "cuda" else None

    def unsupported_reason(self, problem: Problem) -> str | None:
        if problem.deterministic and "attn_mask gradient" in problem.options:
            return "its gradient of attn_mask is not deterministic"
        size = max(problem.sizes)
        if size > 256 and problem.device.type == "cuda" and not is_tuned(problem.device, problem.dtype):
            return f"it takes head sizes above 256 only in 16 bits on compute capability 9, not {size}"
        return super().unsupported_reason(problem)

    def seconds(self, problem: Problem) -> float:
        return super().seconds(problem) * (1 if is_tuned(problem.device, problem.dtype) else 3.5)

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

    def _prepare(self, *arguments: Any) -> None:
        q, v, blocks, rows, modifiers, backward = arguments
        chosen = self._tilings or tilings(q, v, modifiers)
        for name in ("dq", "dkv") if backward else ("forward",):
            _tables(blocks, rows[name == "dkv"], getattr(chosen, name), name == "dkv", q.device)

    def _launch(
        self, name: str, tensors: list[Tensor], streamed: list[Tensor], blocks: Blocks, m: Modifiers
    ) -> None:
        """`streamed` are those of the tensors that a program reads tile after tile."""
        options = modifier_tensors(tensors[0], blocks, m)
        given = [option for option in options if option is not None]
        used = tuple(option is not None for option in options)
        key = name, tensors[0].shape, tensors[2].shape, used, m.scale, m.softcap, m.dropout_p
        if key not in blocks.derived:
            chosen = self._tilings or tilings(tensors[0], tensors[2], m)
            blocks.derived[key] = Site(), getattr(chosen, name)
        site, tiling = blocks.derived[key]
        descriptors = [self._programs.Descriptor(t, tiling.block_n) for t in streamed] if tiling.tma else []
        context = name, tiling, tensors, used, streamed, blocks, m
        site.launch(tensors + given, descriptors, self._describe_launch, *context)

    def _describe_launch(
        self,
        name: str,
        tiling: Tiling,
        tensors: list[Tensor],
        used: tuple[bool, ...],
        streamed: list[Tensor],
        blocks: Blocks,
        m: Modifiers,
    ) -> tuple[Any, ...]:
        (q, k, v), by_key, place = tensors[:3], name == "dkv", count()
        batch, heads, rows, _ = (k if by_key else q).shape
        tables, tiles = _tables(blocks, rows, tiling, by_key, q.device)
        by_tma = tiling.tma and is_aligned(streamed[0]) and is_aligned(streamed[1])
        pointers: list[Any] = [next(place) if given else None for given in (*[True] * len(tensors), *used)]
        pointers += tables, tables[tiles:], *(next(place) if by_tma else None for _ in streamed)
        numbers: list[Any] = [stride for t in tensors if t.dim() > 2 for stride in t.stride()[:3]]
        numbers += batch, q.shape[1], k.shape[1], q.shape[2], m.scale, m.softcap or 0.0, m.dropout_gain
        numbers += q.shape[3], v.shape[3], width(q.shape[3]), width(v.shape[3])
        numbers += tiling.block_m, tiling.block_n, tiling.slices, _tanh(q, m), run_length(blocks, m.mask)
        launcher = partial(getattr(self._programs, name), num_warps=tiling.warps, num_stages=tiling.stages)
        return launcher, tiles * batch * heads * tiling.slices, pointers, numbers


def _tables(
    blocks: Blocks, rows: int, tiling: Tiling, by_key: bool, device: torch.device
) -> tuple[Tensor, int]:
    """The programs' work and then their spans, and how many rows are work."""

    def make() -> tuple[Tensor, int]:
        work, spans = work_tables(blocks.blocks, rows, tiling.block_m, by_key)
        return upload_soon(np.concatenate([work, spans]), device), len(work)

    return blocks.derive((by_key, tiling.block_m), make)


def _tanh(q: Tensor, m: Modifiers) -> str | None:
    """NVIDIA's instruction is right to 11 bits, which is enough for the 8 of bfloat16."""
    if not m.softcap:
        return None
    return "fast" if q.dtype == torch.bfloat16 and not hardware.gpu(q.device).is_rocm else "exact"
