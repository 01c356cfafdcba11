"""The placement of own batches."""

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from ringattn.plan import pool
from scripts.pool.documents import DISTRIBUTIONS, LLAMA_LAYER, draw

NODES = np.arange(64) // 8


def tokens_by_rank(pieces, ranks):
    return np.bincount(pieces.ranks, pieces.stops - pieces.starts, ranks)


@settings(deadline=None, suppress_health_check=[HealthCheck.too_slow])
@given(
    st.lists(st.integers(1, 50) | st.integers(1, 300_000), max_size=40),
    st.lists(st.integers(0, 2), min_size=1, max_size=12),
    st.sampled_from(
        [LLAMA_LAYER, pool.Cost(1000, ()), pool.Cost(0, ((pool.AttentionLayer(8, 8, 64, 99), 3),))]
    ),
)
def test_each_token_is_placed_once_within_the_cap_and_its_subgroup(lengths, nodes, cost):
    pieces, subgroups, _ = pool.place(np.array(lengths, dtype=np.int64), nodes, cost)
    for document, length in enumerate(lengths):
        own = pieces.documents == document
        starts, stops = np.sort(pieces.starts[own]), np.sort(pieces.stops[own])
        assert [*starts, length] == [0, *stops] and (starts < stops).all()
        assert len(set(subgroups[pieces.ranks[own]])) == 1
    cap = max(pool.TOKEN_CAP * sum(lengths) / len(nodes) + 1, pool.SMALLEST_CAP)
    assert tokens_by_rank(pieces, len(nodes)).max() <= cap


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_public_distributions_are_even_and_little_is_split(name):
    evenness, split = [], []
    for seed in range(10):
        lengths = draw(name, 64 * 16384, seed)
        pieces, _, times = pool.place(lengths, NODES, LLAMA_LAYER)
        sizes = pieces.stops - pieces.starts
        evenness.append(times.mean() / times.max())
        split.append(sizes[sizes < lengths[pieces.documents]].sum() / lengths.sum())
    assert np.mean(evenness) > 0.98 and np.mean(split) < 0.3


def test_a_long_document_takes_few_ranks_and_few_tokens_of_each():
    lengths = np.array([120_000, 50_000, 45_000, *[1000] * 800])
    pieces, subgroups, times = pool.place(lengths, NODES, LLAMA_LAYER)
    longest, *others = (np.unique(pieces.ranks[pieces.documents == i]) for i in range(3))
    work = LLAMA_LAYER.whole(lengths)[0] + pool._SPLIT_SLOWDOWN * LLAMA_LAYER.attention(lengths)[0]
    on_two_fewer = work / (len(longest) - 2) + LLAMA_LAYER.of_splitting(120_000, leaves_node=True)
    assert on_two_fewer > times.max()
    assert len(set(NODES[longest])) == -(-len(longest) // 8)
    assert all(len(set(NODES[ranks])) == 1 for ranks in others)
    assert len({subgroups[ranks[0]] for ranks in (longest, *others)}) == 3
    tokens = tokens_by_rank(pieces, 64)
    assert 2 * tokens[longest].max() < tokens.max()


def test_short_documents_stay_whole():
    lengths = np.random.default_rng(0).integers(128, 4096, 500)
    assert len(pool.place(lengths, NODES, LLAMA_LAYER).pieces.documents) == len(lengths)
