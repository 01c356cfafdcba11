"""Hold a kernel to the contract, on a few small problems whose answers are computed densely."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ringattn.kernels.contract import Kernel, Problem
from ringattn.kernels.launches import Launch, launches
from ringattn.kernels.modifiers import Modifiers, chosen_keys
from ringattn.kernels.vetting.trials import Fault, RandomInputs, run_trial, tolerance
from ringattn.plan.blocks import Block, tight
from ringattn.tensors import TokenIndex, accum_dtype, merge_stacked

_BATCH = 2
_QUERIES, _KEYS = 72, 200  # Not round, so that a tile's padding shows.
_BY_TOKEN = ("alibi_slopes", "attn_mask gradient", "holes", "dropout")  # They share one trial.


def first_fault(kernel: Kernel, problem: Problem) -> str | None:
    """How a loaded kernel breaks the contract, if it does. Each trial adds one demand to the earlier ones."""
    for trial in _trials(kernel, problem):
        if failure := run_trial(partial(_run, kernel, trial), problem):
            name = ", ".join([*(own for own in ("latent", "indices") if own in problem.options), trial.name])
            return f"{name}: {'it ' if failure.raised else ''}{failure.reason}."
    return None


class _Trial(NamedTuple):
    name: str
    blocks: list[Block]  # What is visible.
    launches: list[Launch]
    strided: bool = False
    lse_gradient: bool = False
    options: tuple[str, ...] = ()


def _trials(kernel: Kernel, problem: Problem) -> Iterator[_Trial]:
    def trial(name: str, *steps: list[Block | None]) -> _Trial:
        blocks = [list(filter(None, step)) for step in steps]
        calls = [launch for step in blocks for launch in launches(kernel, step, _token_tables)]
        return _Trial(name, [block for step in blocks for block in step], calls)

    supports, q, k = kernel.supports, _QUERIES, _KEYS
    full = trial("full attention", [tight(0, q, 0, k)])
    causal = trial("causal mask", [tight(0, q, 0, q, high=0)])
    yield full
    yield causal
    yield full._replace(name="strides", strided=True)
    if supports.masks == "causal":
        wide_call = Launch(kernel, TokenIndex([(0, q)]), TokenIndex([(0, k)]), {"is_causal": True})
        yield causal._replace(name="causal alignment, which must be top-left", launches=[wide_call])
        # An adapter may copy other lengths, and so hide how its kernel takes strides.
        yield trial("strides at round lengths", [tight(0, 64, 0, 128)])._replace(strided=True)
    else:
        yield trial("causal alignment", [tight(0, q, 0, k, high=k - q)])
        yield trial(
            "windowed documents", [tight(0, 30, 0, 50, 5, 20), tight(30, q, 50, k, k - q - 15, k - q)]
        )
        yield trial("empty rows", [tight(0, 20, 0, 50), tight(45, q, 50, k)])
    if supports.lse:
        merged = trial("backward from a merged LSE", [tight(0, q, 0, k // 2)], [tight(0, q, k // 2, k)])
        yield merged
        yield merged._replace(name="the LSE's gradient", lse_gradient=True)
    if options := tuple(option for option in ("softcap", "attn_mask") if option in problem.options):
        name = " and ".join(options) + (", with empty rows" if "attn_mask" in options else "")
        yield full._replace(name=name, options=options)
    if by_token := tuple(option for option in _BY_TOKEN if option in problem.options):
        yield full._replace(name=" and ".join(by_token), options=by_token)


def _token_tables() -> tuple[np.ndarray, np.ndarray]:
    q, k = (np.outer([0, 1, 1, 1], np.arange(n)).astype(np.int32) for n in (_QUERIES, _KEYS))
    return q, k


def _run(kernel: Kernel, trial: _Trial, draws: RandomInputs) -> None:
    problem, (heads, key_heads) = draws.problem, kernel._trial_heads

    def random(count: int, tokens: int, size: int) -> Tensor:
        return _laid_out(draws.normal(_BATCH, count, tokens, size), trial.strided)

    q, grad_out = random(heads, _QUERIES, problem.head_size), random(heads, _QUERIES, problem.value_size)
    key_heads = key_heads if kernel.supports.grouped_heads else heads  # A repeated copy would hide changes.
    key_size = problem.head_size - problem.value_size * ("latent" in problem.options) or 8
    k, v = random(key_heads, _KEYS, key_size), random(key_heads, _KEYS, problem.value_size)
    grad_lse = 8 * grad_out[..., 0].to(accum_dtype(q.dtype)) if trial.lse_gradient else None
    modifiers = _modifiers(trial.options, heads, draws)

    out, lse, grads = _dense(q, k, v, grad_out, grad_lse, trial.blocks, modifiers)
    inputs = {"q": q, "k": k, "v": v, "grad_out": grad_out}
    inputs |= {
        "out": _laid_out(out.to(q.dtype), trial.strided),
        "lse": lse.to(accum_dtype(q.dtype), copy=True),
    }
    before = {name: tensor.clone() for name, tensor in inputs.items()}
    limit = tolerance(kernel, q.dtype)

    def check_unchanged(method: str) -> None:
        if changed := [name for name, tensor in inputs.items() if not torch.equal(tensor, before[name])]:
            raise Fault(f"{method} changed its input {' and '.join(changed)}")

    with torch.no_grad():
        own_out, own_lse = _forward(trial.launches, q, k, v, modifiers)
        check_unchanged("forward")
        if kernel.supports.lse:
            _compare_lse(own_lse, lse, limit)
        _compare("the output", own_out, out, limit)
        if not problem.backward:
            return
        totals = [torch.zeros_like(grad) for grad in grads[:3]]
        if "attn_mask gradient" in trial.options:
            modifiers = modifiers._replace(mask_grad=torch.zeros_like(grads[3], dtype=accum_dtype(q.dtype)))
        for launch in trial.launches:
            parts = launch.backward(grad_out, grad_lse, q, k, v, inputs["out"], inputs["lse"], modifiers)
            sides = launch.queries, launch.keys, launch.keys
            for name, total, rows, part in zip(("dq", "dk", "dv"), totals, sides, parts, strict=True):
                _check_shape(name, part, rows.take(total))
                total.index_add_(2, rows.on(q.device), part.double())
        check_unchanged("backward")
        for name, total, grad in zip(("dq", "dk", "dv"), totals, grads, strict=False):
            _compare(name, total, grad, limit)
        if modifiers.mask_grad is not None:
            _compare("attn_mask's gradient", modifiers.mask_grad, grads[3], limit)


def _modifiers(options: tuple[str, ...], heads: int, draws: RandomInputs) -> Modifiers:
    problem, uniform = draws.problem, draws.uniform
    given: dict[str, Any] = {}
    if "indices" in problem.options:  # Half of the keys, and some entries that are out of range.
        given["indices"] = (uniform(_BATCH, 1, _QUERIES, _KEYS + 20).argsort()[..., :110] - 10).int()
        given["is_latent"] = "latent" in problem.options
    if "softcap" in options:
        given["softcap"] = 2.0
    if "attn_mask" in options:
        given["mask"] = uniform(1, 1, _QUERIES, _KEYS) < 0.5
        given["mask"][:, :, ::5] = False
    if "attn_mask gradient" in options:
        given["mask"] = uniform(1, 1, _QUERIES, _KEYS).to(problem.dtype)
    if "alibi_slopes" in options:
        given["alibi"] = uniform(1, heads).to(accum_dtype(problem.dtype)) / 16
    if "holes" in options:
        given["valid_keys"] = uniform(_BATCH, _KEYS) < 0.8
    if "dropout" in options:
        given |= {"dropout_p": 0.25, "seed": torch.tensor([17, 1 << 31], device=problem.device)}
    return Modifiers(1.25 * problem.head_size**-0.5, **given)  # Not the default scale, which some assume.


def _laid_out(tensor: Tensor, strided: bool) -> Tensor:
    """If strided, with tokens before heads, and cut out of a larger tensor."""
    if not strided:
        return tensor.contiguous().clone()
    batch, heads, tokens, size = tensor.shape
    larger = tensor.new_zeros(batch, tokens + 8, heads + 1, size)
    return larger[:, 8:, 1:].transpose(1, 2).copy_(tensor)


def _dense(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    grad_out: Tensor,
    grad_lse: Tensor | None,
    blocks: list[Block],
    modifiers: Modifiers,
) -> tuple[Tensor, Tensor, tuple[Tensor, ...]]:
    visible = torch.zeros(_QUERIES, _KEYS, dtype=torch.bool, device=q.device)
    for b in blocks:
        band = torch.ones_like(visible).tril(b.high).triu(b.low)
        place = slice(b.q_start, b.q_stop), slice(b.k_start, b.k_stop)
        visible[place] |= band[place]
    biases = [] if modifiers.mask is None or modifiers.mask.dtype == torch.bool else [modifiers.mask]
    if modifiers.mask is not None and not biases:
        visible = visible & modifiers.mask
    if modifiers.valid_keys is not None:
        visible = visible & modifiers.valid_keys[:, None, None]
    if modifiers.indices is not None:
        visible = visible & chosen_keys(modifiers.indices, _KEYS)
    leaves = [tensor.detach().double().requires_grad_() for tensor in (q, k, v, *biases)]
    keys, values = (tensor.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for tensor in leaves[1:3])
    if modifiers.is_latent:
        keys = torch.cat([values, keys], dim=3)[..., : q.shape[3]]
    scores = leaves[0] @ keys.mT * modifiers.scale
    if modifiers.softcap:
        scores = modifiers.softcap * (scores / modifiers.softcap).tanh()
    sample, head, i, j = torch.meshgrid(
        *(torch.arange(n, device=q.device) for n in scores.shape), indexing="ij"
    )
    if modifiers.alibi is not None:
        scores = scores - modifiers.alibi[0, head].double() * (i - j).abs()
    seeing = visible.any(-1)
    scores = (scores + sum(leaves[3:])).masked_fill(~visible & seeing[..., None], -math.inf)
    weights = scores.softmax(3)
    if modifiers.dropout_p:
        weights = weights * modifiers.keeps(sample, head, i, j) * modifiers.dropout_gain
    out, lse = weights @ values * seeing[..., None], scores.logsumexp(3)
    loss = (out * grad_out).sum() + (0 if grad_lse is None else (lse * grad_lse).sum())
    return out.detach(), lse.detach().masked_fill(~seeing, -math.inf), torch.autograd.grad(loss, leaves)


def _forward(
    calls: list[Launch], q: Tensor, k: Tensor, v: Tensor, modifiers: Modifiers
) -> tuple[Tensor, Tensor]:
    outs = q.new_zeros((len(calls), *q.shape[:3], v.shape[3]), dtype=torch.float64)
    lses = outs.new_full(outs.shape[:4], -math.inf)
    for launch, whole_out, whole_lse in zip(calls, outs, lses, strict=True):
        out, lse = launch.forward(q, k, v, modifiers)
        rows = launch.queries.on(q.device)
        _check_shape("the output", out, whole_out[:, :, rows])
        whole_out[:, :, rows] = out.double()
        if launch.kernel.supports.lse:
            _check_shape("the LSE", lse, whole_lse[:, :, rows])
            assert lse is not None
            if lse.dtype not in (torch.float32, torch.float64):
                raise Fault(f"the LSE is {lse.dtype}; expected float32 or wider")
            whole_lse[:, :, rows] = lse.double()
    # A lone call's results reach the user as they are, so no merge may clean them up.
    return (outs[0], lses[0]) if len(calls) == 1 else merge_stacked(outs, lses)


def _check_shape(name: str, result: Tensor | None, like: Tensor) -> None:
    if not isinstance(result, Tensor):
        raise Fault(f"{name} is {result!r}; expected a tensor")
    if result.shape != like.shape:
        raise Fault(f"{name} has shape {list(result.shape)}; expected {list(like.shape)}")


def _compare(name: str, result: Tensor, truth: Tensor, limit: float) -> None:
    error = ((result - truth).abs().max() / truth.abs().max().clamp(min=1e-30)).item()
    if not error <= limit:
        raise Fault(f"{name} is off by {error:.2g} of its largest entry, where {limit:g} is allowed")


def _compare_lse(lse: Tensor, truth: Tensor, limit: float) -> None:
    empty = truth == -math.inf
    if (lse[empty] != -math.inf).any():
        raise Fault(f"a row that sees no key has an LSE of {lse[empty].max().item():g}; expected -inf")
    error, in_base_2 = ((lse * factor - truth)[~empty].abs().max().item() for factor in (1, math.log(2)))
    if in_base_2 <= limit:
        raise Fault("the LSE is in base 2; multiply it by ln 2")
    if not error <= limit:
        raise Fault(f"the LSE is off by {error:.2g}, where {limit:g} is allowed")
