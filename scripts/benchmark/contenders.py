"""ringattn and its peers, each through its public call where it has one."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.nn.attention import SDPBackend, sdpa_kernel

import ringattn

from . import kernels, ring_flash
from .cell import DEVICE, ON_GPU, Cell, random_tensor
from .kernels import Attend
from .ulysses import ulysses

OURS = "ringattn"


@dataclass(frozen=True)
class Attention:
    """One rank's attention, ready to be called on its shards of query, key and value."""

    attend: Attend
    layout: str = "bshd"  # or "bhsd"
    tokens: int | None = None  # on this rank, if that may not be an equal share
    context: Callable[[], AbstractContextManager[object]] = nullcontext  # entered outside the timing
    sharder: ringattn.Sharder | None = None


@dataclass(frozen=True)
class Contender:
    """`prepare` does what a trainer does once a batch. It returns an `Attention`, or just its function."""

    name: str  # "family: variant". ringattn is compared with each other family's fastest variant.
    prepare: Callable[[Cell, DeviceMesh], Attention | Attend]
    one_rank: bool = False  # no rank is slower than the first, so an emulation need not play the others
    warm_up: int = 0  # calls after the first that still compile


def ours(
    strategy: str = "auto", *, two_dimensional: bool = False, layout: str = "bshd", eight_bit: bool = False
) -> Contender:
    """ringattn, on the sharder that suits the mask. On two dimensions, a node is the second."""

    def prepare(cell: Cell, mesh: DeviceMesh) -> Attention:
        speed: Any = cell.link.speed
        if two_dimensional:
            speed = (speed, cell.link.node_speed or speed)
            mesh = init_device_mesh(DEVICE, (cell.world // cell.link.node_size, cell.link.node_size))
        sharder_type: Any = ringattn.ZigzagSharder if cell.dense else ringattn.BalancedSharder
        if cell.window is not None or cell.replicated:
            sharder_type = ringattn.EquipartitionSharder
        documents = None if cell.cu_seqlens is None else list(cell.cu_seqlens)
        # A copy is built or read anew, as each batch's mask would be.
        mask = {"block_mask": copy.copy(cell.sparse.block_mask)} if cell.sparse else {}
        modifier = {cell.modifier: kernels.modifier(cell)} if cell.modifier else {}
        sharder = sharder_type(
            mesh,
            cell.seq_len,
            cu_seqlens=documents,
            padding_mask=kernels.padding_mask(cell) if cell.valid else modifier.get("holes"),
            replicated=(cell.replicated, 0),
            link_speed=speed,
            **mask,
        )
        attend = partial(
            ringattn.attention,
            sharder=sharder,
            is_causal=cell.causal,
            window_size=None if cell.window is None else (cell.window - 1, 0),
            softcap=cell.softcap,
            attn_mask=modifier.get("bias"),
            alibi_slopes=modifier.get("alibi"),
            dropout_p=cell.dropout,
            sinks=random_tensor("sinks", cell.heads) if cell.sinks else None,
            transport_dtype=torch.float8_e4m3fn if eight_bit else None,
            strategy=strategy,
            kernel=cell.kernel,
            layout=layout,
            **mask,
        )
        return Attention(attend, layout, len(sharder.indices), sharder=sharder)

    return Contender(f"{OURS}: {strategy}" + ", 2-D" * two_dimensional + ", float8" * eight_bit, prepare)


def ours_on(kernel: str) -> Contender:
    return Contender(
        f"{OURS}: {kernel}", lambda cell, mesh: ours().prepare(replace(cell, kernel=kernel), mesh)
    )


@contextmanager
def torch_cp_on_cudnn(mesh: DeviceMesh, buffers: list[Tensor], dim: int) -> Iterator[None]:
    """torch's `context_parallel` on cuDNN. Unlike torch 2.11's, it also unpatches SDPA after an exception."""
    from torch.distributed.tensor.experimental import context_parallel

    patch = context_parallel(mesh, buffers=buffers, buffer_seq_dims=[dim] * len(buffers))
    patch.__enter__()
    try:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            yield
    finally:
        patch.__exit__(None, None, None)


def torch_cp(rotation: str) -> Contender:
    """torch's `context_parallel` on cuDNN, given the layout that spares it a copy."""

    def prepare(cell: Cell, mesh: DeviceMesh) -> Attention:
        from torch.distributed.tensor.experimental import _attention as cp

        @contextmanager
        def context() -> Iterator[None]:
            cp.set_rotate_method(rotation)
            cp._cp_options.enable_load_balance = cell.causal  # it refuses to balance a full mask
            with torch_cp_on_cudnn(mesh, [torch.arange(cell.seq_len, device=DEVICE)], dim=0):
                yield

        def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            return F.scaled_dot_product_attention(q, k, v, is_causal=cell.causal, enable_gqa=True)

        return Attention(attend, "bhsd", context=context)

    return Contender(f"torch CP: {rotation}", prepare)


def plain_ulysses(cell: Cell, kernel: str) -> Contender:
    def prepare(cell: Cell, mesh: DeviceMesh) -> Attend:
        return ulysses(kernels.KERNELS[kernel](cell), mesh.get_group())

    # Its ranks are all alike. A pack has eight to play, and the slowest of those would add only noise.
    return Contender(f"plain Ulysses: {kernel}", prepare, one_rank=bool(cell.cu_seqlens or cell.sparse))


def ring_flash_attn(cell: Cell) -> Contender:
    def dense(cell: Cell, mesh: DeviceMesh) -> Attend:
        library = ring_flash.load()
        function = library.zigzag_ring_flash_attn_func if cell.causal else library.ring_flash_attn_func
        return partial(function, causal=cell.causal, group=mesh.get_group())

    def packed(cell: Cell, mesh: DeviceMesh) -> Attend:
        # It cuts each document into 2W equal chunks. Moving the boundaries spares it the padding.
        local = sorted({2 * round(bound / (2 * cell.world)) for bound in cell.boundaries})
        attend = partial(
            ring_flash.load().zigzag_ring_flash_attn_varlen_func,
            cu_seqlens=torch.tensor(local, dtype=torch.int32, device=DEVICE),
            max_seqlen=max(stop - start for start, stop in pairwise(local)),
            causal=True,
            group=mesh.get_group(),
        )
        return kernels.without_batch(attend)

    if cell.dense:
        name = "ring-flash-attn: " + ("zigzag" if cell.causal else "ring")
        return Contender(name, dense, warm_up=2)  # TorchScript compiles its merge after the first call.
    # Rank 0 gathers and scatters queries at every step. If another rank is slower, this flatters it.
    return Contender("ring-flash-attn: zigzag varlen", packed, one_rank=True)


def bare_kernel(kernel: str) -> Contender:
    """A kernel on the whole sequence, for a cell of one rank."""
    return Contender(f"kernel: {kernel}", lambda cell, mesh: kernels.KERNELS[kernel](cell), one_rank=True)


def plain_ulysses_on_each_kernel(cell: Cell) -> list[Contender]:
    return [plain_ulysses(cell, kernel) for kernel in kernels.candidates(cell)]


def peers(cell: Cell) -> Sequence[Contender]:
    """Every peer that is installed and supports the cell's mask."""
    found = plain_ulysses_on_each_kernel(cell)
    if ON_GPU and cell.dense:
        found += [torch_cp("allgather"), torch_cp("alltoall")]
    if ON_GPU and cell.window is None and cell.sparse is None and ring_flash.installed():
        found.append(ring_flash_attn(cell))
    return found
