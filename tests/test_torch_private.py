"""The private parts of torch that ringattn relies on, and the scopes built on them."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from ringattn._torch import private as torch_private
from ringattn._torch.scope import Scope


def test_a_node_runs_under_the_number_it_was_made_with():
    x, seen = torch.ones(1, requires_grad=True), []
    number = torch_private.next_autograd_number()
    y = x.sin()
    assert torch_private.next_autograd_number() == number + 1
    y.grad_fn.register_prehook(lambda _: seen.append(torch_private.running_autograd_number()))
    y.backward()
    assert seen == [number]
    assert torch_private.running_autograd_number() is None


def test_autograd_and_vmap_work_again_inside_an_operator():
    @torch.library.custom_op("ringattn_tests::slope", mutates_args=())
    def slope(x: torch.Tensor) -> torch.Tensor:
        with torch_private.outside_operator(), torch.enable_grad():
            x = x.detach().requires_grad_()
            return torch.autograd.grad(torch.vmap(torch.square)(x).sum(), x)[0]

    assert slope(torch.arange(3.0)).tolist() == [0, 2, 4]


def test_views_are_not_tracked_as_inside_an_operator():
    x = torch.ones(2, requires_grad=True)
    with torch_private.as_inside_operator():
        assert x[:1]._base is None


def test_a_mode_or_a_subclass_watches():
    x = torch.ones(1)
    with FlopCounterMode(display=False):
        assert torch_private.is_watched([x])
    assert not torch_private.is_watched([x, None, torch.nn.Parameter(x)])
    assert torch_private.is_watched([x.as_subclass(type("Subclass", (torch.Tensor,), {}))])


def test_a_profiler_is_noticed():
    with torch.profiler.profile():
        assert torch_private.is_profiling()
    assert not torch_private.is_profiling()


def test_the_limit_on_compiles_is_lifted_for_a_while():
    before = torch._dynamo.config.recompile_limit
    with torch_private.many_compiles():
        assert torch._dynamo.config.recompile_limit > before
    assert torch._dynamo.config.recompile_limit == before


def test_open_checkpoints_are_listed():
    counts = []

    def inner(x):
        counts.append(len([frame.recompute_fn for frame in torch_private.open_checkpoints()]))
        return x.sin()

    def outer(x):
        return checkpoint(inner, inner(x), use_reentrant=False)

    checkpoint(outer, inner(torch.ones(1, requires_grad=True)), use_reentrant=False)
    assert counts == [0, 1, 2]


def test_a_function_is_kept_out_of_graphs():
    outside = torch_private.never_compiled(lambda: torch.compiler.is_compiling())
    assert torch.compile(lambda x: x + outside(), backend="eager")(torch.zeros(1)).item() == 0


def test_scopes_nest_and_belong_to_their_thread():
    scope = Scope()
    with scope.set("outer"):
        with scope.set("inner"), ThreadPoolExecutor(1) as pool:
            assert (scope.get(), pool.submit(scope.get).result()) == ("inner", None)
        with pytest.raises(KeyError), scope.set("failed"):
            raise KeyError
        assert scope.get() == "outer"
    assert scope.get() is None


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_sees_the_value_of_its_forward(reentrant, nested):
    scope = Scope()

    def scaled(x):
        return (x * (scope.get() or 1)).sin()

    def layer(x):
        return checkpoint(scaled, x, use_reentrant=reentrant).sin() if nested else scaled(x).sin()

    x = torch.ones(1, requires_grad=True)
    y = checkpoint(layer, x, use_reentrant=reentrant)
    for factor in (2, 3):
        with scope.set(factor):
            y = checkpoint(layer, y, use_reentrant=reentrant)
    with scope.set(100), ThreadPoolExecutor(1) as pool:  # A context that backward must not see.
        y.backward(retain_graph=True)
        pool.submit(y.backward).result()  # As on a GPU.
    truth = x
    for factor in (1, 2, 3):
        truth = (truth * factor).sin().sin()
    torch.testing.assert_close(x.grad / 2, torch.autograd.grad(truth, x)[0])


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_context_inside_a_checkpoint_ends_there_in_recomputation_too(reentrant):
    scope, seen = Scope(), []

    def layer(x):
        seen.append(scope.get())
        with scope.set("inner"):
            seen.append(scope.get())
            return x.sin().sin()

    with scope.set("outer"):
        y = checkpoint(layer, torch.ones(1, requires_grad=True), use_reentrant=reentrant)
    y.backward()
    assert seen == ["outer", "inner"] * 2


def test_sdpa_priority_follows_sdpa_kernel():
    backends = torch.nn.attention.SDPBackend
    order = [backends.MATH, backends.FLASH_ATTENTION]
    with torch.nn.attention.sdpa_kernel(order, set_priority=True):
        assert torch_private.sdpa_priority()[:2] == [backend.value for backend in order]
