"""Say what ringattn would choose, and why."""

import inspect
from collections.abc import Iterable
from textwrap import indent
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ringattn.api.arguments import Callbacks
from ringattn.api.attention import attention, prepare, with_callbacks
from ringattn.api.planning import resolve
from ringattn.kernels import registry
from ringattn.kernels.contract import OPTIONS, Problem, usable_device
from ringattn.sharders import Sharder, plan_of
from ringattn.strategies.choice import estimates
from ringattn.strategies.reshard import reshards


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
    """Say which kernels can run long sequences of this configuration on this machine, and why not.

    Args:
        device: By default the GPU, if there is one.
        dtype: The dtype of query, key and value.
        head_size: The head size of query and key.
        value_size: The value's head size, if it differs.
        options: The score modifiers in use, such as "softcap", "attn_mask" and "dropout".
        ragged: Whether there are packed documents, padding or a sliding window.
        backward: Whether gradients are needed.

    Returns:
        A named tuple for each kernel: its `name`, whether it `fits`, the `reason` if it does not, and
        whether it is `chosen` by `kernel="auto"`.

    Raises:
        ValueError: An option is unknown, a head size is below 1, or the device is missing.

    Example:
        for fit in ringattn.list_kernels(dtype=torch.float32, head_size=32, options=["softcap"]):
            print(fit.name, fit.reason or "fits")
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
    value: Tensor | int,
    sharder: Sharder | None = None,
    *,
    schedule: bool = False,
    **options: Any,
) -> str:
    """Say which strategy and kernel `attention` would take for these arguments, and why.

    It never communicates, so one rank may call it alone.

    Args:
        query, key, value, sharder: As for `attention`.
        schedule: Also list this rank's operations, forward and backward.
        options: Any keywords of `attention`.

    Returns:
        Text to print: the strategies' predicted times and traffic, and each kernel's fit.

    Raises:
        TypeError, ValueError: `attention` would refuse these arguments on this rank.

    Example:
        sharder = ringattn.ZigzagSharder(mesh, 4096)
        q, k, v = torch.randn(3, 1, 8, sharder.local_len, 64, device=device)
        print(ringattn.explain(q, k, v, sharder, is_causal=True))
    """
    bound = inspect.signature(attention).bind(query, key, value, sharder, **options)
    bound.apply_defaults()
    inputs, config, callbacks = with_callbacks(prepare(*bound.args, **bound.kwargs))[:3]
    queries, keys = (None if s is None else plan_of(s) for s in (sharder, options.get("kv_sharder")))
    call, _ = resolve(inputs, queries, keys, config, callbacks or Callbacks(), compare=False)
    plan, heads, links = call.job.plan, call.job.heads, call.job.links
    lines = [f"strategy: {call.choice.strategy}, because {call.choice.reason}"]
    if reshards(call.choice.strategy, call.job):
        lines.append("  the placement is fragmented, so the tokens first travel to zigzag shards")
    for strategy, tuning, price, _ in estimates(plan, heads, links) if plan.size > 1 else ():
        sent, cut = (
            price.sent_bytes / 2**20,
            f"{tuning.head_chunks} head chunk(s)" + ", overlapped" * tuning.overlap,
        )
        lines.append(f"  {strategy}: predicted {price.seconds * 1e3:.2f} ms, {sent:.1f} MiB sent, {cut}")
    lines.append(f"kernel: {call.kernel.name}")
    lines += [f"  {fit.name}: {fit.reason or 'fits'}" for fit in _fits(call.problem)]
    if call.partial_kernel:
        lines.append(f"kernel for partial blocks: {call.partial_kernel.name}")
    if call.dense_kernel:
        lines.append(f"kernel for blocks that span the sequence: {call.dense_kernel.name}")
    if schedule:
        for name, own in (("forward", call.forward_schedule), ("backward", call.backward_schedule)):
            lines += [f"{name} schedule:", indent(str(own), "  ")]
    return "\n".join(lines)


def _fits(problem: Problem) -> list[KernelFit]:
    best = registry.fastest(problem)
    verdicts = [registry.judge(name, problem) for name in registry.names()]
    return [KernelFit(v.name, not v.reason, v.reason, not v.reason and v.name == best.name) for v in verdicts]
