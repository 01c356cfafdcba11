"""What the cost model chooses, where the reason is plain."""

from unittest.mock import patch

import pytest

import ringattn
from ringattn.kernels import registry
from ringattn.sharders import placements
from ringattn.sharders.balanced import balanced
from ringattn.strategies import choice
from ringattn.strategies.job import Links
from scripts.planning import HEADS, SHORT
from tests.cases import leaves, on_ranks, random_qkv
from tests.kernels.samples import declared
from tests.sharders.test_balanced import TOKENS, packs, plan

either_link = pytest.mark.parametrize("speed", [300e9, 40e9])


def links(speed, ranks=8):
    return Links((ranks,), (speed,))


@either_link
def test_short_packs_and_windows_move_only_their_halo(speed):
    plans = [plan(balanced, boundaries) for boundaries in packs(SHORT)]
    for own in (*plans, plan(placements.equipartition, [0, TOKENS], (4095, 0))):
        assert choice.fastest(own, HEADS, links(speed)).strategy != "ulysses"


@either_link
@pytest.mark.parametrize("ranks", [4, 8, 64])
@pytest.mark.parametrize("shard", [8192, 65536])
def test_a_ring_of_large_shards_holds_two_shards_of_keys_and_one_stream(shard, ranks, speed):
    estimate = choice.estimate(
        "ring", plan(placements.zigzag, [0, shard * ranks], ranks=ranks), HEADS, links(speed, ranks)
    )
    assert estimate.fetched == 2 * shard * HEADS.key_heads * HEADS.head_bytes
    assert not estimate.tuning.overlap


@either_link
def test_auto_passes_over_an_allgather_that_would_hold_too_much(speed):
    problem = plan(placements.zigzag, [0, 1 << 20]), HEADS, links(speed)
    estimates = choice.estimates(*problem)
    assert estimates[1].fetched == 7 * (1 << 17) * HEADS.key_heads * HEADS.head_bytes
    assert choice.fastest(*problem).strategy != "allgather"


@on_ranks(4)
def test_small_steps_take_the_kernel_that_is_cheap_to_call(mesh):
    """A rank's arithmetic takes `light` 7 ms, in one step under Ulysses and in four under ring."""
    kernels = declared("light", tflops=1e-3, call_seconds=0), declared("heavy", tflops=1, call_seconds=4e-3)
    sharder = ringattn.ZigzagSharder(mesh, 256)
    shards = leaves(random_qkv(256, batch=1), sharder)
    with (
        patch.dict(registry._registered, {kernel.name: kernel for kernel in kernels}),
        patch.object(registry, "names", lambda: ["light", "heavy"]),
    ):
        assert "kernel: heavy" in ringattn.explain(*shards, sharder, strategy="ulysses")
        assert "kernel: light" in ringattn.explain(*shards, sharder, strategy="ring")


@pytest.mark.parametrize(("speed", "pays"), [(3000e9, False), (25e9, True)])
def test_eight_bit_transport_is_priced_with_its_rounding(speed, pays):
    own = plan(placements.zigzag, [0, 16384])
    plain, coded = (
        choice.estimate("ulysses", own, HEADS._replace(eight_bit=eight_bit), links(speed)).price
        for eight_bit in (False, True)
    )
    assert (coded.gpu < plain.gpu) == pays
