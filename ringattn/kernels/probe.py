"""Find out what a user's function can do. It may compute its scores as it likes, so no value is checked."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ringattn.kernels.contract import Problem

OWN_PARAMETERS = "its own parameters would get no gradient; apply them outside it, or freeze them"

Attend = Callable[..., tuple[Any, ...]]


class Findings(NamedTuple):
    fault: str | None = None  # What rules the function out.
    dropped: tuple[str, ...] = ()  # Keywords that it ignores or refuses.
    lse: bool = False  # Whether it returns a log-sum-exp that can be merged.
    no_lse_reason: str | None = None  # What is wrong with the one that it returns.


def probe(function: Callable[..., Any], problem: Problem) -> Findings:
    generator = torch.Generator().manual_seed(0)
    qkv = [
        torch.randn(1, 2, 32, size, generator=generator).to(problem.device, problem.dtype)
        for size in (problem.head_size, problem.head_size, problem.value_size)
    ]
    scale = problem.head_size**-0.5

    def attend(*qkv: Tensor, is_causal: bool = False, scale: float = scale) -> tuple[Any, ...]:
        result = function(*qkv, is_causal=is_causal, scale=scale)
        return tuple(result) if isinstance(result, tuple | list) else (result,)

    if fault := _attempt(_fault, attend, qkv, problem.backward):
        return Findings(fault)
    result = attend(*qkv)
    dropped = {
        "is_causal": _attempt(_causal_fault, attend, qkv),
        "scale": _attempt(_scale_fault, attend, qkv, scale),
    }
    no_lse_reason = _attempt(_lse_fault, attend, qkv, problem.backward) if len(result) == 2 else None
    return Findings(
        None, tuple(filter(dropped.get, dropped)), len(result) == 2 and not no_lse_reason, no_lse_reason
    )


def _attempt(test: Callable[..., str | None], *arguments: Any) -> str | None:
    try:
        return test(*arguments)
    except Exception as error:
        return f"calling it as f(q, k, v, is_causal=..., scale=...) raised {error!r}"


def _same(a: Tensor, b: Tensor) -> bool:
    return torch.allclose(a, b, rtol=0.02, atol=0.02)


def _fault(attend: Attend, qkv: list[Tensor], backward: bool) -> str | None:
    copies = [tensor.clone() for tensor in qkv]
    first = attend(*copies)
    expected = [[*qkv[2].shape], [*qkv[2].shape[:3]]][: max(len(first), 1)]
    if (shapes := [list(getattr(tensor, "shape", ())) for tensor in first]) != expected:
        return f"it returned shapes {shapes}; expected {expected}, as out or (out, lse)"
    if not all(map(torch.equal, copies, qkv)):
        return "it changes its inputs; clone them inside it"
    if not first[0].isfinite().all():
        return "its output is not finite for normal inputs"
    if backward and first[0].requires_grad:
        return OWN_PARAMETERS
    if not _same(attend(*qkv)[0], first[0]):
        return "it is random, so backward would not match forward; use dropout_p instead"
    if backward and not attend(*(tensor.requires_grad_() for tensor in copies))[0].requires_grad:
        return "its output has no gradient; call it under torch.no_grad()"
    return None


def _causal_fault(attend: Attend, qkv: list[Tensor]) -> str | None:
    q, k, v = qkv
    changed = torch.cat([v[:, :, :16], -v[:, :, 16:]], dim=2)
    early = [attend(q, k, values, is_causal=True)[0][:, :, :16] for values in (v, changed)]
    return None if _same(*early) else "early queries see later keys"


def _scale_fault(attend: Attend, qkv: list[Tensor], scale: float) -> str | None:
    return "scale changes nothing" if _same(attend(*qkv)[0], attend(*qkv, scale=3 * scale)[0]) else None


def _lse_fault(attend: Attend, qkv: list[Tensor], backward: bool) -> str | None:
    q, k, v = (tensor.clone().requires_grad_(backward) for tensor in qkv)
    lse = attend(q, k, v)[1]
    halves = torch.logaddexp(
        *(attend(q, k[:, :, half], v[:, :, half])[1] for half in (slice(16), slice(16, None)))
    )
    if not _same(halves, lse):
        return "its log-sum-exp does not add up over parts of the keys. Return the natural logarithm"
    if not backward:
        return None
    grads = torch.autograd.grad(lse.sum(), (q, k), materialize_grads=True) if lse.requires_grad else ()
    if grads and all(grad.any() for grad in grads):
        return None
    return (
        "it drops the gradient of its log-sum-exp, which would ruin dq and dk. Return a differentiable "
        "one, or wrap its forward and backward in a ringattn.Kernel"
    )
