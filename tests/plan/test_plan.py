"""The plan alone, to 64 ranks: its blocks cover each visible pair once, and each send has its receive."""

import numpy as np
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

from ringattn.masks.reading import pattern_of
from ringattn.plan.blocks import rectangles_and_triangles, tight
from ringattn.plan.ranges import expand
from ringattn.plan.sequence import Visibility
from ringattn.plan.steps import BlockPlan
from ringattn.sharders import placements
from ringattn.sharders.balanced import balanced
from ringattn.sharders.describe import describe
from tests.cases import Side, scattered_ranges
from tests.masks.samples import KINDS, random_mask

RULES = [placements.equipartition, placements.zigzag, placements.zigzag_per_document, balanced, None]


def draws(count):
    quick = settings(
        max_examples=count, deadline=None, database=None, suppress_health_check=list(HealthCheck)
    )
    return lambda test: seed(0)(quick(given(st.randoms(use_true_random=True))(test)))


def draw_side(random, ranks, batch, documents):
    """A sequence and its placement, and each token's document, position, document length and realness."""
    length = random.choice([random.randint(1, 12), random.randint(1, 200)])
    rows = [
        [0, *sorted(random.randint(0, length) for _ in range(documents - 1)), length] for _ in range(batch)
    ]
    facts = np.zeros((4, batch, length), dtype=int)
    padded = random.random() < 0.3
    for b, row in enumerate(rows):
        for n in range(documents):
            size = row[n + 1] - row[n]
            first, last = sorted(random.randint(0, size) for _ in "ab") if padded else (0, size)
            place = np.arange(size)
            real = (first <= place) & (place < last)
            facts[:, b, row[n] : row[n + 1]] = np.broadcast_arrays(n, place, size, real)
    prefix = random.randint(0, length)
    replicated = random.choice([(0, 0)] * 4 + [(prefix, random.randint(0, length - prefix)), (length, 0)])
    sequence, rule = describe(length, rows, facts[3], replicated).sequence, random.choice(RULES)
    if rule is None:
        return sequence, scattered_ranges(Side(length, replicated=replicated), ranks, prefix), facts
    return sequence, rule(sequence, ranks), facts


def draw_pattern(random, batch, queries, keys):
    """Often none. And the pairs that are computed under it, which are all those of a partial tile."""
    if random.random() < 0.5:
        return None, np.ones((1, 1, 1), dtype=bool)
    kind = random.choice(KINDS) if queries.length == keys.length else "BlockMask"
    mask, shown = random_mask(kind, random.random(), batch, 1, queries.length, keys.length)
    if kind == "BlockMask":
        tiles = mask.to_dense().bool().expand(batch, 1, -1, -1)
        shown = tiles.repeat_interleave(mask.BLOCK_SIZE[0], 2).repeat_interleave(mask.BLOCK_SIZE[1], 3)
    return pattern_of(mask), shown[:, 0, : queries.length, : keys.length].numpy()


def visible_pairs(mask, q_facts, k_facts, shown):
    q_document, i, q_size, q_real = q_facts[:, : mask.samples, :, None]
    k_document, j, k_size, k_real = k_facts[:, : mask.samples, None, :]
    i = i + (k_size - q_size) * mask.bottom_right
    left, right = (side if side >= 0 else np.inf for side in mask.window)
    by_row = (q_document == k_document) & (q_real * k_real > 0) & (i - left <= j) & (j <= i + right)
    by_row &= shown[: mask.samples]
    return np.einsum("ab,aij->aibj", np.eye(mask.samples, dtype=int), by_row).reshape(by_row[..., 0].size, -1)


def held(sequence, ranges, rows):
    own = expand(sequence.with_replicated(ranges))
    return np.concatenate([row * sequence.length + own for row in range(rows)])


def pairs_of(block):
    i, j = np.mgrid[block.q_start : block.q_stop, block.k_start : block.k_stop]
    inside = (block.low <= j - i) & (j - i <= block.high)
    return i[inside], j[inside]


@draws(100)
def test_blocks_cover_each_visible_pair_once_with_the_keys_that_were_sent(random):
    ranks = random.choice([1, 2, 3, 4, 5, 8, 8, 13, random.randint(16, 64), 64])
    shape = ranks, random.randint(1, 2), random.choice([1, 1, 2, 7])
    queries, q_placement, q_facts = side = draw_side(random, *shape)
    keys, k_placement, k_facts = draw_side(random, *shape) if random.random() < 0.3 else side
    window = tuple(random.choice([-1, -1, 0, random.randint(0, 40)]) for _ in "lr")
    pattern, shown = draw_pattern(random, shape[1], queries, keys)
    mask = Visibility(queries, keys, window, random.random() < 0.5, pattern)
    plan, ranks_per_step = BlockPlan(mask, q_placement, k_placement), random.choice([1, 2, ranks])
    visible = visible_pairs(mask, q_facts, k_facts, shown)

    own_keys = [held(keys, ranges, mask.samples) for ranges in k_placement]
    stages = [plan.remote_steps(rank, ranks_per_step) for rank in range(ranks)]
    assert len({len(own) for own in stages}) == 1
    sent = [
        [np.split(own_keys[r][expand(s.send)], np.cumsum(s.send_counts)) for s in stages[r]]
        for r in range(ranks)
    ]
    covered = np.zeros_like(visible)
    for rank in range(ranks):
        own_queries, work = (
            held(queries, q_placement[rank], mask.samples),
            [(plan.local_step(rank), own_keys[rank])],
        )
        for step, stage in enumerate(stages[rank]):
            parts = [sent[owner][step][rank] for owner in range(ranks)]
            assert [len(part) for part in parts] == stage.receive_counts
            assert np.count_nonzero(stage.receive_counts) <= ranks_per_step
            received = np.concatenate(parts)
            work.append((stage, received if stage.reorder is None else received[expand(stage.reorder)]))
        fetched = [token for _, tokens in work[1:] for token in tokens]
        assert len(set(fetched)) == len(fetched) == plan.traffic[rank].sum()
        assert visible[own_queries][:, fetched].any(0).all(), "a key was sent that no query needs"
        for stage, tokens in work:
            assert expand(stage.keys).tolist() == tokens.tolist()
            for block in stage.blocks:
                i, j = pairs_of(block)
                covered[own_queries[i], tokens[j]] += 1
    assert np.array_equal(covered, visible)
    for step in range(len(stages[0])):
        assert any(any(own[step].send_counts) for own in stages), "a step in which nothing moves"


@draws(300)
def test_a_block_is_tiled_by_rectangles_and_triangles(random):
    q, k = (sorted(random.sample(range(20), 2)) for _ in "qk")
    low, high = sorted(random.randint(-20, 20) for _ in "lh")
    i, j = np.mgrid[:20, :20]
    truth = (q[0] <= i) & (i < q[1]) & (k[0] <= j) & (j < k[1]) & (low <= j - i) & (j - i <= high)
    block, covered = tight(*q, *k, low, high), np.zeros((20, 20), dtype=int)
    assert (block.pairs if block else 0) == truth.sum()
    for shape, top, bottom, left, right in rectangles_and_triangles(block) if block else ():
        tile = np.ones((bottom - top, right - left), dtype=int)
        assert shape == "full" or bottom - top == right - left
        covered[top:bottom, left:right] += {"full": tile, "lower": np.tril(tile), "upper": np.triu(tile)}[
            shape
        ]
    assert np.array_equal(covered, truth)
