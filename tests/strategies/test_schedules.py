"""The strategies alone, to 64 ranks: all ranks' schedules fit together, and the checker sees when not."""

from unittest.mock import patch

import pytest
import torch

from ringattn.plan.ranges import length
from ringattn.plan.sequence import Document, Sequence, Visibility
from ringattn.plan.steps import BlockPlan
from ringattn.runtime.schedule import Attend, Buffer, Exchange, Free, Wait
from ringattn.sharders import placements
from ringattn.strategies import reshard
from ringattn.strategies.job import Heads, Job, Links, Tuning
from ringattn.strategies.passes import schedules
from tests.cases import STRATEGIES
from tests.plan.test_plan import draw_pattern, draw_side, draws
from tests.strategies.schedule_checker import Deadlock, Hazard, UnmatchedTransfer, check

SLOW, FAST = 25e9, 300e9


def draw_jobs(random, strategy):
    ranks = random.choice([2, 3, 4, 4, 5, 6, 8, 8, 12, random.choice([13, 24, 64, 64])])
    rows = random.choice([n for n in range(1, ranks + 1) if ranks % n == 0])
    shape = (rows, ranks // rows) if strategy == "hybrid" else (ranks,)
    batch, documents = random.randint(1, 2), random.choice([1, 1, 2, 7])
    queries, q_placement, _ = side = draw_side(random, ranks, batch, documents)
    keys, k_placement, _ = draw_side(random, ranks, batch, documents) if random.random() < 0.3 else side
    window = tuple(random.choice([-1, -1, 0, random.randint(0, 40)]) for _ in "lr")
    pattern, _ = draw_pattern(random, batch, queries, keys)
    plan = BlockPlan(
        Visibility(queries, keys, window, random.random() < 0.5, pattern), q_placement, k_placement
    )
    key_heads = random.randint(1, 8)
    heads = Heads(
        batch // plan.mask.samples,
        key_heads * random.randint(1, 4),
        key_heads,
        8,
        4,
        torch.bfloat16,
        random.random() < 0.3,
    )
    tuning = Tuning(random.choice([1, 1, 2, 3]), random.choice([1, 2, 8]), random.random() < 0.5)
    saves, sinks, lse, masked, learned, one_row = (random.random() < 0.5 for _ in range(6))
    job = Job(plan, heads, Links(shape, tuple(random.choice([SLOW, FAST]) for _ in shape)), 0, tuning, saves)
    job = job._replace(has_sinks=sinks, returns_lse=lse or not saves, has_lse_gradient=lse)
    mask_heads = 0, random.choice([1, heads.heads])
    for rank, pieces in enumerate(plan.queries):
        if masked:
            rows = 1 if one_row else length(piece.span for piece in pieces) // plan.mask.samples
            mask = Buffer("mask", batch, mask_heads, mask_heads, rows, keys.length, torch.bfloat16)
            job = job._replace(mask=mask, one_mask_row=one_row, learns_mask=learned)
        yield job._replace(rank=rank)


@draws(120)
def test_all_ranks_schedules_fit_together(random):
    strategy = random.choice(STRATEGIES)
    jobs = list(draw_jobs(random, strategy))
    # Half of the placements count as fragmented, so that their tokens travel to zigzag shards first.
    with patch.object(reshard, "is_fragmented", return_value=jobs[0].plan.size > 1 and random.random() < 0.5):
        forwards, backwards = zip(*(schedules(strategy, job) for job in jobs), strict=True)
    check(forwards, jobs[0].links.shape)
    check(backwards, jobs[0].links.shape)
    for forward, backward in zip(forwards, backwards, strict=True):
        assert set(forward.inputs) <= {"q", "k", "v", "mask"}
        assert set(backward.inputs) <= {*forward.outputs, "dout", "dlse"}


def causal(strategy="ring", ranks=4, speed=SLOW, backward=False, **tuning):
    sequence = Sequence.plain(16 * ranks)
    placement = placements.zigzag(sequence, ranks)
    plan, heads = (
        BlockPlan(Visibility(sequence, sequence, (-1, 0)), placement, placement),
        Heads(1, 8, 4, 8, 8, torch.half),
    )
    jobs = [Job(plan, heads, Links((ranks,), (speed,)), rank, Tuning(**tuning)) for rank in range(ranks)]
    return [[*schedules(strategy, job)][backward] for job in jobs]


def places(schedule, kind):
    return [i for i, op in enumerate(schedule.operations) if isinstance(op, kind)]


@pytest.mark.parametrize("strategy", STRATEGIES[:3])
def test_dense_schedules_of_64_ranks(strategy):
    check(causal(strategy, 64, backward=True), (64,))


@pytest.mark.parametrize("speed", [SLOW, FAST])
def test_the_checker_catches_a_receive_from_the_wrong_rank(speed):
    ranks = causal(speed=speed)
    exchange = ranks[1].operations[places(ranks[1], Exchange)[0]]
    (transfer,) = exchange.transfers
    exchange.transfers = (transfer._replace(receive_counts=transfer.receive_counts[::-1]),)
    with pytest.raises(UnmatchedTransfer, match="to rank 1"):
        check(ranks, (4,))


def test_the_checker_catches_a_rank_that_takes_another_transport():
    ranks = causal(speed=SLOW)
    ranks[2] = causal(speed=FAST)[2]
    with pytest.raises(UnmatchedTransfer):
        check(ranks, (4,))


def test_the_checker_catches_a_deadlock():
    """Every send has its receive, but one rank takes two steps in the other order."""
    ranks = causal(ranks=3)
    operations = ranks[0].operations
    first, second = places(ranks[0], Exchange)[:2]
    packs = [operations[first - 1], operations[second - 1]]
    operations[: second + 1] = [*packs, operations[second], *operations[first : second - 1]]
    with pytest.raises(Deadlock, match="rank 0 is stuck"):
        check(ranks, (3,))


@pytest.mark.parametrize("wait", [0, -1], ids=["for a transfer", "for a side stream"])
def test_the_checker_catches_a_missing_wait(wait):
    ranks = causal(overlap=True)
    del ranks[3].operations[places(ranks[3], Wait)[wait]]
    with pytest.raises(Hazard, match=r"is not ready|is still being read"):
        check(ranks, (4,))


@pytest.mark.parametrize(
    ("after", "name", "why"), [(Attend, "q", "has been freed"), (Exchange, "kv1", "is still being read")]
)
def test_the_checker_catches_an_early_free(after, name, why):
    ranks = causal()
    ranks[0].operations.insert(places(ranks[0], after)[0] + 1, Free((name,)))
    with pytest.raises(Hazard, match=why):
        check(ranks, (4,))


def test_the_checker_catches_a_buffer_that_is_never_freed():
    ranks = causal()
    del ranks[0].operations[places(ranks[0], Free)[0]]
    with pytest.raises(Hazard, match="ends with"):
        check(ranks, (4,))


def test_sparse_steps_are_point_to_point_on_slow_links_and_among_many_ranks():
    def transports(*arguments):
        return {op.point_to_point for op in causal(*arguments)[0].operations if isinstance(op, Exchange)}

    assert transports("ring", 4, 100e9) == transports("ring", 32, FAST) == {True}
    assert transports("ring", 4, FAST) == transports("allgather", 4, SLOW) == {False}


def test_ulysses_lays_the_valid_tokens_of_a_padded_batch_end_to_end():
    """Or a varlen kernel would need a copy of each tensor."""
    samples = (Document(0, 16, 0, 9),), (Document(0, 16, 4, 16),), (Document(0, 16, 2, 7),)
    sequence = Sequence(16, samples)
    placement = placements.zigzag(sequence, 2)
    plan = BlockPlan(Visibility(sequence, sequence, (-1, 0)), placement, placement)
    forward = next(schedules("ulysses", Job(plan, Heads(1, 2, 2, 8, 8, torch.half), Links((2,), (FAST,)), 0)))
    (step,) = (op.step for op in forward.operations if isinstance(op, Attend))
    assert [block[:4] for block in step.blocks] == [(0, 9, 0, 9), (9, 21, 9, 21), (21, 26, 21, 26)]


def test_a_return_and_a_fetch_share_a_batch():
    exchanges = [op for op in causal(ranks=8, backward=True)[0].operations if isinstance(op, Exchange)]
    assert [len(op.transfers) for op in exchanges] == [1, 1, 2, 2, 2, 2, 2, 1, 1]
