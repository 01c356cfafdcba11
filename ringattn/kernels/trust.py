"""Where a built-in kernel has never been run, `"auto"` takes it only after it passes a self-check."""

import warnings
from dataclasses import replace

from ringattn.kernels.conformance import first_fault
from ringattn.kernels.contract import Kernel, Problem
from ringattn.tensors import hardware

NEVER_RUN = ("flash_attn_3",)  # Its adapter has met only a stand-in.
_ALWAYS_CHECKED = (*NEVER_RUN, "flash_attn_2", "xformers")  # A release's number says little about its build.
# What else, besides the GPU and torch, decides which code a kernel runs.
_PACKAGES = {
    "flash_attn_4": ("flash-attn-4",),
    "cudnn": ("cudnn",),
    "triton": ("triton",),
    "flex": ("triton",),
}


def is_trusted(kernel: Kernel, problem: Problem) -> bool:
    """Whether `"auto"` may take this loaded built-in kernel. It checks each configuration once."""
    if not _needs_self_check(kernel, problem):
        return True
    problem = _configuration(problem)
    passed = vars(kernel).setdefault("_passed", {})  # Kept with the kernel, so that nothing else holds it.
    if problem not in passed:
        fault = first_fault(kernel, problem)
        passed[problem] = not fault
        if fault:
            warnings.warn(
                f"kernel='auto' leaves out {kernel.name!r}, which failed its self-check: {fault}",
                stacklevel=2,
            )
    return passed[problem]


def has_failed(kernel: Kernel, problem: Problem) -> bool:
    """Whether its self-check has been run for such a problem, and has failed."""
    return vars(kernel).get("_passed", {}).get(_configuration(problem)) is False


def _needs_self_check(kernel: Kernel, problem: Problem) -> bool:
    name = type(kernel).name  # The object may have been renamed.
    if name in _ALWAYS_CHECKED:
        return True
    if problem.device.type != "cuda" or name == "math":  # Plain torch is what the self-check compares with.
        return False
    return not hardware.is_tested(problem.device, *_PACKAGES.get(name, ()))


def _configuration(problem: Problem) -> Problem:
    """Without what changes from batch to batch."""
    return replace(problem, keywords=(), flops=0, tiles=1, layers=1, ragged=False)
