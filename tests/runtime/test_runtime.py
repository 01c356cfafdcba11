"""What is planned once and reused, who waits for whom, and what a call tells its user."""

import logging
import time
from unittest.mock import patch

import pytest
import torch

import ringattn
from ringattn.api import planning
from ringattn.sharders import batch_plan
from ringattn.sharders.batch_plan import forget_recent_batches
from ringattn.testing import reference
from tests.cases import (
    Case,
    Side,
    assert_shards_equal,
    check_on_rank,
    every_strategy,
    leaves,
    mesh_for,
    on_ranks,
    random_qkv,
    with_gradients,
)


def plans_made(sharder, **options):
    """By one call, which must also be right."""
    whole = leaves(random_qkv(sharder.seq_len))
    shards = leaves(whole, sharder)
    with patch.object(planning, "Call", side_effect=planning.Call) as planned:
        out = ringattn.attention(*shards, sharder, is_causal=True)
    truth = with_gradients(reference(*whole, is_causal=True, **options), whole)
    assert_shards_equal(sharder, with_gradients(out, shards), truth)
    return planned.call_count


@on_ranks(2)
def test_an_equal_sharder_plans_nothing_and_any_other_plans_anew(mesh):
    holes = [torch.arange(46).view(2, 23) % n > 0 for n in (5, 7)]
    variants = [
        (ringattn.ZigzagSharder, {}),
        (ringattn.EquipartitionSharder, {}),
        (ringattn.EquipartitionSharder, {"cu_seqlens": [0, 9, 23]}),
        (ringattn.EquipartitionSharder, {"cu_seqlens": [0, 8, 23]}),
        *((ringattn.EquipartitionSharder, {"padding_mask": padding}) for padding in holes),
    ]
    forget_recent_batches()
    for expected in (1, 0):
        for kind, options in variants:
            assert plans_made(kind(mesh, 23, **options), **options) == expected
    assert plans_made(ringattn.ZigzagSharder(mesh, 23, link_speed=5)) == 1


@on_ranks(2)
def test_a_batch_that_was_planned_ahead_plans_and_compares_nothing(mesh):
    earlier = ringattn.BalancedSharder(mesh, 23, cu_seqlens=[0, 9, 23])
    plans_made(earlier, cu_seqlens=[0, 9, 23])
    for length in (31, 40):
        forget_recent_batches()
        documents = [0, 4, 20, length]
        sharder = ringattn.BalancedSharder(mesh, length, cu_seqlens=documents)
        ringattn.plan_ahead(sharder, like=earlier)
        comparisons = sharder._plan.group.history.comparisons
        with patch("ringattn.api.call.Executor", side_effect=AssertionError):
            assert plans_made(sharder, cu_seqlens=documents) == 0
        assert sharder._plan.group.history.comparisons == comparisons
        earlier = sharder


@on_ranks(2)
def test_planning_ahead_lets_no_disagreement_through(mesh):
    earlier = ringattn.ZigzagSharder(mesh, 23)
    plans_made(earlier)
    with pytest.raises(ValueError, match="disagree on seq_len"):
        ringattn.plan_ahead(ringattn.ZigzagSharder(mesh, 30 + mesh.get_local_rank()), like=earlier)
    with pytest.raises(TypeError, match=r"On rank 1.*like must be"):
        ringattn.plan_ahead(earlier, like=None if mesh.get_local_rank() else earlier)

    ringattn.plan_ahead(sharder := ringattn.ZigzagSharder(mesh, 32), like=earlier)
    shards = leaves(random_qkv(32), sharder)
    with pytest.raises(ValueError, match="disagree on scale"):
        out = ringattn.attention(*shards, sharder, scale=1.0 + mesh.get_local_rank())
        assert out.isnan().all()  # A GPU raises only at the next comparison.
        ringattn.plan_ahead(ringattn.ZigzagSharder(mesh, 33), like=sharder)
    plans_made(ringattn.ZigzagSharder(mesh, 34))


def test_the_cache_is_bounded_and_keeps_what_is_in_use():
    often = ringattn.ZigzagSharder(None, 100)
    plans_made(often)
    for tokens in range(1, 2 * batch_plan.RECENT_BATCHES):
        plans_made(ringattn.ZigzagSharder(None, tokens))
        assert plans_made(often) == 0
    assert len(batch_plan._recent_calls) == batch_plan.RECENT_BATCHES


