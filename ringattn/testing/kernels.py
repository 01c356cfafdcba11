"""Hold your own kernel to ringattn's contract."""

from dataclasses import replace

import torch

from ringattn.kernels import registry
from ringattn.kernels.adapters.indexed import Indexed
from ringattn.kernels.contract import Problem, usable_device
from ringattn.kernels.vetting import conformance


def check_kernel(
    kernel: registry.KernelLike,
    *,
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
    head_size: int = 128,
) -> None:
    """Run a kernel on small problems, and compare it with float64 results. It needs no process group.

    It checks the output, the LSE's base, shape and dtype, causal alignment, queries that see no key,
    strides, backward from a merged LSE, the LSE's gradient, and that no input changes.

    Args:
        kernel: A name, a kernel object or a function.
        device: By default the GPU, if there is one.
        dtype: By default bfloat16 on a GPU, and float32 elsewhere.
        head_size: The head size of query, key and value.

    Raises:
        AssertionError: The kernel breaks the contract; the message names the first check that failed.
        ValueError: The kernel is unavailable, or declares that it does not take this configuration.

    Example:
        from ringattn.testing import check_kernel

        check_kernel("math", dtype=torch.float32, head_size=32)
    """
    device = usable_device(device)
    dtype = dtype or (torch.bfloat16 if device.type == "cuda" else torch.float32)
    problem = Problem(device=device, dtype=dtype, head_size=head_size, value_size=head_size, backward=False)
    requested = registry.requested(kernel)
    needs = requested.needs if isinstance(requested, Indexed) else ()
    problem = replace(problem, options=needs)
    if not registry.is_function(requested):
        requested = registry.choose(requested, problem)
    supports = registry.judge(requested, problem).kernel.supports
    problem = replace(problem, backward=supports.backward, keywords=("is_causal", "scale"))
    # Indices change every trial, so all are run without them, with them, and with a latent too.
    plain = tuple(option for option in supports.options if option not in ("indices", "latent"))
    runs = [plain, (*plain, "indices"), supports.options] if "indices" in supports.options else [plain]
    for options in runs[len(needs) :]:
        _check(requested, replace(problem, options=options))


def _check(kernel: registry.KernelLike, problem: Problem) -> None:
    name, loaded, reason = registry.judge(kernel, problem)
    if not (reason or loaded.supports.lse or loaded.no_lse_reason == type(loaded).no_lse_reason):
        reason = loaded.no_lse_reason  # The function returns an LSE, but the probe found it unusable.
    if reason := reason or conformance.first_fault(loaded, problem):
        raise AssertionError(f"The kernel {name!r} breaks the contract: {reason}")
