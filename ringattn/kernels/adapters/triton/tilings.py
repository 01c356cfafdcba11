"""The sizes of the programs' tiles. `tests/kernels/triton_targets.py` shows that each fits its GPUs."""

from typing import NamedTuple

import torch
from torch import Tensor

from ringattn.kernels.modifiers import Modifiers
from ringattn.tensors import hardware


class Tiling(NamedTuple):
    block_m: int  # Rows that a program owns: queries, or keys for dk and dv.
    block_n: int  # Rows of the other side that it takes at a time.
    warps: int
    stages: int
    tma: bool = False  # On Hopper. Its descriptors cost CPU time, and it needs a block_n of 32.
    slices: int = 1  # Programs that share the columns of a result.


class Tilings(NamedTuple):
    forward: Tiling
    dq: Tiling
    dkv: Tiling


# By the tiles' widths for keys and values. Each was the fastest of several on an H100.
_HOPPER = {
    (64, 64): Tilings(Tiling(64, 64, 4, 3, True), Tiling(64, 64, 4, 3, True), Tiling(64, 64, 4, 3, True)),
    (128, 128): Tilings(Tiling(64, 64, 4, 3, True), Tiling(128, 64, 8, 3), Tiling(64, 64, 4, 2, True)),
    (256, 128): Tilings(
        Tiling(128, 64, 8, 3, True), Tiling(128, 64, 8, 2, True), Tiling(128, 32, 8, 3, True)
    ),
    (256, 256): Tilings(
        Tiling(128, 64, 8, 2, True), Tiling(128, 32, 8, 3, True), Tiling(128, 32, 8, 2, True, 2)
    ),
    (512, 512): Tilings(
        Tiling(64, 32, 4, 3, True, 2), Tiling(64, 32, 4, 1, True, 2), Tiling(32, 32, 8, 2, True)
    ),
}
_HOPPER_128_MODIFIED = _HOPPER[128, 128]._replace(
    dq=Tiling(64, 64, 4, 2, True), dkv=Tiling(64, 32, 4, 3, True)
)
_MODEST = Tilings(Tiling(64, 64, 4, 2), Tiling(64, 32, 4, 2), Tiling(64, 32, 4, 2))
_SMALL = Tilings(Tiling(32, 32, 4, 1), Tiling(32, 32, 4, 1), Tiling(32, 32, 4, 1))
_TINY = Tilings(Tiling(16, 16, 4, 1), Tiling(16, 16, 4, 1), Tiling(16, 16, 4, 1))


def width(size: int) -> int:
    """Of a tile that holds a head."""
    return max(16, 1 << (size - 1).bit_length())


def is_tuned(device: torch.device, dtype: torch.dtype) -> bool:
    return hardware.gpu(device).is_hopper and dtype.itemsize == 2


def tilings(q: Tensor, v: Tensor, m: Modifiers) -> Tilings:
    gpu, sizes = hardware.gpu(q.device), (q.shape[3], v.shape[3])
    vector_bytes, is_modified = q.element_size() * max(sizes), bool(m.softcap) or m.has_tensors
    # Wide heads leave no shared memory for a mask's tiles, and a slice needs 16 columns.
    if is_tuned(q.device, q.dtype) and (max(sizes) <= 128 or (m.mask is None and min(sizes) > 16)):
        widths = next(own for own in _HOPPER if sizes[0] <= own[0] and sizes[1] <= own[1])
        return _HOPPER_128_MODIFIED if widths == (128, 128) and is_modified else _HOPPER[widths]
    if vector_bytes > 512 and not gpu.has_large_shared_memory:
        return _TINY
    if vector_bytes > 256 or q.dtype == torch.float32:
        return _SMALL
    # On ROCm, Triton 3.6 fails to compile the modifiers in more than one stage.
    return _SMALL if is_modified and gpu.is_rocm else _MODEST
