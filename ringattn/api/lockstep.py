"""Run forward and backward in step with the other ranks: record each call, compare, and fail together."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from ringattn._torch import handles
from ringattn.api.arguments import Callbacks, Config, Inputs
from ringattn.api.call import Call
from ringattn.api.kept import keeper
from ringattn.api.planning import mark_made, must_compare, resolve
from ringattn.comm import Group, Turn, agreement
from ringattn.sharders.batch_plan import BatchPlan


class References(NamedTuple):
    """How the operator reaches a call's Python objects. See `handles`."""

    sharder: int | None
    kv_sharder: int | None
    sharder_anchor: Tensor | None  # A compiled backward that recomputes the call saves these.
    kv_sharder_anchor: Tensor | None
    callbacks: Tensor | None
    layer: int

    def plans(self) -> list[BatchPlan | None]:
        return [
            None if number is None else handles.held(number) for number in (self.sharder, self.kv_sharder)
        ]

    def held_callbacks(self) -> Callbacks:
        """In a compiled graph there are none, and the handle is a block mask's own."""
        held = None if self.callbacks is None else handles.held(self.callbacks)
        return held if isinstance(held, Callbacks) else Callbacks(pattern=held)


class ForwardRecord(NamedTuple):
    """What backward must know of its forward."""

    call: Call
    group: Group
    callbacks: Callbacks
    number: int  # In the group's history.
    layer: int
    check_every_call: bool
    received: Sequence[Tensor] = ()  # What a compiled forward saved, which its graph knows nothing of.


def run_forward(
    inputs: Inputs, references: References, config: Config
) -> tuple[Tensor, Tensor, list[Tensor], ForwardRecord]:
    if keep := keeper():
        return keep(partial(_run_forward, inputs, references, config, is_kept=True))
    return _run_forward(inputs, references, config, is_kept=False)


def _run_forward(
    inputs: Inputs, references: References, config: Config, is_kept: bool
) -> tuple[Tensor, Tensor, list[Tensor], ForwardRecord]:
    queries, keys = references.plans()
    callbacks = references.held_callbacks()
    with _no_autocast(inputs.query):
        call, group = resolve(inputs, queries, keys, config, callbacks._replace(is_kept=is_kept))
        callbacks = call.with_replay(callbacks)
        is_compared = queries is not None and must_compare(queries, keys or queries, config.compiled)
        signature, device, layer = call.signature(callbacks), call.device, references.layer
        # A first call may still fail on one rank, as in a kernel, so the ranks compare again after it.
        with (
            agreement(group, device) if is_compared else nullcontext(),
            Turn(
                group, signature, device, None, layer, call.peers, call.sends, is_barrier=call.is_barrier
            ) as turn,
        ):
            out, lse, received = call.forward(inputs, callbacks, group)
            turn.seal((out, lse))
            if is_compared:
                call.prepare()  # While the GPU is busy, since the comparison waits for it.
        if queries is not None:
            mark_made(call, queries, keys or queries)
        forward = ForwardRecord(call, group, callbacks, turn.number, layer, always_checks(queries, keys))
        return out, lse, received, forward


def run_backward(
    forward: ForwardRecord, grad_out: Tensor, grad_lse: Tensor | None, saved: Sequence[Any]
) -> list[Tensor | None]:
    call, group, callbacks, number, layer, is_compared, _ = forward
    if is_compared:
        compare_backward(forward, None)
    with (
        _no_autocast(grad_out),
        agreement(group, call.device) if is_compared else nullcontext(),
        Turn(
            group, call.signature(callbacks), call.device, number, layer, is_barrier=call.is_barrier
        ) as turn,
    ):
        grads = call.backward(grad_out, grad_lse, saved, callbacks, group)
        turn.seal(grads)
    return grads


def compare_backward(forward: ForwardRecord, error: Exception | None) -> None:
    with agreement(forward.group, forward.call.device, compare=forward.check_every_call) as fields:
        fields["the call"] = "attention's backward"
        if error:
            raise error


def always_checks(*plans: BatchPlan | None) -> bool:
    return any(s is not None and s.check_every_call and s.group.size > 1 for s in plans)


def refuse(query: object, sharder: Tensor | None, kv_sharder: Tensor | None, error: Exception) -> NoReturn:
    """Raise `error` in place of a call to `attention`, and on every rank if that call would compare them.

    The other ranks may be inside the operator, waiting to compare arguments, or in here too. The
    sharders are given by their handles, and `query` only says which device the call is on.
    """
    if sharder is not None:
        queries = handles.held(sharder)
        compare = must_compare(queries, queries if kv_sharder is None else handles.held(kv_sharder))
        with queries.agreement("attention", query.device if isinstance(query, Tensor) else None, compare):
            raise error
    raise error


def _no_autocast(tensor: Tensor) -> AbstractContextManager[Any]:
    device = tensor.device.type
    return torch.autocast(device, enabled=False) if torch.is_autocast_enabled(device) else nullcontext()
