"""Small inputs with known answers, each standing for a kind of fault, under every strategy.

In a ramp q = k = 0 and v[j] = j, so an output is the mean index of the keys that its row sees.
A ramp has zero dq and dk, so each case is repeated on random inputs against the reference.
"""

import math

import pytest
import torch

import ringattn
from ringattn.testing import reference, run_on_ranks
from tests.cases import (
    DEVICE,
    ON_GPU,
    STRATEGIES,
    Case,
    Side,
    actual,
    assert_equal,
    assert_shards_equal,
    check,
    check_on_rank,
    every_strategy,
    expected,
    leaves,
    make_sharder,
    mesh_for,
    on_ranks,
    random_qkv,
    ripple,
)

CAUSAL = {"is_causal": True}
PADDED = Side(8, padding=[[1] * 5 + [0] * 3])
CROSS = Side(4, cu_seqlens=[0, 2, 4]), Side(12, cu_seqlens=[0, 6, 12])

# Ranks, queries, keys, options, and the output on a ramp.
RAMPS = {
    "window": ((2, 4), Side(8), None, CAUSAL | {"window_size": (2, 0)}, [0, 0.5, 1, 2, 3, 4, 5, 6]),
    "documents": ((2,), Side(8, cu_seqlens=[0, 3, 8]), None, CAUSAL, [0, 0.5, 1, 3, 3.5, 4, 4.5, 5]),
    "causal tail padding": ((2,), PADDED, None, CAUSAL, [0, 0.5, 1, 1.5, 2, 0, 0, 0]),
    "tail padding": ((2,), PADDED, None, {}, [2, 2, 2, 2, 2, 0, 0, 0]),
    "packed cross-attention": ((2,), *CROSS, CAUSAL, [0, 0.5, 6, 6.5]),
    "bottom-right cross-attention": ((2,), *CROSS, CAUSAL | {"align": "bottom_right"}, [2, 2.5, 8, 8.5]),
    "odd length": ((2, 3), Side(7), None, {}, [3] * 7),
    "one token": ((2,), Side(1), None, CAUSAL, [0]),
    "two tokens": ((2,), Side(2), None, CAUSAL, [0, 0.5]),
    "three tokens": ((2,), Side(3), None, CAUSAL, [0, 0.5, 1]),
    "empty blocks": ((4,), Side(8), None, {"attn_mask": [False] * 6 + [True] * 2}, [6.5] * 8),
    "sink": ((2,), Side(4), None, {"sinks": [0.0, 0.0]}, [1.2] * 4),
}


def run(function, ranks, strategy, *args):
    for size in (4,) if strategy == "hybrid" else ranks:
        run_on_ranks(function, size, strategy, *args)


def along(values, dim, shape, dtype=torch.float64):
    column = torch.tensor(values, dtype=dtype, device=DEVICE)
    return column.view([-1 if d == dim else 1 for d in range(4)]).expand(shape)


def attend_evenly(mesh, case, value):
    """The whole output for q = k = 0. Its gradients must be finite."""
    mesh = mesh_for(mesh, case.strategy)
    sharder = make_sharder(mesh, case.queries)
    keys = make_sharder(mesh, case.keys) if case.keys else sharder
    q = leaves([value.new_zeros(1, case.heads[0], sharder.seq_len, 8)], sharder)
    kv = leaves([torch.zeros_like(value), value], keys)
    out = ringattn.attention(*q, *kv, sharder, kv_sharder=keys, strategy=case.strategy, **case.options)
    assert all(grad.isfinite().all() for grad in torch.autograd.grad(out.sum(), q + kv))
    return sharder.unshard(out, 2)


def _ramp(mesh, strategy, name):
    _, queries, keys, options, answer = RAMPS[name]
    options = {k: torch.tensor(v, device=DEVICE) if isinstance(v, list) else v for k, v in options.items()}
    case = Case(queries, keys, strategy, batch=1, heads=(2, 2), options=options)
    side = keys or queries
    ramp = [j if not side.padding or side.padding[0][j] else 1e6 for j in range(side.length)]
    out = attend_evenly(mesh, case, along(ramp, 2, (1, 2, side.length, 8)))
    assert_equal(out, along(answer, 2, out.shape))
    check_on_rank(mesh, case)


