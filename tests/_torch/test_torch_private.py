"""The private parts of torch that ringattn relies on, and the scopes built on them."""

import gc
import importlib
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import ringattn
from ringattn._torch import private as torch_private
from ringattn._torch.recomputation import Scope
from ringattn._torch.streams import private_stream
from tests.api.checkpoints import CHECKPOINTS
from tests.cases import ON_GPU, on_ranks


def test_each_backward_has_its_own_id():
    y, seen = torch.ones(1, requires_grad=True).sin(), []
    y.grad_fn.register_prehook(lambda _: seen.append(torch_private.backward_id()))
    y.backward(retain_graph=True)
    y.backward()
    assert len({*seen, -1}) == 3
    assert torch_private.backward_id() == -1


def test_autograd_and_vmap_work_again_inside_an_operator():
    @torch.library.custom_op("ringattn_tests::slope", mutates_args=())
    def slope(x: torch.Tensor) -> torch.Tensor:
        with torch_private.outside_operator(), torch.enable_grad():
            x = x.detach().requires_grad_()
            return torch.autograd.grad(torch.vmap(torch.square)(x).sum(), x)[0]

    assert slope(torch.arange(3.0)).tolist() == [0, 2, 4]


@pytest.mark.parametrize("compiled", ["never", "before", "after", "in its parent"])
def test_forward_can_be_replaced_as_a_call_begins(compiled):
    parent = torch.nn.Sequential(module := torch.nn.Identity())
    replace = torch.compiler.disable(lambda: setattr(module, "forward", torch.neg))
    if compiled == "before":
        module.compile(backend="eager")
    torch_private.before_each_call(module, replace)
    if compiled == "after":
        module.compile(backend="eager")
    call = torch.compile(parent, backend="eager") if compiled == "in its parent" else parent
    assert call(torch.ones(())) == -1


def test_the_version_counts_changes_through_any_view():
    x = torch.ones(2)
    before = torch_private.version(x)
    x[0].detach().zero_()
    assert torch_private.version(x) == before + 1
    with torch.inference_mode():
        assert torch_private.version(torch.ones(2)) == 0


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


def test_function_modes_are_listed_innermost_last():
    with torch.overrides.BaseTorchFunctionMode() as outer, torch.overrides.BaseTorchFunctionMode() as inner:
        assert torch_private.function_modes()[-2:] == [outer, inner]


def test_a_scripts_operators_are_listed():
    script = torch.jit.CompilationUnit("def f(x, n: int):\n    return x.sin() if n > 0 else x\n").f
    assert isinstance(script, torch_private.SCRIPT_CALLABLES)
    assert "aten::sin" in torch_private.script_operators(script)


def test_a_function_is_inlined_but_not_compiled_alone():
    @torch_private.only_inlined
    def is_compiled(x):
        return x + torch.compiler.is_compiling()

    assert torch.compile(lambda x: is_compiled(x), backend="eager")(torch.zeros(1)) == 1
    assert torch.compile(is_compiled, backend="eager")(torch.zeros(1)) == 0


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


every_checkpoint = pytest.mark.parametrize("run", CHECKPOINTS.values(), ids=CHECKPOINTS)


def _recorded(scope, seen, x):
    seen.append(scope.get())
    return x.sin()


@every_checkpoint
def test_no_context_is_forgotten(run):
    scope, seen, x = Scope(), [], torch.ones(1, requires_grad=True)
    with scope.set("first"):
        y = run(partial(_recorded, scope, seen), x)
    for other in range(1100):
        with scope.set(other):
            x.sin()
    y.backward()
    assert seen == ["first", "first"]


@every_checkpoint
@pytest.mark.parametrize("collect", [False, True])
def test_nested_checkpoints_each_keep_their_value(run, collect):
    scope, inner, outer = Scope(), [], []

    def layer(x):
        if collect:
            gc.collect(1)  # Moves the outer checkpoint's node to the oldest generation.
        with scope.set("inner"):
            x = run(partial(_recorded, scope, inner), x)
        return _recorded(scope, outer, x)

    with scope.set("outer"):
        y = run(layer, torch.ones(1, requires_grad=True))
    with scope.set("around backward"):
        y.backward()
    assert (inner, outer) == (["inner"] * 3, ["outer"] * 2)


@every_checkpoint
def test_a_value_is_freed_with_its_graph(run):
    scope, value = Scope(), torch.nn.Identity()
    with scope.set(value):
        y = run(lambda x: scope.get()(x).sin(), torch.ones(1, requires_grad=True))
    alive = weakref.ref(value)
    del value
    assert alive() is not None
    y.backward()
    del y
    gc.collect()
    assert alive() is None


