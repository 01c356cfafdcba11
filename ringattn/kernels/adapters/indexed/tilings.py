"""The tile sizes of each program."""

from typing import NamedTuple

from torch import Tensor

from ringattn.kernels.adapters.triton.tilings import is_tuned

ROW_TILE = 256  # Each query's list of rows is padded to a multiple.


class Tiling(NamedTuple):
    heads: int  # The most in a program.
    keys: int  # A divisor of `ROW_TILE`. Those of `dq` and `add` must also divide that of `pairs`.
    columns: int  # Forward takes all.
    warps: int
    stages: int


class Tilings(NamedTuple):
    forward: Tiling
    pairs: Tiling
    dq: Tiling
    add: Tiling
    add_runs: Tiling | None = None  # With more heads for each key head than it takes, `add` costs less.


# The first two come from sweeps on Hopper, but for `_NARROW`'s dq. The last is for any other GPU.
_LATENT = Tilings(
    Tiling(64, 64, 0, 8, 2), Tiling(64, 256, 64, 8, 4), Tiling(64, 64, 128, 4, 4), Tiling(64, 64, 128, 4, 3)
)
_NARROW = Tilings(
    forward=Tiling(16, 64, 0, 2, 3),
    pairs=Tiling(16, 128, 128, 4, 2),
    dq=Tiling(16, 64, 128, 2, 3),
    add=Tiling(64, 128, 32, 4, 2),
    add_runs=Tiling(8, 128, 256, 4, 3),
)
SMALL = Tilings(
    Tiling(16, 16, 0, 4, 1), Tiling(16, 32, 64, 4, 1), Tiling(16, 32, 64, 4, 1), Tiling(64, 32, 32, 4, 1)
)


def tilings_for(q: Tensor, v: Tensor, is_latent: bool) -> Tilings:
    if is_tuned(q.device, q.dtype) and (is_latent or max(q.shape[3], v.shape[3]) <= 256):
        return _LATENT if is_latent else _NARROW
    return SMALL
