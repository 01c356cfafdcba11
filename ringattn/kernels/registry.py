"""Kernels by name, and the choice of one for a call."""

import itertools
import math
import warnings
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cache, partial
from importlib import import_module
from inspect import signature
from typing import Any, NamedTuple, TypeAlias

import torch

from ringattn._torch.recomputation import Scope
from ringattn.kernels.adapters.base import Adapter
from ringattn.kernels.contract import Kernel, Problem
from ringattn.kernels.function import Function
from ringattn.kernels.vetting.conformance import first_fault
from ringattn.kernels.vetting.probe import OWN_PARAMETERS
from ringattn.kernels.vetting.verdicts import remembered, verdicts

KernelLike: TypeAlias = str | Kernel | Callable[..., Any]

# Each name is a module of `adapters`, which holds this class.
BUILT_IN = {
    "flash_attn_4": "FlashAttn4",
    "flash_attn_3": "FlashAttn3",
    "cudnn": "Cudnn",
    "triton": "Triton",
    "torch_flash": "TorchFlash",
    "flash_attn_2": "FlashAttn2",
    "xformers": "XFormers",
    "efficient": "Efficient",
    "flex": "Flex",
    "indexed": "Indexed",
    "cudnn_sparse": "CudnnSparse",
    "math": "Math",
    "sdpa": "Sdpa",
    "sage": "Sage",
    "fp8": "Fp8",
}

_SEVERAL_TIMES = 3
_NOTICEABLE = 1e11  # FLOPs a step: about a millisecond on a slow kernel.

_registered: dict[str, Kernel] = {}
_numbers = itertools.count()
_override: Scope[KernelLike] = Scope()


class Verdict(NamedTuple):
    """One kernel's answer to one problem."""

    name: str
    kernel: Kernel
    reason: str | None  # Why it cannot run; None if it can.


def register_kernel(kernel: Kernel) -> None:
    """Make a kernel available by its name. `"auto"` considers it if it declares its `tflops`.

    Register it on every rank, before the first call of `attention`.

    Args:
        kernel: A `Kernel`, or any object with its `forward` and `backward`.

    Raises:
        TypeError: It is a class, or lacks one of the methods.
        ValueError: Its name is "auto" or a built-in kernel's.

    Example:
        kernel = ringattn.kernels.configure("math", tile=128)
        kernel.name = "small_tiles"
        ringattn.register_kernel(kernel)
        q, k, v = torch.randn(3, 1, 4, 100, 32, device=device)
        out = ringattn.attention(q, k, v, kernel="small_tiles")
    """
    if isinstance(kernel, type) or not _has_methods(kernel):
        raise TypeError(f"register_kernel takes an object with forward and backward; got {kernel!r}.")
    given = kernel
    kernel = given if isinstance(given, Kernel) else _Wrapped(lambda: given)
    if kernel.name in ("auto", *BUILT_IN):
        raise ValueError(f"The name {kernel.name!r} is ringattn's own. Give the kernel another `name`.")
    _registered[kernel.name] = kernel


def generation() -> tuple[Hashable, ...]:
    """Changes when a kernel is registered, which may change what `"auto"` takes."""
    return tuple(map(identity, _registered.values()))


def identity(kernel: object) -> int:
    """For the keys of caches that do not hold the kernel: unlike its id, no later kernel gets it."""
    return remembered(kernel, "identity", lambda: next(_numbers))


def configure(name: str, /, **settings: Any) -> Kernel:
    """A built-in kernel with settings of its own. Make it once, and reuse it.

    Args:
        name: A built-in kernel's name, as `list_kernels` gives it.
        settings: That kernel's settings, such as `tile` for "math" or `kernel_options` for "flex".

    Returns:
        A kernel to pass as `kernel=`.

    Raises:
        ValueError: No built-in kernel has this name.
        TypeError: The kernel has no such setting.

    Example:
        small_tiles = ringattn.kernels.configure("math", tile=128)
        q, k, v = torch.randn(3, 1, 4, 100, 32, device=device)
        out = ringattn.attention(q, k, v, kernel=small_tiles)
    """
    if name not in BUILT_IN:
        raise ValueError(f"name is {name!r}; expected one of {', '.join(map(repr, BUILT_IN))}.")
    adapter = getattr(import_module(f"ringattn.kernels.adapters.{name}"), BUILT_IN[name])
    try:
        signature(adapter).bind(**settings)
    except TypeError:
        known = ", ".join(signature(adapter).parameters) or "none"
        raise TypeError(f"Got the settings {', '.join(settings)}, but {name!r} has {known}.") from None
    return adapter(**settings)


