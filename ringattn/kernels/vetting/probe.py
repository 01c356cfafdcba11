"""Find out what a user's function can do. It may compute its scores as it likes, so no value is checked."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ringattn.kernels.contract import Kernel, Problem
from ringattn.kernels.vetting.trials import REPEATED, Fault, RandomInputs, run_trial

OWN_PARAMETERS = "its own parameters would get no gradient; apply them outside it, or freeze them"
_TOKENS, _HALF = 32, 16

Attend = Callable[..., tuple[Any, ...]]


class Findings(NamedTuple):
    fault: str | None  # What rules the function out.
    dropped: tuple[str, ...] = ()  # Keywords that it ignores or refuses.
    no_lse_reason: str | None = Kernel.no_lse_reason  # None if its log-sum-exp can be merged.


def probe(function: Callable[..., Any], problem: Problem) -> Findings:
    def attend(*qkv: Tensor, is_causal: bool = False, gain: float = 1.0) -> tuple[Any, ...]:
        result = function(*qkv, is_causal=is_causal, scale=gain * problem.head_size**-0.5)
        return tuple(result) if isinstance(result, tuple | list) else (result,)

    def reason(trial: Callable[[Attend, RandomInputs], None]) -> str | None:
        if (failure := run_trial(partial(trial, attend), problem)) and failure.raised:
            return f"calling it as f(q, k, v, is_causal=..., scale=...) {failure.reason}"
        return failure.reason if failure else None

    if fault := reason(_is_a_function_of_its_inputs):
        return Findings(fault)
    keywords = {"is_causal": _applies_is_causal, "scale": _applies_scale}
    return Findings(None, tuple(name for name in keywords if reason(keywords[name])), reason(_has_lse))


def _same(a: Tensor, b: Tensor) -> bool:
    return torch.allclose(a, b, rtol=REPEATED, atol=REPEATED)


def _is_a_function_of_its_inputs(attend: Attend, inputs: RandomInputs) -> None:
    qkv, backward = inputs.qkv(_TOKENS, _TOKENS), inputs.problem.backward
    copies = [tensor.clone() for tensor in qkv]
    first = attend(*copies)
    expected = [[*qkv[2].shape], [*qkv[2].shape[:3]]][: max(len(first), 1)]
    if (shapes := [list(getattr(tensor, "shape", ())) for tensor in first]) != expected:
        raise Fault(f"it returned shapes {shapes}; expected {expected}, as out or (out, lse)")
    if not all(map(torch.equal, copies, qkv)):
        raise Fault("it changes its inputs; clone them inside it")
    if not first[0].isfinite().all():
        raise Fault("its output is not finite for normal inputs")
    if backward and first[0].requires_grad:
        raise Fault(OWN_PARAMETERS)
    if not _same(attend(*qkv)[0], first[0]):
        raise Fault("it is random, so backward would not match forward; use dropout_p instead")
    if backward and not attend(*(tensor.requires_grad_() for tensor in copies))[0].requires_grad:
        raise Fault("its output has no gradient; call it under torch.no_grad()")


def _applies_is_causal(attend: Attend, inputs: RandomInputs) -> None:
    q, k, v = inputs.qkv(_TOKENS, _TOKENS)
    changed = torch.cat([v[:, :, :_HALF], -v[:, :, _HALF:]], dim=2)
    if not _same(*(attend(q, k, values, is_causal=True)[0][:, :, :_HALF] for values in (v, changed))):
        raise Fault("early queries see later keys")


def _applies_scale(attend: Attend, inputs: RandomInputs) -> None:
    qkv = inputs.qkv(_TOKENS, _TOKENS)
    if _same(attend(*qkv)[0], attend(*qkv, gain=3)[0]):
        raise Fault("scale changes nothing")


def _has_lse(attend: Attend, inputs: RandomInputs) -> None:
    q, k, v = (tensor.requires_grad_(inputs.problem.backward) for tensor in inputs.qkv(_TOKENS, _TOKENS))
    if len(result := attend(q, k, v)) == 1:
        raise Fault(Kernel.no_lse_reason)
    lse, halves = result[1], (attend(q, *kv)[1] for kv in zip(k.chunk(2, 2), v.chunk(2, 2), strict=True))
    if not _same(torch.logaddexp(*halves), lse):
        raise Fault("its log-sum-exp does not add up over parts of the keys. Return the natural logarithm")
    if not inputs.problem.backward:
        return
    grads = torch.autograd.grad(lse.sum(), (q, k), materialize_grads=True) if lse.requires_grad else ()
    if not (grads and all(grad.any() for grad in grads)):
        raise Fault(
            "it drops the gradient of its log-sum-exp, which would ruin dq and dk. Return a differentiable "
            "one, or wrap its forward and backward in a ringattn.Kernel"
        )
