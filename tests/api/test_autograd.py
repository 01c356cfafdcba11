"""Attention among torch's modes: strides, grad modes, autocast, determinism and checkpointing."""

from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import ringattn
from ringattn.testing import reference
from tests.cases import (
    DEVICE,
    ON_GPU,
    TOLERANCE,
    Case,
    Side,
    actual,
    assert_equal,
    assert_shards_equal,
    every_strategy,
    leaves,
    mesh_for,
    on_ranks,
    random_qkv,
    recorded_traffic,
    summed,
    with_gradients,
)

pytestmark = every_strategy


def causal(mesh, strategy, tokens=19, seed=0):
    """A new sharder, attention on it, this rank's inputs, and the true output and gradients."""
    sharder = ringattn.ZigzagSharder(mesh_for(mesh, strategy), tokens)
    whole = leaves(random_qkv(tokens, seed=seed))
    attend = partial(ringattn.attention, sharder=sharder, is_causal=True, strategy=strategy)
    return sharder, attend, leaves(whole, sharder), with_gradients(reference(*whole, is_causal=True), whole)


RESTRIDED = [
    lambda t: t.permute(3, 2, 1, 0).contiguous().permute(3, 2, 1, 0),
    lambda t: t.permute(2, 0, 1, 3).contiguous().permute(1, 2, 0, 3),
    lambda t: t.repeat_interleave(2, 3)[..., ::2],
    lambda t: t.repeat_interleave(3, 2)[:, :, 1::3],
    lambda t: torch.cat([t[..., :1], t], 3)[..., 1:],
    lambda t: torch.cat([t, t, t], 1)[:, t.shape[1] : 2 * t.shape[1]],
    lambda t: torch.cat([t.new_zeros(1), t.flatten()])[1:].view(t.shape),
    lambda t: t[:1].expand(t.shape),
]


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
@on_ranks(4)
def test_any_strides_of_inputs_and_gradient(mesh, strategy, dtype):
    sharder = ringattn.ZigzagSharder(mesh_for(mesh, strategy), 24)
    *whole, grad = (
        t[:1].repeat(2, 1, 1, 1)
        for t in random_qkv(24, dtype=dtype) + random_qkv(24, dtype=dtype, seed=1)[:1]
    )
    exact = leaves(t.double() for t in whole)
    out = reference(*exact, is_causal=True)
    truth = [out, *torch.autograd.grad(out, exact, grad.double())]
    for first in range(len(RESTRIDED)):  # Each tensor, and each rank, has other strides.
        *qkv, own_grad = (
            RESTRIDED[(first + i + mesh.get_rank()) % len(RESTRIDED)](sharder.shard(t, 2))
            for i, t in enumerate((*whole, grad))
        )
        qkv = leaves(qkv)
        out = ringattn.attention(*qkv, sharder, is_causal=True, strategy=strategy)
        results = out, *torch.autograd.grad(out, qkv, own_grad)
        assert_shards_equal(sharder, [r.double() for r in results], truth, 2 * TOLERANCE[dtype])
        assert_equal(own_grad, sharder.shard(grad, 2), 0)


@on_ranks(4)
def test_one_tensor_as_query_key_and_value(mesh, strategy):
    sharder, attend, (x, _, _), _ = causal(mesh, strategy)
    (whole,) = leaves(random_qkv(19)[:1])
    truth = with_gradients(reference(whole, whole, whole, is_causal=True), [whole])
    assert_shards_equal(sharder, with_gradients(attend(x, x, x), [x]), truth)


