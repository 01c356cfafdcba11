"""Keep the ranks' copies of a model equal: their weights at the start, and their gradients after backward.

DDP, FSDP and DeepSpeed do that for the parameters that they manage. `Replicas` does it for all others.
"""

import math
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from ringattn._torch.data_parallel import after_backward, is_flattened, is_inside_ddp, is_under_fsdp
from ringattn._torch.private import never_compiled
from ringattn.comm import Group
from ringattn.integrations.replicas.collectives import (
    average_gradients,
    equalize_weights,
    first_to_differ,
    lines_of,
    was_averaged,
)
from ringattn.sharders.dtensor import is_dtensor

_ATTRIBUTE = "_ringattn_replicas"
_in_use: "weakref.WeakSet[Replicas]" = weakref.WeakSet()


class Replicas:
    def __init__(self, model: nn.Module, cp_group: Group, dp_group: Group) -> None:
        self._modules, self._cp_group, self._dp_group = [model], cp_group, dp_group
        self._cp_lines, self._dp_lines = lines_of(cp_group), lines_of(dp_group)
        self._lines = self._cp_lines + self._dp_lines
        self._is_paused = self._is_under_ddp = self._is_queued = False
        # Sets of parameters. FSDP and PEFT replace parameters, so none is kept alive.
        self._equal_in_cp, self._equal_in_dp = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        self._hooked, self._checked = WeakIdKeyDictionary(), WeakIdKeyDictionary()

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        """A copy of the model gets none, until `replicas_of` makes it its own."""
        return type(None), ()

    def attach(self, model: nn.Module) -> None:
        vars(model)[_ATTRIBUTE] = self

    @never_compiled
    def before_batch(self, *, with_dp_ranks: bool) -> None:
        """Take up any new parameter, such as a LoRA's. The context-parallel ranks call it together."""
        self._is_queued = False  # An earlier backward may have raised.
        if not self._lines:
            return
        _in_use.add(self)
        _check_every_optimizer()
        parameters = self._unmanaged_parameters()
        equalize_weights(_added_to(self._equal_in_cp, parameters), self._cp_lines)
        if with_dp_ranks:
            equalize_weights(_added_to(self._equal_in_dp, parameters), self._dp_lines)
        self._hook(parameters)

    def before_forward(self) -> None:
        if torch.is_grad_enabled():
            self._is_under_ddp = is_inside_ddp()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """A backward inside it leaves each rank's gradients as they are."""
        was_paused, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = was_paused

    def average(self, module: nn.Module) -> None:
        """Average what backward has not. From now on, backward averages this module's gradients too."""
        known = self._names()
        if any(p.requires_grad and id(p) not in known for p in module.parameters()):
            averaged = list(filter(was_averaged, self._unmanaged_parameters()))
            if first_to_differ(averaged, self._lines) is not None:
                raise ValueError(
                    "The gradients were clipped before those of this module had been averaged, and so by "
                    "another factor on each rank. Call cp.average_gradients(module) before clipping."
                )
            self._modules.append(module)
            self._hook(self._unmanaged_parameters())
        average_gradients([p for p in module.parameters() if not is_flattened(p)], self._lines)

    def after_gradient(self) -> None:
        if not (self._is_queued or self._is_paused or self._is_under_ddp):
            self._is_queued = True
            after_backward(self._end_backward)

    def before_step(self, optimizer: Optimizer) -> None:
        """Before a parameter's first update, make sure that it will be the same on every rank."""
        held = [p for group in optimizer.param_groups for p in group["params"]]
        new = [p for p in held if p.requires_grad and p not in self._checked]
        if self._is_paused or all(p.grad is None for p in new):  # A closure has yet to run its backward.
            return
        if (names := self._names()).keys().isdisjoint(map(id, held)):
            return
        if (
            not (self._dp_group.axes or self._is_under_ddp)
            and self._ranks_of_one_model() < dist.get_world_size()
        ):
            raise ValueError(
                f"Nothing averages the gradients over all {dist.get_world_size()} ranks, so they would "
                'drift apart. Pass parallelize the ranks that load other batches, as in dp_mesh=mesh["dp"]. '
                "If the other ranks train other weights, pass a dp_mesh of this rank alone."
            )
        if (stray := first_to_differ([p for p in new if not is_flattened(p)], self._lines)) is not None:
            raise ValueError(
                f"The ranks' weights or gradients of {names.get(id(stray), 'a parameter outside the model')} "
                "differ, so their models would drift apart. Seed the ranks alike, and let DDP or FSDP2 span "
                "all of them. Give parallelize the module that holds every trained parameter, or call "
                "cp.average_gradients(module) after backward."
            )
        _added_to(self._checked, new)

    def _names(self) -> dict[int, str]:
        return {id(p): name for module in self._modules for name, p in module.named_parameters()}

    def _unmanaged_parameters(self) -> list[nn.Parameter]:
        owners = (owner for module in self._modules for owner in module.modules() if not is_under_fsdp(owner))
        parameters = {id(p): p for owner in owners for p in owner.parameters(recurse=False)}
        return [p for p in parameters.values() if p.is_leaf and not (p.is_meta or is_flattened(p))]

    def _hook(self, parameters: list[nn.Parameter]) -> None:
        for parameter in _added_to(self._hooked, (p for p in parameters if p.requires_grad)):
            # The garbage collector cannot see a hook's references, so a strong one would leak the model.
            parameter.register_post_accumulate_grad_hook(partial(_after_gradient, weakref.ref(self)))

    def _end_backward(self) -> None:
        self._is_queued = False
        average_gradients(self._unmanaged_parameters(), self._lines)

    def _ranks_of_one_model(self) -> int:
        """How many ranks train it together, by context, tensor and sharded data parallelism."""
        model: Any = self._modules[0]
        if any(map(is_flattened, model.parameters())):
            return dist.get_world_size()
        tp_size = max(getattr(module, "tp_size", None) or 1 for module in model.modules())
        counts = [self._cp_group.size * tp_size]
        for mesh in {p.device_mesh for p in model.parameters() if is_dtensor(p)}:
            ranks = set(mesh.mesh.flatten().tolist())
            beside = [len(axis.members) for axis in self._cp_group.axes if not ranks >= set(axis.members)]
            counts.append(len(ranks) * math.prod(beside))
        return max(counts)


def replicas_of(model: nn.Module, cp_group: Group, dp_group: Group) -> Replicas:
    if getattr(model, _ATTRIBUTE, None) is None:
        Replicas(model, cp_group, dp_group).attach(model)
    return getattr(model, _ATTRIBUTE)


def _added_to(seen: WeakIdKeyDictionary, parameters: Iterable[nn.Parameter]) -> list[nn.Parameter]:
    """Add the parameters to a set, and return those that it lacked."""
    new = [p for p in parameters if p not in seen]
    for parameter in new:
        seen[parameter] = None
    return new


def _after_gradient(owner: "weakref.ref[Replicas]", _: Tensor) -> None:
    if replicas := owner():
        replicas.after_gradient()


@cache
def _check_every_optimizer() -> None:
    @never_compiled
    def before_step(optimizer: Optimizer, *_: Any) -> None:
        for replicas in list(_in_use):
            replicas.before_step(optimizer)

    register_optimizer_step_pre_hook(before_step)
