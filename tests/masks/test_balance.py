"""Work and traffic under block masks, counted exactly from the plan."""

import pytest
import torch

from ringattn import BalancedSharder, masks
from ringattn.masks.reading import pattern_of
from ringattn.plan.ranges import length, union
from ringattn.plan.sequence import Sequence, Visibility
from ringattn.plan.steps import BlockPlan
from ringattn.sharders import placements
from ringattn.sharders.describe import describe
from scripts.sparse_masks import block_causal, random_tree, shared_prefix, sliding_tiles
from tests.masks.samples import KINDS, random_mask
from tests.masks.test_definitions import shown_by
from tests.plan.test_plan import draws
from tests.sharders.test_balanced import TOKENS, busiest


def plan(workload, ranks, cu_seqlens=None, rule=None):
    mask = workload.block_mask
    sequence = describe(TOKENS, cu_seqlens, None, (0, 0)).sequence
    placement = BalancedSharder.ranges(ranks, TOKENS, cu_seqlens=cu_seqlens, block_mask=mask)
    placement = rule(sequence, ranks) if rule else placement
    return BlockPlan(Visibility(sequence, sequence, pattern=pattern_of(mask)), placement, placement)


@draws(100)
def test_every_token_is_placed_once_and_counts_differ_by_at_most_one(random):
    ranks, tokens = random.choice([1, 2, 3, 7, 8, 64]), random.randint(1, 100)
    mask, _ = random_mask(random.choice(KINDS), random.random(), 2, 2, tokens, tokens)
    prefix = random.choice([0, random.randint(0, tokens)])
    placement = BalancedSharder.ranges(ranks, tokens, replicated=(prefix, 0), block_mask=mask)
    counts = [length(own) for own in placement]
    assert (len(counts), sum(counts)) == (ranks, tokens - prefix)
    assert max(counts) - min(counts) <= 1
    assert length(union(span for own in placement for span in own)) == tokens - prefix


@pytest.mark.parametrize("ranks", [2, 3, 8, 12, 64])
def test_the_busiest_rank_is_near_the_mean(ranks):
    trees = [random_tree(TOKENS, seed) for seed in range(20)]
    videos = [block_causal(TOKENS, frame) for frame in (1000, 1560, 4096, 9000, 30_000)]
    for mask in (*trees, *videos, shared_prefix(TOKENS, 14), sliding_tiles(TOKENS)):
        assert busiest(plan(mask, ranks)) <= 1.05, mask


def test_documents_count_in_the_balance():
    assert busiest(plan(block_causal(TOKENS, 4096), 8, [0, 50_000, 51_000, TOKENS])) <= 1.05


def test_the_placement_sends_less_than_zigzag_cut_until_it_is_as_even():
    def fine_zigzag(sequence, ranks):
        parts = Sequence.plain(TOKENS // 8)
        shards = placements.zigzag(parts, ranks)
        return [[(a + i, b + i) for i in range(0, TOKENS, parts.length) for a, b in own] for own in shards]

    trees = [random_tree(TOKENS, seed) for seed in range(10)]
    ours, theirs = (sum(plan(t, 8, rule=rule).traffic.sum() for t in trees) for rule in (None, fine_zigzag))
    assert ours < theirs / 2


def test_the_benchmarks_give_ringattn_and_flex_attention_the_same_pairs():
    index = torch.arange(256)
    for workload in (block_causal(256, 50), shared_prefix(256, 14), random_tree(256, 0), sliding_tiles(256)):
        shown = workload.mask_mod(0, 0, index[:, None], index)
        assert torch.equal(shown_by(workload.block_mask, 256)[0, 0].cpu(), shown)


def test_a_mask_of_another_length_is_refused():
    with pytest.raises(ValueError, match="expected seq_len=9"):
        BalancedSharder(None, 9, block_mask=masks.causal(8))