def use_kernel(kernel: KernelLike) -> AbstractContextManager[None]:
    """Set what `kernel="auto"` means, for code that you cannot edit.

    Backward and checkpointed recomputation keep the forward's kernel, also after the context exits.
    Contexts nest, and each thread has its own.

    Args:
        kernel: Any `kernel` of `attention`.

    Returns:
        A context manager.

    Raises:
        ValueError: No kernel has this name.
        TypeError: It is not a name, a kernel object or a function.

    Example:
        q, k, v = torch.randn(3, 1, 4, 100, 32, device=device)
        with ringattn.use_kernel("math"):
            out = ringattn.attention(q, k, v, is_causal=True)
    """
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


def check_trainable(kernel: Any) -> None:
    """Asked outside the operator, where grad mode shows: parameters may train though q, k and v do not."""
    if torch.is_grad_enabled() and _has_parameters(kernel):
        raise ValueError(f"The kernel {type(kernel).__name__!r} cannot take this call: {OWN_PARAMETERS}.")


@cache
def built_in(name: str) -> Kernel:
    return configure(name)


def judge(kernel: KernelLike, problem: Problem) -> Verdict:
    check_kernel_argument(kernel)
    kernel = _object(kernel)
    name = kernel.name
    if problem.backward and not isinstance(kernel, Function) and _has_parameters(source_of(kernel)):
        return Verdict(name, kernel, OWN_PARAMETERS)
    # The declaration comes first, so that no package is imported for a problem it cannot take.
    kernel = kernel.specialize(problem)
    reason = kernel.unsupported_reason(problem)
    if not reason and isinstance(kernel, Adapter):
        reason = kernel.known_fault(problem)
    return Verdict(name, kernel, reason or remembered(kernel, "load", partial(_load, kernel)))


def fastest(problem: Problem) -> Verdict:
    """What `"auto"` takes. Only kernels that could win are loaded."""
    seconds = {
        name: kernel.seconds(problem)
        for name, kernel in _candidates(problem).items()
        if not kernel.unsupported_reason(problem)
    }
    for name in sorted(seconds, key=seconds.__getitem__):
        if seconds[name] < math.inf:
            verdict = judge(name, problem)
            if not verdict.reason and not _fails_self_check(verdict.kernel, problem):
                return verdict
    return judge("math", problem)


def choose(kernel: KernelLike, problem: Problem) -> Kernel:
    automatic = isinstance(kernel, str) and kernel == "auto"
    verdict = fastest(problem) if automatic else judge(kernel, problem)
    if verdict.reason:
        fitting = [name for name in names() if not judge(name, problem).reason]
        raise ValueError(
            f"The kernel {verdict.name!r} cannot take this call: {verdict.reason}. "
            f"These can: {', '.join(map(repr, fitting)) or 'none'}."
        )
    if automatic and isinstance(verdict.kernel, Adapter) and problem.device.type == "cuda":
        _warn_if_slow(verdict.kernel, problem)
    return verdict.kernel


def _candidates(problem: Problem) -> dict[str, Kernel]:
    """The kernels that `"auto"` considers."""
    return {
        name: kernel.specialize(problem)
        for name in names()
        if (kernel := _object(name)).supports.tflops and not kernel.supports.approximate
    }


def _load(kernel: Kernel) -> str | None:
    try:
        kernel.load()
    except Exception as error:  # Broken installs raise anything.
        return f"it is unavailable ({type(error).__name__}: {error})"
    return None


