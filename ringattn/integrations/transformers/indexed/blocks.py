"""Run an indexer that chooses blocks, as MiniMax-M3's does, by its own scoring.

It first computes this rank's keys. It then scores a few queries at a time, as it would in a prefill in chunks
whose cache held their document's keys. Its projections run only the first time: FSDP and ZeRO-3 gather their
weights in each call, and the ranks' numbers of chunks differ.
"""

from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ringattn._torch.modules import CALL_METHODS
from ringattn._torch.trees import flatten
from ringattn.integrations.transformers.context import Context, Shard, TokensAlone, step_of
from ringattn.integrations.transformers.indexed.indexer import on_whole_shard
from ringattn.integrations.transformers.indexed.keys import indexable_shard
from ringattn.layers import scoring
from ringattn.memory.layers import around
from ringattn.sharders import plan_of


def block_indexer_forward(layer: Any, context: Context, forward: Any, given: dict[str, Any]) -> Any:
    """It returns indices of tokens where the model would return those of blocks."""

    def choose(**inputs: Any) -> Tensor:
        projections = _Projections()
        with ExitStack() as stack:
            for child in layer.children():
                stack.enter_context(around(child, partial(projections.call, child), *CALL_METHODS))
            return in_chunks(projections, inputs)

    def in_chunks(projections: _Projections, inputs: dict[str, Any]) -> Tensor:
        hidden, cache = inputs["hidden_states"], _Cache()
        with suppress(_HasKeys):
            forward(**inputs, attention_mask=given["attention_mask"], cache=cache)
        size = layer.topk_blocks * layer.block_size
        chosen = hidden.new_full((*hidden.shape[:2], layer.num_heads, size), -1, dtype=torch.int32)
        if isinstance(context, TokensAlone):
            return chosen
        keys, valid, own, firsts = _whole(layer, context, cache.keys)
        if isinstance(context, Shard):
            context.scoring_flops = 2 * layer.num_heads * keys.shape[-1]
        counts = F.pad(torch.tensor(valid, device=hidden.device).cumsum(1), (1, 0))
        tensors, rebuild = flatten(inputs)
        for sample, rows, first, stop in _chunks(own, firsts, layer.num_heads):
            cache.keys, seen = keys[sample, None, first:stop], counts[sample, None, first : stop + 1]
            projections.chunk = sample, None, rows
            chunk = rebuild([tensor[sample % len(tensor), None, rows] for tensor in tensors])
            blocks = forward(**chunk, attention_mask=seen - seen[0, 0], cache=cache)[0][0].transpose(0, 1)
            tokens = blocks[..., None] * layer.block_size + torch.arange(layer.block_size, device=keys.device)
            tokens = torch.where((tokens >= 0) & (tokens < stop - first), tokens + first, -1).flatten(2)
            if step_of(context):  # The KV cache counts only valid tokens.
                tokens = (counts[sample, 1:] * counts[sample].diff() - 1)[tokens].masked_fill(tokens < 0, -1)
            chosen[sample, rows, :, : tokens.shape[2]] = tokens
        return chosen

    if isinstance(context, Shard):  # The model's counts are of the whole shard, also in a tile.
        given = given | {"attention_mask": F.pad(context.valid.long().cumsum(1), (1, 0))}
    return on_whole_shard(layer, context, choose, given).transpose(1, 2), None


class _HasKeys(BaseException):
    """It leaves the indexer before that scores anything."""


class _Projections:
    """The results of the indexer's modules for the whole shard, of which each chunk is given its rows."""

    def __init__(self) -> None:
        self.chunk: tuple[int, None, slice] | None = None
        self._results: dict[Any, Tensor] = {}

    def call(self, module: Any, call: Any, /, *args: Any) -> Tensor:
        if self.chunk is not None:
            return self._results[module][self.chunk]
        self._results[module] = call(*args)
        return self._results[module]


class _Cache:
    keys: Tensor

    def update_compressed_states(self, keys: Tensor, *_: Any) -> Tensor:
        if not hasattr(self, "keys"):
            self.keys = keys
            raise _HasKeys
        return self.keys


def _whole(layer: Any, context: Context, keys: Tensor) -> tuple[Tensor, np.ndarray, np.ndarray, np.ndarray]:
    """All keys and which are valid; and this rank's tokens, with their documents' first in each sample."""
    if step := step_of(context):
        every = torch.arange(step.valid.shape[1] + 1, device=keys.device).expand(len(keys), -1)
        keys = step.hf_cache.update_compressed_states(step.whole(keys), layer.layer_idx, every, step.tokens)
        return keys, step.valid, step.own, np.zeros((len(keys), len(step.own)), dtype=np.int64)
    shard = indexable_shard(context)
    plan = plan_of(shard.sharder)
    firsts = np.broadcast_to(plan.indices - plan.positions, keys.shape[:2])
    return shard.sharder.unshard(keys, 1), shard.whole_mask, plan.indices, firsts


def _chunks(own: np.ndarray, firsts: np.ndarray, heads: int) -> Iterator[tuple[int, slice, int, int]]:
    """Successive queries of one document: their sample and rows, and the range of keys that they see."""
    for sample, first in enumerate(firsts):
        cuts = np.flatnonzero((np.diff(own) != 1) | (np.diff(first) != 0)) + 1
        for start, stop in pairwise([0, *cuts.tolist(), len(own)]):
            step = max(scoring.SCORES_AT_ONCE // (heads * int(own[stop - 1] + 1 - first[start])), 1)
            for top, bottom in pairwise([*range(start, stop, step), stop]):
                yield sample, slice(top, bottom), int(first[start]), int(own[bottom - 1]) + 1
