"""Offloading, FLOP counting, fake tensors, export and transforms are right, or refused on every rank."""

import gc
import weakref
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.autograd import forward_ad
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import ringattn
from ringattn._torch import private as torch_private
from ringattn.testing import reference
from tests.cases import (
    DEVICE,
    ON_GPU,
    assert_equal,
    assert_shards_equal,
    checkerboard,
    every_strategy,
    leaves,
    mesh_for,
    on_ranks,
    random_qkv,
    recorded_traffic,
    summed,
    with_gradients,
)

TOKENS = 16
WINDOW = {"window_size": (2, 2)}  # A ring then saves the halo that it received.
HOOKS = [partial(save_on_cpu, pin_memory=ON_GPU), partial(saved_tensors_hooks, torch.clone, torch.clone)]


@pytest.mark.parametrize(
    "strategy, checkpointed", [("ring", False), ("ulysses", False), ("ulysses", True)], ids=str
)
@on_ranks(2)
def test_offloading_under_compile_outlives_the_sharder(mesh, strategy, checkpointed):
    def attend(q, k, v, sharder):
        return ringattn.attention(q.cos(), k, v, sharder, strategy=strategy, **WINDOW).sin()

    def layer(*arguments):
        out = checkpoint(attend, *arguments, use_reentrant=False) if checkpointed else attend(*arguments)
        return arguments[3].unshard(out, 2)

    torch.compiler.reset()
    fast, whole = torch.compile(layer, backend="aot_eager", fullgraph=True), leaves(random_qkv(TOKENS))
    new_sharder = partial(ringattn.EquipartitionSharder, mesh, TOKENS)
    out, *grads = with_gradients(attend(*whole, None), whole)
    for hooks, first_is_eager in zip(HOOKS * 2, (False, False, True, True), strict=True):
        sharder = new_sharder()
        shards, sharding = leaves(whole, sharder), weakref.ref(sharder._plan)
        if first_is_eager:
            attend(*shards, sharder)
        with hooks():
            result = fast(*shards, sharder)
            del sharder
            result, *results = with_gradients(result, shards)
        assert_equal(result, out)
        assert_shards_equal(new_sharder(), results, grads)
    gc.collect()
    assert sharding() is None


def count(function, inputs):
    """The FLOPs of forward and of backward, and the results."""
    with FlopCounterMode(display=False) as counter:
        out = function(*inputs)
        forward = counter.get_total_flops()
        results = with_gradients(out, inputs)
    return [forward, counter.get_total_flops() - forward], results