@pytest.mark.parametrize("mode", ["no_grad", "inference_mode"])
@on_ranks(4)
def test_a_sharder_made_and_used_without_grad_can_then_train(mesh, strategy, mode):
    options = {"cu_seqlens": [0, 4, 19], "padding_mask": torch.arange(38).view(2, 19) % 5 > 0}
    whole = leaves(random_qkv(19))
    truth = with_gradients(reference(*whole, is_causal=True, **options), whole)

    def attend():
        shards = (sharder.shard(t, 2) for t in whole)
        return sharder.unshard(ringattn.attention(*shards, sharder, is_causal=True, strategy=strategy), 2)

    with getattr(torch, mode)():
        sharder = ringattn.ZigzagSharder(mesh_for(mesh, strategy), 19, **options)
        out = attend()
    assert not out.requires_grad
    assert_equal(out, truth[0])
    assert_equal([summed(mesh, grad) for grad in with_gradients(attend(), whole)[1:]], truth[1:])


@on_ranks(4)
def test_gradients_of_only_some_inputs(mesh, strategy):
    sharder = ringattn.ZigzagSharder(mesh_for(mesh, strategy), 19)
    q, k, v = random_qkv(19)
    given = {"query": q, "key": k, "value": v, "attn_mask": q[0, :, None, :, 0], "sinks": q[0, :, 0, 0]}
    for wanted in (*([name] for name in given), ["query", "sinks"], ["key", "value"]):
        inputs = {name: t.detach().requires_grad_(name in wanted) for name, t in given.items()}
        learned = [inputs[name] for name in wanted]
        local = inputs | {name: sharder.shard(inputs[name], 2) for name in ("query", "key", "value")}
        _, *grads = with_gradients(ringattn.attention(**local, sharder=sharder, strategy=strategy), learned)
        assert_equal([summed(mesh, grad) for grad in grads], with_gradients(reference(**inputs), learned)[1:])


@on_ranks(4)
def test_ranks_may_differ_in_which_output_their_loss_uses(mesh, strategy):
    sharder, attend, qkv, _ = causal(mesh, strategy)
    uses_lse = sharder.unshard(torch.full_like(sharder.indices, mesh.get_rank() % 2), 0).bool()
    whole = leaves(random_qkv(19))
    out, lse = reference(*whole, is_causal=True, return_lse=True)
    truth = torch.autograd.grad(out[:, :, ~uses_lse].sum() + lse[:, :, uses_lse].sum(), whole)
    loss = attend(*qkv, return_lse=True)[mesh.get_rank() % 2].sum()
    assert_shards_equal(sharder, torch.autograd.grad(loss, qkv), truth)


@on_ranks(4)
def test_retain_graph(mesh, strategy):
    sharder, attend, qkv, truth = causal(mesh, strategy)
    loss = attend(*qkv).sin().sum()
    for retain in (True, True, False):
        assert_shards_equal(sharder, torch.autograd.grad(loss, qkv, retain_graph=retain), truth[1:])


@on_ranks(4)
def test_several_forwards_before_their_backwards(mesh, strategy):
    sharder, attend, *first = causal(mesh, strategy)
    problems = [
        (sharder, attend, *first),
        (sharder, attend, *causal(mesh, strategy, seed=1)[2:]),
        causal(mesh, strategy, tokens=3),
    ]
    outs = [attend(*qkv) for _, attend, qkv, _ in problems]
    for i in (1, 2, 0):
        sharder, _, qkv, truth = problems[i]
        assert_shards_equal(sharder, with_gradients(outs[i], qkv), truth)


@on_ranks(4)
def test_double_backward_is_refused(mesh, strategy):
    sharder, attend, qkv, truth = causal(mesh, strategy)
    for out in (attend(*qkv), sharder.unshard(qkv[0], 2)):
        with pytest.raises(RuntimeError, match="no double backward"):
            torch.autograd.grad(out.sin().sum(), qkv[0], create_graph=True)
    assert_shards_equal(sharder, with_gradients(attend(*qkv), qkv), truth)


