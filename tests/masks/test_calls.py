"""A block mask in a call: what it saves, and how it meets the ranks' checks and the rest of torch."""

import gc
import weakref
from collections import Counter
from functools import partial
from unittest.mock import patch

import pytest
import torch
from torch.distributed.tensor import Replicate, Shard
from torch.nn.attention.flex_attention import BlockMask, create_block_mask
from torch.utils.checkpoint import checkpoint

import ringattn
from ringattn import masks
from ringattn.kernels.adapters.flex import Flex
from ringattn.kernels.adapters.math import Math
from ringattn.testing import reference
from tests.api.test_compile import compiled
from tests.api.test_dtensor import cp_by_tp, spread, whole_results
from tests.api.test_errors import assert_raises_before_sending
from tests.api.test_torch_features import count
from tests.cases import (
    DEVICE,
    assert_equal,
    assert_shards_equal,
    every_strategy,
    leaves,
    mesh_for,
    on_ranks,
    random_qkv,
    summed,
    with_gradients,
)
from tests.masks.samples import KINDS, listed, random_mask
from tests.strategies.test_traffic import Counting, traffic


def flex_mask(mask_mod, tokens, size=4):
    return create_block_mask(mask_mod, None, None, tokens, tokens, DEVICE, BLOCK_SIZE=size)


def assert_right(attend, sharder, shown):
    whole = leaves(random_qkv(sharder.seq_len))
    qkv, truth = leaves(whole, sharder), with_gradients(reference(*whole, attn_mask=shown), whole)
    assert_shards_equal(sharder, with_gradients(attend(*qkv), qkv), truth)


@pytest.mark.parametrize("strategy", ["ring", "allgather"])
@on_ranks(8)
def test_a_window_of_a_32nd_sends_under_a_tenth_of_dense_causal(mesh, strategy):
    def sent(sharder, **options):
        return summed(mesh, sum(map(sum, traffic(sharder, strategy=strategy, **options)))).item()

    window = flex_mask(lambda b, h, i, j: (i >= j) & (i - j < 16), 512)
    sparse = sent(ringattn.BalancedSharder(mesh, 512, block_mask=window), block_mask=window)
    assert 0 < sparse < 0.1 * sent(ringattn.ZigzagSharder(mesh, 512), is_causal=True)


@on_ranks(4)
def test_hidden_pairs_are_not_computed(mesh):
    for kind in ("slices", "causal", "tree"):
        (mask, shown), kernel = random_mask(kind, 1, 1, 1, 64, 64), Counting()
        sharder = ringattn.BalancedSharder(mesh, 64, block_mask=mask)
        traffic(sharder, block_mask=mask, kernel=kernel, strategy="ring")
        kernel.pairs = 0  # The first call also probed the kernel.
        traffic(sharder, block_mask=mask, kernel=kernel, strategy="ring")
        assert summed(mesh, kernel.pairs) == shown.sum()


