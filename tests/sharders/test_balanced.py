"""The balanced placement's work and traffic, counted exactly from the plan."""

from itertools import pairwise
from statistics import mean

import pytest

from ringattn import BalancedSharder, Sharder
from ringattn.plan.ranges import length, union
from ringattn.plan.sequence import Visibility
from ringattn.plan.steps import BlockPlan
from ringattn.sharders import placements
from ringattn.sharders.balanced import balanced
from ringattn.sharders.describe import describe
from scripts.planning import MIXED, SHORT, pack
from tests.cases import on_ranks

TOKENS, RANKS = 1 << 16, 8
CAUSAL, FULL = (-1, 0), (-1, -1)


def plan(rule, boundaries, window=CAUSAL, ranks=RANKS):
    sequence = describe(boundaries[-1], boundaries, None, (0, 0)).sequence
    placement = rule(sequence, ranks)
    return BlockPlan(Visibility(sequence, sequence, window), placement, placement)


def packs(bounds):
    return [pack(TOKENS, bounds, seed) for seed in range(32)]


def busiest(plan):
    return max(plan.pairs) / mean(plan.pairs)


def share_of_dense_traffic(other):
    return other.traffic.sum() / plan(placements.zigzag, [0, TOKENS]).traffic.sum()


@pytest.mark.parametrize("ranks", [1, 3, 8, 64])
def test_every_token_is_placed_once_and_counts_differ_by_at_most_one(ranks):
    for seed, tokens in enumerate([1, 2, 63, 1000, 9973, TOKENS, TOKENS + 5]):
        for bounds in (MIXED, SHORT, (1, 40)):
            placement = BalancedSharder.ranges(ranks, tokens, cu_seqlens=pack(tokens, bounds, seed))
            counts = [length(own) for own in placement]
            assert (len(counts), sum(counts)) == (ranks, tokens)
            assert max(counts) - min(counts) <= 1
            assert union(r for own in placement for r in own) == [(0, tokens)]


def on_mixed_packs(rule, window):
    return mean(busiest(plan(rule, boundaries, window)) for boundaries in packs(MIXED))


@pytest.mark.parametrize("window", [CAUSAL, FULL])
def test_the_busiest_rank_is_near_the_mean_on_mixed_packs(window):
    assert on_mixed_packs(balanced, window) <= 1.05


def test_windowed_layers_share_the_placement_and_beat_those_that_ignore_documents():
    others = (on_mixed_packs(rule, (4095, 0)) for rule in (placements.equipartition, placements.zigzag))
    assert on_mixed_packs(balanced, (4095, 0)) < min(others)


def test_short_packs_send_under_a_tenth_of_dense_causal():
    assert max(share_of_dense_traffic(plan(balanced, boundaries)) for boundaries in packs(SHORT)) < 0.1


def test_a_window_sends_only_its_halo():
    windowed = plan(placements.equipartition, [0, TOKENS], (TOKENS // 64, 0))
    assert windowed.distances == [1]
    assert windowed.traffic.sum() == (RANKS - 1) * TOKENS // 64
    assert windowed.traffic.sum() < 0.05 * plan(placements.equipartition, [0, TOKENS]).traffic.sum()
    assert share_of_dense_traffic(windowed) < 0.05


def test_short_documents_stay_whole():
    for boundaries in packs(SHORT):
        placement = BalancedSharder.ranges(RANKS, TOKENS, cu_seqlens=boundaries)
        held = [r for own in placement for r in union(own)]
        cut = [d for d in pairwise(boundaries) if not any(a <= d[0] and d[1] <= b for a, b in held)]
        assert len(cut) <= 2 * (RANKS - 1) < len(boundaries) / 3
    assert not plan(balanced, list(range(0, TOKENS + 1, 1024))).traffic.any()


@pytest.mark.parametrize("ranks", [2, 3, 8, 64])
@pytest.mark.parametrize("tokens", [3 * TOKENS, 50_001])
def test_on_one_document_it_is_as_good_as_zigzag(tokens, ranks):
    ours, zigzag = (plan(rule, [0, tokens], ranks=ranks) for rule in (balanced, placements.zigzag))
    uneven = tokens % (2 * ranks) > 0  # Then the two may round differently, by a token a rank.
    assert max(ours.pairs) <= max(zigzag.pairs) + uneven * tokens
    assert ours.traffic.sum() <= zigzag.traffic.sum() + uneven * ranks**2
    assert all(len(stage.blocks) == 1 for stage in ours.remote_steps(ranks // 2, 1))


@on_ranks(3)
def test_ranges_computed_ahead_give_the_same_sharder(mesh):
    padding = [[1] * 90 + [0] * 10, [1] * 100]
    options = {"cu_seqlens": [[0, 7, 60, 100], [0, 30, 100]], "padding_mask": padding, "replicated": (2, 3)}
    ahead = Sharder.from_ranges(mesh, BalancedSharder.ranges(3, 100, **options), **options)
    assert ahead.indices.tolist() == BalancedSharder(mesh, 100, **options).indices.tolist()


def test_ranges_refuses_bad_arguments():
    with pytest.raises(ValueError, match="ranks is 0"):
        BalancedSharder.ranges(0, 8)
    with pytest.raises(ValueError, match="cu_seqlens"):
        BalancedSharder.ranges(2, 8, cu_seqlens=[0, 9])
