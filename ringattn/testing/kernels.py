"""Hold your own kernel to ringattn's contract."""

from dataclasses import replace

import torch

from ringattn.kernels import conformance, registry
from ringattn.kernels.contract import Problem, usable_device


def check_kernel(
    kernel: registry.KernelLike,
    *,
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
    head_size: int = 128,
) -> None:
    """Run a kernel (a name, an object or a function) on small problems, against float64 results.

    It checks the output, the log-sum-exp's base, shape and dtype, causal alignment, empty rows,
    strides, backward from a merged log-sum-exp, that one's gradient, and that no input changes.
    It needs no process group. By default it runs in bfloat16 on a GPU, and else in float32.

    Raises:
        AssertionError: On the first fault, which it names.
        ValueError: If the kernel is unavailable, or declares that it does not take this configuration.
    """
    device = usable_device(device)
    dtype = dtype or (torch.bfloat16 if device.type == "cuda" else torch.float32)
    problem = Problem(device=device, dtype=dtype, head_size=head_size, value_size=head_size, backward=False)
    requested = registry.requested(kernel)
    if not registry.is_function(requested):
        requested = registry.choose(requested, problem)
    supports = registry.judge(requested, problem).kernel.supports
    problem = replace(
        problem, backward=supports.backward, options=supports.options, keywords=("is_causal", "scale")
    )
    name, loaded, reason = registry.judge(requested, problem)
    if not (reason or loaded.supports.lse or loaded.lse_fault == type(loaded).lse_fault):
        reason = loaded.lse_fault  # The function returns an LSE, but the probe found it unusable.
    if reason := reason or conformance.first_fault(loaded, problem):
        raise AssertionError(f"The kernel {name!r} breaks the contract: {reason}")
