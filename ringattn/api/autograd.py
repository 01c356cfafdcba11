"""The autograd functions around the operator: one for eager mode, and one for `torch.compile` to trace.

With no mode or tracer watching, the eager one goes round the dispatcher, which is slow.
"""

from typing import Any

import torch
from torch import Tensor

from ringattn._torch import handles
from ringattn._torch.private import (
    active_transform,
    add_flop_formulas,
    as_inside_operator,
    is_watched,
)
from ringattn.api.arguments import Config, Inputs
from ringattn.api.lockstep import References, compare_backward, run_backward, run_forward
from ringattn.api.operator import FLOP_FORMULAS


class EagerAttention(torch.autograd.Function):
    """Takes `References` and `Config`, and then the fields of `Inputs`."""

    @staticmethod
    def forward(ctx: Any, references: References, config: Config, *tensors: Any) -> tuple[Tensor, Tensor]:
        if is_watched(tensors) or torch.overrides.has_torch_function(tensors):
            add_flop_formulas(FLOP_FORMULAS)
            out, lse, anchor, received = torch.ops.ringattn.attention.default(*tensors, *references, *config)
            ctx.record = handles.anchored(anchor)
        else:
            with as_inside_operator():
                out, lse, received, ctx.record = run_forward(Inputs(*tensors), references, config)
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
            compare_backward(forward, error)
            raise
        if grad_out is None:
            grad_out = torch.zeros(ctx.out_shape, dtype=forward.call.dtype, device=forward.call.device)
        if is_watched(()):  # A mode, such as FlopCounterMode, sees one operator, as it did in forward.
            add_flop_formulas(FLOP_FORMULAS)
            anchor = handles.anchor(forward, grad_out.device)
            grads = torch.ops.ringattn.eager_attention_backward(anchor, grad_out, grad_lse, saved)
        else:
            grads = run_backward(forward, grad_out, grad_lse, saved)
        return None, None, *grads, None, None


def without_data(references: References, config: Config, *tensors: Any) -> tuple[Tensor, Tensor]:
    """The call on fake or meta tensors. It gives shapes only, and does not communicate."""
    callbacks = None if references.callbacks is None else handles.fake(references.callbacks)
    faked = references._replace(sharder_anchor=None, kv_sharder_anchor=None, callbacks=callbacks)
    add_flop_formulas(FLOP_FORMULAS)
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
        ctx.layer = references.layer
        held = references.sharder_anchor, references.kv_sharder_anchor, references.callbacks
        ctx.save_for_backward(out, lse, anchor, *tensors, *held)
        return out, lse

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor, grad_lse: Tensor) -> tuple[Tensor | None, ...]:
        out, lse, anchor, *tensors, sharder_anchor, kv_sharder_anchor, callbacks = ctx.saved_tensors
        operators, config = torch.ops.ringattn.attention_backward, ctx.config
        operator = operators.default if ctx.capturable else operators.uncaptured
        references = *ctx.sharders, sharder_anchor, kv_sharder_anchor, callbacks, ctx.layer
        dq, dk, dv, *learned = operator(out, lse, anchor, grad_out, grad_lse, *tensors, *references, *config)
        mask_grad = learned[0] if config.needs_gradient("attn_mask") else None
        sinks_grad = learned[-1] if config.needs_gradient("sinks") else None
        return None, None, None, dq, dk, dv, mask_grad, sinks_grad, None, None
