"""The whole distributed call as one opaque operator, `torch.ops.ringattn.attention`, and its autograd.

`torch.compile` and selective checkpointing then see one node, the same on a sharder's first call
as on later ones. With no one watching, the call goes round the dispatcher, which is slow.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from contextvars import Context, copy_context
from functools import partial
from typing import Any, NamedTuple, NoReturn, TypeVar

import torch
from torch import Tensor

from ringattn._torch import handles
from ringattn._torch.private import (
    active_transform,
    add_flop_formulas,
    as_inside_operator,
    is_fake,
    is_watched,
)
from ringattn.api import flops
from ringattn.api.arguments import Callbacks, Config, Inputs, from_bhsd, to_bhsd
from ringattn.api.cache import mark_agreed, must_compare, resolve, signature_of
from ringattn.api.call import Call
from ringattn.comm import Group, agree
from ringattn.comm.history import UNKNOWN
from ringattn.runtime.drain import Progress
from ringattn.runtime.schedule import Schedule
from ringattn.sharders.sharding import Sharding
from ringattn.tensors import accum_dtype, copy_into, empty_output, is_capturing, tables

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


class _Forward(NamedTuple):
    """What backward must know of its forward."""

    call: Call
    group: Group
    callbacks: Callbacks
    number: int  # In the group's history.
    check_every_call: bool
    received: Sequence[Tensor] = ()  # What a compiled forward saved, which its graph knows nothing of.


_ARGUMENTS = (
    "Tensor query, Tensor key, Tensor value, Tensor? attn_mask, Tensor? sinks, Tensor? alibi_slopes, "
    "Tensor? seed, SymInt? sharder, SymInt? kv_sharder, "
    "Tensor? sharder_anchor, Tensor? kv_sharder_anchor, Tensor? callbacks, "
    "bool is_causal, float? scale, float dropout_p, SymInt left, SymInt right, float? softcap, str align, "
    "str strategy, str kernel, str layout, bool return_lse, int first_head, int gradients, bool compiled, "
    "bool eight_bit=False"
)
_REFERENCES_START = len(Inputs._fields)
_CONFIG_START = _REFERENCES_START + len(References._fields)
_captured: set[Sharding | None] = set()  # A CUDA graph may run their backward at any later time.


def _parse(arguments: Sequence[Any]) -> tuple[Inputs, References, Config]:
    return (
        Inputs(*arguments[:_REFERENCES_START]),
        References(*arguments[_REFERENCES_START:_CONFIG_START]),
        Config(*arguments[_CONFIG_START:]),
    )


def _run(
    inputs: Inputs, references: References, config: Config
) -> tuple[Tensor, Tensor, list[Tensor], _Forward]:
    queries, keys = references.shardings()
    callbacks = references.held_callbacks()
    with _no_autocast(inputs.query):
        call, group = resolve(inputs, queries, keys, config, callbacks)
        callbacks = call.with_replay(callbacks)
        if queries is None or group.size == 1:
            return *call.forward(inputs, callbacks, group), _Forward(call, group, callbacks, UNKNOWN, False)
        keys = keys or queries
        group.history.record(signature_of(call, callbacks), is_capturing(call.device))
        forward = _Forward(call, group, callbacks, group.history.last_forward, _always_checks(queries, keys))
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


def _run_backward(
    forward: _Forward, grad_out: Tensor, grad_lse: Tensor | None, saved: Sequence[Any]
) -> list[Tensor | None]:
    call, group, callbacks = forward.call, forward.group, forward.callbacks
    if group.size > 1:
        group.history.record(signature_of(call, callbacks), is_capturing(call.device), forward.number)
    with _no_autocast(grad_out):
        if not forward.check_every_call:
            return call.backward(grad_out, grad_lse, saved, callbacks, group)
        _compare_backward(forward, None)
        run = partial(call.backward, grad_out, grad_lse, saved, callbacks, group)
        return _together(forward, call.backward_schedule, run)


def _compare_backward(forward: _Forward, error: Exception | None) -> None:
    agree(forward.group, {"the call": "attention's backward"}, error, forward.call.device)


def _always_checks(*shardings: Sharding | None) -> bool:
    return any(s is not None and s.check_every_call and s.group.size > 1 for s in shardings)


def _together(forward: _Forward, schedule: Schedule, run: Callable[[], T]) -> T:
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


def _in_operator(config: Config) -> Context:
    context = copy_context()
    context.run(tables.compiled.set, config.compiled)
    return context


def _forward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor, list[Tensor]]:
    inputs, references, config = _parse(arguments)
    if torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in inputs):
        raise RuntimeError(  # The operator's gradient is in the autograd functions below, which it has lost.
            "An exported or traced ringattn.attention has no backward. Run the program under "
            "torch.no_grad(), or train with torch.compile."
        )
    out, lse, received, forward = _in_operator(config).run(_run, inputs, references, config)
    if not config.compiled:
        return out, lse, handles.anchor(forward, out.device), received
    handles.survive_offloading()
    if is_capturing(out.device):
        _captured.update(references.shardings())
    # A compiled graph fixes its outputs' shapes and strides, and what was received depends on the sharder.
    out, lse = _canonical(out, config.layout), lse.clone(memory_format=torch.contiguous_format)
    return out, lse, handles.anchor(forward._replace(received=received), out.device), []


def _backward(
    out: Tensor, lse: Tensor, anchor: Tensor, grad_out: Tensor, grad_lse: Tensor | None, *arguments: Any
) -> list[Tensor]:
    inputs, references, config = _parse(arguments)
    forward, context = handles.anchored(anchor), _in_operator(config)
    if forward is None:  # The forward was a CUDA graph's replay, or the graph itself copied its anchor.
        queries, keys = references.shardings()
        callbacks = references.held_callbacks()
        call, group = context.run(resolve, inputs, queries, keys, config, callbacks, compare=False)
        forward = _Forward(call, group, callbacks, UNKNOWN, _always_checks(queries, keys))
        if call.saved_names:
            raise RuntimeError(
                "What the compiled forward saved is lost, because its saved tensors were copied. That works "
                "if the sharder's first call is compiled too."
            )
    saved = *inputs, out, lse, *forward.received
    grads: list[Any] = context.run(_run_backward, forward, grad_out, grad_lse, saved)
    return [
        *(_canonical(grad, config.layout) for grad in grads[:3]),
        *(grad.contiguous() for grad in grads[3:] if grad is not None),
    ]


def _eager_backward(anchor: Tensor, *arguments: Any) -> list[Tensor | None]:
    return _run_backward(handles.anchored(anchor), *arguments)


def _refuse(
    query: Tensor, sharder: Tensor | None, kv_sharder: Tensor | None, is_type_error: bool, message: str
) -> NoReturn:
    refuse(query, sharder, kv_sharder, (TypeError if is_type_error else ValueError)(message))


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


def _fake_forward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor, list[Tensor]]:
    add_flop_formulas(_FLOP_FORMULAS)  # For a counter around the compiled graph.
    inputs, _, config = _parse(arguments)
    query, layout = inputs.query, config.layout
    lse = query.new_empty(to_bhsd(query, layout).shape[:3], dtype=accum_dtype(query.dtype))
    return _empty(query, inputs.value.shape[-1], layout), lse, query.new_empty((), dtype=torch.int64), []


def _fake_backward(
    out: Tensor, lse: Tensor, anchor: Tensor, grad_out: Tensor, grad_lse: Any, *arguments: Any
) -> list[Tensor]:
    inputs, _, config = _parse(arguments)
    learned = [getattr(inputs, name) for name in ("attn_mask", "sinks") if config.needs_gradient(name)]
    qkv = [_empty(tensor, tensor.shape[-1], config.layout) for tensor in inputs[:3]]
    return [*qkv, *(tensor.new_empty(tensor.shape) for tensor in learned)]


_library = torch.library.Library("ringattn", "FRAGMENT")


def _define(name: str, signature: str, function: Any, fake: Any, *, capturable: bool) -> None:
    _library.define(name + signature, tags=() if capturable else (torch.Tag.cudagraph_unsafe,))
    _library.impl(name, function, "CompositeExplicitAutograd")
    torch.library.register_fake(f"ringattn::{name}", fake, lib=_library)


# `torch.compile` leaves the overload `uncaptured` out of CUDA graphs.
for _overload in ("", ".uncaptured"):
    _define(
        f"attention{_overload}",
        f"({_ARGUMENTS}) -> (Tensor out, Tensor lse, Tensor forward, Tensor[] received)",
        _forward,
        _fake_forward,
        capturable=not _overload,
    )
    _define(
        f"attention_backward{_overload}",
        f"(Tensor out, Tensor lse, Tensor forward, Tensor grad_out, Tensor? grad_lse, {_ARGUMENTS})"
        " -> Tensor[]",
        _backward,
        _fake_backward,
        capturable=not _overload,
    )
_library.define(
    "eager_attention_backward(Tensor forward, Tensor grad_out, Tensor? grad_lse, Tensor?[] saved)"
    " -> Tensor?[]"
)
_library.impl("eager_attention_backward", _eager_backward, "CompositeExplicitAutograd")
_define(
    "refuse",
    "(Tensor query, Tensor? sharder, Tensor? kv_sharder, bool is_type_error, str message) -> Tensor",
    _refuse,
    lambda query, *_: torch.empty_like(query),
    capturable=False,
)


def _flops(arguments: Sequence[Any], backward: bool) -> int:
    inputs, references, config = _parse(arguments)
    if config.compiled and is_fake(inputs.query):  # The compiler asks, and its graph serves any sharder.
        return 0
    queries, keys = references.shardings()
    return flops.of_arguments(inputs, queries, keys, config, references.held_callbacks().pattern, backward)


def _eager_backward_flops(anchor: Tensor, *_: Any, **__: Any) -> int:
    return flops.of_job(handles.anchored(anchor).call.job, backward=True)


_FLOP_FORMULAS: dict[Any, Callable[..., int]] = {
    torch.ops.ringattn.attention: lambda *arguments, **_: _flops(arguments, backward=False),
    torch.ops.ringattn.attention_backward: lambda *arguments, **_: _flops(arguments[5:], backward=True),
    torch.ops.ringattn.eager_attention_backward: _eager_backward_flops,
}


def _empty(like: Tensor, size: int, layout: str) -> Tensor:
    """With the strides that a compiled graph expects."""
    return from_bhsd(empty_output(like, (*to_bhsd(like, layout).shape[:3], size)), layout)


def _canonical(tensor: Tensor, layout: str) -> Tensor:
    result = _empty(tensor, tensor.shape[-1], layout)
    if tensor.stride() == result.stride() and not tensor.storage_offset():
        return tensor
    copy_into(result, tensor)
    return result


def _no_autocast(tensor: Tensor) -> AbstractContextManager[Any]:
    device = tensor.device.type
    return torch.autocast(device, enabled=False) if torch.is_autocast_enabled(device) else nullcontext()


class EagerAttention(torch.autograd.Function):
    """Takes `References` and `Config`, and then the fields of `Inputs`."""

    @staticmethod
    def forward(ctx: Any, references: References, config: Config, *tensors: Any) -> tuple[Tensor, Tensor]:
        if is_watched(tensors) or torch.overrides.has_torch_function(tensors):
            add_flop_formulas(_FLOP_FORMULAS)
            out, lse, anchor, received = torch.ops.ringattn.attention.default(*tensors, *references, *config)
            ctx.record = handles.anchored(anchor)
        else:
            with as_inside_operator():
                out, lse, received, ctx.record = _run(Inputs(*tensors), references, config)
        ctx.set_materialize_grads(False)
        ctx.out_shape = out.shape
        ctx.save_for_backward(*ctx.record.call.to_save(tensors, out, lse, received))
        return out, lse

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None) -> tuple[Tensor | None, ...]:
        forward = ctx.record
        try:
            saved = ctx.saved_tensors
            if torch.is_grad_enabled():
                raise RuntimeError(
                    "ringattn.attention has no double backward. Call backward without create_graph=True."
                )
            if transform := active_transform((grad_out, grad_lse)):
                raise RuntimeError(
                    f"ringattn.attention does not support {transform}. Run one backward for each gradient."
                )
        except RuntimeError as error:
            if forward.check_every_call:
                _compare_backward(forward, error)
            raise
        if grad_out is None:
            grad_out = torch.zeros(ctx.out_shape, dtype=forward.call.dtype, device=forward.call.device)
        if is_watched(()):  # A mode, such as FlopCounterMode, sees one operator, as it did in forward.
            add_flop_formulas(_FLOP_FORMULAS)
            anchor = handles.anchor(forward, grad_out.device)
            grads = torch.ops.ringattn.eager_attention_backward(anchor, grad_out, grad_lse, saved)
        else:
            grads = _run_backward(forward, grad_out, grad_lse, saved)
        return None, None, *grads, None, None


def without_data(references: References, config: Config, *tensors: Any) -> tuple[Tensor, Tensor]:
    """The call on fake or meta tensors. It gives shapes only, and does not communicate."""
    callbacks = None if references.callbacks is None else handles.fake(references.callbacks)
    faked = references._replace(sharder_anchor=None, kv_sharder_anchor=None, callbacks=callbacks)
    add_flop_formulas(_FLOP_FORMULAS)
    out, lse = CompiledAttention.apply(False, faked, config, *tensors)
    if out.grad_fn is not None:
        out.grad_fn.handle = references.callbacks  # Its fake copy does not keep what it stands for alive.
    return out, lse


class CompiledAttention(torch.autograd.Function):
    """As `EagerAttention`, for `torch.compile` to trace. It first takes whether a CUDA graph may hold it."""

    @staticmethod
    def forward(
        ctx: Any, capturable: bool, references: References, config: Config, *tensors: Any
    ) -> tuple[Tensor, Tensor]:
        operators = torch.ops.ringattn.attention
        operator = operators.default if capturable else operators.uncaptured
        out, lse, anchor, _ = operator(*tensors, *references, *config)
        ctx.capturable, ctx.sharders, ctx.config = (
            capturable,
            (references.sharder, references.kv_sharder),
            config,
        )
        held = references.sharder_anchor, references.kv_sharder_anchor, references.callbacks
        ctx.save_for_backward(out, lse, anchor, *tensors, *held)
        return out, lse

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor, grad_lse: Tensor) -> tuple[Tensor | None, ...]:
        out, lse, anchor, *tensors, sharder_anchor, kv_sharder_anchor, callbacks = ctx.saved_tensors
        operators, config = torch.ops.ringattn.attention_backward, ctx.config
        operator = operators.default if ctx.capturable else operators.uncaptured
        references = *ctx.sharders, sharder_anchor, kv_sharder_anchor, callbacks
        dq, dk, dv, *learned = operator(out, lse, anchor, grad_out, grad_lse, *tensors, *references, *config)
        mask_grad = learned[0] if config.needs_gradient("attn_mask") else None
        sinks_grad = learned[-1] if config.needs_gradient("sinks") else None
        return None, None, None, dq, dk, dv, mask_grad, sinks_grad, None, None