def test_a_scattered_mask_is_cut_into_shallow_calls():
    """FlexAttention's code grows with the number of blocks that one query lies in."""

    def squares(b, h, i, j):
        return ((i // 4 + j // 4) % 2 == 0) & (j % 4 > 0)

    def spy(self, *qkv, blocks, modifiers):
        rows = [row for block in blocks.blocks for row in range(block.q_start, block.q_stop)]
        depths.append(max(Counter(rows).values()))
        return forward(self, *qkv, blocks=blocks, modifiers=modifiers)

    depths, forward, indices = [], Math.forward, torch.arange(72, device=DEVICE)
    attend = partial(ringattn.attention, block_mask=flex_mask(squares, 72), kernel=Math())
    with patch.multiple(Math, forward=spy, _most_blocks_a_query=Flex._most_blocks_a_query):
        assert_right(attend, ringattn.ZigzagSharder(None, 72), squares(0, 0, indices[:, None], indices))
    assert depths == [4, 4, 1]


def test_only_partial_blocks_pay_for_the_mask_mod():
    mask = create_block_mask(lambda b, h, i, j: i >= j, None, None, 16, 16, "cpu", BLOCK_SIZE=4)
    qkv = [tensor.cpu() for tensor in random_qkv(16)]
    report = ringattn.explain(*qkv, block_mask=mask)
    assert "kernel: torch_flash" in report
    assert "kernel for partial blocks: math" in report
    with patch.object(Math, "forward", autospec=True, side_effect=Math.forward) as forward:
        assert_equal(ringattn.attention(*qkv, block_mask=mask), reference(*qkv, is_causal=True))
    (call,) = forward.call_args_list
    assert sum(block.pairs for block in call.kwargs["blocks"].blocks) == 4 * 4 * 4  # The diagonal tiles.


@on_ranks(2)
def test_a_users_attention_runs_under_a_mask(mesh):
    def with_lse(q, k, v, *, is_causal, scale):
        return reference(q, k, v, is_causal=is_causal, scale=scale, return_lse=True)

    mask, shown = masks.causal(24, [(3, 15)]), torch.ones(24, 24, device=DEVICE).tril().bool()
    shown[3:15, 3:15] = True
    sharder = ringattn.ZigzagSharder(mesh, 24)
    assert_right(
        partial(ringattn.ContextParallelAttention(with_lse, block_mask=mask), sharder=sharder), sharder, shown
    )
    without_lse = ringattn.ContextParallelAttention(
        lambda q, k, v, *, is_causal, scale: reference(q, k, v, is_causal=is_causal, scale=scale),
        block_mask=mask,
    )
    with pytest.raises(ValueError, match="this block mask takes several calls"):
        without_lse(*leaves(random_qkv(24, heads=(4, 4)), sharder), sharder)


@on_ranks(2)
def test_ranks_compare_their_masks(mesh):
    rank = mesh.get_rank()
    heads_swapped = (
        torch.eye(2, device=DEVICE).bool().roll(rank, 0).repeat(2, 1)[None, :, None].expand(1, 4, 2, 2)
    )
    for mask, error, message in [
        (masks.causal(8, [(0, 2 + rank)]), ValueError, "disagree on block_mask"),
        (masks.causal(8) if rank else None, ValueError, "disagree on block_mask"),
        (
            BlockMask.from_kv_blocks(*listed(heads_swapped), BLOCK_SIZE=4),
            ValueError,
            "disagree on block_mask",
        ),
        (masks.causal(8 - rank), ValueError, "On rank 1: block_mask has 7 queries"),
        ("causal" if rank else masks.causal(8), TypeError, "On rank 1: block_mask must be"),
    ]:
        sharder = ringattn.ZigzagSharder(mesh, 8)
        qkv = leaves(random_qkv(8), sharder)
        assert_raises_before_sending(error, message, ringattn.attention, *qkv, sharder, block_mask=mask)

    ringattn.attention(*qkv, sharder)
    with pytest.raises(ValueError, match=r"(?s)parted ways.*block_mask"):
        ringattn.attention(*qkv, sharder, block_mask=masks.causal(8, [(0, 2 + rank)]), strategy="ulysses")
        ringattn.attention(*qkv, ringattn.ZigzagSharder(mesh, 8))  # A GPU raises only here.
    ringattn.attention(*qkv, ringattn.ZigzagSharder(mesh, 8))


@every_strategy
@on_ranks(4)
def test_one_graph_serves_every_mask(mesh, strategy):
    def block(q, k, v, sharder, mask):
        attend = partial(ringattn.attention, sharder=sharder, block_mask=mask, strategy=strategy)
        return checkpoint(attend, q * 1, k, v, use_reentrant=False)

    fast, counter = compiled(block)
    for seed in range(3):
        for kind in ("slices", "causal", "tree"):
            mask, shown = random_mask(kind, seed, 2, 4, 24, 24, DEVICE)
            sharder = ringattn.BalancedSharder(mesh_for(mesh, strategy), 24, block_mask=mask)
            assert_right(partial(fast, sharder=sharder, mask=mask), sharder, shown)
    assert counter.frame_count == 2  # A tree is of another class.


@on_ranks(2)
def test_backward_outlives_the_mask(mesh):
    fast, _ = compiled(ringattn.attention, fullgraph=False)
    sharder = ringattn.ZigzagSharder(mesh, 24)

    def attend(function, kind, *qkv):
        out = function(*qkv, sharder, block_mask=random_mask(kind, 2, 2, 4, 24, 24, DEVICE)[0])
        gc.collect()
        return out

    for function in (ringattn.attention, fast):
        for kind in ("tree", "BlockMask"):
            assert_right(
                partial(attend, function, kind), sharder, random_mask(kind, 2, 2, 4, 24, 24, DEVICE)[1]
            )


def test_backward_sees_the_mask_mods_tensors_as_they_were_and_no_cache_keeps_them():
    def attend(*qkv):
        groups = torch.arange(16, device=DEVICE) // 6
        out = ringattn.attention(*qkv, block_mask=flex_mask(lambda b, h, i, j: groups[i] == groups[j], 16))
        alive.append(weakref.ref(groups))
        groups = groups * 0
        return out

    alive, groups = [], torch.arange(16, device=DEVICE) // 6
    assert_right(attend, ringattn.ZigzagSharder(None, 16), groups[:, None] == groups)
    gc.collect()
    assert alive[0]() is None


@pytest.mark.parametrize("device", [DEVICE, "meta"])
def test_flops_are_of_the_visible_pairs(device):
    mask, shown = random_mask("tree", 1, 2, 4, 24, 24)
    flops, _ = count(
        partial(ringattn.attention, block_mask=mask), leaves(t.to(device) for t in random_qkv(24))
    )
    assert flops == [int(shown.sum()) * 2 * 8 * products for products in (2, 5)]


@on_ranks(4)
def test_a_mask_is_for_all_heads_when_they_are_sharded(mesh):
    plane, whole = cp_by_tp(mesh.device_type), leaves(random_qkv(16))
    sharder = ringattn.ZigzagSharder(plane["cp"], 16)
    for kind, seed in [*((kind, 0) for kind in KINDS), *(("BlockMask", seed) for seed in range(1, 9))]:
        mask, shown = random_mask(kind, seed, 2, 4, 16, 16, DEVICE)
        inputs = spread(whole, plane, [Replicate(), Shard(1)])
        out = ringattn.attention(*(sharder.shard(t, 2) for t in inputs), sharder, block_mask=mask)
        truth = with_gradients(reference(*whole, attn_mask=shown), whole)
        assert_equal(whole_results(sharder.unshard(out, 2), inputs), truth)
