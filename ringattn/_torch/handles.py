"""Ways for an operator, which takes only tensors and plain values, to reach Python objects.

To `torch.compile` each is just another input, so a new sharder causes no recompile.
"""

import itertools
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.sym_node import DynamicInt

_numbers = itertools.count(2)  # The compiler treats 0 and 1 as constants.
_held: dict[int, Any] = {}


def hold(value: object) -> Tensor:
    """A handle: a CPU tensor with a number that stands for `value`, for as long as the tensor lives."""
    number = next(_numbers)
    handle = torch.full((), number, dtype=torch.int64, device="cpu")
    _held[number] = value
    weakref.finalize(handle.untyped_storage(), _held.pop, number).atexit = False
    return handle


def number(handle: Tensor) -> int:
    """A handle's number, for an operator in a CUDA graph, which takes no CPU tensor.

    `torch.compile` records one graph for each value of an integer input, so no graph is replayed
    for another object than its own.
    """
    return DynamicInt(int(handle))


def held(handle: Tensor | int) -> Any:
    if int(handle) not in _held:
        raise RuntimeError("The sharder of this call no longer exists. Keep it until backward has run.")
    return _held[int(handle)]


def anchor(value: object, device: torch.device) -> Tensor:
    """A tensor on any device that keeps `value` alive. A copy of it holds nothing."""
    tensor = torch.empty((), dtype=torch.int64, device=device)
    vars(tensor.untyped_storage())["ringattn"] = value
    return tensor


def anchored(tensor: Tensor) -> Any:
    return vars(tensor.untyped_storage()).get("ringattn")
