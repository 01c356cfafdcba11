"""Whether Triton works on a GPU. Where it does not, merges and message copies run in plain torch."""

import os
import shutil
import warnings
from collections.abc import Callable
from functools import cache
from importlib import import_module

import torch
from torch import Tensor

from ringattn.tensors import hardware

_CPU = torch.device("cpu")
Trial = Callable[[torch.device], dict[str, Tensor]]
_trials: list[Trial] = []
_usable: dict[torch.device, bool] = {}


def suits_triton(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether merges and message copies take their Triton kernels."""
    if device.type != "cuda" or dtype == torch.float64:
        return False
    if device not in _usable:
        _usable[device] = True  # So that the self-check's own merges and copies take Triton.
        reason = unavailable_reason(device)
        if not (reason or hardware.is_tested(device, "triton")):
            reason = self_check(device)
        _usable[device] = not reason
        if reason and hardware.gpu(device).capability >= (8, 0):  # On older GPUs there is no remedy.
            warnings.warn(
                f"ringattn merges and packs in plain torch, which is slower: {reason}.", stacklevel=2
            )
    return _usable[device]


def is_tested_in_triton(device: torch.device, dtype: torch.dtype) -> bool:
    """For the kernels that have no self-check: they serve 16 bits, and only where they have been run."""
    return dtype.itemsize == 2 and suits_triton(device, dtype) and hardware.is_tested(device, "triton")


@cache
def unavailable_reason(device: torch.device) -> str | None:
    """Why no Triton kernel can run on this GPU, with what to install."""
    if hardware.gpu(device).capability < (8, 0):
        return "Triton needs compute capability 8.0"
    try:
        runtime = import_module("triton.runtime")
    except Exception as error:  # Broken installs raise anything.
        return f"Triton does not import ({type(error).__name__}: {error}); install triton"
    # It builds its launchers in C. A warm cache would hide a missing compiler only until a new kernel.
    if not any(map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"])):
        return "Triton needs a C compiler; install gcc, or name one in CC"
    try:
        runtime.driver.active.get_current_target()
    except Exception as error:
        return (
            f"Triton cannot start ({error!r}); if Python.h is missing, install Python's development headers"
        )
    return None


def self_check(device: torch.device) -> str | None:
    """How a small merge and a message's round trip on this device differ from plain torch's, if they do."""
    try:
        results = _merge_and_copy(device)
    except Exception as error:
        return f"Triton failed its self-check with {error!r}"
    for (name, result), truth in zip(results.items(), _merge_and_copy(_CPU).values(), strict=True):
        if not torch.allclose(result.float(), truth.float(), rtol=0, atol=0.01):
            return f"Triton failed its self-check with a wrong {name}"
    return None


def trial(function: Trial) -> Trial:
    """Add a small use of a Triton kernel to the self-check. It returns its results by name."""
    _trials.append(function)
    return function


def sample(*shape: int, device: torch.device, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.arange(torch.Size(shape).numel(), device=_CPU).sin().view(shape).to(device, dtype)


def _merge_and_copy(device: torch.device) -> dict[str, Tensor]:
    with torch.cuda.device_of(torch.empty(0, device=device)):  # Triton launches on the current device.
        return {name: result.cpu() for run in _trials for name, result in run(device).items()}
