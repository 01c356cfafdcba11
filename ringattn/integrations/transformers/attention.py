"""The attention function that transformers' registry calls."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from ringattn.api.attention import attention
from ringattn.integrations.transformers.anatomy import name_of
from ringattn.integrations.transformers.context import NAME, Shard, TokensAlone, require_context
from ringattn.integrations.transformers.masks import LayerMask, layer_mask
from ringattn.memory.prediction import head_groups
from ringattn.memory.tiles import Tokens
from ringattn.sharders import Sharder, plan_of

# Keywords that change other attention functions' results, and that ours cannot apply.
_UNSUPPORTED = ("position_bias", "indices", "block_indices", "head_mask")


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    options: dict[str, Any] = {"scale": scaling, "softcap": kwargs.get("softcap")}
    options["sinks"] = kwargs.get("s_aux", kwargs.get("sinks"))
    context = require_context(module, kwargs)
    if not isinstance(attention_mask, LayerMask):
        raise ValueError(
            f"{name_of(module)} cannot be made context-parallel: its mask is not plain causal, "
            "bidirectional, sliding-window or chunked attention, nor causal with bidirectional images."
        )
    for name in _UNSUPPORTED:
        if kwargs.get(name) is not None:
            raise ValueError(
                f"{name_of(module)} cannot be made context-parallel: it derives {name} from its shard."
            )
    has_temperature = getattr(module, "attn_temperature_tuning", False) and not module.use_rope
    if isinstance(context, TokensAlone):
        if has_temperature:
            query = _with_true_temperature(module, query, torch.zeros(1, 1))
        values = value.repeat_interleave(query.shape[1] // value.shape[1], dim=1)
        return context.combine(values, [query, key], dim=2).transpose(1, 2).contiguous(), None
    if not isinstance(context, Shard):
        if dropout:
            raise ValueError("Attention dropout does not work with a sharded KV cache. Call model.eval().")
        out = context.attend(module, query, key, value, attention_mask, **options)
        return out.transpose(1, 2).contiguous(), None

    shard, is_causal = context, kwargs.get("is_causal")
    if shard.cache:
        shard.cache.store(key, value, shard)
    mask = attention_mask.as_applied(
        shard, getattr(module, "is_causal", True) if is_causal is None else is_causal
    )
    if has_temperature:
        positions = shard.sharder.position_ids
        query = _with_true_temperature(
            module, query, positions[:, slice(*shard.span)] if shard.span else positions
        )
    groups = 1
    if shard.recipe.tile:  # Each group of heads is a tensor of its own, and none is ever joined.
        token_bytes = len(query) * query.shape[1] * query.shape[3] * query.element_size()
        groups = head_groups(max(plan_of(shard.sharder).counts) * token_bytes, key.shape[1])
    inputs = [Tokens(part, 1) for x in (query, key, value) for part in x.transpose(1, 2).chunk(groups, dim=2)]
    if (sinks := options.pop("sinks")) is not None:
        inputs += [Tokens(part, None) for part in sinks.chunk(groups)]
    options |= mask.arguments(shard) | shard.options | {"kv_sharder": shard.kv_sharder, "dropout_p": dropout}
    if isinstance(layer_idx := getattr(module, "layer_idx", None), int) and not torch.compiler.is_compiling():
        options["layer_idx"] = layer_idx  # A graph would be compiled again for each layer's number.
    outs = shard.mix(Attention(shard.sharder, groups, options), inputs)
    return (
        torch.cat(list(outs), dim=2) if groups > 1 else outs[0].contiguous()
    ), None  # Some take a view of it.


class Attention:
    """One layer's, on each group's queries, and then on their keys, values and any sinks."""

    def __init__(self, sharder: Sharder, groups: int, options: dict[str, Any]) -> None:
        self.sharder, self.groups, self.options = sharder, groups, options

    def __call__(self, *tensors: Tensor) -> list[Tokens]:
        outs = []
        for group in range(self.groups):
            q, k, v, *sinks = tensors[group :: self.groups]
            out = attention(
                q, k, v, self.sharder, layout="bshd", sinks=sinks[0] if sinks else None, **self.options
            )
            outs.append(Tokens(out, 1))
        return outs


def _with_true_temperature(module: Any, query: Tensor, positions: Tensor) -> Tensor:
    """Llama 4 has scaled each query by its place in the shard, and meant its place in its document."""
    places = positions.to(query.device), torch.arange(query.shape[2], device=query.device)
    meant, applied = (1 + module.attn_scale * ((p + 1) // module.floor_scale).float().log1p() for p in places)
    return (query * (meant / applied)[:, None, :, None]).to(query.dtype)


# On import, so that a model unpickled in a new process finds them without a call of `parallelize`.
AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, layer_mask)
