"""`TokenBudgetSampler` keeps its budget, loses no sample, and resumes."""

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from ringattn import TokenBudgetSampler
from scripts.pool.documents import draw


def steps_of(sampler, ranks):
    batches = list(sampler)
    assert len(batches) == len(sampler) and all(batches)
    return [batches[i : i + ranks] for i in range(0, len(batches), ranks)]


@settings(deadline=None, suppress_health_check=[HealthCheck.too_slow])
@given(st.lists(st.integers(1, 300), min_size=5, max_size=60), st.integers(1, 5), st.integers(0, 9))
def test_every_sample_once_within_the_budget(lengths, ranks, epoch):
    budget = 300 * (2 * ranks - 1)
    sampler = TokenBudgetSampler(lengths, budget, ranks)
    count = len(sampler)
    sampler.set_epoch(epoch)
    steps = steps_of(sampler, ranks)
    assert len(sampler) == count
    assert sorted(i for step in steps for batch in step for i in batch) == list(range(len(lengths)))
    assert all(sum(lengths[i] for batch in step for i in batch) <= budget for step in steps)
    for rank in range(ranks):
        own = TokenBudgetSampler(lengths, budget, ranks, rank)
        own.set_epoch(epoch, step=1)
        assert list(own) == [step[rank] for step in steps[1:]]


def test_steps_are_nearly_full_little_is_padded_and_epochs_differ():
    lengths = np.concatenate([draw("wlbllm", 128 * 1024, seed) for seed in range(100)])
    sampler, budget = TokenBudgetSampler(lengths, 160 * 1024, 8), 160 * 1024
    first = steps_of(sampler, 8)
    assert lengths.sum() > 0.93 * budget * len(first)
    assert sum(len(batch) * lengths[batch].max() for step in first for batch in step) < 1.5 * lengths.sum()
    sampler.set_epoch(1)
    assert not any(step in first for step in steps_of(sampler, 8))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([5, 6], 100, 3), "There are 2 samples"),
        (([5, 0], 100, 1), "at least 1"),
        (([5, 1.5], 100, 1), "whole number"),
        (([500, 6, 7, 8], 100, 2), "would have 5.. tokens; the budget is 100"),
        (([60, 60, 60, 60], 100, 2), "would have 120 tokens"),
        (([5, 6], 100, 2, 2), "rank is 2"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        TokenBudgetSampler(*arguments)
