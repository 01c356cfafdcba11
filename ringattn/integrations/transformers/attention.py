"""The attention function that transformers' registry calls."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from ringattn.api.attention import attention
from ringattn.integrations.transformers.anatomy import name_of
from ringattn.integrations.transformers.context import (
    ATTEND,
    NAME,
    Context,
    Shard,
    TokensAlone,
    require_context,
    step_of,
)
from ringattn.integrations.transformers.latent import Latent
from ringattn.integrations.transformers.masks import LayerMask, layer_mask
from ringattn.memory.prediction import head_groups
from ringattn.memory.tiles import Tokens
from ringattn.sharders import plan_of

# Keywords that change other attention functions' results, and that ours cannot apply.
_UNSUPPORTED = ("position_bias", "head_mask")
_INDICES = ("indices", "block_indices")  # A hooked indexer gives the indices of tokens under either name.


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor | Latent,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    options: dict[str, Any] = {"scale": scaling, "softcap": kwargs.get("softcap")}
    options["sinks"] = kwargs.get("s_aux", kwargs.get("sinks"))
    context = require_context(module, kwargs)
    if ATTEND in kwargs:
        return kwargs[ATTEND](query, key, dropout_p=dropout, **options), None
    indices = next((kwargs[name] for name in _INDICES if kwargs.get(name) is not None), None)
    mask = _checked_mask(module, attention_mask, indices, kwargs)
    if getattr(module, "attn_temperature_tuning", False) and not module.use_rope:
        query = _with_true_temperature(module, query, context)
    if isinstance(value, Latent) and scaling is None:
        options["scale"] = query.shape[3] ** -0.5

    if isinstance(context, TokensAlone):
        key, value = value.expand(key) if isinstance(value, Latent) else (key, value)
        values = value.repeat_interleave(query.shape[1] // value.shape[1], dim=1)
        out = context.combine(values, [query, key], dim=2).transpose(1, 2)
    elif dropout and step_of(context):
        raise ValueError("Attention dropout does not work with a sharded KV cache. Call model.eval().")
    elif isinstance(context, Shard):
        is_causal = kwargs.get("is_causal")
        mask = mask.as_applied(
            context, getattr(module, "is_causal", True) if is_causal is None else is_causal
        )
        attend = partial(_on_shard, module, context, mask, options | {"dropout_p": dropout}, indices)
        if context.step:
            out = context.step.attend(module, query, key, value, mask, indices, attend, **options)
        else:
            out = attend(query, key, value)
    else:
        out = context.attend(module, query, key, value, mask, indices, None, **options)
    return out.contiguous(), None  # Some take a view of it.


def _checked_mask(
    module: nn.Module, mask: Any, indices: Tensor | None, keywords: dict[str, Any]
) -> LayerMask:
    unsupported = [name for name in _UNSUPPORTED if keywords.get(name) is not None]
    if indices is not None:
        if "indexed_attention" in (getattr(module.config, "layer_types", None) or ()):
            mask = LayerMask(0, is_causal=True)
        else:
            unsupported.append("indices")
    if not isinstance(mask, LayerMask):
        raise ValueError(
            f"{name_of(module)} cannot be made context-parallel: its mask is not plain causal, "
            "bidirectional, sliding-window or chunked attention, nor causal with bidirectional images."
        )
    if unsupported:
        raise ValueError(
            f"{name_of(module)} cannot be made context-parallel: it derives {unsupported[0]} from its shard."
        )
    return mask


def _on_shard(
    module: nn.Module,
    shard: Shard,
    mask: LayerMask,
    options: dict[str, Any],
    indices: Tensor | None,
    query: Tensor,
    key: Tensor,
    value: Tensor | Latent | int,
) -> Tensor:
    if isinstance(value, Latent):
        if indices is None:  # Dense attention is faster on the expanded heads.
            return _on_shard(module, shard, mask, options, None, query, *value.expand(key))
        attend = partial(_on_shard, module, shard, mask, options, indices, key=key, value=value.size)
        return value.attend(query, attend, like=key)
    groups = 1
    if shard.recipe.tile:  # Each group of heads is a tensor of its own, and none is ever joined.
        token_bytes = len(query) * query.shape[1] * query.shape[3] * query.element_size()
        groups = head_groups(max(plan_of(shard.sharder).counts) * token_bytes, key.shape[1])
    given: dict[str, Any] = options | {"query": query, "key": key, "value": value}
    inputs: dict[str, list[Tokens]] = {}
    for name in ("query", "key", "value"):
        if isinstance(given[name], Tensor):
            inputs[name] = [Tokens(part, 1) for part in given.pop(name).transpose(1, 2).chunk(groups, dim=2)]
    if given["sinks"] is not None:
        inputs["sinks"] = [Tokens(part, None) for part in given.pop("sinks").chunk(groups)]
    if indices is not None and indices.dim() == 4:
        inputs["indices"] = [Tokens(part, 2) for part in indices.chunk(groups, dim=1)]
    elif indices is not None:
        inputs["indices"] = [Tokens(indices, 1)] * groups
    given |= (
        mask.arguments(shard) | shard.options | {"sharder": shard.sharder, "kv_sharder": shard.kv_sharder}
    )
    if isinstance(layer_idx := getattr(module, "layer_idx", None), int) and not torch.compiler.is_compiling():
        given["layer_idx"] = layer_idx  # A graph would be compiled again for each layer's number.
    outs = shard.mix(
        Attention(list(inputs), groups, given), [part for own in inputs.values() for part in own]
    )
    return torch.cat(list(outs), dim=2) if groups > 1 else outs[0]


class Attention:
    """One layer's. It takes the tensors of these names, each in so many groups of heads."""

    def __init__(self, names: list[str], groups: int, options: dict[str, Any]) -> None:
        self.names, self.groups, self.options = names, groups, options

    def __call__(self, *tensors: Tensor) -> list[Tokens]:
        outs = []
        for group in range(self.groups):
            own: dict[str, Any] = dict(zip(self.names, tensors[group :: self.groups], strict=True))
            outs.append(Tokens(attention(layout="bshd", **self.options | own), 1))
        return outs


def _with_true_temperature(module: Any, query: Tensor, context: Context) -> Tensor:
    """Llama 4 has scaled each query by its place in the shard, and meant its place in its document."""
    positions = torch.zeros(1, 1)
    if isinstance(context, Shard):
        positions = context.sharder.position_ids[:, slice(*context.span or (None,))]
    places = positions.to(query.device), torch.arange(query.shape[2], device=query.device)
    meant, applied = (1 + module.attn_scale * ((p + 1) // module.floor_scale).float().log1p() for p in places)
    return (query * (meant / applied)[:, None, :, None]).to(query.dtype)


# On import, so that a model unpickled in a new process finds them without a call of `parallelize`.
AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, layer_mask)
