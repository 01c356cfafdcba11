"""Kernels by name, and the choice of one for a call."""

import math
import warnings
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from functools import cache
from importlib import import_module
from inspect import ismethod
from typing import Any, NamedTuple, TypeAlias
from weakref import WeakKeyDictionary

from ringattn.kernels.contract import Kernel, Problem
from ringattn.kernels.function import Function
from ringattn.scopes import Scope

KernelLike: TypeAlias = str | Kernel | Callable[..., Any]

# Each name is a module of `adapters`, which holds this class.
BUILT_IN = {
    "flash_attn_4": "FlashAttn4",
    "cudnn": "Cudnn",
    "triton": "Triton",
    "torch_flash": "TorchFlash",
    "efficient": "Efficient",
    "flex": "Flex",
    "math": "Math",
    "sdpa": "Sdpa",
    "sage": "Sage",
}

_registered: dict[str, Kernel] = {}
_adapted: dict[Hashable, Kernel] = {}
_ADAPTED_KEPT = 256
_load_faults: WeakKeyDictionary[Kernel, str | None] = WeakKeyDictionary()
_override: Scope[KernelLike] = Scope()


class Verdict(NamedTuple):
    """One kernel's answer to one problem."""

    name: str
    kernel: Kernel
    fault: str | None  # Why it cannot run; None if it can.


def register_kernel(kernel: Kernel) -> None:
    """Make a kernel available by its name. `"auto"` considers it if it declares its `tflops`."""
    if not isinstance(kernel, Kernel):
        raise TypeError(f"register_kernel takes an instance of ringattn.Kernel; got {kernel!r}.")
    if kernel.name in ("auto", *BUILT_IN):
        raise ValueError(f"The name {kernel.name!r} is ringattn's own. Give the kernel another `name`.")
    _registered[kernel.name] = kernel


def use_kernel(kernel: KernelLike) -> AbstractContextManager[None]:
    """Within this context, `kernel="auto"` means this kernel. Backward and recomputation keep it."""
    check_kernel_argument(kernel)
    return _override.set(kernel)


def requested(kernel: KernelLike) -> KernelLike:
    """What a call's `kernel` argument stands for here and now."""
    if isinstance(kernel, str) and kernel == "auto" and (override := _override.get()) is not None:
        kernel = override
    if isinstance(kernel, str) and kernel not in names():
        return kernel
    return _object(kernel).current()


def names() -> list[str]:
    return [*BUILT_IN, *_registered]


def check_kernel_argument(kernel: Any) -> None:
    if isinstance(kernel, str):
        if kernel not in ("auto", *names()):
            raise ValueError(
                f"kernel is {kernel!r}; expected 'auto' or one of {', '.join(map(repr, names()))}."
            )
    elif isinstance(kernel, type) or not (callable(kernel) or _has_methods(kernel)):
        raise TypeError(
            f"kernel must be a name, an object with forward and backward, or a function; got {kernel!r}."
        )


@cache
def built_in(name: str) -> Kernel:
    return getattr(import_module(f"ringattn.kernels.adapters.{name}"), BUILT_IN[name])()


def judge(kernel: KernelLike, problem: Problem) -> Verdict:
    check_kernel_argument(kernel)
    kernel = _object(kernel)
    name = kernel.name
    # The declaration comes first, so that no package is imported for a problem it cannot take.
    kernel = kernel.specialize(problem)
    return Verdict(name, kernel, kernel.misfit(problem) or _load_fault(kernel))


def fastest(problem: Problem) -> Verdict:
    """What `"auto"` takes. Only kernels that could win are loaded."""
    kernels = {
        name: kernel.specialize(problem)
        for name in names()
        if (kernel := _object(name)).supports.tflops and not kernel.supports.approximate
    }
    seconds = {
        name: kernel.seconds(problem) for name, kernel in kernels.items() if not kernel.misfit(problem)
    }
    for name in sorted(seconds, key=seconds.__getitem__):
        if seconds[name] < math.inf and not _load_fault(kernels[name]) and kernels[name].trusted(problem):
            return Verdict(name, kernels[name], None)
    return judge("math", problem)


def choose(kernel: KernelLike, problem: Problem) -> Kernel:
    automatic = isinstance(kernel, str) and kernel == "auto"
    verdict = fastest(problem) if automatic else judge(kernel, problem)
    if verdict.fault:
        fitting = [name for name in names() if not judge(name, problem).fault]
        raise ValueError(
            f"The kernel {verdict.name!r} cannot take this call: {verdict.fault}. "
            f"These can: {', '.join(map(repr, fitting)) or 'none'}."
        )
    if automatic and verdict.name == "math" and problem.device.type == "cuda":
        _warn_unfused("; ".join(f"{name}: {judge(name, problem).fault}" for name in ("triton", "flex")))
    return verdict.kernel


@cache
def _warn_unfused(reasons: str) -> None:
    warnings.warn(
        f"No fused kernel takes this call, so it runs slowly in plain torch ({reasons}).", stacklevel=2
    )


def _load_fault(kernel: Kernel) -> str | None:
    if kernel not in _load_faults:
        try:
            kernel.load()
            _load_faults[kernel] = None
        except Exception as error:  # Broken installs raise anything.
            _load_faults[kernel] = f"it is unavailable ({type(error).__name__}: {error})"
    return _load_faults[kernel]


def _object(kernel: KernelLike) -> Kernel:
    if isinstance(kernel, str):
        return _registered.get(kernel) or built_in(kernel)
    if isinstance(kernel, Kernel):
        return kernel
    # Kept, so that a function is probed once. A method is a new object each time that it is looked up.
    key = kernel if ismethod(kernel) else id(kernel)
    if key not in _adapted:
        if len(_adapted) >= _ADAPTED_KEPT:
            _adapted.clear()
        _adapted[key] = Function(kernel) if is_function(kernel) else _Wrapped(kernel)
    return _adapted[key]


def is_function(kernel: Any) -> bool:
    kernel = kernel.function if isinstance(kernel, Function) else kernel
    return callable(kernel) and not _has_methods(kernel)


def _has_methods(kernel: Any) -> bool:
    return callable(getattr(kernel, "forward", None)) and callable(getattr(kernel, "backward", None))


class _Wrapped(Kernel):
    """An object that has the two methods but is no `Kernel`."""

    def __init__(self, kernel: Any) -> None:
        self.wrapped = kernel
        self.name = getattr(kernel, "name", type(kernel).__name__)
        self.supports = getattr(kernel, "supports", self.supports)
        self.forward, self.backward = kernel.forward, kernel.backward  # type: ignore[method-assign]
