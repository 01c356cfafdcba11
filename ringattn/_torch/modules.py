"""Private parts of `nn.Module` and of its wrappers."""

from collections.abc import Callable
from typing import Any

from torch import nn

# What `__call__` runs. A wrapper of these runs before torch looks up `forward`, and so may replace that.
CALL_METHODS = ("_call_impl", "_compiled_call_impl")
_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module")  # By `torch.compile`, and by `checkpoint_wrapper`.


def unwrapped(module: nn.Module) -> nn.Module:
    inner = next((child for name, child in module.named_children() if name in _WRAPPED), None)
    return module if inner is None else unwrapped(inner)


def checkpoint_switches(module: nn.Module) -> dict[str, Any]:
    """If the module checkpoints, the attributes that would switch that off."""
    if vars(module).get("gradient_checkpointing"):
        return {"gradient_checkpointing": False}
    if "checkpoint_impl" in vars(module) and module.checkpoint_fn is not _call:
        return {"checkpoint_fn": _call}
    return {}


def forward_hooks(module: nn.Module) -> dict[int, Callable[..., Any]]:
    """Those that run before and after its `forward`, by their numbers."""
    return {**module._forward_pre_hooks, **module._forward_hooks}


def has_backward_hooks(module: nn.Module) -> bool:
    return bool(module._backward_pre_hooks or module._backward_hooks)


def _call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)
