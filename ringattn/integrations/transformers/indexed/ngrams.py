"""An embedding of each token with the few before it. It takes every token for a sample, with those cached."""

from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ringattn.integrations.transformers.context import Context, Shard, TokensAlone, step_of
from ringattn.memory.tiles import Tokens
from ringattn.sharders import plan_of

_STATE = 2  # Of the layer's states in transformers' cache.


def ngrams_forward(layer: Any, context: Context, forward: Any, given: dict[str, Any]) -> Tensor:
    ids = given["input_ids"].long()
    if isinstance(context, Shard):
        (earlier,) = context.mix(lambda own: [Tokens(_earlier(layer, context, own), 1)], [Tokens(ids, 1)])
    elif isinstance(context, TokensAlone):
        earlier = ids[..., None].expand(-1, -1, layer.context_len)
    else:
        return forward(**given)
    cache = SimpleNamespace(
        get_conv_state=lambda *_, **__: earlier.flatten(0, 1), update_conv_state=lambda *_, **__: None
    )
    return forward(ids.reshape(-1, 1), cache).view(*ids.shape, -1)


def _earlier(layer: Any, shard: Shard, ids: Tensor) -> Tensor:
    """`[batch, tokens, n - 1]`. Before a document's start, the model takes end-of-text tokens."""
    count, end, plan = layer.context_len, layer.eos_token_id, plan_of(shard.sharder)
    whole = F.pad(shard.sharder.unshard(ids, 1), (count, 0), value=end)
    if step := step_of(shard):
        if (cached := step.hf_cache.get_conv_state(layer.layer_idx, state_idx=_STATE)) is not None:
            whole[:, :count] = cached
        step.hf_cache.update_conv_state(whole, layer.layer_idx, state_idx=_STATE, conv_kernel_size=count)
    earlier = shard.sharder.shard(whole.unfold(1, count, 1)[:, :-1], 1)
    if len(max(plan.boundaries, key=len)) == 2:
        return earlier
    back = torch.arange(count, 0, -1, device=ids.device)
    return earlier.masked_fill(back > shard.sharder.position_ids[..., None].to(ids.device), end)