@every_strategy
@pytest.mark.parametrize("name", RAMPS)
def test_ramp(name, strategy):
    run(_ramp, RAMPS[name][0], strategy, name)


def _heads(mesh, strategy, heads, answer):
    case = Case(Side(8), strategy=strategy, heads=heads)
    out = attend_evenly(mesh, case, along(range(heads[1]), 1, (1, heads[1], 8, 8)))
    assert_equal(out, along(answer, 1, out.shape))
    check_on_rank(mesh, case)


@every_strategy
@pytest.mark.parametrize("ranks, heads, answer", [(4, (4, 2), [0, 0, 1, 1]), (2, (6, 3), [0, 0, 1, 1, 2, 2])])
def test_each_query_head_meets_its_own_key_head(ranks, heads, answer, strategy):
    run(_heads, [ranks], strategy, heads, answer)


def _replicated(mesh, strategy):
    for replicated, values in (((1, 0), [10, 0, 0, 0, 0]), ((0, 1), [0, 0, 0, 0, 10])):
        case = Case(Side(5, replicated=replicated), strategy=strategy)
        out = attend_evenly(mesh, case, along(values, 2, (1, 2, 5, 8)))
        assert_equal(out, torch.full_like(out, 2))
        check_on_rank(mesh, case)


@every_strategy
def test_a_replicated_token_counts_once(strategy):
    run(_replicated, [2], strategy)


def _natural_logarithm(mesh, strategy):
    dtype, tolerance = (torch.float16, 2e-3) if ON_GPU else (torch.float32, 1e-6)
    sharder = ringattn.EquipartitionSharder(mesh_for(mesh, strategy), 4)
    qkv = torch.zeros(3, 1, 1, 4, 64, dtype=dtype, device=DEVICE)
    # Even a kernel in eight bits holds these inputs exactly, and their weights of 1 and 4.
    qkv[:, 0, 0, :, 0] = torch.tensor([[1, 1, 1, 1], [0, 0, 1, 1], [0, 0, 1, 1]])
    options = {"scale": math.log(4), "strategy": strategy, "return_lse": True}
    kernels = [fit.name for fit in ringattn.list_kernels(dtype=dtype, head_size=64) if fit.fits]
    kernels = [name for name in kernels if ringattn.kernels.registry.built_in(name).supports.lse]
    assert len(kernels) > 1
    for kernel in kernels:
        out, lse = ringattn.attention(*sharder.shard(qkv, 3), sharder, kernel=kernel, **options)
        assert_equal(out[..., 0], torch.full_like(out[..., 0], 0.8), tolerance)
        assert_equal(lse, torch.full_like(lse, math.log(10)), tolerance)


@every_strategy
def test_every_kernel_gives_the_natural_logarithm(strategy):
    run(_natural_logarithm, [2], strategy)


@every_strategy
def test_backward_uses_no_stale_keys(strategy):
    check(4 if strategy == "hybrid" else 3, Case(Side(12, "equipartition"), strategy=strategy))


@on_ranks(2)
def test_positions_restart_at_each_document(mesh):
    sharder = ringattn.ZigzagSharder(mesh, 8, cu_seqlens=[0, 3, 8])
    assert sharder.position_ids.tolist() == [[[0, 1, 3, 4]], [[2, 0, 1, 2]]][mesh.get_rank()]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("ranks", [None, 2, 4])
def test_a_batch_of_short_padded_rows(ranks, dtype):
    right = [[1] * n + [0] * (8 - n) for n in (8, 7, 5, 3, 1, 0)]
    holes = torch.randint(2, (6, 8), generator=torch.Generator().manual_seed(0)).tolist()
    base = Case(Side(8), batch=6, heads=(4, 4), sizes=(16, 16), dtype=dtype)
    cases = [
        base.but(queries=Side(8, padding=right), options=CAUSAL),
        base.but(queries=Side(8, padding=holes)),
        base,
        base.but(keys=Side(24), options=CAUSAL),
        base.but(keys=Side(24), options=CAUSAL | {"align": "bottom_right"}),
    ]
    if ranks is None:
        check_on_rank(None, *cases)
    else:
        check(ranks, *(case.but(strategy=strategy) for case in cases for strategy in STRATEGIES))


