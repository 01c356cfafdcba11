"""Run an indexer that scores by a weighted sum of ReLUs, on ringattn's scorer."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ringattn._torch.trees import flatten
from ringattn.api.attention import autocast
from ringattn.integrations.transformers.anatomy import named_arguments
from ringattn.integrations.transformers.context import Context, Shard
from ringattn.integrations.transformers.indexed.functions import CALL, SparseCall, hook_functions
from ringattn.integrations.transformers.indexed.keys import Keys, KeysAlone, keys_in
from ringattn.integrations.transformers.indexed.scores import StandInKeys, is_sum_of_relus, weights_in
from ringattn.integrations.transformers.known_models import has_users_code, namespace_of
from ringattn.integrations.transformers.refusals import refusal
from ringattn.layers.indexer import once
from ringattn.memory.tiles import Tokens


def indexer_forward(layer: nn.Module, context: Context, forward: Any, given: dict[str, Any]) -> Tensor:
    # Inside DeepSeek-V4's attention, the pooled keys that it chooses are themselves attended to.
    outer = given.get(CALL)
    scorer = list(layer.get_submodule("scorer").modules()) if hasattr(layer, "scorer") else []
    if has_users_code(layer, scorer):  # ringattn scores the keys itself, and would skip that code.
        raise refusal(layer, "its indexer's score was changed, and so is not a weighted sum of ReLUs")

    def choose(**inputs: Any) -> Tensor:
        call = _IndexerCall(layer, keys_in(context), autocast(inputs["hidden_states"][:0]).dtype, bool(outer))
        output: Any = forward(**inputs, attention_mask=None, cache=call, **{CALL: call})
        if call.chosen is None or output is not call.chosen:
            raise refusal(layer, "its indexer chooses keys in a way that ringattn does not know")
        if isinstance(context, Shard):
            context.scoring_flops = call.flops_per_pair
        return output

    chosen = on_whole_shard(layer, context, choose, given)
    if outer:
        outer.chosen = chosen.flatten(0, 1)
    return chosen


def on_whole_shard(
    layer: nn.Module, context: Context, choose: Callable[..., Tensor], given: dict[str, Any]
) -> Tensor:
    """`choose(**the indexer's tensors)` without gradients, and once for all of a layer's tiles."""
    hook_functions(namespace_of(layer))
    names = [name for name in named_arguments(layer) if name not in ("attention_mask", "cache")]
    tensors, rebuild = flatten({name: given[name] for name in names})

    def operation(*inputs: Tensor) -> list[Tokens]:
        return [Tokens(once(lambda: choose(**rebuild(inputs))), 1)]

    if not isinstance(context, Shard):
        return operation(*tensors)[0].tensor
    return context.mix(operation, [Tokens(tensor.detach(), 1) for tensor in tensors])[0]


class _IndexerCall(SparseCall):
    chosen: Tensor | None = None
    flops_per_pair = 0.0

    def __init__(self, layer: nn.Module, keys: Keys, dtype: torch.dtype, keeps_groups: bool) -> None:
        super().__init__(keys)
        self._layer, self._dtype, self._keeps_groups = layer, dtype, keeps_groups
        self._stand_in = StandInKeys(dtype)

    def update_compressed_states(self, pooled: Tensor, layer: int, *_: Any, **options: Any) -> StandInKeys:
        if not isinstance(self.keys, KeysAlone):
            self._all_keys, self._candidates = self.keys.gather(pooled.to(self._dtype), layer, **options)
        return self._stand_in

    def select_compression_indices(
        self, _: Any, scores: Tensor, __: Any, budget: int, group_size: int = 1, include_tail: bool = True
    ) -> Tensor:
        if isinstance(self.keys, KeysAlone):
            if not is_sum_of_relus(scores):
                raise refusal(self._layer, "its indexer's score is not a weighted sum of ReLUs")
            self.chosen = torch.zeros_like(scores[..., :1], dtype=torch.int32)
            return self.chosen
        query, weights = self._stand_in.query.flatten(0, 1), weights_in(scores).flatten(0, 1)
        count = budget if self._keeps_groups else budget // group_size
        chosen = self._candidates.best(query, self._all_keys, weights, count)
        self.flops_per_pair = 2 * query.shape[1] * query.shape[2] / self._candidates.size
        if not self._keeps_groups:
            chosen = self.keys.indices(self._candidates.places(chosen, include_tail))
        self.chosen = chosen.unflatten(0, scores.shape[:2])
        return self.chosen

    select_indexer_tokens = select_compression_indices
