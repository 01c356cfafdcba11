"""Run forward and backward in step with the other ranks: record each call, compare, and fail together."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple, NoReturn, TypeVar

import torch
from torch import Tensor

from ringattn._torch import handles
from ringattn.api.arguments import Callbacks, Config, Inputs
from ringattn.api.cache import mark_agreed, must_compare, resolve, signature_of
from ringattn.api.call import Call
from ringattn.comm import Group, agree
from ringattn.comm.history import UNKNOWN
from ringattn.runtime.drain import Progress
from ringattn.runtime.schedule import Schedule
from ringattn.sharders.sharding import Sharding
from ringattn.tensors import is_capturing

T = TypeVar("T")


class References(NamedTuple):
    """How the operator reaches a call's Python objects. See `handles`."""

    sharder: int | None
    kv_sharder: int | None
    sharder_anchor: Tensor | None  # A compiled backward that recomputes the call saves these.
    kv_sharder_anchor: Tensor | None
    callbacks: Tensor | None

    def shardings(self) -> list[Sharding | None]:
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
    check_every_call: bool
    received: Sequence[Tensor] = ()  # What a compiled forward saved, which its graph knows nothing of.


def run_forward(
    inputs: Inputs, references: References, config: Config
) -> tuple[Tensor, Tensor, list[Tensor], ForwardRecord]:
    queries, keys = references.shardings()
    callbacks = references.held_callbacks()
    with _no_autocast(inputs.query):
        call, group = resolve(inputs, queries, keys, config, callbacks)
        callbacks = call.with_replay(callbacks)
        if queries is None or group.size == 1:
            forward = ForwardRecord(call, group, callbacks, UNKNOWN, check_every_call=False)
            return *call.forward(inputs, callbacks, group), forward
        keys = keys or queries
        group.history.record(signature_of(call, callbacks), is_capturing(call.device))
        number = group.history.last_forward
        forward = ForwardRecord(call, group, callbacks, number, always_checks(queries, keys))
        if not must_compare(queries, keys):
            return *call.forward(inputs, callbacks, group), forward

        def first_forward() -> tuple[Tensor, Tensor, list[Tensor]]:
            results = call.forward(inputs, callbacks, group)
            if config.gradients:
                call.prepare_backward()  # While the GPU is busy, since the next comparison waits for it.
            return results

        results = _together(forward, call.forward_schedule, first_forward)
        mark_agreed(queries, keys, config)
        return *results, forward


def run_backward(
    forward: ForwardRecord, grad_out: Tensor, grad_lse: Tensor | None, saved: Sequence[Any]
) -> list[Tensor | None]:
    call, group, callbacks = forward.call, forward.group, forward.callbacks
    if group.size > 1:
        group.history.record(signature_of(call, callbacks), is_capturing(call.device), forward.number)
    with _no_autocast(grad_out):
        if not forward.check_every_call:
            return call.backward(grad_out, grad_lse, saved, callbacks, group)
        compare_backward(forward, None)
        run = partial(call.backward, grad_out, grad_lse, saved, callbacks, group)
        return _together(forward, call.backward_schedule, run)


def compare_backward(forward: ForwardRecord, error: Exception | None) -> None:
    agree(forward.group, {"the call": "attention's backward"}, error, forward.call.device)


def always_checks(*shardings: Sharding | None) -> bool:
    return any(s is not None and s.check_every_call and s.group.size > 1 for s in shardings)


def _together(forward: ForwardRecord, schedule: Schedule, run: Callable[[], T]) -> T:
    """Run a pass whose schedule this is. If it raises on any rank, it raises on all."""
    progress, error = Progress(schedule, forward.group, forward.call.device), None
    try:
        with progress:
            results = run()
    except Exception as caught:
        if progress.failed_in_transfer:
            raise
        progress.drain()
        error = caught
    agree(forward.group, {}, error, forward.call.device)
    return results


def refuse(query: object, sharder: Tensor | None, kv_sharder: Tensor | None, error: Exception) -> NoReturn:
    """Raise `error` in place of a call to `attention`, and on every rank if that call would compare them.

    The other ranks may be inside the operator, waiting to compare arguments, or in here too. The
    sharders are given by their `_handle`, and `query` only says which device the call is on.
    """
    if sharder is not None:
        queries = handles.held(sharder)
        if must_compare(queries, queries if kv_sharder is None else handles.held(kv_sharder)):
            queries.compare("attention", {}, error, query.device if isinstance(query, Tensor) else None)
    raise error


def _no_autocast(tensor: Tensor) -> AbstractContextManager[Any]:
    device = tensor.device.type
    return torch.autocast(device, enabled=False) if torch.is_autocast_enabled(device) else nullcontext()
