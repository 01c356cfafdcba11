"""A recipe for saving memory, and how it runs one layer."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, fields
from typing import Any, TypeVar

import torch
from torch import nn

from ringattn.memory.checkpointing import checkpoint
from ringattn.memory.forward_state import ForwardState
from ringattn.memory.offloading import offload

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class Memory:
    """How `parallelize` saves memory. Every recipe gives the same loss and gradients.

    Args:
        checkpoint: Recompute each layer in backward, and keep only its input.
        keep_attention: Spare attention from that, by keeping its output and LSE too.
        tile: Run all that treats each token alone in pieces, and attention a few heads at a time.
        offload: Hold what was kept for backward in host memory.

    Raises:
        TypeError: A value is no boolean.

    Example:
        recipe = ringattn.Memory(checkpoint=True, keep_attention=True)
    """

    checkpoint: bool = False
    keep_attention: bool = False
    tile: bool = False
    offload: bool = False

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not isinstance(value, bool):
                raise TypeError(f"{name} must be True or False; got {value!r}.")

    def __repr__(self) -> str:
        return (
            f"Memory({', '.join(f'{each.name}=True' for each in fields(self) if getattr(self, each.name))})"
        )


def check_memory(memory: object) -> None:
    if not (memory is None or isinstance(memory, Memory) or (isinstance(memory, str) and memory == "auto")):
        raise ValueError(f'memory is {memory!r}; expected None, "auto" or a ringattn.Memory.')


def run_layer(recipe: Memory, layer: nn.Module, forward: Callable[..., T], *args: Any) -> T:
    """With the recipe's checkpoint and offloading. Only `args` are offloaded, and not a closure's tensors."""
    if not torch.is_grad_enabled():
        return forward(*args)
    with offload() if recipe.offload else nullcontext():
        if not recipe.checkpoint:
            return forward(*args)
        state = ForwardState(layer.modules())

        def as_in_forward(*inputs: Any) -> T:
            with state.restored():
                return forward(*inputs)

        output = checkpoint(as_in_forward, *args, keep_attention=recipe.keep_attention)
        state.record()
        return output
