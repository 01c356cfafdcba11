"""Launch a Triton kernel at a fraction of the usual CPU overhead."""

from collections.abc import Callable, Sequence
from functools import cache
from importlib.util import find_spec
from operator import attrgetter, itemgetter
from typing import Any

import torch
from torch import Tensor

_LAUNCHES_CACHED = 4096
_DTYPE, _MISALIGNMENT = attrgetter("dtype"), (15).__and__


@cache
def suits_triton(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cuda" and dtype != torch.float64 and find_spec("triton") is not None


class Launcher:
    """A kernel whose parameters are tensors, TMA descriptors or None first, and then numbers.

    Triton inspects every argument of every launch to find the compiled variant. Here a launch that
    repeats goes straight to the variant that it had before.
    """

    def __init__(self, kernel: Any) -> None:
        self.kernel = kernel
        self._launches: dict[Any, Callable[..., None]] = {}

    def __call__(
        self, programs: int, tensors: Sequence[Any], numbers: tuple[Any, ...], **options: int
    ) -> Any:
        """The tensors must be on the current device. `numbers` must fix each descriptor's tile.

        Returns the compiled launch, which takes the same arguments with addresses for tensors.
        """
        kinds = [(t.dtype, t.data_ptr() % 16) if isinstance(t, Tensor) else t is None for t in tensors]
        key = programs, numbers, tensors[0].get_device(), *options.values(), *kinds
        if launch := self._launches.get(key):
            launch(*tensors, *numbers)
        elif compiled := self.kernel[(programs,)](*tensors, *numbers, **options):  # None if interpreted.
            if len(self._launches) >= _LAUNCHES_CACHED:
                self._launches.clear()
            launch = self._launches[key] = compiled[programs, 1, 1]
        return launch


class Site:
    """One place in a schedule that launches a kernel. From run to run, usually only addresses change."""

    def __init__(self) -> None:
        self._last: tuple[Any, ...] = (None,) * 5

    def launch(self, tensors: Sequence[Tensor], describe: Callable[..., Any], *context: Any) -> None:
        """`tensors` must have the same shapes at every run.

        If their layouts are new, `describe(*context)` gives the launcher, the number of programs, the
        pointers and the numbers. A pointer is a position in `tensors`, a constant table, or None.
        """
        addresses = list(map(Tensor.data_ptr, tensors))
        layouts = [*map(_DTYPE, tensors), *map(Tensor.stride, tensors), *map(_MISALIGNMENT, addresses)]
        last_layouts, launch, pick, constants, _ = self._last
        if layouts == last_layouts and launch:
            launch(*pick(addresses + constants))
            return
        launcher, programs, pointers, numbers = describe(*context)
        launch = launcher(programs, [tensors[p] if type(p) is int else p for p in pointers], numbers)
        constants = [p.data_ptr() if isinstance(p, Tensor) else p for p in pointers] + list(numbers)
        places = [
            p if type(p) is int else len(tensors) + i
            for i, p in enumerate([*pointers, *[None] * len(numbers)])
        ]
        self._last = layouts, launch, itemgetter(*places), constants, pointers  # It keeps the tables alive.
