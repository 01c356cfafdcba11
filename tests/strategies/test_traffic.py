"""Bytes sent and kernel calls made, counted as the ranks run."""

from collections import Counter

import pytest
import torch

import ringattn
from tests.cases import (
    Case,
    Side,
    check_on_rank,
    every_strategy,
    leaves,
    mesh_for,
    on_ranks,
    random_qkv,
    recorded_traffic,
    summed,
    tuned,
)

TOKENS, HEADS, SIZE = 128, (32, 8), 8
HEAD_BYTES = SIZE * 4  # Of one token, in float32.
KEY_BYTES = 2 * HEADS[1] * HEAD_BYTES  # A token's keys and values.


class Counting(ringattn.Kernel):
    """Takes rectangles and causal squares, as cuDNN does. Only its calls matter, so it computes nothing."""

    supports = ringattn.Support(grouped_heads=True)

    def __init__(self):
        self.calls, self.pairs = Counter(), 0

    def forward(self, q, k, v, *, is_causal, scale):
        self.calls["forward"] += 1
        self.pairs += q.shape[2] * (q.shape[2] + 1) // 2 if is_causal else q.shape[2] * k.shape[2]
        return torch.zeros_like(q), q.new_zeros(q.shape[:3])

    def backward(self, grad_out, q, k, v, out, lse, *, is_causal, scale):
        self.calls["backward"] += 1
        return torch.zeros_like(q), torch.zeros_like(k), torch.zeros_like(v)


def traffic(sharder, kv_sharder=None, **options):
    """This rank's bytes in each exchange: of forward, and of backward."""
    q, _, _ = random_qkv(sharder.seq_len, batch=1, heads=HEADS, size=SIZE, dtype=torch.float32)
    keys = kv_sharder or sharder
    _, k, v = random_qkv(keys.seq_len, batch=1, heads=HEADS, size=SIZE, dtype=torch.float32)
    with recorded_traffic() as forward:
        out = ringattn.attention(
            *leaves([q], sharder), *leaves([k, v], keys), sharder, kv_sharder=keys, **options
        )
    with recorded_traffic() as backward:
        out.sum().backward()
    return forward, backward


@pytest.mark.parametrize(("strategy", "ranks_per_step"), [("ring", 1), ("ring", 2), ("allgather", None)])
@on_ranks(2, 4, 8)
def test_dense_zigzag_makes_few_calls_and_sends_only_keys_that_are_seen(mesh, strategy, ranks_per_step):
    ranks, kernel = mesh.size(), Counting()
    sharder = ringattn.ZigzagSharder(mesh, TOKENS)
    with tuned(**{"ranks_per_step": ranks_per_step} if ranks_per_step else {}):
        traffic(sharder, is_causal=True, strategy=strategy, kernel=kernel)  # It also probes the kernel.
        kernel.calls, kernel.pairs = Counter(), 0
        forward, backward = traffic(sharder, is_causal=True, strategy=strategy, kernel=kernel)
    if ranks_per_step == 1:
        assert kernel.calls == {"forward": ranks, "backward": ranks}
    else:  # The local block, and one a step; but two in the step that has both earlier and later ranks.
        assert kernel.calls["forward"] == kernel.calls["backward"] <= 2 + len(forward)
    assert len(forward) == (ranks - 2) // (ranks_per_step or ranks) + 1
    assert kernel.pairs * ranks == TOKENS * (TOKENS + 1) // 2

    # A rank needs all of each later rank's keys, and the first half of each earlier rank's.
    shard = TOKENS // ranks * KEY_BYTES
    total = ranks * (ranks - 1) * shard * 3 // 4
    assert (summed(mesh, sum(forward)), summed(mesh, sum(backward))) == (total, 2 * total)


@on_ranks(8)
def test_ulysses_sends_each_head_once_each_way(mesh):
    forward, backward = traffic(ringattn.ZigzagSharder(mesh, TOKENS), is_causal=True, strategy="ulysses")
    away = TOKENS // 8 * 7 // 8
    assert sum(forward) == sum(backward) == away * (2 * HEADS[0] * HEAD_BYTES + KEY_BYTES)


@pytest.mark.parametrize("strategy", ["ring", "allgather"])
@on_ranks(4)
def test_what_the_mask_hides_is_neither_sent_nor_computed(mesh, strategy):
    rank, kernel = mesh.get_rank(), Counting()
    halo = traffic(ringattn.EquipartitionSharder(mesh, TOKENS), window_size=(2, 0), strategy=strategy)
    assert halo == ([2 * KEY_BYTES * (rank < 3)], [2 * KEY_BYTES * (rank > 0)])  # It is fetched only once.

    packed = ringattn.BalancedSharder(mesh, TOKENS, cu_seqlens=range(0, TOKENS + 1, 16))
    assert traffic(packed, strategy=strategy, kernel=kernel) == ([], [])
    assert kernel.pairs == 2 * 16 * 16

    padded = ringattn.EquipartitionSharder(mesh, TOKENS, padding_mask=torch.arange(TOKENS)[None] < 35)
    assert sum(traffic(padded, strategy=strategy)[0]) == [32, 3, 0, 0][rank] * KEY_BYTES


def whole(mesh, tokens):
    return ringattn.EquipartitionSharder(mesh, tokens, replicated=(tokens, 0))


@every_strategy
@on_ranks(4)
def test_replicated_keys_need_no_traffic(mesh, strategy):
    own = mesh_for(mesh, strategy)
    assert traffic(ringattn.ZigzagSharder(own, TOKENS), whole(own, 5), strategy=strategy) == ([], [])
    check_on_rank(mesh, Case(Side(19), Side(5, replicated=(5, 0)), strategy, sinks=True))


@every_strategy
@on_ranks(4)
def test_replicated_queries_send_only_outputs_and_lses(mesh, strategy):
    own = mesh_for(mesh, strategy)
    forward, backward = traffic(whole(own, 2), ringattn.ZigzagSharder(own, TOKENS), strategy=strategy)
    assert sum(forward) == 3 * 2 * HEADS[0] * (HEAD_BYTES + 4)
    assert sum(backward) == 3 * 2 * HEADS[0] * HEAD_BYTES
    decoding = {"is_causal": True, "align": "bottom_right"}
    check_on_rank(mesh, Case(Side(2, replicated=(2, 0)), Side(19), strategy, options=decoding, lse=True))


@pytest.mark.parametrize("strategy", ["ring", "allgather"])
@on_ranks(4)
def test_replicated_tokens_beside_sharded_ones_send_no_keys(mesh, strategy):
    sharder = ringattn.EquipartitionSharder(mesh, TOKENS + 5, replicated=(3, 2))
    forward, _ = traffic(sharder, strategy=strategy)
    assert sum(forward) == 3 * (TOKENS // 4 * KEY_BYTES + 5 * HEADS[0] * (HEAD_BYTES + 4))
    check_on_rank(mesh, Case(Side(19, replicated=(3, 2)), strategy=strategy, options={"is_causal": True}))
