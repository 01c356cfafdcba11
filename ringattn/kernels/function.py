"""A user's plain function or module as a kernel."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ringattn._torch.private import outside_operator
from ringattn.kernels.contract import Kernel, Problem, Support
from ringattn.kernels.vetting.probe import probe
from ringattn.kernels.vetting.verdicts import remembered
from ringattn.tensors import accum_dtype


def backward_by_autograd(
    attend: Callable[..., tuple[Tensor, Tensor | None]],
    inputs: Sequence[Tensor],
    grad_out: Tensor,
    out: Tensor,
    lse: Tensor,
) -> tuple[Tensor, ...]:
    """Repeat a partial forward, and differentiate it through its merge into `out` and `lse`."""
    with outside_operator(), torch.enable_grad():
        leaves = [tensor.detach().requires_grad_() for tensor in inputs]
        part, part_lse = attend(*leaves)
        if part_lse is None:
            return torch.autograd.grad(part, leaves, grad_out.to(part.dtype), materialize_grads=True)
        with torch.no_grad():
            share = (part_lse - lse).exp().masked_fill(part_lse.isinf(), 0).unsqueeze(3)
            grad_part = grad_out * share
            grad_lse = (grad_part * (part.to(lse.dtype) - out)).sum(3)
        grads = grad_part.to(part.dtype), grad_lse.to(part_lse.dtype)
        return torch.autograd.grad((part, part_lse), leaves, grads, materialize_grads=True)


class Function(Kernel):
    """`function(q, k, v, *, is_causal, scale)` returns `out` or `(out, lse)`. A probe finds out which.

    It is cached, so it refers to the function weakly: `source()` gives the function.
    """

    def __init__(self, source: Callable[[], Any]) -> None:
        self.source, function = source, source()
        self.name = getattr(function, "__name__", type(function).__name__)

    def current(self) -> Kernel:
        """A module may turn random or trainable between calls, and must then be probed again."""
        function = self.source()
        module = getattr(function, "__self__", function)
        if not isinstance(module, torch.nn.Module):
            return self
        state = *(m.training for m in module.modules()), *(p.requires_grad for p in module.parameters())
        return remembered(self, state, lambda: Function(self.source))

    def specialize(self, problem: Problem) -> Kernel:
        question = "probe", problem.device, problem.dtype, problem.sizes, problem.backward
        return remembered(self, question, lambda: _Probed(self.name, self.source, problem))


class _Probed(Kernel):
    def __init__(self, name: str, source: Callable[[], Any], problem: Problem) -> None:
        self.name, self.source = name, source
        self._found = probe(source(), problem)
        self.no_lse_reason = self._found.no_lse_reason or self.no_lse_reason
        has_lse = self._found.no_lse_reason is None
        self.supports = Support(devices=(problem.device.type,), lse=has_lse, deterministic=True)

    def unsupported_reason(self, problem: Problem) -> str | None:
        dropped = " and ".join(name for name in problem.keywords if name in self._found.dropped)
        if dropped:
            return f"it does not apply {dropped}, which this call needs; honour that inside it"
        return self._found.fault or super().unsupported_reason(problem)

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, *, is_causal: bool, scale: float
    ) -> tuple[Tensor, Tensor | None]:
        result = self.source()(q, k, v, is_causal=is_causal, scale=scale)
        if isinstance(result, Tensor):
            return result, None
        return result[0], result[1].to(accum_dtype(q.dtype)) if self.supports.lse else None

    def backward(
        self,
        grad_out: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        *,
        is_causal: bool,
        scale: float,
    ) -> tuple[Tensor, Tensor, Tensor]:
        def attend(*qkv: Tensor) -> tuple[Tensor, Tensor | None]:
            return self.forward(*qkv, is_causal=is_causal, scale=scale)

        dq, dk, dv = backward_by_autograd(attend, (q, k, v), grad_out, out, lse)
        return dq, dk, dv
