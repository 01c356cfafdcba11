"""Say what ringattn would choose, and why."""

import inspect
from collections.abc import Iterable
from textwrap import indent
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ringattn.api.arguments import Callbacks
from ringattn.api.attention import attention, prepare
from ringattn.api.cache import resolve
from ringattn.kernels import registry
from ringattn.kernels.contract import OPTIONS, Problem, usable_device
from ringattn.sharders import Sharder
from ringattn.strategies.choice import estimates


class KernelFit(NamedTuple):
    name: str
    fits: bool
    reason: str | None  # Why not.
    chosen: bool  # Whether `kernel="auto"` takes it.


def list_kernels(
    *,
    device: torch.device | str | None = None,
    dtype: torch.dtype = torch.bfloat16,
    head_size: int = 128,
    value_size: int | None = None,
    options: Iterable[str] = (),
    ragged: bool = False,
    backward: bool = True,
) -> list[KernelFit]:
    """Each kernel's fit to long sequences of this configuration, on this machine.

    `options` names the score modifiers in use, and `ragged` stands for documents, padding or a window.
    """
    options = tuple(options)
    if unknown := [option for option in options if option not in OPTIONS]:
        raise ValueError(f"options has {unknown}; expected some of {', '.join(map(repr, OPTIONS))}.")
    if head_size < 1 or (value_size is not None and value_size < 1):
        raise ValueError(f"head_size is {head_size} and value_size {value_size}; expected at least 1.")
    return _fits(
        Problem(
            device=usable_device(device),
            dtype=dtype,
            head_size=head_size,
            value_size=value_size or head_size,
            options=options,
            backward=backward,
            deterministic=torch.are_deterministic_algorithms_enabled(),
            tiles=100 if ragged else 1,
            ragged=ragged,
        )
    )


def explain(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sharder: Sharder | None = None,
    *,
    schedule: bool = False,
    **options: Any,
) -> str:
    """The strategy and kernel that `attention` takes for these arguments, and why. It never communicates."""
    bound = inspect.signature(attention).bind(query, key, value, sharder, **options)
    bound.apply_defaults()
    inputs, config, callbacks, _ = prepare(*bound.args, **bound.kwargs)
    queries, keys = (None if s is None else s._sharding for s in (sharder, options.get("kv_sharder")))
    call, _ = resolve(inputs, queries, keys, config, callbacks or Callbacks(), compare=False)
    lines = [f"strategy: {call.choice.strategy}, because {call.choice.reason}"]
    lines += [
        f"  {e.strategy}: predicted {e.price.seconds * 1e3:.2f} ms, "
        f"{e.price.sent_bytes / 2**20:.1f} MiB sent, {e.tuning.head_chunks} head chunk(s)"
        + ", overlapped"
        * e.tuning.overlap
        for e in (estimates(call.plan, call.heads, call.links) if call.plan.size > 1 else [])
    ]
    lines.append(f"kernel: {call.kernel.name}")
    lines += [f"  {fit.name}: {fit.reason or 'fits'}" for fit in _fits(call.problem)]
    if schedule:
        for name, own in zip(("forward", "backward"), call.schedules, strict=True):
            lines += [f"{name} schedule:", indent(str(own), "  ")]
    return "\n".join(lines)


def _fits(problem: Problem) -> list[KernelFit]:
    best = registry.fastest(problem)
    verdicts = [registry.judge(name, problem) for name in registry.names()]
    return [KernelFit(v.name, not v.fault, v.fault, not v.fault and v.name == best.name) for v in verdicts]
