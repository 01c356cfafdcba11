"""Private parts of torch and DeepSpeed that say who averages a gradient, and when backward ends."""

from collections.abc import Callable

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
