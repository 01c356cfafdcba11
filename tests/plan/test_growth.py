"""Planning grows in step with its input, counted in function calls and memory, and has limits."""

import cProfile
import tracemalloc
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import numpy as np
import pytest
import torch

import ringattn
from ringattn.cli import main
from ringattn.plan import traffic
from ringattn.plan.sequence import Visibility
from ringattn.plan.steps import BlockPlan
from ringattn.runtime.schedule import Attend
from scripts.planning import SHARDERS, Size, fake_mesh, first_call, pack_of, plan_call
from tests.cases import Case, Side, check_on_rank, make_sharder, mesh_for, on_ranks
from tests.plan.test_plan import draw_side, draws

SIZES = {"samples": Size(4, 8, 8, 2048), "documents": Size(4, 1, 10, 8192), "ranks": Size(13, 1, 2, 8192)}


def _growth(name, kind, strategy):
    """The function calls and the peak bytes, at a size and at ten times that."""
    costs = []
    for size in (SIZES[name], SIZES[name]._replace(**{name: 10 * getattr(SIZES[name], name)})):
        with fake_mesh(size.ranks) as mesh:
            run, profile = partial(first_call, mesh, kind, strategy, size), cProfile.Profile()
            profile.runcall(run)
            tracemalloc.start()
            run()
            costs.append((sum(e.callcount for e in profile.getstats()), tracemalloc.get_traced_memory()[1]))
            tracemalloc.stop()
    return np.array(costs)


@pytest.mark.parametrize("strategy", ["auto", "ring", "allgather"])
@pytest.mark.parametrize("kind", SHARDERS)
@pytest.mark.parametrize("name", SIZES)
def test_ten_times_the_input_costs_at_most_twenty_times_as_much(name, kind, strategy):
    small, large = _growth(name, kind, strategy)
    assert (large <= 20 * small).all(), large / small


@pytest.mark.parametrize(("strategy", "shape"), [("auto", (8,)), ("ulysses", (8,)), ("auto", (2, 4))])
def test_zigzag_per_document_of_many_samples_has_one_block_a_document(strategy, shape):
    boundaries = [pack_of(16, 8192, seed) for seed in range(128)]
    with fake_mesh(*shape) as mesh:
        sharder = ringattn.ZigzagSharder(mesh, 8192, per_document=True, cu_seqlens=boundaries)
        _, (forward, _) = plan_call(sharder, strategy)
    assert {len(op.step.blocks) for op in forward.operations if isinstance(op, Attend)} == {128 * 16}


@pytest.mark.parametrize(
    ("strategy", "ring_ranks"), [("ring", None), ("allgather", None), ("hybrid", 2), ("hybrid", 4)]
)
@on_ranks(4)
def test_a_fragmented_placement_is_exact(mesh, strategy, ring_ranks):
    side = Side(191, "per_document", [[0, 9 + 7 * i, 100 + 7 * i, 191] for i in range(12)])
    case = Case(side, None, "auto", ring_ranks, batch=12, heads=(6, 2), options={"is_causal": True})
    joint = case.but(queries=replace(side, replicated=(2, 3)), heads=(3, 1), sinks=True, lse=True)
    check_on_rank(mesh, joint, case.but(mask=("learned", (True,) * 4), tuning={"head_chunks": 2}))
    cross = case.but(keys=Side(40, "scattered", [0, 5, 30, 40]))
    check_on_rank(mesh, *(own.but(strategy=strategy) for own in (case, joint, cross)))
    sharder = make_sharder(mesh_for(mesh, strategy, ring_ranks), side)
    x = torch.zeros(12, 4, sharder.local_len, 8, device=mesh.device_type)
    assert "too many ranges" in ringattn.explain(x, x, x, sharder)
    assert "travel to zigzag shards" in ringattn.explain(x, x, x, sharder, strategy=strategy)


@draws(60)
def test_traffic_without_the_whole_table_agrees_with_it(random):
    shape = random.randint(3, 20), random.randint(1, 2), random.choice([1, 2, 7])
    (queries, q_placement, _), (keys, k_placement, _) = (draw_side(random, *shape) for _ in "qk")
    window = tuple(random.choice([-1, 0, random.randint(0, 40)]) for _ in "lr")
    plan = BlockPlan(Visibility(queries, keys, window), q_placement, k_placement)
    with patch.object(traffic, "_READERS", 2):
        found, distances = plan.transfers, plan.distances
    readers, owners = plan.traffic.nonzero()
    assert found.fetched.tolist() == plan.traffic.sum(1).tolist()
    assert found.served.tolist() == plan.traffic.sum(0).tolist()
    assert distances == sorted({*((readers - owners) % plan.size).tolist()})
    assert plan.total_pairs == sum(plan.pairs)


def test_inputs_past_the_limits_are_refused():
    many = (1 << 20) + 1
    for what, build in (
        ("ranks", lambda: ringattn.BalancedSharder.ranges(65536, 8)),
        ("tokens", lambda: ringattn.ZigzagSharder(None, 1 << 63)),
        ("documents", lambda: ringattn.ZigzagSharder(None, many, cu_seqlens=range(many + 1))),
        ("documents", lambda: ringattn.ZigzagSharder(None, 1024, cu_seqlens=[[*range(1025)]] * 1025)),
        ("ranges", lambda: ringattn.Sharder.from_ranges(None, [[(0, 0)] * 4 * many])),
    ):
        with pytest.raises(ValueError, match=f"{what}.*at most"):
            build()


@pytest.mark.parametrize(
    "arguments",
    [
        ["8", "--ranks", "65536"],
        [str(10**30), "--ranks", "2"],
        [*["40000"] * 200, "--ranks", "16384", "--sharders", "zigzag_per_document"],
    ],
    ids=["ranks", "tokens", "ranges"],
)
def test_the_command_line_refuses_without_a_traceback(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["plan", *arguments])
    assert "ringattn takes at most" in capsys.readouterr().err
