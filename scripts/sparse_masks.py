"""Block-sparse masks of real workloads, for the benchmarks and the tests. Sizes are given for 64K tokens."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from ringattn import masks

_BLOCK = 128


@dataclass(frozen=True, eq=False)
class SparseMask:
    """One mask, as ringattn is given it and as the `mask_mod` that a user of FlexAttention would write."""

    block_mask: masks.Mask | BlockMask
    mask_mod: Callable[..., Tensor]


def block_causal(tokens: int, frame: int, device: str = "cpu") -> SparseMask:
    frames = [(start, min(start + frame, tokens)) for start in range(0, tokens, frame)]
    frame_of = torch.arange(tokens, device=device, dtype=torch.int32) // frame
    return SparseMask(masks.causal(tokens, frames), lambda b, h, i, j: frame_of[j] <= frame_of[i])


def shared_prefix(tokens: int, completions: int, device: str = "cpu") -> SparseMask:
    """Completions of 4,096 tokens, after a prompt that has the rest."""
    lengths = [tokens - completions * (tokens // 16), *[tokens // 16] * completions]
    return _tree(lengths, [-1, *[0] * completions], device)


def random_tree(tokens: int, seed: int | str, device: str = "cpu") -> SparseMask:
    return _tree(*random_segments(tokens, (tokens / 256, tokens / 8), seed), device)


def random_segments(tokens: int, bounds: tuple[float, float], seed: int | str) -> tuple[list[int], list[int]]:
    """Log-uniform lengths, and parents in depth-first order. One segment in some dozens starts a new tree."""
    generator, lengths, parents, path = random.Random(seed), [], [], [-1]
    while tokens:
        lengths.append(min(tokens, math.ceil(math.exp(generator.uniform(*map(math.log, bounds))))))
        tokens -= lengths[-1]
        shallowest = 1 if generator.random() < 0.1 else min(2, len(path))
        path = path[: generator.randint(shallowest, len(path))]
        parents.append(path[-1])
        path.append(len(lengths) - 1)
    return lengths, parents


def sliding_tiles(tokens: int, reach: int = 1, device: str = "cpu") -> SparseMask:
    """A video of 8 x 4 x 4 tiles of 512 tokens. Each sees the nearest 3 x 3 x 3, if `reach` is 1."""
    grid, tile = torch.tensor([8, 4, 4], device=device), tokens // 128
    place = torch.cartesian_prod(*(torch.arange(int(size), device=device) for size in grid))
    centre = place.clamp(min=reach).minimum(grid - 1 - reach)
    near = ((centre[:, None] - place).abs() <= reach).all(-1)

    def mask_mod(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return near[i // tile, j // tile]

    block = min(tile, _BLOCK)
    full = near.repeat_interleave(tile // block, 0).repeat_interleave(tile // block, 1)
    return SparseMask(from_blocks(torch.zeros_like(full), full, block, mask_mod), mask_mod)


def from_blocks(partial: Tensor, full: Tensor, size: int, mask_mod: Callable[..., Tensor]) -> BlockMask:
    """From grids of blocks. `create_block_mask` would hold every pair at once."""

    def listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
        blocks = blocks[None, None].int()
        return blocks.sum(-1).int(), blocks.argsort(dim=-1, descending=True, stable=True).int()

    return BlockMask.from_kv_blocks(*listed(partial), *listed(full), size, mask_mod)


def _tree(lengths: list[int], parents: list[int], device: str) -> SparseMask:
    stops = list(accumulate(lengths))  # Then of each subtree, whose queries see the segment's keys.
    for i in reversed(range(len(lengths))):
        if parents[i] >= 0:
            stops[parents[i]] = max(stops[parents[i]], stops[i])
    stop = torch.tensor(stops, dtype=torch.int32).repeat_interleave(torch.tensor(lengths)).to(device)
    return SparseMask(masks.prefix_tree(lengths, parents), lambda b, h, i, j: (j <= i) & (i < stop[j]))