@every_strategy
@on_ranks(2)
def test_layers_of_any_layouts_share_a_sharder(mesh, strategy):
    """All the forwards come before the backwards, so no run may reuse another's buffer."""
    sharder = ringattn.ZigzagSharder(mesh_for(mesh, strategy), 20)
    arrangements = [
        lambda q, k, v: (q, k, v),
        lambda q, k, v: (q, k, k),
        lambda q, k, v: torch.cat([q, k, v], 1).split([4, 2, 2], 1),
        lambda q, k, v: (q.transpose(1, 2).contiguous().transpose(1, 2), v, k),
    ]
    layers = []
    for seed, arrange in enumerate(arrangements * 2):
        whole = leaves(random_qkv(20, seed=seed))
        shards = leaves(whole, sharder)
        out = ringattn.attention(*arrange(*shards), sharder, is_causal=True, strategy=strategy)
        layers.append((out, shards, reference(*arrange(*whole), is_causal=True), whole))
    for out, shards, truth, whole in reversed(layers):
        assert_shards_equal(sharder, with_gradients(out, shards[:2]), with_gradients(truth, whole[:2]))


@on_ranks(2)
def test_a_users_kernel_is_called_every_time(mesh):
    calls = []

    def kernel(q, k, v, *, is_causal, scale):
        calls.append(q.shape)
        return reference(q, k, v, is_causal=is_causal, scale=scale, return_lse=True)

    case = Case(Side(16), strategy="ring", kernel=kernel)
    check_on_rank(mesh, case)  # It is probed once.
    calls.clear()
    check_on_rank(mesh, case.but(repeated=True))
    on_shards = [shape for shape in calls if shape[0] == case.batch]  # The rest check it on one sample.
    assert len(on_shards) == 2 * 2 * 2  # Two calls, of two passes, of two steps.


@pytest.mark.parametrize("strategy", ["auto", "ring", "allgather"])
@on_ranks(4)
def test_a_rank_does_not_wait_for_a_late_one_that_it_exchanges_nothing_with(mesh, strategy, tmp_path):
    """The last rank starts only once the first has finished, so a barrier would never be passed."""
    sharder, finished = ringattn.EquipartitionSharder(mesh, 4096, link_speed=100), tmp_path / "finished"
    shards = leaves(random_qkv(4096, batch=1, size=32, dtype=torch.float32), sharder)
    options = {"window_size": (7, 0), "strategy": strategy}
    for _ in range(2):  # A first call compares all ranks. In a second, NCCL connects them for the stamps.
        expected = ringattn.attention(*shards, sharder, **options).cpu()
    deadline = time.monotonic() + 30
    while mesh.get_rank() == 3 and not finished.exists() and time.monotonic() < deadline:
        time.sleep(0.02)
    first_did_not_wait = finished.exists()
    out = ringattn.attention(*shards, sharder, **options).cpu()
    if mesh.get_rank() == 0:
        finished.touch()
    assert torch.equal(out, expected)
    assert first_did_not_wait or mesh.get_rank() < 3


@on_ranks(4)
def test_point_to_point_on_a_mesh_in_another_order_than_its_group(mesh):
    shuffled = torch.distributed.DeviceMesh(mesh.device_type, [2, 0, 3, 1])
    case = Case(Side(29), strategy="ring", options={"is_causal": True}, link_speed=10.0, repeated=True)
    check_on_rank(shuffled, case)


def test_the_logger_says_once_what_was_chosen(caplog):
    forget_recent_batches()
    with caplog.at_level(logging.INFO, logger="ringattn"):
        for _ in range(2):
            ringattn.attention(*random_qkv(11), kernel="math")
    (message,) = caplog.messages
    assert "strategy ring" in message and "there is one rank" in message and "kernel math" in message


@on_ranks(2)
def test_the_profiler_sees_each_operation_that_explain_lists(mesh):
    sharder = ringattn.ZigzagSharder(mesh, 16)
    shards = leaves(random_qkv(16), sharder)
    explained = ringattn.explain(*shards, sharder, strategy="ring", schedule=True)
    listed = [
        line.split()[0]
        for line in explained.partition("forward schedule:")[2].splitlines()
        if line[:1] == " "
    ]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        ringattn.attention(*shards, sharder, strategy="ring").sum().backward()
    ranges = sorted(
        (e for e in profiler.events() if "ringattn::" in e.name), key=lambda e: e.time_range.start
    )
    assert {"pack", "exchange", "wait", "unpack", "attend", "merge", "free"} == set(listed)
    assert [event.name.removeprefix("ringattn::").lower() for event in ranges] == [
        name for name in listed if name != "free"
    ]