@every_strategy
@on_ranks(4)
def test_nan_at_padding_in_a_bias_or_a_gradient_reaches_no_real_token(mesh, strategy):
    real = torch.tensor([[0, 1, 1, 0, 1, 1, 1, 0], [0] * 8], dtype=torch.bool, device=DEVICE)
    sharder = ringattn.ZigzagSharder(mesh_for(mesh, strategy), 8, padding_mask=real)
    whole = leaves(random_qkv(8))
    out = reference(*whole, padding_mask=real)
    truth = [out, *torch.autograd.grad(out.sum(), whole)]
    nan = torch.where(real, 0.0, torch.nan).double()[:, None, :, None]
    qkv = leaves(whole, sharder)
    out = ringattn.attention(*qkv, sharder, attn_mask=sharder.shard(nan + nan.mT, 2), strategy=strategy)
    grads = torch.autograd.grad(out, qkv, sharder.shard(nan + 1, 2).expand(out.shape))
    assert_shards_equal(sharder, [out, *grads], truth)


@every_strategy
@on_ranks(4)
def test_nan_in_the_gradient_of_an_empty_rows_lse_reaches_nothing(mesh, strategy):
    """A z-loss over the other rows gives it 0 * -inf. Token 3 is padding, and row 5 is hidden by the mask."""
    real = torch.tensor([[0, 1, 1, 0, 1, 1, 1, 0], [1] * 8], dtype=torch.bool, device=DEVICE)
    sharder = ringattn.ZigzagSharder(mesh_for(mesh, strategy), 8, padding_mask=real)
    mask = (torch.arange(8, device=DEVICE) != 5).view(1, 1, 8, 1).repeat(1, 1, 1, 8)
    whole = leaves(random_qkv(8))
    sinks = whole[0].new_zeros(whole[0].shape[1])
    sinks[0] = -torch.inf
    sinks.requires_grad_()

    _, lse = reference(*whole, padding_mask=real, attn_mask=mask, sinks=sinks, return_lse=True)
    counted = real[:, None] & lse.isfinite()
    *truth, sinks_truth = torch.autograd.grad(lse, [*whole[:2], sinks], counted.double())

    qkv = leaves(whole, sharder)
    options = {"attn_mask": sharder.shard(mask, 2), "sinks": sinks, "strategy": strategy}
    _, lse = ringattn.attention(*qkv, sharder, return_lse=True, **options)
    grad_lse = sharder.shard(torch.where(counted, 1.0, torch.nan).double(), 2)
    *grads, sinks_grad = torch.autograd.grad(lse, [*qkv[:2], sinks], grad_lse)
    assert_shards_equal(sharder, grads, truth)
    torch.distributed.all_reduce(sinks_grad)
    torch.testing.assert_close(sinks_grad, sinks_truth)


@every_strategy
@on_ranks(4)
def test_scores_far_beyond_the_range_of_exp(mesh, strategy):
    case = Case(Side(19), strategy=strategy, options=CAUSAL | {"scale": 300.0})
    assert_equal(actual(mesh, case), expected(case), 300 * 1e-10)  # Gradients grow with the scale.


@every_strategy
def test_a_bias_that_is_the_same_for_every_key_has_no_gradient(strategy):
    case = Case(
        Side(37), Side(3), strategy, dtype=torch.bfloat16, mask=("learned", (False, True, True, False))
    )
    for results in run_on_ranks(actual, 4, case):
        assert not results["attn_mask.grad"].any()
    check(4, case.but(queries=Side(400), mask=("learned", (False,) * 4), sinks=True, dtype=torch.float16))
    check(4, case.but(heads=(24, 3), sizes=(32, 32), mask=("learned", (False, False, True, False))))
    exact = case.but(dtype=torch.float64)
    check(4, exact, exact.but(sinks=True), exact.but(lse=True), exact.but(options={"score_mod": ripple}))