def test_flops_on_one_device_are_those_of_torchs_attention():
    qkv = leaves(random_qkv(TOKENS, heads=(4, 4)))
    with sdpa_kernel(SDPBackend.MATH):
        (forward, backward), _ = count(torch.nn.functional.scaled_dot_product_attention, qkv)
    # A fused backward computes the scores again.
    assert count(ringattn.attention, qkv)[0] == [forward, backward + forward // 2]


@every_strategy
@on_ranks(4)
def test_flops_are_of_this_ranks_visible_pairs(mesh, strategy):
    def kernel(q, k, v, *, is_causal, scale):
        return reference(q, k, v, is_causal=is_causal, scale=scale, return_lse=True)

    own_mesh, packing = mesh_for(mesh, strategy), {"cu_seqlens": [0, 5, TOKENS]}
    sharder, whole = ringattn.EquipartitionSharder(own_mesh, TOKENS, **packing), leaves(random_qkv(TOKENS))
    attend = partial(ringattn.attention, sharder=sharder, is_causal=True, strategy=strategy)
    per_pair = [2 * 4 * 2 * 8 * products for products in (2, 5)]  # Batch, heads, multiply and add, size.
    expected = [int((sharder.position_ids + 1).sum()) * flops for flops in per_pair]
    truth = with_gradients(reference(*whole, is_causal=True, **packing), whole)
    for options in ({}, {"kernel": kernel}):
        flops, results = count(partial(attend, **options), leaves(whole, sharder))
        assert flops == expected
        assert_shards_equal(sharder, results, truth)
    assert count(attend, leaves([tensor.to("meta") for tensor in whole], sharder))[0] == expected

    sharder = ringattn.ZigzagSharder(own_mesh, TOKENS, replicated=(3, 0))
    flops, _ = count(partial(attend, sharder=sharder), leaves(whole, sharder))
    assert summed(mesh, flops).tolist() == [TOKENS * (TOKENS + 1) // 2 * flops for flops in per_pair]


@pytest.mark.parametrize("kind", ["meta", "fake", "fake sharder"])
@on_ranks(2)
def test_tensors_without_data_give_shapes_and_send_nothing(mesh, kind):
    def shapes(sharder, device):
        q, k, v, sinks = inputs = [
            torch.zeros(shape, dtype=torch.float64, device=device, requires_grad=True)
            for shape in ((2, 15, 4, 8), (2, 15, 2, 8), (2, 15, 2, 6), (4,))
        ]
        out, lse = ringattn.attention(
            *(sharder.shard(tensor, 1) for tensor in (q, k, v)),
            sharder,
            **{"sinks": sinks, "mask_mod": checkerboard, "dropout_p": 0.1, "layout": "bshd"},
            return_lse=True,
        )
        whole = sharder.unshard(out, 1, sum_grad=True)
        results = [out, lse, whole, *torch.autograd.grad(whole.sum() + lse.sum(), inputs)]
        return [(tensor.shape, tensor.dtype) for tensor in results], results

    sharder = ringattn.ZigzagSharder(mesh, 15)
    if mesh.get_rank() == 0:  # Alone, so a collective of any kind would hang.
        with nullcontext() if kind == "meta" else FakeTensorMode():
            own = ringattn.ZigzagSharder(mesh, 15) if kind == "fake sharder" else sharder
            found, results = shapes(own, "meta" if kind == "meta" else DEVICE)
        assert all(tensor.is_meta if kind == "meta" else type(tensor) is FakeTensor for tensor in results)
    expected, _ = shapes(sharder, DEVICE)
    assert mesh.get_rank() or found == expected


class Layer(torch.nn.Module):
    def __init__(self, method):
        super().__init__()
        self.sharder, self.method = ringattn.ZigzagSharder(None, TOKENS, cu_seqlens=[0, 5, TOKENS]), method

    def forward(self, x):
        x = self.sharder.shard(x, 2)
        return (
            self.sharder.unshard(x, 2)
            if self.method == "unshard"
            else ringattn.attention(x, x, x, self.sharder)
        )


@pytest.mark.parametrize("method", ["attention", "unshard"])
@on_ranks(2)
def test_an_exported_program_runs_only_with_its_own_sharder(mesh, method, tmp_path):
    """Each process loads the other's program. Both have built the same sharders, in the same order."""
    x, layer, rank = random_qkv(TOKENS)[0].cpu(), Layer(method), mesh.get_rank()
    program = torch.export.export(layer, (x,))
    assert_equal(program.module()(x), layer(x))
    if method == "attention":
        with pytest.raises(RuntimeError, match="has no backward"):
            program.module()(*leaves([x]))
    torch.export.save(program, tmp_path / f"{rank}.pt2")
    assert summed(mesh, 1).item() == 2  # Both have saved.
    loaded = torch.export.load(tmp_path / f"{1 - rank}.pt2").module()
    with pytest.raises(RuntimeError, match="does not exist in this process"):
        loaded(x)


def dual(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.cos()))).tangent


def batched_gradients(function, x):
    out = function(*(inputs := leaves([x])))
    return torch.autograd.grad(out, inputs, torch.stack([out, out.cos()]).detach(), is_grads_batched=True)[0]


