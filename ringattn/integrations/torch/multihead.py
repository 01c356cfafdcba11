"""`nn.MultiheadAttention`'s computation, around an attention function of our choice."""

import inspect
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_SIGNATURE = inspect.signature(F.multi_head_attention_forward)
_REFUSED = {
    "need_weights": "no rank has all the weights. Pass need_weights=False",
    "key_padding_mask": "it covers one shard. Give the sharder its inverse, whole, as padding_mask",
    "bias_k": "every rank would add the extra key. Use add_bias_kv=False",
    "add_zero_attn": "every rank would add the extra key. Use ringattn.attention with sinks of zero",
    "static_k": "it is not sharded. Use ringattn.attention",
    "static_v": "it is not sharded. Use ringattn.attention",
}


def checked_call(*args: Any, **kwargs: Any) -> SimpleNamespace:
    """The arguments of `multi_head_attention_forward`, by name."""
    bound = _SIGNATURE.bind(*args, **kwargs)
    bound.apply_defaults()
    for name, reason in _REFUSED.items():
        if isinstance(value := bound.arguments[name], Tensor) or value:
            raise ValueError(f"nn.MultiheadAttention cannot use {name} under context_parallel: {reason}.")
    return SimpleNamespace(**bound.arguments)


def multi_head_attention(attend: Callable[..., Tensor], call: SimpleNamespace) -> tuple[Tensor, None]:
    if call.use_separate_proj_weight:
        weights = call.q_proj_weight, call.k_proj_weight, call.v_proj_weight
    else:
        weights = call.in_proj_weight.chunk(3)
    biases = (None,) * 3 if call.in_proj_bias is None else call.in_proj_bias.chunk(3)
    # [tokens, (batch,) features] to [(batch,) heads, tokens, head size]
    query, key, value = (
        F.linear(x, weight, bias).unflatten(-1, (call.num_heads, -1)).movedim(0, -2)
        for x, weight, bias in zip((call.query, call.key, call.value), weights, biases, strict=True)
    )
    # Here is_causal promises that the mask is the causal one, and true means hidden.
    mask = None if call.is_causal else call.attn_mask
    if mask is not None:
        mask = ~mask if mask.dtype == torch.bool else mask
        mask = mask.unflatten(0, (-1, call.num_heads)) if mask.dim() == 3 else mask
    out = attend(query, key, value, mask, call.dropout_p if call.training else 0.0, bool(call.is_causal))
    return F.linear(out.movedim(-2, 0).flatten(-2), call.out_proj_weight, call.out_proj_bias), None
