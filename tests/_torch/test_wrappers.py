"""The private parts of DDP, FSDP, the compiler and `nn.Module` that ringattn relies on.

`tests/integrations/trainer/test_stacks.py` does the same for DeepSpeed's.
"""

import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from ringattn._torch import collectives, data_parallel, modules
from ringattn._torch.compiler import outside_graph
from ringattn._torch.private import base_of, without_gradient_hooks
from ringattn._torch.trees import flatten
from ringattn.memory.layers import around
from tests.cases import on_ranks


@on_ranks(2)
def test_the_quick_collectives(mesh):
    own = torch.tensor([mesh.get_rank(), 5], device=mesh.device_type)
    assert collectives.all_gather(mesh.get_group(), own).tolist() == [[0, 5], [1, 5]]
    for blocking in (True, False):
        for work in collectives.all_reduce_maximum(mesh.get_group(), largest := own.clone(), blocking):
            work.wait()
        assert largest.tolist() == [1, 5]


def test_a_callback_runs_after_every_gradient():
    first, last, seen = torch.ones(1, requires_grad=True), torch.ones(1, requires_grad=True), []
    last.register_hook(lambda _: data_parallel.after_backward(lambda: seen.append(first.grad.item())))
    (first.mul(3) * last).backward()
    assert seen == [3]


@on_ranks(2)
def test_ddp_shows_when_it_is_running(mesh):
    layer, seen = nn.Linear(2, 2, device=mesh.device_type), []
    layer.register_forward_hook(lambda *_: seen.append(data_parallel.is_inside_ddp()))
    for call in (layer, DistributedDataParallel(layer)):
        call(layer.weight)
    assert seen == [False, True]


@on_ranks(2)
def test_what_fsdp_shards_and_gathers(mesh):
    model = nn.Sequential(*(nn.Linear(4, 4, bias=False, device=mesh.device_type) for _ in range(2)))
    assert not data_parallel.is_under_fsdp(model[1])
    fully_shard(model[0], mesh=mesh)
    fully_shard(model, mesh=mesh)
    shards = list(model.parameters())
    model(torch.ones(4, device=mesh.device_type))  # The root's weights now stay gathered.
    assert data_parallel.is_under_fsdp(model[1]) and data_parallel.gathers_inside(model)
    assert [data_parallel.gathers_itself(layer) for layer in model] == [True, False]
    assert set(map(id, data_parallel.sharded_parameters(model))) == set(map(id, shards))
    assert data_parallel.gathered_at_once(model) == 64 + 4 * 64


def test_wrappers_are_seen_through_and_switched_off():
    layer, calls = nn.Tanh(), []
    wrapped = checkpoint_wrapper(layer)
    assert modules.unwrapped(torch.compile(wrapped, backend="eager")) is layer
    vars(wrapped).update(modules.checkpoint_switches(wrapped))
    with around(layer, lambda call, x: calls.append(None) or call(x), *modules.CALL_METHODS):
        wrapped(torch.ones(1, requires_grad=True)).backward()
    assert len(calls) == 1 and not modules.checkpoint_switches(wrapped)


def test_code_outside_the_graph_can_hand_work_back_to_the_compiler():
    @outside_graph
    def outside(as_compiled, x):
        return torch.compiler.is_compiling(), as_compiled(lambda y: y + torch.compiler.is_compiling())(x)

    assert outside(torch.zeros(())) == (False, 0)
    assert torch.compile(lambda x: outside(x + 1), backend="eager")(torch.zeros(())) == (False, 2)


def test_a_modules_hooks_are_found():
    layer = nn.Linear(2, 2)
    for register in (layer.register_forward_pre_hook, layer.register_forward_hook):
        with register(print):
            assert list(modules.forward_hooks(layer).values()) == [print]
    for register in (layer.register_full_backward_pre_hook, layer.register_full_backward_hook):
        with register(print):
            assert modules.has_backward_hooks(layer)
    assert not (modules.forward_hooks(layer) or modules.has_backward_hooks(layer))


def test_gradient_hooks_can_be_paused():
    weight, seen = torch.ones(1, requires_grad=True), []
    weight.register_hook(seen.append)
    with without_gradient_hooks([weight]):
        torch.autograd.grad(weight * 2, weight)
    torch.autograd.grad(weight * 3, weight)
    assert seen == [3]


def test_bases_and_trees():
    whole = torch.arange(4)
    assert base_of(whole[1:]) is whole
    tensors, rebuild = flatten({"a": (whole, 5), "b": [None]})
    assert len(tensors) == 1 and rebuild(["new"]) == {"a": ("new", 5), "b": [None]}
