"""Each kind of mask shows the pairs of its definition, and a malformed one is refused."""

import copy
import pickle

import numpy as np
import pytest
import torch
from torch.nn.attention.flex_attention import BlockMask, create_block_mask

import ringattn
from ringattn import masks
from ringattn.masks.reading import pattern_of
from ringattn.plan.tiles import blocks_of_tiles
from tests.cases import DEVICE, random_qkv
from tests.masks.samples import KINDS, listed, random_mask
from tests.plan.test_plan import draws, pairs_of


def shown_by(mask, tokens, batch=1, heads=1):
    """With equal scores and one-hot values, the output is above zero for the visible pairs."""
    q = torch.zeros(batch, heads, tokens, tokens, dtype=torch.float64, device=DEVICE)
    return ringattn.attention(q, q, q + torch.eye(tokens, device=DEVICE), block_mask=mask) > 0


@pytest.mark.parametrize(
    ("mask", "picture"),
    [
        (masks.causal(4), "x... xx.. xxx. xxxx"),
        (masks.causal(4, bidirectional=[(1, 3)]), "x... xxx. xxx. xxxx"),
        (masks.prefix_tree([1, 2, 1], [-1, 0, 0]), "x... xx.. xxx. x..x"),
        (masks.prefix_tree([1, 1, 0, 2], [-1, -1, 0, 2]), "x... .x.. x.x. x.xx"),
        (masks.from_slices(4, [(0, 3, 0, 2, "causal"), (3, 4, 1, 4, "full")]), ".... x... xx.. .xxx"),
        (masks.from_slices(4, [(0, 4, 0, 4, "causal"), (0, 1, 1, 3, "full")]), "xxx. xx.. xxx. xxxx"),
        (masks.from_slices(4, []), ".... .... .... ...."),
    ],
)
def test_small_masks(mask, picture):
    assert shown_by(mask, 4)[0, 0].tolist() == [[mark == "x" for mark in row] for row in picture.split()]


@draws(100)
def test_random_masks(random):
    tokens = random.randint(1, 40)
    mask, shown = random_mask(random.choice(KINDS), random.random(), 2, 3, tokens, tokens, DEVICE)
    assert torch.equal(shown_by(mask, tokens, 2, 3), shown)


@draws(100)
def test_tiles_are_joined_into_blocks_that_hold_each_of_their_pairs_once(random):
    (height, width), rows = random.choice([(1, 1), (3, 3), (3, 3), (2, 5)]), random.randint(1, 30)
    offset = np.arange(rows) - np.arange(rows)[:, None]
    grid = (-random.randint(0, rows) <= offset) & (offset <= random.randint(0, rows))
    for _ in range(random.randint(0, 5)):
        grid[random.randrange(rows), random.randrange(rows)] ^= True
    queries, keys = rows * height - random.randrange(height), rows * width - random.randrange(width)
    covered = np.zeros((queries, keys), dtype=int)
    for block in blocks_of_tiles(grid, (height, width), queries, keys):
        covered[pairs_of(block)] += 1
    assert np.array_equal(covered, grid.repeat(height, 0).repeat(width, 1)[:queries, :keys])


