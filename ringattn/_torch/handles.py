"""Tensors that stand for Python objects.

An operator takes only tensors and plain values. A handle lets it reach a sharder or a plan, and
since `torch.compile` sees just another input, a new sharder causes no recompile.
"""

import itertools
import weakref
from typing import Any

import torch
from torch import Tensor

_numbers = itertools.count()
_held: dict[int, Any] = {}


def hold(value: object) -> Tensor:
    """A handle that keeps `value` alive for as long as it, or any view of it, lives."""
    number = next(_numbers)
    handle = torch.full((), number, dtype=torch.int64, device="cpu")
    _held[number] = value
    weakref.finalize(handle.untyped_storage(), _held.pop, number).atexit = False
    return handle


def held(handle: Tensor) -> Any:
    return _held[int(handle)]
