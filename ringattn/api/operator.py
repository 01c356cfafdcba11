"""The whole distributed call as one opaque operator, `torch.ops.ringattn.attention`.

`torch.compile` and selective checkpointing then see one node, the same on a sharder's first call
as on later ones.
"""

from collections.abc import Callable, Sequence
from contextvars import Context, copy_context
from typing import Any, NoReturn

import torch
from torch import Tensor

from ringattn._torch import handles
from ringattn._torch.private import add_flop_formulas, is_fake
from ringattn.api import flops
from ringattn.api.arguments import Config, Inputs, from_bhsd, to_bhsd
from ringattn.api.lockstep import (
    ForwardRecord,
    References,
    always_checks,
    refuse,
    run_backward,
    run_forward,
)
from ringattn.api.planning import resolve
from ringattn.comm.history import UNKNOWN
from ringattn.sharders.batch_plan import BatchPlan
from ringattn.tensors import accum_dtype, copy_into, empty_output, is_capturing, tables

_ARGUMENTS = (
    "Tensor query, Tensor key, Tensor value, Tensor? attn_mask, Tensor? sinks, Tensor? alibi_slopes, "
    "Tensor? seed, SymInt? sharder, SymInt? kv_sharder, "
    "Tensor? sharder_anchor, Tensor? kv_sharder_anchor, Tensor? callbacks, SymInt layer, "
    "bool is_causal, float? scale, float dropout_p, SymInt left, SymInt right, float? softcap, str align, "
    "str strategy, str kernel, str layout, bool return_lse, int first_head, int gradients, bool compiled, "
    "bool eight_bit, int index_heads, bool is_latent"
)
_REFERENCES_START = len(Inputs._fields)
_CONFIG_START = _REFERENCES_START + len(References._fields)
_captured: set[BatchPlan | None] = set()  # A CUDA graph may run their backward at any later time.


def _parse(arguments: Sequence[Any]) -> tuple[Inputs, References, Config]:
    return (
        Inputs(*arguments[:_REFERENCES_START]),
        References(*arguments[_REFERENCES_START:_CONFIG_START]),
        Config(*arguments[_CONFIG_START:]),
    )


def _in_operator(config: Config) -> Context:
    context = copy_context()
    context.run(tables.compiled.set, config.compiled)
    return context


def _forward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor, list[Tensor]]:
    inputs, references, config = _parse(arguments)
    if torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in inputs):
        raise RuntimeError(  # The operator's gradient is in `autograd.py`, which an export leaves out.
            "An exported or traced ringattn.attention has no backward. Run the program under "
            "torch.no_grad(), or train with torch.compile."
        )
    out, lse, received, forward = _in_operator(config).run(run_forward, inputs, references, config)
    if not config.compiled:
        return out, lse, handles.anchor(forward, out.device), received
    handles.survive_offloading()
    if is_capturing(out.device):
        _captured.update(references.plans())
    # A compiled graph fixes its outputs' shapes and strides, and what was received depends on the sharder.
    out, lse = _canonical(out, config.layout), lse.clone(memory_format=torch.contiguous_format)
    return out, lse, handles.anchor(forward._replace(received=received), out.device), []


def _backward(
    out: Tensor, lse: Tensor, anchor: Tensor, grad_out: Tensor, grad_lse: Tensor | None, *arguments: Any
) -> list[Tensor]:
    inputs, references, config = _parse(arguments)
    forward, context = handles.anchored(anchor), _in_operator(config)
    if forward is None:  # The forward was a CUDA graph's replay, or the graph itself copied its anchor.
        queries, keys = references.plans()
        callbacks = references.held_callbacks()
        call, group = context.run(resolve, inputs, queries, keys, config, callbacks, compare=False)
        forward = ForwardRecord(
            call, group, callbacks, UNKNOWN, references.layer, always_checks(queries, keys)
        )
        if call.saved_names:
            raise RuntimeError(
                "What the compiled forward saved is lost, because its saved tensors were copied. That works "
                "if the sharder's first call is compiled too."
            )
    saved = *inputs, out, lse, *forward.received
    grads: list[Any] = context.run(run_backward, forward, grad_out, grad_lse, saved)
    return [
        *(_canonical(grad, config.layout) for grad in grads[:3]),
        *(grad.contiguous() for grad in grads[3:] if grad is not None),
    ]


def _eager_backward(anchor: Tensor, *arguments: Any) -> list[Tensor | None]:
    return run_backward(handles.anchored(anchor), *arguments)


def _refuse(
    query: Tensor, sharder: Tensor | None, kv_sharder: Tensor | None, is_type_error: bool, message: str
) -> NoReturn:
    refuse(query, sharder, kv_sharder, (TypeError if is_type_error else ValueError)(message))


def _fake_forward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor, list[Tensor]]:
    add_flop_formulas(FLOP_FORMULAS)  # For a counter around the compiled graph.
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
    queries, keys = references.plans()
    return flops.of_arguments(inputs, queries, keys, config, references.held_callbacks().pattern, backward)


def _eager_backward_flops(anchor: Tensor, *_: Any, **__: Any) -> int:
    call = handles.anchored(anchor).call
    return flops.of_job(call.job, call.config.index_heads, backward=True)


FLOP_FORMULAS: dict[Any, Callable[..., int]] = {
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
