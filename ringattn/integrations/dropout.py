"""Give each rank's shard its own dropout masks, although the ranks' generators have one seed."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ringattn._torch.private import never_compiled
from ringattn.tensors import default_generator

DROPOUT_LAYERS = (nn.Dropout, nn.AlphaDropout)  # Those that draw for each element.
_NOISE = ("dropout", "jitter", "noise")  # In the names of the settings of layers that draw their own.


def draws_per_token(model: nn.Module, device: torch.device) -> bool:
    """Whether a forward draws random numbers that must differ between the shards."""
    rates = [
        (module, name)
        for module in model.modules()
        for name, value in vars(module).items()
        if module.training and isinstance(value, float) and value > 0
    ]
    # `attention` draws the masks of the attention's own probabilities, without the generator's state.
    draws = any(
        isinstance(module, DROPOUT_LAYERS) or (name != "attention_dropout" and any(w in name for w in _NOISE))
        for module, name in rates
    )
    if draws and device.type == "cpu" and any(name == "layerdrop" for _, name in rates):
        raise ValueError(
            "On the CPU, LayerDrop and dropout share one generator, but the ranks must skip the same layers "
            "and draw different masks. Set layerdrop or the dropout to 0."
        )
    return draws


def with_own_generator(
    rank: int, device: torch.device, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Every rank's generator advances by one draw, whatever the size of its shard.

    A graph cannot reseed a generator, so `torch.compile` breaks its graph before and after `forward`.
    """
    shared_state = _reseed(rank, device)
    try:
        return forward(*args, **kwargs)
    finally:
        _restore(shared_state, device)


@never_compiled
def _reseed(rank: int, device: torch.device) -> Tensor:
    seed, generator = int(torch.randint(1 << 62, (), device="cpu")), default_generator(device)
    shared_state = generator.get_state()
    generator.manual_seed(seed + rank)
    return shared_state


@never_compiled
def _restore(shared_state: Tensor, device: torch.device) -> None:
    default_generator(device).set_state(shared_state)
