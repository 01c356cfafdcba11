"""Masks and `ringattn plan` cost in step with their input, counted in function calls and token ranges."""

import cProfile
from itertools import combinations
from unittest.mock import patch

import pytest
import torch

import ringattn
from ringattn import masks
from ringattn.cli import main
from ringattn.plan.blocks import first_overlap, tight
from ringattn.plan.steps import BlockPlan
from tests.plan.test_plan import draws


def calls_of(function, *arguments):
    profile = cProfile.Profile()
    profile.runcall(function, *arguments)
    return sum(entry.callcount for entry in profile.getstats())


@pytest.mark.parametrize("shape", ["tall", "wide"])
def test_long_slices_over_as_many_documents_cost_in_step(shape):
    def plan(count):
        tokens = 4 * count
        thin = [(start, start + 3) for start in range(0, tokens, 4)]
        sides = [(0, tokens, *span) if shape == "tall" else (*span, 0, tokens) for span in thin]
        mask = masks.from_slices(tokens, [(*side, "full") for side in sides])
        sharder = ringattn.BalancedSharder(None, tokens, cu_seqlens=range(0, tokens + 1, 4), block_mask=mask)
        x = torch.zeros(1, 1, tokens, 8)
        ringattn.explain(x, x, x, sharder, block_mask=mask)

    plan(2)
    assert calls_of(plan, 2000) < 15 * calls_of(plan, 200)


@draws(50)
def test_the_sweep_finds_an_overlap_if_there_is_one(random):
    blocks = []
    for _ in range(40):
        queries, keys, band = (sorted(random.sample(range(low, 14), 2)) for low in (0, 0, -13))
        if block := tight(*queries, *keys, band[0], random.choice(band)):
            overlaps = any(block.intersect(other) for other in blocks)
            found = first_overlap(trial := random.sample([*blocks, block], len(blocks) + 1))
            assert bool(found) == overlaps
            assert not found or trial[found[0]].intersect(trial[found[1]])
            blocks += [] if overlaps else [block]
    assert not any(a.intersect(b) for a, b in combinations(blocks, 2))


@pytest.mark.parametrize("documents", [1000, 10000])
def test_plan_leaves_out_a_sharder_that_would_cut_too_finely(documents, capsys):
    with patch("ringattn.cli.plan.BlockPlan", wraps=BlockPlan) as planned:
        assert main(["plan", *["2048"] * documents, "--ranks", "512", "--causal"]) == 0
    assert sum(len(ranges) for call in planned.call_args_list for ranges in call.args[1]) < 10000
    lines = capsys.readouterr().out.splitlines()
    assert {"equipartition", "zigzag", "balanced"} < set(lines)
    assert "zigzag_per_document" not in lines and "Name it in --sharders" in lines[1]