def test_full_tiles_become_few_blocks():
    frames = create_block_mask(lambda b, h, i, j: i // 64 >= j // 64, None, None, 512, 512, DEVICE, 8)
    (full,), (partial,) = pattern_of(frames).full, pattern_of(frames).partial
    assert (len(full), partial) == (8, [])


def test_positions_count_along_the_path():
    tree = masks.prefix_tree(torch.tensor([2, 1, 2, 0, 1, 1]), np.array([-1, 0, 0, 2, 3, -1]))
    assert tree.position_ids.tolist() == [[0, 1, 2, 2, 3, 4, 0]]


@pytest.mark.parametrize("kind", ["slices", "causal", "tree"])
def test_a_mask_is_an_immutable_value(kind):
    mask, shown = random_mask(kind, 3, 1, 1, 20, 20, DEVICE)
    for twin in (pickle.loads(pickle.dumps(mask)), copy.deepcopy(mask)):
        assert (twin, hash(twin)) == (mask, hash(mask))
        assert torch.equal(shown_by(twin, 20), shown)
    assert mask != random_mask(kind, 4, 1, 1, 20, 20)[0]
    with pytest.raises(AttributeError, match="immutable"):
        mask.seq_len = 3


def test_a_block_mask_is_read_again_after_its_tables_change():
    mask = BlockMask.from_kv_blocks(*listed(torch.ones(1, 1, 2, 2, device=DEVICE) > 0), BLOCK_SIZE=2)
    assert shown_by(mask, 4).all()
    mask.kv_num_blocks[..., 0] = 1
    assert shown_by(mask, 4).sum() == 12


@pytest.mark.parametrize(
    ("make", "arguments", "error", "message"),
    [
        (masks.causal, (0,), ValueError, "at least 1"),
        (masks.causal, (4.0,), TypeError, "seq_len must be an integer"),
        (masks.causal, (8, (2, 4)), TypeError, r"expected \(start, stop\)"),
        (masks.causal, (8, [(2, 9)]), ValueError, "stop <= 8"),
        (masks.causal, (8, [(4, 2)]), ValueError, "start <= stop"),
        (masks.causal, (8, [(3, 6), (0, 4)]), ValueError, "overlap"),
        (masks.from_slices, (8, None), TypeError, "must be a list"),
        (masks.from_slices, (8, [(0, 8, 0, 8)]), TypeError, "kind"),
        (masks.from_slices, (8, [(0, 8, 0, 8, "upper")]), ValueError, "'full' or 'causal'"),
        (masks.from_slices, (8, [(0, 8, -1, 8, "full")]), ValueError, "0 <= start"),
        (masks.from_slices, (8, [(0, 8, 0, 8, "causal"), (0, 3, 2, 8, "full")]), ValueError, "overlap"),
        (masks.prefix_tree, ([2, 2], [-1]), ValueError, "as many"),
        (masks.prefix_tree, ([2, -1], [-1, 0]), ValueError, "at least 0"),
        (masks.prefix_tree, ([2, 2], [1, -1]), ValueError, "earlier segment"),
        (masks.prefix_tree, ([2, 2], [-1, 1]), ValueError, "earlier segment"),
        (masks.prefix_tree, ([], []), ValueError, "at least 1"),
        (masks.prefix_tree, ([2.5], [-1]), TypeError, "integer"),
    ],
)
def test_a_malformed_mask_is_refused(make, arguments, error, message):
    with pytest.raises(error, match=message):
        make(*arguments)


def tiles(batch=1, heads=1, **changes):
    mask = BlockMask.from_kv_blocks(*listed(torch.ones(batch, heads, 2, 2, device=DEVICE) > 0), BLOCK_SIZE=4)
    for name, change in changes.items():
        setattr(mask, name, change(mask))
    return mask


@pytest.mark.parametrize(
    ("mask", "error", "message"),
    [
        (torch.ones(8, 8), TypeError, "Pass a tensor as attn_mask"),
        (masks.causal(4), ValueError, "It is not sharded"),
        (tiles(batch=3), ValueError, "a batch of 3"),
        (tiles(heads=2), ValueError, "2 heads"),
        (tiles(kv_indices=lambda m: m.kv_indices * 0), ValueError, "twice"),
        (tiles(kv_indices=lambda m: m.kv_indices + 1), ValueError, "outside 0 to 1"),
        (tiles(kv_num_blocks=lambda m: m.kv_num_blocks + 1), ValueError, "fewer than it counts"),
        (tiles(BLOCK_SIZE=lambda m: (2, 2)), ValueError, "tables of shapes"),
        (
            tiles(full_kv_num_blocks=lambda m: m.kv_num_blocks, full_kv_indices=lambda m: m.kv_indices),
            ValueError,
            "both full and partial",
        ),
    ],
)
def test_a_mask_that_does_not_fit_the_call_is_refused(mask, error, message):
    with pytest.raises(error, match=message):
        ringattn.attention(*random_qkv(8), block_mask=mask)
