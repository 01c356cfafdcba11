"""Blocks cut into windowed sequences, as the flash attention family takes them."""

import random
from itertools import accumulate

import pytest
import torch

import ringattn
from ringattn.testing import run_on_ranks
from tests.cases import STRATEGIES, Case, Side, check_on_rank
from tests.kernels.stand_ins import Flash, stand_in

PACK = [0, 1, 1, 9, 30, 32, 41]
CAUSAL = {"is_causal": True}
CASES = {
    "dense": [Case(Side(41)), Case(Side(41), options=CAUSAL), Case(Side(3), options=CAUSAL)],
    "documents": [
        Case(Side(41, sharder, PACK), options=options)
        for sharder in ("balanced", "per_document", "scattered")
        for options in ({}, CAUSAL)
    ],
    "rows that differ": [
        Case(Side(41, "balanced", [PACK, [0, 20, 41]]), options=CAUSAL, layout="bshd"),
        Case(Side(9, padding=[[0, 0, 1, 1, 1, 1, 1, 1, 1], [1, 1, 1, 1, 1, 0, 0, 0, 0]]), options=CAUSAL),
    ],
    "windows": [
        Case(Side(41, sharder, pack), options={"window_size": window})
        for window in ((5, 0), (3, 7), (4, -1), (-1, 2), (0, 0))
        for sharder, pack in (("equipartition", None), ("zigzag", PACK))
    ],
    "cross-attention": [
        Case(
            Side(sum(q), cu_seqlens=[0, *accumulate(q)]),
            Side(sum(k), "scattered", [0, *accumulate(k)]),
            options=o,
        )
        for q, k in (((20, 3, 2), (4, 17, 0)), ((1, 1), (9, 6)))
        for o in ({}, CAUSAL, CAUSAL | {"align": "bottom_right"}, {"window_size": (2, -1)})
    ],
    "options": [
        Case(
            Side(41, "balanced", PACK), options=CAUSAL | {"softcap": 1.5, "scale": -0.7}, sinks=True, lse=True
        ),
        Case(Side(20, replicated=(3, 2)), options={"window_size": (6, 1)}, heads=(6, 3)),
    ],
}


def check_lowered(mesh, *cases):
    kernel = stand_in("flash_attn_2")
    check_on_rank(mesh, *(case.but(kernel=kernel) for case in cases))


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("kind", CASES)
def test_on_four_ranks(kind, strategy):
    run_on_ranks(check_lowered, 4, *(case.but(strategy=strategy) for case in CASES[kind]))


def random_case(seed):
    rng = random.Random(seed)
    documents = rng.randint(1, 4)

    def side():
        edges = [0, *accumulate([rng.randint(1, 14), *(rng.randint(0, 14) for _ in range(documents - 1))])]
        return Side(edges[-1], rng.choice(["zigzag", "balanced", "scattered", "equipartition"]), edges)

    options = {
        "window_size": tuple(rng.choice([-1, 0, 1, 3, 8]) for _ in range(2)),
        "align": rng.choice(["top_left", "bottom_right"]),
    }
    return Case(side(), side() if seed % 2 else None, rng.choice(STRATEGIES[:3]), options=options, seed=seed)


def test_random_masks_on_two_ranks():
    run_on_ranks(check_lowered, 2, *map(random_case, range(40)))


def test_a_pack_is_one_call():
    sharder = ringattn.EquipartitionSharder(None, 41, cu_seqlens=PACK)
    q, kernel, before = torch.ones(2, 2, 41, 8), stand_in("flash_attn_2"), Flash.calls
    ringattn.attention(q, q, q, sharder, is_causal=True, window_size=(4, 0), kernel=kernel)
    assert Flash.calls == before + 1
