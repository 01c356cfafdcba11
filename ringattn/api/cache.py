"""Find the `Call` for some arguments, and have the ranks compare them when they must."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from ringattn.api import shapes
from ringattn.api.arguments import Callbacks, Config, Inputs, token_dim
from ringattn.api.call import Call
from ringattn.comm import Group
from ringattn.kernels import registry
from ringattn.sharders.describe import describe
from ringattn.sharders.sharding import Sharding

_CALLS_CACHED = 32
_calls: dict[Any, Call] = {}  # By value, with the least recently used first.


def resolve(
    inputs: Inputs,
    queries: Sharding | None,
    keys: Sharding | None,
    config: Config,
    callbacks: Callbacks,
    compare: bool = True,
) -> tuple[Call, Group]:
    """The call, checked, and the ranks that make it. On a sharder's first call, all raise if any would."""
    if queries is None:
        queries, keys = _alone("query", inputs.query, config.layout), _alone("key", inputs.key, config.layout)
    keys = keys or queries
    callbacks = Callbacks(registry.requested(callbacks.kernel or config.kernel), *callbacks[1:])
    is_first = not queries.has_agreed("attention")
    saves_received = not config.compiled if is_first else queries.saves_received
    if not (compare and must_compare(queries, keys)):
        return _cached(inputs, queries, keys, config, callbacks, saves_received), queries.group
    error, fields = None, shapes.fields(inputs.in_bhsd(config.layout), queries, keys, config, callbacks)
    try:
        call = _cached(inputs, queries, keys, config, callbacks, saves_received)
    except Exception as caught:  # Of any kind: the other ranks are waiting to hear.
        error = caught
    queries.compare("attention", fields, error, inputs.query.device)
    queries.saves_received = saves_received
    if not keys.has_agreed("attention"):
        keys.saves_received = not config.compiled
        keys.mark_agreed("attention")
    return call, queries.group


def must_compare(queries: Sharding, keys: Sharding) -> bool:
    return queries.group.size > 1 and (queries.must_compare("attention") or keys.must_compare("attention"))


def _cached(
    inputs: Inputs,
    queries: Sharding,
    keys: Sharding,
    config: Config,
    callbacks: Callbacks,
    saves_received: bool,
) -> Call:
    kernel, mask_mod, score_mod = callbacks[:3]
    if mask_mod or score_mod:
        shapes.check_callbacks(callbacks, inputs.query.device)
    key = (
        *[None if tensor is None else (tensor.shape, tensor.dtype, tensor.device) for tensor in inputs],
        queries.key,
        None if keys is queries else keys.key,
        config,
        saves_received,
        kernel if isinstance(kernel, str) else (registry.identity(kernel), getattr(kernel, "training", None)),
        mask_mod is None,
        score_mod is None,
        torch.are_deterministic_algorithms_enabled(),
        registry.generation(),
    )
    cached = _calls.pop(key, None)
    call = _calls[key] = cached or Call(inputs, queries, keys, config, callbacks, saves_received)
    if len(_calls) > _CALLS_CACHED:
        del _calls[next(iter(_calls))]
    return call


def _alone(name: str, tensor: Tensor, layout: str) -> Sharding:
    if not (tokens := tensor.shape[token_dim(layout)]):
        raise ValueError(f"{name} has no tokens; expected at least one, since there is no sharder.")
    return _whole(tokens)


@lru_cache(maxsize=64)
def _whole(tokens: int) -> Sharding:
    return Sharding(Group(), describe(tokens, None, None, (0, 0)), [[(0, tokens)]])
