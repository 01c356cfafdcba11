"""Show a fused scan only a few batch sizes, however many fragments a pack has.

flash-linear-attention compiles and tunes its kernels for each batch size, and launches a grid with samples
times heads in one dimension.
"""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

_GRID_LIMIT = 65_535  # CUDA's, for a grid's second and third dimensions.
_MOST_FILLER = 4096  # Tokens. Beyond about this many, another call is cheaper than scanning zeros.


def in_powers_of_two(
    function: Callable[..., tuple[Tensor, ...]], inputs: Sequence[Tensor], heads: int
) -> tuple[Tensor, ...]:
    """`function(*inputs)`, in batches whose sizes are powers of two. Inputs are `[batch, tokens, ...]`."""
    count, length = inputs[0].shape[:2]
    sizes = _batch_sizes(count, length, heads)
    if sizes == [count]:
        return function(*inputs)
    if filler := sum(sizes) - count:
        inputs = [F.pad(each, (0, 0) * (each.dim() - 1) + (0, filler)) for each in inputs]
    results = [function(*own) for own in zip(*(each.split(sizes) for each in inputs), strict=True)]
    return tuple(torch.cat(parts)[:count] for parts in zip(*results, strict=True))


def _batch_sizes(count: int, length: int, heads: int) -> list[int]:
    """They add up to `count`, but that the last may be filled up with samples of zeros."""
    largest, sizes = _power_of_two_up_to(max(_GRID_LIMIT // heads, 1)), []
    while count > 0:
        size = _power_of_two_up_to(count)
        if size < count and (2 * size - count) * length <= _MOST_FILLER:
            size *= 2
        sizes.append(min(size, largest))
        count -= sizes[-1]
    return sizes


def _power_of_two_up_to(number: int) -> int:
    return 1 << (number.bit_length() - 1)
