"""Draw the manual's gallery of block masks: `python -m scripts.gallery`."""

from pathlib import Path

from ringattn import BalancedSharder, masks
from ringattn.cli.picture import draw
from ringattn.masks.reading import pattern_of
from ringattn.plan.sequence import Sequence, Visibility
from ringattn.plan.steps import BlockPlan
from scripts.sparse_masks import block_causal, random_tree, shared_prefix, sliding_tiles

TOKENS, RANKS = 1 << 16, 4
GALLERY = {
    "causal: a prefix and two images": masks.causal(
        TOKENS, [(0, 12_000), (24_000, 36_000), (48_000, 56_000)]
    ),
    "causal: frames of a video": block_causal(TOKENS, 8192).block_mask,
    "prefix_tree: a prompt and its completions": shared_prefix(TOKENS, 12).block_mask,
    "prefix_tree: branching rollouts": random_tree(TOKENS, 3).block_mask,
    "from_slices: chunks that all see the first tokens": masks.from_slices(
        TOKENS,
        [(start, start + 16_384, start, start + 16_384, "causal") for start in range(0, TOKENS, 16_384)]
        + [(16_384, TOKENS, 0, 4096, "full")],
    ),
    "BlockMask: sliding tiles over a video": sliding_tiles(TOKENS).block_mask,
}

if __name__ == "__main__":
    sequence, plans = Sequence.plain(TOKENS), {}
    for name, mask in GALLERY.items():
        placement = BalancedSharder.ranges(RANKS, TOKENS, block_mask=mask)
        plans[name] = BlockPlan(
            Visibility(sequence, sequence, pattern=pattern_of(mask)), placement, placement
        )
    draw(plans, str(Path(__file__).parents[1] / "docs" / "block-masks.png"))