@every_checkpoint
def test_a_failed_backward_leaves_no_value_behind(run):
    scope, seen = Scope(), []

    def fails_once(x):
        if len(seen) == 1:
            raise KeyError
        return _recorded(scope, seen, x)

    with scope.set("forward"):
        y = run(fails_once, torch.ones(1, requires_grad=True))
    with scope.set("around backward"):
        with pytest.raises(KeyError):
            y.backward(retain_graph=True)
        seen.append(scope.get())
    y.backward()
    del y
    gc.collect()
    assert [*seen, scope.get()] == ["forward", "around backward", "forward", None]


@pytest.mark.parametrize("compiled", ["around", "inside reentrant", "inside non-reentrant"])
def test_compiled_recomputation_keeps_the_kernel(compiled):
    calls = []

    def kernel(q, k, v, *, is_causal, scale):
        calls.append(torch_private.backward_id() != -1)
        scores = q @ k.mT * scale
        return scores.softmax(-1) @ v, scores.logsumexp(-1)

    def layer(x):
        return ringattn.attention(x.sin(), x.cos(), x.tanh()).sin()

    torch.compiler.reset()
    compile = partial(torch.compile, backend="aot_eager", fullgraph=True)
    if compiled == "around":
        run = compile(lambda x: checkpoint(layer, x, use_reentrant=False))
    else:
        run = partial(checkpoint, compile(layer), use_reentrant=compiled == "inside reentrant")
    with ringattn.use_kernel(kernel):
        y = run(torch.randn(1, 2, 8, 16, requires_grad=True))
    with ringattn.use_kernel("sage"):  # It would raise, having no backward.
        y.sum().backward()
    # The kernel's backward calls it once. So does recomputation, which torch 2.11's compiler leaves out.
    recomputes = compiled != "around" or torch.__version__ >= "2.13"
    assert calls.count(True) >= 1 + recomputes


def test_sdpa_priority_follows_sdpa_kernel():
    backends = torch.nn.attention.SDPBackend
    order = [backends.MATH, backends.FLASH_ATTENTION]
    with torch.nn.attention.sdpa_kernel(order, set_priority=True):
        assert torch_private.sdpa_priority()[:2] == [backend.value for backend in order]


def test_a_mode_can_be_kept_from_seeing_an_operator():
    x = torch.ones(2, 2)
    with FlopCounterMode(display=False) as counter, torch_private.unseen_by_modes():
        x @ x
    assert counter.get_total_flops() == 0


@on_ranks(2)
def test_a_batch_of_sends_and_receives(mesh):
    group, rank = mesh.get_group(), mesh.get_local_rank()
    sent = torch.full((3,), float(rank), device=mesh.device_type)
    received = torch.empty_like(sent)
    assert torch_private.can_send_and_receive(group, sent.device)
    torch.distributed.all_reduce(sent.clone(), group=group)  # Connects the ranks.
    for work in torch_private.send_and_receive(group, [(sent, 1 - rank)], [(received, 1 - rank)]):
        work.wait()
    assert received.tolist() == [1 - rank] * 3


def test_flex_attention_is_told_from_operators_that_trace_a_users_code():
    importlib.import_module("torch.nn.attention.flex_attention")  # It registers its operator.
    assert torch_private.traces_a_body(torch.ops.higher_order.cond)
    assert not torch_private.traces_a_body(torch.ops.higher_order.flex_attention)


def test_a_borrowed_tensor_shares_memory_that_it_does_not_own():
    owner = torch.arange(10.0)
    borrowed = torch_private.borrowed(owner[2:8:2])
    borrowed += 10
    assert owner[2:5].tolist() == [12, 3, 14]
    assert not borrowed.untyped_storage().resizable()


@pytest.mark.skipif(not ON_GPU, reason="needs a CUDA GPU")
def test_a_private_stream_is_none_of_torchs_and_does_not_wait_for_the_default_one():
    stream = private_stream(torch.cuda.current_device())
    assert stream not in {torch.Stream("cuda") for _ in range(64)}
    torch.cuda._sleep(1_000_000_000)
    stream.record_event().synchronize()
    assert not torch.cuda.current_stream().query()


def test_before_free_runs_after_the_last_view_and_while_the_memory_is_held():
    tensor, seen = torch.ones(4), []
    storage = StorageWeakRef(tensor.untyped_storage())
    torch_private.before_free(tensor, lambda: seen.append(storage.expired()))
    product = torch.ones(2, requires_grad=True) * tensor.detach()[2:]  # Only autograd will hold it.
    del tensor
    gc.collect()
    assert not seen
    product.sum().backward()
    assert seen == [False]
    assert storage.expired()
