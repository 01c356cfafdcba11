"""Backward runs a user's code as forward did, or raises; and what `score_mod` captures gets its gradient."""

import logging
import os
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.attention.flex_attention import and_masks, flex_attention
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import ringattn
from ringattn.api.callbacks import Captures
from ringattn.testing import reference
from tests.cases import (
    DEVICE,
    ON_GPU,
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
from tests.kernels.samples import with_lse

TOKENS = 12
GAIN = 1.0


def check_with_change(options, change, truth):
    qkv = leaves(random_qkv(TOKENS))
    out = ringattn.attention(*qkv, **options)
    change()
    assert_equal(with_gradients(out, qkv), with_gradients(reference(*qkv, **truth), qkv))


def slope_loop(attend, x, k, v):
    for slope in (1.0, 0.01):
        x = attend(x, k, v, score_mod=lambda s, b, h, i, j: s - slope * (i - j).double())  # noqa: B023
    return x


@every_strategy
@on_ranks(2)
def test_a_loop_variable_keeps_the_value_of_each_forward(mesh, strategy):
    sharder, whole = ringattn.ZigzagSharder(mesh_for(mesh, strategy), TOKENS), leaves(random_qkv(TOKENS))
    qkv = leaves(whole, sharder)
    out = slope_loop(partial(ringattn.attention, sharder=sharder, strategy=strategy), *qkv)
    assert_shards_equal(
        sharder, with_gradients(out, qkv), with_gradients(slope_loop(reference, *whole), whole)
    )


def test_flex_compiles_the_forwards_slope():
    """On the CPU this is the math kernel."""
    qkv = leaves(random_qkv(TOKENS, size=32, dtype=torch.float32))

    def loop(attend, x, k, v):
        for slope in torch.tensor([[1.0] * 4, [0.01] * 4], device=DEVICE).unbind():
            x = attend(x, k, v, score_mod=lambda s, b, h, i, j: s - slope[h] * (i - j))  # noqa: B023
        return x.double()

    out = loop(partial(ringattn.attention, kernel="flex" if ON_GPU else "math"), *qkv)
    assert_equal(with_gradients(out, qkv), with_gradients(loop(reference, *qkv), qkv), 1e-3)


# Each gives a function of no arguments that returns 1, and a way to make it return 3.
def in_global():
    return lambda: GAIN, lambda: globals().update(GAIN=3.0)


def in_nested_closure():
    gain = 1.0

    def change():
        nonlocal gain
        gain = 3.0

    def inner():
        return gain

    return lambda: inner(), change


def in_deleted_variable():
    gain = 1.0

    def change():
        nonlocal gain
        del gain

    return lambda: gain, change


def in_rebound_tensor():
    tensors = [torch.ones((), device=DEVICE)]
    return lambda: tensors[-1], lambda: tensors.append(3 * tensors[0])


def in_partial():
    config = {"layer": {"gain": 1.0}}
    return partial(lambda own: own["layer"]["gain"], config), lambda: config["layer"].update(gain=3.0)


def in_default():
    config = SimpleNamespace(gain=1.0)
    return lambda own=config: own.gain, partial(setattr, config, "gain", 3.0)


class Gain:
    gain = 1.0

    @property
    def value(self):
        return self.gain

    def read(self):
        return self.value

    def __call__(self):
        return self.read()


def in_callable_object():
    own = Gain()
    return own, partial(setattr, own, "gain", 3.0)


def in_bound_method():
    own = Gain()
    own.gain = 1.0
    return own.read, partial(setattr, own, "gain", 3.0)


def in_class():
    own = type("Own", (Gain,), {"gain": 1.0})
    return own(), partial(setattr, own, "gain", 3.0)


@dataclass(slots=True)
class Slotted:
    gain: float


def in_slot():
    own = Slotted(1.0)
    return lambda: own.gain, partial(setattr, own, "gain", 3.0)


class Buffered(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("gain", torch.ones((), device=DEVICE))

    def forward(self, _=None):
        return self.gain * (1 if self.training else 3)


def in_training_mode():
    module = nn.Sequential(Buffered())
    return partial(module, None), module.eval


def in_buffer():
    module = Buffered()
    return module, lambda: setattr(module, "gain", 3 * module.gain)


def as_argument(name, gain):
    """Options that depend on the gain, and what they mean while it is 1."""
    if name == "mask_mod":
        mask_mod = and_masks(lambda b, h, i, j: i >= j, lambda b, h, i, j: i - j <= 2 * gain())
        return {name: mask_mod}, {"window_size": (2, 0)}
    if name == "score_mod":
        return {name: lambda s, b, h, i, j: s * gain()}, {}
    return {name: lambda q, k, v, **mask: with_lse(q * gain(), k, v, **mask)}, {}


every_argument = pytest.mark.parametrize("name", ["mask_mod", "score_mod", "kernel"])
PLACES = [value for name, value in globals().items() if name.startswith("in_")]


@every_argument
@pytest.mark.parametrize("place", PLACES)
def test_a_changed_variable_leaves_a_callback_as_it_was_and_refuses_a_kernel(monkeypatch, name, place):
    monkeypatch.setitem(globals(), "GAIN", 1.0)
    gain, change = place()
    options, truth = as_argument(name, gain)
    if name == "kernel":
        with pytest.raises(RuntimeError, match="kernel has changed since the forward"):
            check_with_change(options, change, truth)
    else:
        check_with_change(options, change, truth)
    if place is in_deleted_variable:
        with pytest.raises(NameError):
            gain()
    else:
        assert gain() == 3


def test_a_kernel_from_use_kernel_is_checked_too():
    gain, change = in_nested_closure()
    qkv = leaves(random_qkv(TOKENS))
    with ringattn.use_kernel(as_argument("kernel", gain)[0]["kernel"]):
        out = ringattn.attention(*qkv)
    change()
    with pytest.raises(RuntimeError, match="kernel has changed"):
        with_gradients(out, qkv)


@pytest.mark.parametrize("name", ["mask_mod", "score_mod"])
def test_a_callback_runs_once_and_backward_touches_no_variable(name):
    state, seen = {"gain": 1.0}, []

    def gain():
        seen.append(state["gain"])
        return state["gain"]

    options, truth = as_argument(name, gain)
    check_with_change(options, partial(state.update, gain=3.0), truth)
    assert seen == [1.0]


def test_a_kernel_that_changed_only_for_long_inputs_raises():
    window = 100

    def kernel(q, k, v, **mask):
        return with_lse(q * (torch.arange(q.shape[2], device=DEVICE) < window)[:, None], k, v, **mask)

    out = ringattn.attention(*leaves(random_qkv(TOKENS)), kernel=kernel)
    window = 50
    with pytest.raises(RuntimeError, match="kernel has changed"):
        out.sum().backward()


def test_a_kernel_may_cache_by_shape():
    cache = {}

    def kernel(q, k, v, **mask):
        if q.shape not in cache:
            cache.clear()
            cache[q.shape] = torch.ones_like(q)
        return with_lse(q * cache[q.shape], k, v, **mask)

    qkv = leaves(random_qkv(TOKENS))
    out = sum(ringattn.attention(*qkv, is_causal=True, kernel=kernel) for _ in range(2))
    assert_equal(with_gradients(out, qkv), with_gradients(2 * reference(*qkv, is_causal=True), qkv))


@on_ranks(2)
def test_ranks_whose_callbacks_differ_raise(mesh):
    sharder = ringattn.ZigzagSharder(mesh, TOKENS)
    qkv, window = leaves(random_qkv(TOKENS), sharder), 3 + mesh.get_rank()
    with pytest.raises(ValueError, match="disagree on mask_mod"):
        ringattn.attention(*qkv, sharder, mask_mod=lambda b, h, i, j: i - j <= window)


def every_kind_of_operation(s, b, h, i, j):
    table = torch.arange(6.0, device=DEVICE).view(2, 3)
    first, second = table.T[1:, ...].unbind(0)
    shown = i + h >= j
    shown &= ~(2**h // 3 > 1 - j) | (j == 0)
    with torch.no_grad():
        fixed = s.sin()
    s = s * np.float64(0.5) + fixed + first[b] / (1 + second[b]) + torch.tensor(0.1, dtype=s.dtype)
    return torch.where(shown, torch.nn.functional.silu(s), -torch.inf)


def test_a_graph_computes_what_its_callback_does():
    check_with_change(options := {"score_mod": every_kind_of_operation}, lambda: None, options)


def test_flex_attention_compiles_equal_graphs_once():
    def score_mod(s, b, h, i, j):
        return torch.where(~(i // 2 < j), s - slopes[h] * (1 - j).abs().to(s.dtype), -torch.inf)

    def attend(q, k, v, graph):
        return flex_attention(q, k, v, lambda *scalars: graph(*scalars), enable_gqa=True)

    compiles, qkv = [], random_qkv(TOKENS, size=16, dtype=torch.float32)
    compiled = torch.compile(
        attend, backend=lambda g, _: compiles.append(g) or g, fullgraph=True, dynamic=False
    )
    for slopes in torch.rand(2, 4, device=DEVICE).unbind():  # noqa: B007
        out = compiled(*qkv, Captures(None, score_mod, qkv[0]).score_mod)
        assert_equal([out.double()], [reference(*qkv, score_mod=score_mod)], 1e-3)
    assert len(compiles) == 1


@every_argument
def test_an_overwritten_tensor_raises(name):
    module = Buffered()
    options, truth = as_argument(name, module)
    with pytest.raises(RuntimeError, match=f"{name} has changed since the forward.*clone"):
        check_with_change(options, partial(module.gain.fill_, 3), truth)


@every_argument
def test_state_outside_python_variables(monkeypatch, name):
    array, shared = np.ones(1), np.ones(1)
    monkeypatch.setenv("GAIN", "1")
    for gain, change in (
        (lambda: float(array[0]), partial(array.fill, 3)),
        (lambda: torch.from_numpy(shared).to(DEVICE)[0], partial(shared.fill, 3)),
        (lambda: float(os.environ["GAIN"]), partial(monkeypatch.setenv, "GAIN", "3")),
    ):
        options, truth = as_argument(name, gain)
        with pytest.raises(RuntimeError, match="kernel has changed") if name == "kernel" else nullcontext():
            check_with_change(options, change, truth)


class Layer(nn.Module):
    """It keeps books, fills a cache on first use, and has state that its callback never reads."""

    def __init__(self):
        super().__init__()
        self.calls, self.log, self.ones = 0, [], None
        self.register_buffer("steps", torch.zeros(()))

    def gain(self):
        self.calls += 1
        self.log.append(self.calls)
        logging.getLogger(__name__).debug("gain")
        if self.ones is None:
            self.ones = torch.ones((), device=DEVICE)
        return self.ones * torch.from_numpy(np.ones(1, dtype=np.float32))[0]

    def forward(self, name, *qkv):
        self.steps += 1
        return ringattn.attention(*qkv, **as_argument(name, lambda: self.gain())[0])


@every_argument
def test_bookkeeping_is_no_change(name):
    layer, qkv = Layer(), leaves(random_qkv(TOKENS))
    out = layer(name, *qkv) + layer(name, *qkv)
    truth = 2 * reference(*qkv, **as_argument(name, None)[1])
    assert_equal(with_gradients(out, qkv), with_gradients(truth, qkv))
    assert layer.log == list(range(1, layer.calls + 1))


@pytest.mark.parametrize("strategy", ["ring", "ulysses"])
@pytest.mark.parametrize("changing", [(0, 1), (1,)], ids=["all ranks", "one rank"])
@on_ranks(2)
def test_an_overwritten_mask_hangs_no_rank(mesh, strategy, changing):
    sharder, whole = ringattn.ZigzagSharder(mesh, TOKENS), leaves(random_qkv(TOKENS))
    qkv, documents = leaves(whole, sharder), torch.arange(TOKENS, device=DEVICE) // 8
    options = {"mask_mod": lambda b, h, i, j: documents[i] == documents[j]}
    out = ringattn.attention(*qkv, sharder, strategy=strategy, **options)
    if mesh.get_rank() in changing:
        documents.zero_()
        with pytest.raises(RuntimeError, match="mask_mod has changed"):
            with_gradients(out, qkv)
    else:
        assert all(grad.isnan().any() for grad in with_gradients(out, qkv)[2:])
        documents.zero_()
    if len(changing) == 1:
        with pytest.raises(ValueError, match="one that raised on rank 1"):
            ringattn.attention(*qkv, ringattn.ZigzagSharder(mesh, TOKENS))
    out = ringattn.attention(*qkv, sharder, strategy=strategy, **options)
    assert_shards_equal(
        sharder, with_gradients(out, qkv), with_gradients(reference(*whole, **options), whole)
    )


def learned(dtype=torch.float64):
    """A score_mod with a table, a scalar, a module, and a tensor that is computed from the table."""
    torch.manual_seed(0)
    table = torch.randn(4, 2 * TOKENS, device=DEVICE, dtype=dtype, requires_grad=True)
    gain = torch.tensor(0.7, device=DEVICE, dtype=dtype, requires_grad=True)
    embedding = nn.Embedding(TOKENS, 1, device=DEVICE, dtype=dtype)
    derived = table.sin()

    def score_mod(s, b, h, i, j):
        return s * gain + table[h, i - j + TOKENS] + derived[h, j] + embedding(j)[..., 0] + table[b, i] * s

    return score_mod, [table, gain, embedding.weight]


@every_strategy
@on_ranks(4)
def test_captured_tensors_get_this_ranks_share_of_their_gradient(mesh, strategy):
    results = []
    sharder = ringattn.ZigzagSharder(mesh_for(mesh, strategy), TOKENS, cu_seqlens=[0, 3, TOKENS])
    for is_sharded in (True, False):
        score_mod, parameters = learned()
        qkv = random_qkv(TOKENS)  # Only the captured tensors train.
        options = {"is_causal": True, "score_mod": score_mod, "return_lse": True}
        if is_sharded:
            shards = [sharder.shard(tensor, 2) for tensor in qkv]
            out, lse = ringattn.attention(*shards, sharder, strategy=strategy, **options)
        else:
            out, lse = reference(*qkv, cu_seqlens=[0, 3, TOKENS], **options)
        grads = torch.autograd.grad(out.sin().sum() + lse.cos().sum(), parameters)
        results.append([summed(mesh, grad) if is_sharded else grad for grad in grads])
    assert_equal(*results)


SAVE_ATTENTION = partial(create_selective_checkpoint_contexts, [torch.ops.ringattn.attention.default])
WRAPPERS = {
    "eager": lambda f: f,
    "compiled": partial(torch.compile, backend="aot_eager"),
    "checkpoint": lambda f: partial(checkpoint, f, use_reentrant=False),
    "reentrant": lambda f: partial(checkpoint, f, use_reentrant=True),
    "selective": lambda f: partial(checkpoint, f, use_reentrant=False, context_fn=SAVE_ATTENTION),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_each_layers_own_bias_gets_its_gradient_once(wrapper):
    results = []
    for attend, wrap in ((ringattn.attention, WRAPPERS[wrapper]), (reference, WRAPPERS["eager"])):
        weights, *qkv = leaves([random_qkv(TOKENS)[0][:, :, :, 0], *random_qkv(TOKENS)])
        hooked = []
        weights.register_hook(hooked.append)

        def layers(x, k, v, attend=attend, weights=weights):
            for weight in weights:
                x = attend(x, k, v, score_mod=lambda s, b, h, i, j: s + weight[h, j])  # noqa: B023
            return x

        wrap(layers)(*qkv).sin().sum().backward()
        results.append([*hooked, *(tensor.grad for tensor in qkv)])
    assert_equal(*results)


def test_a_16_bit_table_sums_its_gradient_in_32():
    q, k, v = random_qkv(200, batch=1, heads=(1, 1), dtype=torch.float32)
    table = torch.zeros(2, device=DEVICE, dtype=torch.bfloat16, requires_grad=True)
    options = {"score_mod": lambda s, b, h, i, j: s + table[(i + j) % 2], "return_lse": True}
    lse = ringattn.attention(q, k, v, kernel="math", **options)[1]
    assert torch.autograd.grad(lse.sum(), table)[0].sum().item() == pytest.approx(200, abs=1)


def test_a_kernel_that_would_lose_the_gradient_is_not_taken():
    score_mod, _ = learned(torch.float32)
    qkv = random_qkv(TOKENS, size=32, dtype=torch.float32)
    assert "kernel: math" in ringattn.explain(*qkv, score_mod=score_mod)
    (flex,) = [fit for fit in ringattn.list_kernels(options=["score_mod gradient"]) if fit.name == "flex"]
    assert not flex.fits


class Scale(torch.autograd.Function):
    generate_vmap_rule = True
    forward = staticmethod(lambda gain: 2 * gain)
    setup_context = staticmethod(lambda ctx, inputs, output: None)
    backward = staticmethod(lambda ctx, grad: 2 * grad)


def test_a_gradient_through_the_users_autograd_function():
    gain, qkv = torch.ones((), device=DEVICE, dtype=torch.float64, requires_grad=True), random_qkv(TOKENS)
    options = {"score_mod": lambda s, b, h, i, j: s * Scale.apply(gain)}
    assert_equal(
        *(with_gradients(attend(*qkv, **options), gain) for attend in (ringattn.attention, reference))
    )


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
def test_torchscript_may_compute_a_captured_tensor_but_not_a_score():
    gain, qkv = torch.ones((), device=DEVICE, dtype=torch.float64, requires_grad=True), random_qkv(TOKENS)
    doubled = torch.jit.trace(lambda x: 2 * x, gain)
    options = {"score_mod": lambda s, b, h, i, j: s * doubled(gain)}
    assert_equal(
        *(with_gradients(attend(*qkv, **options), gain) for attend in (ringattn.attention, reference))
    )
    with pytest.raises(ValueError, match="outside torch's own operations"):
        ringattn.attention(*qkv, score_mod=lambda s, b, h, i, j: doubled(s))
