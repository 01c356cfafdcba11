"""Random block masks of every kind, each with the pairs that it shows by its definition."""

from itertools import accumulate, pairwise
from random import Random

import torch
from torch.nn.attention.flex_attention import BlockMask

from ringattn import masks

KINDS = ("slices", "causal", "tree", "BlockMask")


def cuts(random, length, most):
    return [0, *sorted(random.randint(0, length) for _ in range(random.randint(0, most))), length]


def random_slices(random, length):
    slices, shown = [], torch.zeros(length, length, dtype=torch.bool)
    for q_start, q_stop in pairwise(cuts(random, length, 3)):
        for k_start, k_stop in pairwise(cuts(random, length, 3)):
            if kind := random.choice(["full", "causal", None]):
                slices.append((q_start, q_stop, k_start, k_stop, kind))
                part = torch.ones(q_stop - q_start, k_stop - k_start, dtype=torch.bool)
                corner = part.shape[1] - part.shape[0]
                shown[q_start:q_stop, k_start:k_stop] = part if kind == "full" else part.tril(corner)
    random.shuffle(slices)
    return masks.from_slices(length, slices), shown


def random_causal(random, length):
    spans = [span for span in pairwise(cuts(random, length, 6)) if random.random() < 0.6]
    shown = torch.ones(length, length, dtype=torch.bool).tril()
    for start, stop in spans:
        shown[start:stop, start:stop] = True
    return masks.causal(length, spans[::-1]), shown


def random_tree(random, length):
    lengths = [stop - start for start, stop in pairwise(cuts(random, length, 8))]
    parents = [random.randint(-1, i - 1) for i in range(len(lengths))]
    segments = [slice(*span) for span in pairwise([0, *accumulate(lengths)])]
    shown = torch.zeros(length, length, dtype=torch.bool)
    for own, ancestor in zip(segments, parents, strict=True):
        shown[own, own] = torch.ones_like(shown[own, own]).tril()
        while ancestor >= 0:
            shown[own, segments[ancestor]] = True
            ancestor = parents[ancestor]
    return masks.prefix_tree(lengths, parents), shown


def stripes(b, h, i, j):
    return (i + j + b + 2 * h) % 4 != 0


def listed(tiles):
    """A `BlockMask`'s counts and indices for a grid of tiles."""
    return tiles.sum(-1).int(), (~tiles).byte().argsort(dim=-1, stable=True).int()


def random_block_mask(random, batch, heads, queries, keys, device):
    """Its `mask_mod` also hides pairs of the full tiles, and shows pairs of the hidden ones."""
    size = random.choice([1, 2, 3, 8, 128])
    height, width = size, random.choice([size, size, 5])
    shape = random.choice([1, batch]), random.choice([1, 1, heads]), -(-queries // height), -(-keys // width)
    states = torch.randint(3, shape, generator=torch.Generator().manual_seed(random.getrandbits(32)))
    if random.random() < 0.5:  # A band of full tiles, with partial ones along its edges.
        offset = torch.arange(shape[3]) - torch.arange(shape[2])[:, None]
        low, high = -random.randint(0, shape[2]), random.randint(0, shape[3])
        states = (((low <= offset) & (offset <= high)).int() + ((low < offset) & (offset < high))).expand(
            shape
        )
    mask_mod = random.choice([stripes, stripes, None])
    mask = BlockMask.from_kv_blocks(
        *listed(states.to(device) == 1),
        *listed(states.to(device) == 2),
        BLOCK_SIZE=(height, width),
        mask_mod=mask_mod,
        seq_lengths=(queries, keys),
    )
    states = states.repeat_interleave(height, 2).repeat_interleave(width, 3)[:, :, :queries, :keys]
    indices = torch.meshgrid(*map(torch.arange, (batch, heads, queries, keys)), indexing="ij")
    return mask, (states == 2) | ((states == 1) & (mask_mod(*indices) if mask_mod else True))


def random_mask(kind, seed, batch, heads, queries, keys, device="cpu"):
    """A mask, and `[batch, heads, queries, keys]`: whether it shows each pair."""
    random = Random(seed)
    if kind == "BlockMask":
        mask, shown = random_block_mask(random, batch, heads, queries, keys, device)
    else:
        mask, shown = {"slices": random_slices, "causal": random_causal, "tree": random_tree}[kind](
            random, keys
        )
    return mask, shown.to(device).expand(batch, heads, queries, keys)
