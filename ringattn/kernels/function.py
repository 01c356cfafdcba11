"""A user's plain function or module as a kernel."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ringattn.kernels.contract import Kernel, Problem, Support
from ringattn.kernels.isolated import isolated
from ringattn.merge import wide
from ringattn.torch_private import outside_operator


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
    """`function(q, k, v, *, is_causal, scale)` returns `out` or `(out, lse)`. A probe finds out which."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.name = getattr(function, "__name__", type(function).__name__)
        self._by_state: dict[tuple[bool, ...], Function] = {}
        self._probed: dict[Any, _Probed] = {}

    def current(self) -> Kernel:
        """A module may turn random or trainable between calls, and must then be probed again."""
        module = getattr(self.function, "__self__", self.function)
        if not isinstance(module, torch.nn.Module):
            return self
        state = *(m.training for m in module.modules()), *(p.requires_grad for p in module.parameters())
        return self._by_state.setdefault(state, Function(self.function))

    def specialize(self, problem: Problem) -> Kernel:
        key = problem.device, problem.dtype, problem.head_size, problem.value_size, problem.backward
        if key not in self._probed:
            self._probed[key] = _Probed(self.name, self.function, problem)
        return self._probed[key]


class _Probed(Kernel):
    def __init__(self, name: str, function: Callable[..., Any], problem: Problem) -> None:
        self.name, self.function = name, function
        has_lse, self._fault, lse_fault = isolated(problem.device, lambda: self._probe(problem))
        self.lse_fault = lse_fault or self.lse_fault
        self.supports = Support(
            devices=(problem.device.type,), lse=has_lse and not lse_fault, deterministic=True
        )

    def misfit(self, problem: Problem) -> str | None:
        return super().misfit(problem) or self._fault

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, *, is_causal: bool, scale: float
    ) -> tuple[Tensor, Tensor | None]:
        result = self.function(q, k, v, is_causal=is_causal, scale=scale)
        if isinstance(result, Tensor):
            return result, None
        return result[0], result[1].to(wide(q.dtype)) if self.supports.lse else None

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

    def _probe(self, problem: Problem) -> tuple[bool, str | None, str | None]:
        """Whether it returns a log-sum-exp, what rules it out, and what rules out its log-sum-exp."""
        generator = torch.Generator().manual_seed(0)
        q, k, v = (
            torch.randn(1, 2, 32, size, generator=generator).to(problem.device, problem.dtype)
            for size in (problem.head_size, problem.head_size, problem.value_size)
        )
        scale = problem.head_size**-0.5

        def call(*qkv: Tensor) -> tuple[Any, ...]:
            result = self.function(*qkv, is_causal=False, scale=scale)
            return tuple(result) if isinstance(result, tuple | list) else (result,)

        copies = [tensor.clone() for tensor in (q, k, v)]
        try:
            first = call(*copies)
        except Exception as error:
            return False, f"calling it as f(q, k, v, is_causal=False, scale=...) raised {error!r}", None
        expected = [[*v.shape], [*v.shape[:3]]][: len(first)]
        if (shapes := [list(getattr(tensor, "shape", ())) for tensor in first]) != expected:
            return False, f"it returned shapes {shapes}; expected {expected}, as out or (out, lse)", None
        if not all(map(torch.equal, copies, (q, k, v))):
            return False, "it changes its inputs; clone them inside it", None
        if problem.backward and first[0].requires_grad:
            return (
                False,
                "its own parameters would get no gradient; apply them outside it, or freeze them",
                None,
            )
        if not torch.allclose(call(q, k, v)[0], first[0], rtol=0.01, atol=0.01):
            return False, "it is random, so backward would not match forward; use dropout_p instead", None
        leaves = [tensor.requires_grad_(problem.backward) for tensor in copies]
        result = call(*leaves)
        if problem.backward and not result[0].requires_grad:
            return False, "its output has no gradient; call it under torch.no_grad()", None
        return len(result) == 2, None, _lse_fault(call, result, *leaves) if len(result) == 2 else None


def _lse_fault(
    call: Callable[..., tuple[Any, ...]], result: tuple[Any, ...], q: Tensor, k: Tensor, v: Tensor
) -> str | None:
    """Only what a merge needs is checked: the function may compute its scores as it likes."""
    lse = result[1]
    with torch.no_grad():
        halves = [call(q, k[:, :, half], v[:, :, half])[1] for half in (slice(16), slice(16, None))]
    if not torch.allclose(torch.logaddexp(*halves), lse, rtol=0.02, atol=0.02):
        return "its log-sum-exp does not add up over parts of the keys. Return the natural logarithm"
    if not q.requires_grad:
        return None
    grads = torch.autograd.grad(lse.sum(), (q, k), materialize_grads=True) if lse.requires_grad else ()
    if grads and all(grad.any() for grad in grads):
        return None
    return (
        "it drops the gradient of its log-sum-exp, which would ruin dq and dk. Return a differentiable "
        "one, or wrap its forward and backward in a ringattn.Kernel"
    )
