"""Give each rank's shard its own dropout masks, although the ranks' generators have one seed."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

_NOISE = ("dropout", "jitter", "noise")  # In the names of the settings of layers that draw their own.


def draws_per_token(model: nn.Module, device: torch.device) -> bool:
    """Whether a forward draws random numbers that must differ between the shards."""
    found = False
    for module in model.modules():
        rates = [name for name, value in vars(module).items() if isinstance(value, float) and value > 0]
        if module.training and rates:
            if "layerdrop" in rates and device.type == "cpu":  # All ranks must skip the same layers.
                return False
            found |= "Dropout" in type(module).__name__ or any(
                word in name for name in rates for word in _NOISE
            )
    return found


def with_own_generator(
    rank: int, device: torch.device, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Every rank's generator advances by one draw, whatever the size of its shard."""
    seed, generator = int(torch.randint(1 << 62, (), device="cpu")), default_generator(device)
    state = generator.get_state()
    generator.manual_seed(seed + rank)
    try:
        return forward(*args, **kwargs)
    finally:
        generator.set_state(state)


def default_generator(device: torch.device) -> torch.Generator:
    if device.type == "cpu":
        return torch.default_generator
    module = torch.get_device_module(device)
    return module.default_generators[module.current_device() if device.index is None else device.index]
