"""Find the `Call` for some arguments, and have the ranks compare them when they must."""

from contextlib import nullcontext
from functools import lru_cache
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ringattn.api import shapes
from ringattn.api.arguments import Callbacks, Config, Inputs, token_dim
from ringattn.api.call import Call
from ringattn.comm import Group
from ringattn.comm.history import signature
from ringattn.kernels import registry
from ringattn.sharders.describe import describe
from ringattn.sharders.sharding import Sharding, digest

_CALLS_CACHED = 32
_calls: dict[Any, Call] = {}  # By value, with the least recently used first.
_signatures: WeakKeyDictionary[Call, str] = WeakKeyDictionary()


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
        queries, keys = alone("query", inputs.query, config.layout), alone("key", inputs.key, config.layout)
    keys = keys or queries
    compares = compare and must_compare(queries, keys)
    saves_received = queries.saves_received if queries.has_agreed("attention") else not config.compiled
    with (
        queries.agreement("attention", inputs.query.device, compares)
        if compare
        else nullcontext({}) as fields
    ):
        callbacks = Callbacks(registry.requested(callbacks.kernel or config.kernel), *callbacks[1:])
        if compares:
            fields.update(shapes.fields(inputs.in_bhsd(config.layout), queries, keys, config, callbacks))
        call = _cached(inputs, queries, keys, config, callbacks, saves_received)
        if queries.group.size > 1 and call not in _signatures:
            _signatures[call] = _signature(inputs, queries, keys, config, callbacks)
    return call, queries.group


def mark_agreed(queries: Sharding, keys: Sharding, config: Config) -> None:
    """After a compared call has succeeded on every rank. Until then, each attempt is a first call."""
    for sharding in (queries, keys):
        if not sharding.has_agreed("attention"):
            sharding.saves_received = not config.compiled
            sharding.mark_agreed("attention")


def signature_of(call: Call, callbacks: Callbacks) -> str:
    """What the group's history notes of a call."""
    if callbacks.mask_mod is None and callbacks.score_mod is None:
        return _signatures.get(call, "")
    functions = {"mask_mod": callbacks.mask_mod, "score_mod": callbacks.score_mod}
    names = {name: getattr(f, "__qualname__", type(f).__qualname__) for name, f in functions.items() if f}
    return _signatures.get(call, "") + signature(names)


def _signature(
    inputs: Inputs, queries: Sharding, keys: Sharding, config: Config, callbacks: Callbacks
) -> str:
    """It reads no tensor, and nothing that is not in the cache's key: ranks may have cached other calls."""
    bare = inputs._replace(sinks=None, alibi_slopes=None).in_bhsd(config.layout)
    fields = shapes.fields(
        bare, queries, queries, config, Callbacks(callbacks.kernel, pattern=callbacks.pattern)
    )
    del fields["torch.compile"]  # A rank may fall back to eager mode.
    for name, tensor in (("sinks", inputs.sinks), ("alibi_slopes", inputs.alibi_slopes)):
        fields[name] = str(None if tensor is None else list(tensor.shape))
    if keys is not queries:
        fields["kv_sharder"] = f"#{digest(keys.signature.encode())}"
    return signature({"the call": "attention"} | fields) + queries.signature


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
    if callbacks.captures and callbacks.captures.error:
        raise callbacks.captures.error
    key = (
        *[None if tensor is None else (tensor.shape, tensor.dtype, tensor.device) for tensor in inputs],
        queries.key,
        queries.link_speeds,
        None if keys is queries else keys.key,
        config,
        saves_received,
        kernel if isinstance(kernel, str) else (registry.identity(kernel), getattr(kernel, "training", None)),
        mask_mod is None,
        score_mod is None,
        callbacks.pattern,
        callbacks.full_blocks_are_plain,
        torch.are_deterministic_algorithms_enabled(),
        registry.generation(),
    )
    cached = _calls.pop(key, None)
    call = _calls[key] = cached or Call(inputs, queries, keys, config, callbacks, saves_received)
    if len(_calls) > _CALLS_CACHED:
        del _calls[next(iter(_calls))]
    return call


def alone(name: str, tensor: Tensor, layout: str) -> Sharding:
    if not (tokens := tensor.shape[token_dim(layout)]):
        raise ValueError(f"{name} has no tokens; expected at least one, since there is no sharder.")
    return _whole(tokens)


@lru_cache(maxsize=64)
def _whole(tokens: int) -> Sharding:
    return Sharding(Group(), describe(tokens, None, None, (0, 0)), [[(0, tokens)]])
