"""Every strategy, sharder and causal setting equals the float64 reference to 1e-10."""

import pytest
import torch

from tests.cases import LAYOUTS, STRATEGIES, Case, Side, check

SHARDERS = ("equipartition", "zigzag", "balanced", "scattered")


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("ranks", [1, 2, 3, 4, 8])
def test_every_sharder_and_causal_setting(ranks, strategy):
    check(
        ranks,
        *(
            Case(Side(length, sharder), strategy=strategy, options={"is_causal": causal})
            for sharder in SHARDERS
            for causal, length in ((False, 37), (True, 37), (True, 48))
        ),
    )


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("ranks", [2, 4, 8])
def test_any_head_count_in_any_number_of_groups(ranks, strategy):
    case = Case(Side(19), strategy=strategy, options={"is_causal": True})
    heads = (9, 3), (1, 1), (8, 1), (16, 8)
    check(ranks, *(case.but(heads=h, tuning={"head_chunks": groups}) for h in heads for groups in (1, 4)))


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_fewer_tokens_than_ranks(strategy):
    check(
        4,
        *(
            Case(Side(n), strategy=strategy, options={"is_causal": c})
            for n in (1, 2, 3)
            for c in (False, True)
        ),
    )


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_every_layout_and_dtype(strategy):
    case = Case(Side(24), strategy=strategy, sizes=(16, 16), options={"is_causal": True})
    dtypes = torch.float16, torch.bfloat16, torch.float32, torch.float64
    check(
        4,
        *(
            case.but(layout=layout, dtype=d, batch=1 + (layout != "thd"))
            for layout in LAYOUTS
            for d in dtypes
        ),
    )


def test_replicated_queries_with_sinks_on_a_rank_that_has_no_keys_for_them():
    keys = Side(8, "equipartition", padding=[[0] * 4 + [1] * 4] * 2)
    check(2, Case(Side(3, replicated=(3, 0)), keys, sinks=True, lse=True))
