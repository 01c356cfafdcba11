"""The whole distributed call as one opaque operator, `torch.ops.ringattn.attention`, and its autograd.

`torch.compile` and selective checkpointing then see one node, the same on a sharder's first call
as on later ones. With no one watching, the call goes round the dispatcher, which is slow.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NoReturn

import torch
from torch import Tensor

from ringattn._torch import handles
from ringattn._torch.private import as_inside_operator, is_watched
from ringattn.api.arguments import Objects, Settings, Tensors, from_bhsd, to_bhsd
from ringattn.api.call import Call, must_compare, resolve
from ringattn.merge import wide
from ringattn.rows import copy_into, empty_output
from ringattn.sharders.sharding import Sharding

_TENSORS = (
    "Tensor query, Tensor key, Tensor value, Tensor? attn_mask, Tensor? sinks, Tensor? alibi_slopes, "
    "Tensor? seed"
)
_SETTINGS = (
    "bool is_causal, float? scale, float dropout_p, SymInt left, SymInt right, float? softcap, str align, "
    "str strategy, str kernel, str layout, bool return_lse, int first_head, int gradients, bool compiled"
)
_TAGS = (torch.Tag.cudagraph_unsafe,)
_library = torch.library.Library("ringattn", "FRAGMENT")
_library.define(
    f"attention({_TENSORS}, Tensor? sharder, Tensor? kv_sharder, Tensor? objects, {_SETTINGS})"
    " -> (Tensor out, Tensor lse, Tensor call, Tensor[] kept)",
    tags=_TAGS,
)
_library.define(
    f"attention_backward({_TENSORS}, Tensor out, Tensor lse, Tensor call, Tensor grad_out, Tensor? grad_lse, "
    "int gradients, str layout) -> Tensor[]",
    tags=_TAGS,
)
_library.define(
    "refuse(Tensor query, Tensor? sharder, Tensor? kv_sharder, bool is_type_error, str message) -> Tensor",
    tags=_TAGS,
)


def _held(given: Sequence[Tensor | None]) -> tuple[Sharding | None, Sharding | None, Objects]:
    queries, keys, objects = [None if handle is None else handles.held(handle) for handle in given]
    return queries, keys, objects or Objects()


def _run(
    tensors: Tensors, queries: Sharding | None, keys: Sharding | None, objects: Objects, settings: Settings
) -> tuple[Tensor, Tensor, list[Tensor], Call]:
    with _no_autocast(tensors.query):
        call = resolve(tensors, queries, keys, settings, objects)
        return *call.forward(tensors, objects), call


def _forward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor, list[Tensor]]:
    tensors, settings = Tensors(*arguments[:7]), Settings(*arguments[10:])
    queries, keys, objects = _held(arguments[7:10])
    out, lse, kept, call = _run(tensors, queries, keys, objects, settings)
    if not settings.compiled:
        return out, lse, handles.hold((call, objects)), kept
    # A compiled graph fixes its outputs' shapes and strides, and what is kept depends on the sharder.
    out, lse = _canonical(out, settings.layout), lse.clone(memory_format=torch.contiguous_format)
    return out, lse, handles.hold((call, objects, *kept)), []


def _backward(*arguments: Any) -> list[Tensor]:
    handle, grad_out, grad_lse, _, layout = arguments[9:]
    call, objects, *kept = handles.held(handle)
    with _no_autocast(grad_out):
        grads: list[Any] = call.backward(grad_out, grad_lse, (*arguments[:9], *kept), objects)
    return [
        *(_canonical(grad, layout) for grad in grads[:3]),
        *(grad.contiguous() for grad in grads[3:] if grad is not None),
    ]


def _refuse(
    query: Tensor, sharder: Tensor | None, kv_sharder: Tensor | None, is_type_error: bool, message: str
) -> NoReturn:
    refuse(sharder, kv_sharder, (TypeError if is_type_error else ValueError)(message))


def refuse(sharder: Tensor | None, kv_sharder: Tensor | None, error: Exception) -> NoReturn:
    """Raise `error`. The other ranks may be inside the operator, waiting to compare arguments."""
    if sharder is not None:
        queries = handles.held(sharder)
        if must_compare(queries, queries if kv_sharder is None else handles.held(kv_sharder)):
            queries.compare("attention", {}, error)
    raise error


def _fake_forward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor, list[Tensor]]:
    query, value, layout = arguments[0], arguments[2], Settings(*arguments[10:]).layout
    lse = query.new_empty(to_bhsd(query, layout).shape[:3], dtype=wide(query.dtype))
    return _empty(query, value.shape[-1], layout), lse, torch.empty((), dtype=torch.int64, device="cpu"), []


def _fake_backward(*arguments: Any) -> list[Tensor]:
    gradients, layout = arguments[-2:]
    options = [t.new_empty(t.shape) for i, t in enumerate(arguments[3:5], 3) if gradients >> i & 1]
    return [*(_empty(tensor, tensor.shape[-1], layout) for tensor in arguments[:3]), *options]


_library.impl("attention", _forward, "CompositeExplicitAutograd")
_library.impl("attention_backward", _backward, "CompositeExplicitAutograd")
_library.impl("refuse", _refuse, "CompositeExplicitAutograd")
torch.library.register_fake("ringattn::refuse", lambda query, *_: torch.empty_like(query), lib=_library)
torch.library.register_fake("ringattn::attention", _fake_forward, lib=_library)
torch.library.register_fake("ringattn::attention_backward", _fake_backward, lib=_library)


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


class Attention(torch.autograd.Function):
    """Takes the fields of `Tensors`, three handles, and `Settings`."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor]:
        tensors, settings = arguments[:7], arguments[10]
        ctx.settings = settings
        if settings.compiled or is_watched(tensors) or torch.overrides.has_torch_function(tensors):
            out, lse, handle, kept = torch.ops.ringattn.attention.default(*arguments[:10], *settings)
            if settings.compiled:
                ctx.save_for_backward(*tensors, out, lse, handle)
                return out, lse
            ctx.call, ctx.objects = handles.held(handle)
        else:
            queries, keys, objects = _held(arguments[7:10])
            with as_inside_operator():
                out, lse, kept, ctx.call = _run(Tensors(*tensors), queries, keys, objects, settings)
            ctx.objects = objects
        ctx.set_materialize_grads(False)
        ctx.out_shape = out.shape
        ctx.save_for_backward(*ctx.call.to_save(tensors, out, lse, kept))
        return out, lse

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None) -> tuple[Tensor | None, ...]:
        settings, saved = ctx.settings, ctx.saved_tensors
        grads: Sequence[Tensor | None]
        if settings.compiled:
            dq, dk, dv, *options = torch.ops.ringattn.attention_backward(
                *saved, grad_out, grad_lse, settings.gradients, settings.layout
            )
            grads = (
                dq,
                dk,
                dv,
                options[0] if settings.gradients & 8 else None,
                options[-1] if settings.gradients & 16 else None,
            )
        elif torch.is_grad_enabled():
            raise RuntimeError(
                "ringattn.attention has no double backward. Call backward without create_graph=True."
            )
        else:
            if grad_out is None:
                grad_out = torch.zeros(ctx.out_shape, dtype=ctx.call.dtype, device=ctx.call.problem.device)
            with _no_autocast(grad_out):
                grads = ctx.call.backward(grad_out, grad_lse, saved, ctx.objects)
        return *grads, *(None,) * 6
