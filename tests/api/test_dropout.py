"""Dropout is unbiased, reproducible, and independent wherever it is drawn."""

import pytest
import torch

import ringattn
from ringattn.testing import reference
from tests.cases import (
    DEVICE,
    assert_equal,
    assert_shards_equal,
    every_strategy,
    leaves,
    mesh_for,
    on_ranks,
    random_qkv,
    with_gradients,
)

pytestmark = every_strategy

TOKENS, P = 64, 0.3


def draw(sharder, strategy, p=P):
    """With equal scores and one-hot values, the output is what dropout multiplies each pair by."""
    zeros = torch.zeros(2, 4, sharder.local_len, 8, dtype=torch.float64, device=DEVICE)
    values = sharder.shard(torch.eye(TOKENS, dtype=torch.float64, device=DEVICE).expand(2, 2, -1, -1), 2)
    out = ringattn.attention(zeros, zeros[:, :2], values, sharder, dropout_p=p, strategy=strategy)
    return TOKENS * sharder.unshard(out, 2)


def assert_share(events, chance):
    """Within five standard deviations."""
    assert abs(events.double().mean() - chance) < 5 * (chance * (1 - chance) / events.numel()) ** 0.5


@on_ranks(4)
def test_unbiased_and_independent_though_all_ranks_have_one_seed(mesh, strategy):
    sharder = ringattn.EquipartitionSharder(mesh_for(mesh, strategy), TOKENS)
    torch.manual_seed(0)
    factor, following = draw(sharder, strategy), draw(sharder, strategy)
    kept = factor > 0
    assert_equal(factor, kept.double() / (1 - P))
    assert_share(kept, 1 - P)
    both = (1 - P) ** 2
    assert_share(kept & (following > 0), both)
    # The other batch row, the next head, the next token, and the same place in the next rank's block.
    for dim, distance in ((0, 1), (1, 1), (1, 2), (2, 1), (3, 1), (2, TOKENS // 4), (3, TOKENS // 4)):
        pairs = kept.unflatten(dim, (-1, 2, distance))
        assert_share(pairs.all(dim + 1), both)
    assert_share((kept & kept.mT)[:, :, : TOKENS // 2, TOKENS // 2 :], both)


@on_ranks(4)
def test_one_seed_gives_the_mask_of_one_device(mesh, strategy):
    masks = []
    for own_mesh, seed in ((mesh_for(mesh, strategy), 1), (None, 1), (None, 2)):
        torch.manual_seed(seed)
        masks.append(draw(ringattn.ZigzagSharder(own_mesh, TOKENS), strategy) > 0)
    assert masks[0].equal(masks[1])
    assert not masks[0].equal(masks[2])


@pytest.mark.parametrize("p", [P, 1.0])
@on_ranks(4)
def test_backward_has_the_forward_mask_though_the_ranks_seeds_differ(mesh, strategy, p):
    sharder, whole = ringattn.ZigzagSharder(mesh_for(mesh, strategy), TOKENS), leaves(random_qkv(TOKENS))
    torch.manual_seed(mesh.get_rank())
    truth = with_gradients(reference(*whole, dropout_factor=draw(sharder, strategy, p)), whole)
    torch.manual_seed(mesh.get_rank())
    qkv = leaves(whole, sharder)
    out = ringattn.attention(*qkv, sharder, dropout_p=p, strategy=strategy)
    torch.manual_seed(100)
    assert_shards_equal(sharder, with_gradients(out, qkv), truth)
