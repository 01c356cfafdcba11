"""DeepSeek-V4's attention: to a window of tokens, and to pooled keys of its whole document.

A rank fetches its windows and gathers the pooled keys, which are few. It then attends to both by indices.
The layer's own masks and pooled keys are left empty, so that it builds nothing for each pair.

Without an indexer a query sees all earlier pooled keys, so the indices would grow with the square of the
length. A long shard then runs in tiles of queries, and backward runs each again, so no indices are saved.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ringattn.integrations.dropout import with_own_generator
from ringattn.integrations.transformers.attention import Attention
from ringattn.integrations.transformers.context import ATTEND, Context, Shard, TokensAlone, step_of
from ringattn.integrations.transformers.indexed.functions import CALL, SparseCall, hook_functions
from ringattn.integrations.transformers.indexed.keys import KeysAlone, keys_in
from ringattn.integrations.transformers.known_models import namespace_of
from ringattn.layers.neighbours import Window
from ringattn.memory.stages import mix_at_once
from ringattn.memory.tiles import Tokens, TokenTiling
from ringattn.plan.ranges import Range
from ringattn.sharders import plan_of

INDICES_AT_ONCE = 1 << 27


def compressed_attention_forward(layer: Any, context: Context, forward: Any, given: dict[str, Any]) -> Any:
    if layer.compressor is None:
        return forward(**given)
    hook_functions(namespace_of(layer))
    hidden, call = given["hidden_states"], _AttentionCall(layer, context)
    masks = {
        "sliding_attention": hidden.new_empty(len(hidden), 1, hidden.shape[1], 0),
        "compression": hidden.new_zeros(len(hidden), hidden.shape[1] + 1, dtype=torch.int64),
    }
    return forward(**given | {"attention_mask": masks, "cache": call, CALL: call, ATTEND: call.attend})


class _AttentionCall(SparseCall):
    chosen: Tensor | None = None  # Of the pooled keys, if the layer has an indexer.

    def __init__(self, layer: Any, context: Context) -> None:
        super().__init__(keys_in(context))
        self._layer, self._context = layer, context

    def update(self, key: Tensor, value: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        self._nothing = key[:, 0, :0]
        return key, value

    def update_compressed_states(self, pooled: Tensor, layer: int, *_: Any, **options: Any) -> Tensor:
        self._pooled = pooled.to(self._nothing.dtype)
        if not isinstance(self.keys, KeysAlone):
            self._pooled, self._candidates = self.keys.gather(self._pooled, layer, **options)
        return self._nothing

    def attend(self, query: Tensor, key: Tensor, **options: Any) -> Tensor:
        """From `[batch, heads, tokens, size]` to `[batch, tokens, heads, size]`. The keys are the values."""
        if isinstance(self._context, TokensAlone):
            return TokensAlone.combine(query.transpose(1, 2), [key[:, 0], self._pooled], dim=1)
        near, rows = self._window(key[:, 0])
        keys, first_pooled = torch.cat([near, self._pooled])[None, :, None], len(near)
        queries = query.transpose(1, 2).flatten(0, 1)[None]
        inputs = [Tokens(queries, 1), Tokens(keys, None), Tokens(options.pop("sinks"), None)]
        chosen, candidates, shard = self.chosen, self._candidates, self._context
        operation = Attention(["query", "key", "sinks", "indices"], 1, options | {"value": keys.shape[3]})
        mix = shard.mix if isinstance(shard, Shard) else mix_at_once

        def attend_tile(span: Range, tensors: list[Tensor]) -> list[Tokens]:
            (q, k, sinks), own = tensors, slice(*span)
            pooled = candidates.all(own) if chosen is None else chosen[own]
            indices = torch.cat([rows[own], (pooled + first_pooled).masked_fill_(pooled < 0, -1)], dim=1)
            (out,) = mix(
                operation, [Tokens(q, 1), Tokens(k, None), Tokens(sinks, None), Tokens(indices[None], 1)]
            )
            return [Tokens(out, 1)]

        tile = INDICES_AT_ONCE // candidates.most() if chosen is None else len(rows)
        run = TokenTiling(queries, tile, ()).run
        if options["dropout_p"] and isinstance(shard, Shard):  # The call knows only this rank's rows.
            run = partial(with_own_generator, shard.groups[0].rank, key.device, run)
        (out,) = run(attend_tile, inputs)
        return out.tensor[0].unflatten(0, (len(query), -1))

    def _window(self, key: Tensor) -> tuple[Tensor, Tensor]:
        """The keys in this rank's windows, and each query's rows of them."""
        width = self._layer.sliding_window
        if step := step_of(self._context):
            recent = step.recent(self._layer.layer_idx, key, width - 1)
            tokens = step.window(width - 1).long()
            firsts = torch.arange(len(key), device=key.device)[:, None, None] * recent.shape[1]
            rows = torch.where(tokens < 0, -1, firsts + tokens - (step.valid.shape[1] - recent.shape[1]))
            return recent.flatten(0, 1), rows.flatten(0, 1).int()
        shard = self._context
        assert isinstance(shard, Shard)
        window = plan_of(shard.kv_sharder or shard.sharder).derive(Window, len(key), width, key.device)
        return window.fetch(key), window.rows()