def vmapped_gradients(function, x):
    out = function(*(inputs := leaves([x])))
    return torch.vmap(lambda grad: torch.autograd.grad(out, inputs, grad)[0])(out.detach()[None])


TRANSFORMS = [
    lambda function, x: torch.func.grad(lambda x: function(x).sin().sum())(x),
    lambda function, x: torch.vmap(function)(torch.stack([x, x.cos()])),
    lambda function, x: torch.func.jvp(function, (x,), (x.cos(),))[1],
    dual,
]


@on_ranks(2)
def test_transforms_of_shard_are_right(mesh):
    sharder, x = ringattn.ZigzagSharder(mesh, TOKENS), random_qkv(TOKENS)[0]
    for transform in (*TRANSFORMS, batched_gradients, vmapped_gradients):
        truth = transform(lambda x: x.index_select(2, sharder.indices), x)
        assert_equal(transform(partial(sharder.shard, dim=2), x), truth)


@pytest.mark.parametrize("method", ["attention", "unshard"])
@on_ranks(2)
def test_transforms_of_what_communicates_are_refused_on_every_rank(mesh, method):
    def function(x):
        return ringattn.attention(x, x, x, sharder) if method == "attention" else sharder.unshard(x, 2)

    sharder = ringattn.ZigzagSharder(mesh, TOKENS)
    x = sharder.shard(random_qkv(TOKENS)[0], 2)
    for transform in TRANSFORMS:
        with recorded_traffic() as sent:
            with pytest.raises(TypeError, match=f"{method} does not support"):
                transform(function, x)
            with pytest.raises(TypeError, match=f"On rank 1: .*{method} does not support"):
                transform(function, x) if mesh.get_rank() else function(x)
        assert not sent
    for transform in (batched_gradients, vmapped_gradients):
        with pytest.raises(RuntimeError, match=f"{method} does not support .* one backward for each"):
            transform(function, x)


@pytest.mark.parametrize("method", ["attention", "unshard"])
def test_transforms_are_refused_under_compile_too(method):
    layer, x = Layer(method), random_qkv(TOKENS)[0]
    for transform in TRANSFORMS:
        torch.compiler.reset()
        with pytest.raises(TypeError, match=f"{method} does not support"):
            torch.compile(transform, backend="aot_eager")(layer, x)


def test_transforms_are_noticed_and_can_be_left():
    def observe(x):
        with torch_private.outside_transforms():
            seen.append((torch.ones(1) + 1).numpy().tolist())  # A wrapped tensor has no memory to show.
        seen.append(torch_private.active_transform([x]))
        return x.sum()

    seen = []
    torch.func.grad(observe)(torch.ones(1))
    assert seen[0] == [2] and "torch.func" in seen[1]
    with forward_ad.dual_level():
        assert torch_private.may_transform()
        assert torch_private.active_transform([torch.ones(1), None]) is None
    assert not torch_private.may_transform()


def test_fake_tensors_are_noticed():
    with FakeTensorMode():
        assert torch_private.is_faking() and torch_private.is_fake(torch.ones(1))
    assert not (torch_private.is_faking() or torch_private.is_fake(torch.ones(1)))


def test_a_flop_formula_reaches_a_counter_that_is_already_open():
    double = torch.library.custom_op(
        "ringattn_tests::double", lambda x: x * 2, mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    with FlopCounterMode(display=False) as counter:
        torch_private.add_flop_formulas({torch.ops.ringattn_tests.double: lambda x, **_: x.numel()})
        double(torch.ones(3))
    assert counter.get_total_flops() == 3


def test_chosen_tensors_pass_through_saved_tensor_hooks():
    kept, other = torch.ones(1, requires_grad=True), torch.ones(1, requires_grad=True)
    with saved_tensors_hooks(torch.zeros_like, torch.clone):
        torch_private.keep_through_hooks(lambda tensor: tensor is kept)
        product = kept * other
    assert [grad.item() for grad in torch.autograd.grad(product, (kept, other))] == [0, 1]
