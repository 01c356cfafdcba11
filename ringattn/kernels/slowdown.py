"""Warn when `"auto"` has to take a kernel that is several times slower than usual on this GPU."""

import warnings
from collections.abc import Callable
from dataclasses import replace

from ringattn.kernels.contract import Kernel, Problem
from ringattn.kernels.faults import known_fault

_SEVERAL_TIMES = 3
_NOTICEABLE = 1e11  # FLOPs a step: about a millisecond on a slow kernel.
_PACKAGES = {"flash_attn_4": "flash-attn-4", "flash_attn_2": "flash-attn"}
_compared: set[tuple[object, ...]] = set()  # Each configuration warns at most once.


def warn_if_slow(
    chosen: Kernel,
    problem: Problem,
    candidates: Callable[[], dict[str, Kernel]],
    why_not: Callable[[str], str | None],
) -> None:
    """`candidates` gives the kernels that `"auto"` considers, and `why_not` what kept one from this call."""
    key = chosen.name, problem.dtype, problem.sizes, problem.options
    if problem.device.type != "cuda" or key in _compared:
        return
    if chosen.name != "math" and problem.flops < _NOTICEABLE:
        return
    _compared.add(key)
    speed = _flops_per_second(chosen, problem)
    usual = replace(problem, head_size=128, value_size=128, options=(), deterministic=False)
    faster = [
        name
        for name, kernel in candidates().items()
        if not kernel.unsupported_reason(usual)
        and _flops_per_second(kernel, usual) >= _SEVERAL_TIMES * speed
        and not known_fault(name, usual)
    ]
    news = f"This call falls to the kernel {chosen.name!r}, several times slower than the usual ones"
    if chosen.name == "math":
        news = "No fused kernel takes this call, so it runs slowly in plain torch"
        faster += "triton", "flex", "efficient"
    reasons = {name: reason for name in faster if (reason := why_not(name))}
    if not reasons:
        return
    missing = [package for name, package in _PACKAGES.items() if "unavailable" in reasons.get(name, "")]
    listed = "; ".join(f"{name}: {reason}" for name, reason in reasons.items())
    advice = f" To speed it up, install {' or '.join(missing)}." if missing else ""
    warnings.warn(f"{news} ({listed}).{advice}", stacklevel=2)


def _flops_per_second(kernel: Kernel, problem: Problem) -> float:
    """On long sequences. Where `seconds` is only a ranking, these are the speeds measured on an H100."""
    if kernel.name == "flex":  # It is ranked last because it compiles for seconds.
        return 400e12
    head_size, value_size = (max(size, 64) for size in problem.sizes)  # Smaller heads are slow on any kernel.
    long = replace(problem, head_size=head_size, value_size=value_size, flops=1e18, ragged=False)
    return long.flops / kernel.seconds(long)
