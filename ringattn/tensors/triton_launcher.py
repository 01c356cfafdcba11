"""Launch a Triton kernel at a fraction of the usual CPU overhead."""

from collections.abc import Callable, Sequence
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

_LAUNCHES_CACHED = 4096


@cache
def suits_triton(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cuda" and dtype != torch.float64 and find_spec("triton") is not None


class Launcher:
    """A kernel whose parameters are tensors, TMA descriptors or None first, and then numbers.

    Triton inspects every argument of every launch to find the compiled variant. Here a launch that
    repeats, as each layer's does, goes straight to the variant that it had before.
    """

    def __init__(self, kernel: Any) -> None:
        self.kernel = kernel
        self._launches: dict[Any, Callable[..., None]] = {}

    def __call__(
        self, programs: int, tensors: Sequence[Any], numbers: tuple[Any, ...], **options: int
    ) -> None:
        """The tensors must be on the current device. `numbers` must fix each descriptor's tile."""
        arguments, key = [], [programs, numbers, tensors[0].get_device(), *options.values()]
        for tensor in tensors:
            if isinstance(tensor, Tensor):
                address = tensor.data_ptr()
                arguments.append(address)
                key += tensor.dtype, address % 16
            else:
                arguments.append(tensor)
                key.append(tensor is None)
        if launch := self._launches.get(tuple(key)):
            launch(*arguments, *numbers)
        elif compiled := self.kernel[(programs,)](*tensors, *numbers, **options):  # None if interpreted.
            if len(self._launches) >= _LAUNCHES_CACHED:
                self._launches.clear()
            self._launches[tuple(key)] = compiled[programs, 1, 1]
