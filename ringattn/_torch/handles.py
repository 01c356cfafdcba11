"""Ways for an operator, which takes only tensors and plain values, to reach Python objects.

To `torch.compile` each is just another input, so a new sharder causes no recompile.
"""

import itertools
import os
import secrets
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.sym_node import DynamicInt

from ringattn._torch.private import before_free, keep_through_hooks, unseen_by_modes

_held: dict[int, Any] = {}
_numbers: Iterator[int]


def _start_numbering() -> None:
    """At random, so that a number in an exported program stands for nothing in another process."""
    global _numbers
    _numbers = itertools.count(2 + secrets.randbits(52))  # The compiler treats 0 and 1 as constants.


_start_numbering()
os.register_at_fork(after_in_child=_start_numbering)


def hold(value: object) -> Tensor:
    """A handle: a CPU tensor with a number that stands for `value`, for as long as the tensor lives."""
    number = next(_numbers)
    with unseen_by_modes():
        handle = torch.full((), number, dtype=torch.int64, device="cpu")
    vars(handle.untyped_storage())["ringattn"] = number
    _held[number] = value
    before_free(handle, _held.pop, number)
    return handle


def number(handle: Tensor) -> int:
    """A handle's number, for an operator in a CUDA graph, which takes no CPU tensor.

    `torch.compile` records one graph for each value of an integer input, so no graph is replayed
    for another object than its own.
    """
    return DynamicInt(anchored(handle))


def fake(handle: Tensor) -> Tensor:
    """A handle's copy that may be mixed with fake tensors. A tracer records its number."""
    return torch.tensor(anchored(handle), device="cpu")


def held(handle: Tensor | int) -> Any:
    if int(handle) not in _held:
        raise RuntimeError(
            "The sharder of this call does not exist in this process. Keep it until backward has run. "
            "An exported or traced program runs only in the process that made it, while its sharder lives."
        )
    return _held[int(handle)]


def anchor(value: object, device: torch.device) -> Tensor:
    """A tensor on any device that keeps `value` alive. A copy of it holds nothing."""
    with unseen_by_modes():
        tensor = torch.empty((), dtype=torch.int64, device=device)
    vars(tensor.untyped_storage())["ringattn"] = value
    return tensor


def anchored(tensor: Tensor) -> Any:
    return vars(tensor.untyped_storage()).get("ringattn")


def survive_offloading() -> None:
    """Call it in a compiled forward. Its graph saves handles and anchors, which hooks must not just copy."""
    keep_through_hooks(_holds_something)


def _holds_something(tensor: Tensor) -> bool:
    is_like_one = type(tensor) is Tensor and tensor.dtype == torch.int64 and not tensor.dim()
    return is_like_one and tensor.layout == torch.strided and anchored(tensor) is not None
