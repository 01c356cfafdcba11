"""The sizes of the programs' tiles. The tests compile each for each kind of GPU, to see that it fits."""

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
    tma: bool = False  # On Hopper. Its descriptors cost CPU time, so it must gain more than that.
    slices: int = 1  # Programs that share the columns of a result.


class Tilings(NamedTuple):
    forward: Tiling
    dq: Tiling
    dkv: Tiling


_HOPPER = Tilings(Tiling(64, 64, 4, 3, True), Tiling(128, 64, 8, 3), Tiling(64, 64, 4, 2, True))
_MODEST = Tilings(Tiling(64, 64, 4, 2), Tiling(64, 32, 4, 2), Tiling(64, 32, 4, 2))
_SMALL = Tilings(Tiling(32, 32, 4, 1), Tiling(32, 32, 4, 1), Tiling(32, 32, 4, 1))
_TINY = Tilings(Tiling(16, 16, 4, 1), Tiling(16, 16, 4, 1), Tiling(16, 16, 4, 1))


def width(size: int) -> int:
    """Of a tile that holds a head."""
    return max(16, 1 << (size - 1).bit_length())


def is_tuned(device: torch.device, dtype: torch.dtype) -> bool:
    return hardware.gpu(device).is_hopper and dtype.itemsize == 2


def tilings(q: Tensor, v: Tensor, m: Modifiers, modified: bool) -> Tilings:
    gpu, vector_bytes = hardware.gpu(q.device), q.element_size() * max(q.shape[3], v.shape[3])
    if vector_bytes > 512 and not gpu.has_large_shared_memory:
        return _TINY
    if vector_bytes > 256 or q.dtype == torch.float32:
        return _SMALL
    if modified and gpu.is_rocm:  # Triton 3.6 fails to compile the modifiers in more than one stage there.
        return _SMALL
    return _HOPPER if gpu.is_hopper else _MODEST
