"""Find a call in its batch's plan, or add it there: when it is first made, or a batch ahead."""

from contextlib import nullcontext, suppress
from functools import lru_cache

import torch
from torch import Tensor

from ringattn.api import shapes
from ringattn.api.arguments import Callbacks, Config, Inputs, check_sharders, token_dim
from ringattn.api.call import Call
from ringattn.api.smoothing import SmoothedCall
from ringattn.comm import Group
from ringattn.kernels import registry
from ringattn.kernels.adapters.base import Adapter
from ringattn.sharders import Sharder, plan_of
from ringattn.sharders.batch_plan import BatchPlan
from ringattn.sharders.describe import describe

CALLS_A_BATCH = 32  # A sharder may be kept for a whole program, and meet any number of shapes.


def plan_ahead(sharder: Sharder, like: Sharder, *, kv_sharder: Sharder | None = None) -> None:
    """Plan now, for a new batch, the calls that an earlier batch made. Every rank must call it.

    Call it while the GPU is busy, as between backward and the optimizer's step. It also compares the ranks,
    once, so that the new batch's first calls wait for nothing. Results are the same without it.

    Args:
        sharder: The new batch's.
        like: The earlier batch's.
        kv_sharder: The new batch's, for cross-attention.

    Raises:
        TypeError: An argument is no sharder.
        ValueError: The ranks disagree.

    Example:
        earlier = ringattn.BalancedSharder(mesh, 100, cu_seqlens=[0, 70, 100])
        q = torch.randn(1, 4, earlier.local_len, 32, device=device)
        ringattn.attention(q, q, q, earlier, is_causal=True)
        sharder = ringattn.BalancedSharder(mesh, 100, cu_seqlens=[0, 15, 100])
        ringattn.plan_ahead(sharder, like=earlier)
    """
    if not isinstance(sharder, Sharder):
        raise TypeError(f"sharder must be a ringattn.Sharder; got {type(sharder).__name__}.")
    queries = plan_of(sharder)
    with queries.agreement("plan_ahead", None, compare=queries.group.size > 1) as fields:
        check_sharders(sharder, kv_sharder)
        if not isinstance(like, Sharder):
            raise TypeError(f"like must be a ringattn.Sharder; got {type(like).__name__}.")
        keys, operations = plan_of(kv_sharder or sharder), plan_of(like).operations()
        plan_calls(list(plan_of(like).calls_made), queries, keys)
        fields.update({"kv_sharder": keys.signature, "the earlier batch's calls": str(operations)})
    for plan in (queries, keys):
        plan.inherit(operations)


def plan_calls(earlier: list[Call], queries: BatchPlan, keys: BatchPlan, batch: int | None = None) -> None:
    """Plan calls that differ from the earlier ones in their tokens, and perhaps their batch size."""
    for call in earlier:
        if inputs := call.stand_ins(batch or queries.batch, queries.local_len, keys.local_len):
            with suppress(ValueError):  # If the call is made, it will raise this itself.
                new = _planned(inputs, queries, keys, call.config, call.callbacks, not call.config.compiled)
                new.prepare()


def resolve(
    inputs: Inputs,
    queries: BatchPlan | None,
    keys: BatchPlan | None,
    config: Config,
    callbacks: Callbacks,
    compare: bool = True,
) -> tuple[Call, Group]:
    """The call, checked, and the ranks that make it. On a sharder's first call, all raise if any would."""
    if queries is None:
        queries, keys = alone("query", inputs.query, config.layout), alone("key", inputs.key, config.layout)
    keys = keys or queries
    compares = compare and must_compare(queries, keys, config.compiled)
    saves_received = queries.saves_received if queries.has_agreed("attention") else not config.compiled
    checking = queries.agreement("attention", inputs.query.device, compares) if compare else nullcontext({})
    with checking as fields:
        callbacks = Callbacks(registry.requested(callbacks.kernel or config.kernel), *callbacks[1:])
        if compares:
            fields.update(shapes.fields(inputs.in_bhsd(config.layout), queries, keys, config, callbacks))
        return _planned(inputs, queries, keys, config, callbacks, saves_received), queries.group


def mark_made(call: Call, queries: BatchPlan, keys: BatchPlan) -> None:
    """After the call has succeeded. Until then, each attempt is a first call."""
    if call not in queries.calls_made and len(queries.calls_made) < CALLS_A_BATCH:
        queries.calls_made[call] = None
    for plan in (queries, keys):
        if plan.group.size > 1 and not plan.has_agreed("attention"):
            plan.saves_received = not call.config.compiled
            plan.mark_agreed("attention")


def must_compare(queries: BatchPlan, keys: BatchPlan, compiled: bool = False) -> bool:
    return queries.must_compare("attention", compiled) or keys.must_compare("attention", compiled)


def _planned(
    inputs: Inputs,
    queries: BatchPlan,
    keys: BatchPlan,
    config: Config,
    callbacks: Callbacks,
    saves_received: bool,
) -> Call:
    kernel, mask_mod, score_mod = callbacks[:3]
    if callbacks.captures and callbacks.captures.error:
        raise callbacks.captures.error
    key = (
        *[None if tensor is None else (tensor.shape, tensor.dtype, tensor.device) for tensor in inputs],
        queries.link_speeds,
        None if keys is queries else keys.key,
        config,
        saves_received,
        kernel if isinstance(kernel, str) else (registry.identity(kernel), getattr(kernel, "training", None)),
        mask_mod is None,
        score_mod is None,
        callbacks.pattern,
        callbacks.full_blocks_are_plain,
        callbacks.is_kept,
        torch.are_deterministic_algorithms_enabled(),
        registry.generation(),
    )
    calls = queries.calls
    if (call := calls.get(key)) is None:
        kind = SmoothedCall if isinstance(kernel, Adapter) and kernel.needs_smooth_keys else Call
        call = calls[key] = kind(inputs, queries, keys, config, callbacks, saves_received)
        if len(calls) > CALLS_A_BATCH:
            del calls[next(iter(calls))]
    return call


def alone(name: str, tensor: Tensor, layout: str) -> BatchPlan:
    if not (tokens := tensor.shape[token_dim(layout)]):
        raise ValueError(f"{name} has no tokens; expected at least one, since there is no sharder.")
    return _on_one_device(tokens)


@lru_cache(maxsize=32)
def _on_one_device(tokens: int) -> BatchPlan:
    return BatchPlan(Group(), describe(tokens, None, None, (0, 0)), [[(0, tokens)]])
