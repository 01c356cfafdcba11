"""Launch a Triton kernel at a fraction of the usual CPU overhead."""

from collections.abc import Callable, Sequence
from functools import cached_property
from operator import attrgetter, itemgetter
from typing import Any

from torch import Tensor

from ringattn._torch.private import triton_launch

TENSORS_PER_LAUNCH = 3  # How many the programs that pack, merge and poison take.
_DTYPE = attrgetter("dtype")


class Launcher:
    """A kernel whose parameters are tensors, TMA descriptors or None first, and then numbers."""

    def __init__(self, kernel: Any) -> None:
        self.kernel = kernel
        self._variants: dict[Any, Any] = {}

    def __call__(self, programs: int, pointers: Sequence[Any], numbers: Sequence[Any], **options: int) -> Any:
        """Launch on the current device. Returns a function that does so again, given addresses."""
        device = pointers[0].get_device()
        kinds: list[Any] = [
            (p.dtype, p.data_ptr() % 16) if isinstance(p, Tensor) else p is None for p in pointers
        ]
        # Triton compiles a variant for each constant, and for integers that are 1, aligned or wide.
        kinds += [
            n if is_constant else type(n) is int and (n >> 31, is_specialized and (n == 1, n % 16))
            for n, (is_constant, is_specialized) in zip(
                numbers, self._parameters[len(pointers) :], strict=False
            )
        ]
        key = device, *options.values(), *kinds
        if compiled := self._variants.get(key):
            launch = triton_launch(compiled, programs, device)
            launch(*pointers, *numbers)
            return launch
        compiled = self._variants[key] = self.kernel[(programs,)](*pointers, *numbers, **options)
        return compiled and triton_launch(compiled, programs, device)  # The interpreter compiles nothing.

    @cached_property
    def _parameters(self) -> list[tuple[bool, bool]]:
        return [(p.is_constexpr, not p.do_not_specialize) for p in getattr(self.kernel, "params", ())]


class Site:
    """One place in a schedule that launches a kernel. From run to run, usually only addresses change."""

    def __init__(self) -> None:
        self._last: tuple[Any, ...] = (None,) * 5

    def launch(
        self, tensors: Sequence[Tensor], descriptors: list[Any], describe: Callable[..., Any], *context: Any
    ) -> None:
        """`tensors` must have the same shapes at every run.

        If their layouts are new, `describe(*context)` gives a `Launcher` and its arguments. There a
        pointer is a constant table, None, or a position in `tensors` and then `descriptors`.
        """
        addresses = list(map(Tensor.data_ptr, tensors))
        layouts = [*map(_DTYPE, tensors), *map(Tensor.stride, tensors), *[a % 16 for a in addresses]]
        last_layouts, launch, pick, constants, _ = self._last
        if layouts == last_layouts and launch:
            launch(*pick(addresses + descriptors + constants))
            return
        launcher, programs, pointers, numbers = describe(*context)
        given = [*tensors, *descriptors]
        launch = launcher(programs, [given[p] if type(p) is int else p for p in pointers], numbers)
        constants = [*(p.data_ptr() if isinstance(p, Tensor) else p for p in pointers), *numbers]
        places = [p if type(p) is int else len(given) + i for i, p in enumerate(pointers)]
        pick = itemgetter(*places, *range(len(given) + len(pointers), len(given) + len(constants)))
        self._last = layouts, launch, pick, constants, pointers  # The last keeps the tables alive.
