"""Private parts of torch and DeepSpeed that say who averages a gradient, and who gathers a weight."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.autograd import Variable
from torch.nn.parallel import DistributedDataParallel

# What FSDP1, ZeRO-3 and DeepSpeed's other optimizers write on the parameters that they have taken over.
_MARKS = ("_fsdp_flattened", "ds_id", "_hp_mapping")


def after_backward(callback: Callable[[], None]) -> None:
    """Call it inside backward. The callback then runs once every gradient has been accumulated."""
    Variable._execution_engine.queue_callback(callback)


def is_inside_ddp() -> bool:
    return DistributedDataParallel._active_ddp_module is not None


def is_under_fsdp(module: nn.Module) -> bool:
    """Whether FSDP has sharded this module's own parameters, by wrapping it or a module around it."""
    return getattr(module, "_is_fsdp_managed_module", False)


def is_flattened(parameter: nn.Parameter) -> bool:
    """Whether the parameter, or its gradient, is a piece of a buffer that another library shards."""
    return any(hasattr(parameter, mark) for mark in _MARKS)


def gathers_itself(module: nn.Module) -> bool:
    """Whether a call of the module gathers its weights from other ranks, by hooks around its `forward`."""
    return _is_fsdp_unit(module) or any(hasattr(p, "ds_id") for p in module.parameters())


def gathers_inside(layer: nn.Module) -> bool:
    """Whether its parts gather their own. ZeRO-3's do, unless it was told that the layer is a leaf."""
    return any(_is_fsdp_unit(part) for part in layer.modules() if part is not layer) or any(
        hasattr(p, "ds_id") and not hasattr(p, "ds_z3_leaf_module")
        for child in layer.children()
        for p in child.parameters()
    )


def gather_as_one(layer: nn.Module) -> None:
    """What DeepSpeed's `set_z3_leaf_module` does. It counts only before the engine starts."""
    if not vars(layer).get("_z3_leaf"):
        vars(layer)["_z3_leaf"] = True
        layer.register_forward_pre_hook(_with_input_gradient, with_kwargs=True)


def _with_input_gradient(_: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
    """ZeRO-3 reduces a leaf's gradients once its positional inputs have theirs, so one must need one."""
    hidden, *rest = args or [kwargs.pop("hidden_states")]
    if torch.is_grad_enabled() and not hidden.requires_grad:
        hidden = hidden.detach().requires_grad_()
    return (hidden, *rest), kwargs


def full_size(parameter: nn.Parameter) -> int:
    """Its number of elements, even while ZeRO-3 has taken them away."""
    return getattr(parameter, "ds_numel", parameter.numel())


def sharded_parameters(model: nn.Module) -> list[nn.Parameter]:
    """Those that an optimizer holds. Within a forward, FSDP shows gathered copies in their place."""
    managed = [each for group in _fsdp_groups(model) for each in group.fsdp_params]
    plain = (p for m in model.modules() if not is_under_fsdp(m) for p in m.parameters(recurse=False))
    return list({id(p): p for p in (*(each.sharded_param for each in managed), *plain)}.values())


def gathered_at_once(model: nn.Module) -> int:
    """The most bytes that FSDP or ZeRO-3 adds within a step.

    Those are the weights of all units that it keeps gathered, and for the largest unit two gathers, its
    gradients, and their copy in float32 for the reduction.
    """
    kept = largest = 0
    for group in _fsdp_groups(model):
        each = [
            (p.sharded_param.numel(), (p.param_dtype or p.sharded_param.dtype).itemsize)
            for p in group.fsdp_params
        ]
        size = sum(count * itemsize for count, itemsize in each)
        kept += size * (group.post_forward_mesh_info is None)
        largest = max(largest, 3 * size + 4 * sum(count for count, _ in each))
    for module in model.modules():
        if vars(module).get("_z3_leaf"):
            largest = max(largest, 10 * sum(getattr(p, "ds_numel", 0) for p in module.parameters()))
    return kept + largest


def _is_fsdp_unit(module: nn.Module) -> bool:
    return hasattr(type(module), "_get_fsdp_state")  # Importing FSDP is slow.


def _fsdp_groups(model: Any) -> list[Any]:
    states = {module._get_fsdp_state(): None for module in model.modules() if _is_fsdp_unit(module)}
    # From torch 2.12 a unit may have several.
    groups = (getattr(s, "_fsdp_param_groups", None) or [s._fsdp_param_group] for s in states)
    return [group for own in groups for group in own if group is not None]