def _fails_self_check(kernel: Kernel, problem: Problem) -> bool:
    """Where a built-in kernel has never been run, `"auto"` first holds it to the contract."""

    def fails() -> bool:
        if fault := first_fault(kernel, _configuration(problem)):
            message = f"kernel='auto' leaves out {kernel.name!r}, which failed its self-check: {fault}"
            warnings.warn(message, stacklevel=2)
        return fault is not None

    is_untried = isinstance(kernel, Adapter) and kernel.needs_self_check(problem)
    return is_untried and remembered(kernel, _configuration(problem), fails)


def _configuration(problem: Problem) -> Problem:
    """Without what changes from batch to batch."""
    return replace(problem, keywords=(), flops=0, tiles=1, layers=1, ragged=False)


def _warn_if_slow(chosen: Adapter, problem: Problem) -> None:
    """Once for each configuration, if the kernel is several times slower than usual on this GPU."""
    question, is_plain = ("speed", problem.dtype, problem.sizes, problem.options), chosen.name == "math"
    is_noticeable = is_plain or (problem.flops >= _NOTICEABLE and "indices" not in problem.options)
    if question in verdicts(chosen) or not is_noticeable:
        return
    speed = verdicts(chosen)[question] = chosen.flops_per_second(problem)
    usual = replace(problem, head_size=128, value_size=128, options=(), deterministic=False)
    fused = ("indexed",) if "indices" in problem.options else ("triton", "flex", "efficient")
    reasons, missing = [], []
    for name, kernel in _candidates(problem).items():
        if isinstance(kernel, Adapter) and (
            (is_plain and name in fused)
            or (
                not kernel.unsupported_reason(usual)
                and kernel.flops_per_second(usual) >= _SEVERAL_TIMES * speed
                and not kernel.known_fault(usual)
            )
        ):
            has_failed = verdicts(kernel).get(_configuration(problem))
            if reason := "it failed its self-check" if has_failed else judge(name, problem).reason:
                reasons.append(f"{name}: {reason}")
                missing += [kernel.package] if kernel.package and "unavailable" in reason else []
    news = f"This call falls to the kernel {chosen.name!r}, several times slower than the usual ones"
    if is_plain:
        news = "No fused kernel takes this call, so it runs slowly in plain torch"
    if reasons:
        advice = f" To speed it up, install {' or '.join(missing)}." if missing else ""
        warnings.warn(f"{news} ({'; '.join(reasons)}).{advice}", stacklevel=2)


def _object(kernel: KernelLike) -> Kernel:
    if isinstance(kernel, str):
        return _registered.get(kernel) or built_in(kernel)
    if isinstance(kernel, Kernel):
        return kernel
    wrapper = Function if is_function(kernel) else _Wrapped
    return remembered(kernel, "wrapper", partial(wrapper, verdicts(kernel)["reference"]))


def source_of(kernel: Kernel) -> Any:
    """The function or object that the user gave."""
    return kernel.source() if isinstance(kernel, Function | _Wrapped) else kernel


def is_built_in(kernel: Kernel) -> bool:
    return isinstance(kernel, Adapter)


def is_function(kernel: Any) -> bool:
    kernel = kernel.source() if isinstance(kernel, Function) else kernel
    return callable(kernel) and not _has_methods(kernel)


def _has_parameters(kernel: Any) -> bool:
    return isinstance(kernel, torch.nn.Module) and any(p.requires_grad for p in kernel.parameters())


def _has_methods(kernel: Any) -> bool:
    return callable(getattr(kernel, "forward", None)) and callable(getattr(kernel, "backward", None))


class _Wrapped(Kernel):
    """An object that has the two methods but is no `Kernel`."""

    def __init__(self, source: Callable[[], Any]) -> None:
        self.source, kernel = source, source()
        self.name = getattr(kernel, "name", type(kernel).__name__)
        self.supports = getattr(kernel, "supports", self.supports)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.source().forward(*args, **kwargs)

    def backward(self, *args: Any, **kwargs: Any) -> Any:
        return self.source().backward(*args, **kwargs)
