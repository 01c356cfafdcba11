"""Launch a Triton kernel at a fraction of the host's usual cost."""

from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from ringattn.replay import constant, launched

_LAUNCHES_KEPT = 4096


@cache
def _has_triton() -> bool:
    return find_spec("triton") is not None


def suits_triton(tensor: Tensor) -> bool:
    return tensor.is_cuda and tensor.dtype != torch.float64 and tensor.numel() > 0 and _has_triton()


class Program:
    """A kernel whose parameters are tensors, descriptors or None first, and then numbers.

    Triton inspects every argument of every launch to find the compiled variant. Here a launch that
    repeats, as each layer's does, goes straight to the variant that it had before.
    """

    def __init__(self, kernel: Any) -> None:
        self.kernel = kernel
        self._compiled: dict[Any, Any] = {}

    def __call__(
        self, programs: int, tensors: Sequence[Any], numbers: tuple[Any, ...], **options: int
    ) -> None:
        """The first of `tensors` gives the device. `numbers` must fix each descriptor's tile."""
        device = tensors[0].get_device()
        kinds = [(t.dtype, t.data_ptr() % 16) if isinstance(t, Tensor) else t is None for t in tensors]
        key = device, numbers, *kinds, *options.values()
        with torch.cuda.device(device):
            if compiled := self._compiled.get(key):
                compiled[programs, 1, 1](*tensors, *numbers)
            else:
                if len(self._compiled) >= _LAUNCHES_KEPT:
                    self._compiled.clear()
                first_launch = constant(self.kernel[(programs,)])
                compiled = self._compiled[key] = first_launch(*tensors, *numbers, **options)
        launched(compiled[programs, 1, 1], *tensors, *numbers)