@pytest.mark.parametrize("tokens", [19, 2])
@on_ranks(4)
def test_changing_the_output_in_place_is_right_or_refused_on_every_rank(mesh, strategy, tokens):
    sharder, attend, qkv, truth = causal(mesh, strategy, tokens)
    out = attend(*qkv).mul_(2) / 2
    if strategy in ("ring", "allgather"):  # Backward needs the output, as in scaled_dot_product_attention.
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            with_gradients(out, qkv)
    else:
        assert_shards_equal(sharder, with_gradients(out, qkv), truth)
    assert_shards_equal(sharder, with_gradients(attend(*qkv), qkv), truth)


@on_ranks(4)
def test_autocast(mesh, strategy):
    sharder, attend, doubles, truth = causal(mesh, strategy)
    mixed = leaves(
        t.to(dtype) for t, dtype in zip(doubles, (torch.float32,) * 2 + (torch.bfloat16,), strict=True)
    )
    cast = leaves(t.bfloat16() for t in mixed)
    for options in ({}, {"softcap": 20.0}):
        plain = attend(*cast, **options)
        with torch.autocast(DEVICE, torch.bfloat16):
            out = attend(*mixed, **options)
            grads = torch.autograd.grad(out.sum(), mixed)
        assert_equal(out, plain, 0)
        expected = [
            grad.to(t.dtype) for grad, t in zip(torch.autograd.grad(plain.sum(), cast), mixed, strict=True)
        ]
        assert_equal(grads, expected, TOLERANCE[torch.bfloat16] if ON_GPU else 0)  # A GPU sums in any order.
    with torch.autocast(DEVICE, torch.bfloat16):
        assert_shards_equal(sharder, with_gradients(attend(*doubles), doubles), truth)


@on_ranks(4)
def test_deterministic_mode_repeats_bit_for_bit(mesh, strategy):
    tokens, dtype = (2048, torch.bfloat16) if ON_GPU else (64, torch.float32)
    dense = Case(Side(tokens), strategy=strategy, sizes=(64, 64), dtype=dtype, options={"is_causal": True})
    packed = dense.but(queries=Side(tokens, "balanced", [0, 5, tokens // 3, tokens]), sinks=True, lse=True)
    learned = dense.but(mask=("learned", (False, True, False, True)), options={"dropout_p": 0.1})
    torch.use_deterministic_algorithms(True)  # It also fills uninitialised memory with NaN.
    try:
        for case in (dense, packed, learned):
            assert_equal(actual(mesh, case), actual(mesh, case), 0)
    finally:
        torch.use_deterministic_algorithms(False)


def saving(*operators):
    return partial(create_selective_checkpoint_contexts, list(operators))


CHECKPOINTS = {
    "reentrant": {"use_reentrant": True},
    "non-reentrant": {"use_reentrant": False},
    "saving products": {"use_reentrant": False, "context_fn": saving(torch.ops.aten.mul.Tensor)},
    "saving attention": {"use_reentrant": False, "context_fn": saving(torch.ops.ringattn.attention.default)},
}


@pytest.mark.parametrize("kind", CHECKPOINTS)
@on_ranks(4)
def test_checkpointing(mesh, strategy, kind):
    def run(wrap, tokens, options):
        _, attend, qkv, _ = causal(mesh, strategy, tokens)  # Each run holds a sharder's first call.

        def layers(q, k, v):
            return attend(attend(q * 2, k, v, **options).cos() * q, k * 3, v, **options).sin()

        torch.manual_seed(0)
        with recorded_traffic() as forward:
            out = wrap(layers, *qkv)
        with recorded_traffic() as backward:
            out.sum().backward()
        return [out, *(t.grad for t in qkv)], forward, backward

    for tokens, options in (
        (19, {}),
        (2, {}),
        (19, {"dropout_p": 0.3, "mask_mod": lambda b, h, i, j: (i + j) % 3 > 0}),
    ):
        truth, forward, backward = run(lambda f, *qkv: f(*qkv), tokens, options)
        results, _, with_recomputation = run(partial(checkpoint, **CHECKPOINTS[kind]), tokens, options)
        assert_equal(results, truth)
        assert forward
        assert with_recomputation == ([] if kind == "saving attention" else forward) + backward
