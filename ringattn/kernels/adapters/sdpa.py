"""Whichever of torch's kernels `scaled_dot_product_attention` would take.

That function returns no log-sum-exp, so the kernel's own adapter does the work.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch.backends import cuda as backends
from torch.nn.attention import SDPBackend

from ringattn._torch.private import sdpa_priority
from ringattn.kernels.adapters.base import Adapter
from ringattn.kernels.adapters.cudnn import Cudnn
from ringattn.kernels.adapters.efficient import Efficient
from ringattn.kernels.adapters.math import Math
from ringattn.kernels.adapters.torch_flash import TorchFlash
from ringattn.kernels.contract import Kernel, Problem

_BACKENDS: dict[int, tuple[Any, Callable[[], bool]]] = {
    SDPBackend.CUDNN_ATTENTION.value: (Cudnn(), backends.cudnn_sdp_enabled),
    SDPBackend.FLASH_ATTENTION.value: (TorchFlash(), backends.flash_sdp_enabled),
    SDPBackend.EFFICIENT_ATTENTION.value: (Efficient(), backends.mem_efficient_sdp_enabled),
    SDPBackend.MATH.value: (Math(), backends.math_sdp_enabled),
}


class Sdpa(Adapter):
    name = "sdpa"

    def current(self) -> Kernel:
        return _one_for(_enabled())

    def specialize(self, problem: Problem) -> Kernel:
        # Where an adapter takes less than its kernel does, the next in torch's order steps in.
        backends = [*_dispatched(problem), *sorted(_enabled(), key=SDPBackend.MATH.value.__eq__)]
        kernels = [_BACKENDS[backend][0].specialize(problem) for backend in backends]
        fitting = (k for k in kernels if not (k.unsupported_reason(problem) or k.known_fault(problem)))
        return next(fitting, self)

    def unsupported_reason(self, problem: Problem) -> str | None:
        enabled = ", ".join(_BACKENDS[backend][0].name for backend in _enabled()) or "none"
        return f"no back end that sdpa_kernel leaves on ({enabled}) takes it"


def _enabled() -> tuple[int, ...]:
    return tuple(b for b in sdpa_priority() if b in _BACKENDS and _BACKENDS[b][1]())


@cache
def _one_for(enabled: tuple[int, ...]) -> Sdpa:
    return Sdpa()


def _dispatched(problem: Problem) -> list[int]:
    """torch's own choice, if it has one."""
    q, v = (
        torch.empty(
            1, 1, 128, size, dtype=problem.dtype, device=problem.device, requires_grad=problem.backward
        )
        for size in (problem.head_size, problem.value_size)
    )
    try:
        with torch.enable_grad():
            choice = torch.ops.aten._fused_sdp_choice.default(q, q, v)
    except RuntimeError:
        return []
    return [choice] if choice in _enabled() else []
