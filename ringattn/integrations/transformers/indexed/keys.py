"""Where an indexer's keys come from: the shards of a batch, or a conversation's cache.

Each class stands in for the functions with which a model groups its tokens, and for its cache.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ringattn.integrations.transformers.context import Context, Shard, Step, TokensAlone, step_of
from ringattn.layers.neighbours import Groups
from ringattn.layers.scoring import Candidates
from ringattn.sharders import plan_of

Function = Callable[..., Any]


class ShardedKeys:
    """Each rank pools some of the groups, which the model takes for one sample."""

    def __init__(self, shard: Shard) -> None:
        self._shard = shard

    def tail(self, *_: Any, **__: Any) -> None:
        return None

    def compacted(self, _: Function, keys: Tensor) -> Tensor:
        return self._members(keys, 1, 0).transpose(0, 1)

    def grouped(self, _: Function, states: Tensor, size: int, tail: None) -> tuple[Tensor, None]:
        return self._members(states, size, 0)[None], None

    def compressed(self, compress: Function, states: Tensor, bias: Tensor, overlap: int, _: Any) -> Any:
        """The model pools each group as a sample of its own, for which it has cached those before."""
        size = len(bias)
        members = self._members(states, size, overlap)
        counts = self._groups.positions[:, None] + torch.arange(size + 1, device=states.device)
        earlier = F.pad(members[:, :-size], (0, 0, 0, size))
        pooled, positions, *_ = compress(*members[:, -size:].chunk(2, dim=2), bias, counts, earlier, overlap)
        return pooled.transpose(0, 1), positions.T, None, None

    def gather(self, pooled: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Candidates]:
        """All groups' keys, and those of them that each query may choose."""
        return self._groups.gather(pooled[0]), self._groups.candidates

    def indices(self, places: Tensor) -> Tensor:
        return self._groups.indices(places)

    def _members(self, states: Tensor, size: int, overlap: int) -> Tensor:
        plan = plan_of(self._shard.kv_sharder or self._shard.sharder)
        self._groups = plan.derive(Groups, len(states), size, overlap, states.device)
        return self._groups.members(states)


class CachedKeys:
    """Every rank pools all of a step's tokens, and keeps the keys in transformers' own cache."""

    def __init__(self, step: Step) -> None:
        self._step, self.tail = step, step.hf_cache.get_compression_tail

    def compacted(self, compact: Function, keys: Tensor) -> Tensor:
        return compact(self._step.whole(keys), self._step.counts)

    def grouped(self, group: Function, states: Tensor, size: int, tail: Tensor | None) -> Any:
        return group(self._step.whole(states), self._step.counts, size, tail=tail)

    def compressed(self, compress: Function, states: Tensor, bias: Tensor, overlap: int, tail: Any) -> Any:
        return compress(*self._step.whole(states).chunk(2, dim=2), bias, self._step.counts, tail, overlap)

    def gather(self, pooled: Tensor, layer: int, **options: Any) -> tuple[Tensor, Candidates]:
        step = self._step
        keys = step.hf_cache.update_compressed_states(pooled, layer, step.counts, step.tokens, **options)
        first = np.repeat(np.arange(len(keys)) * keys.shape[1], len(step.own))
        return keys.flatten(0, 1), Candidates(
            first, step.seen.ravel(), options.get("group_size", 1), keys.device
        )

    def indices(self, places: Tensor) -> Tensor:
        return places  # The KV cache too counts only valid tokens.


class KeysAlone:
    """In a trial run, a group is one token several times, and nothing is chosen."""

    def tail(self, *_: Any, **__: Any) -> None:
        return None

    def compacted(self, _: Function, keys: Tensor) -> Tensor:
        return keys

    def grouped(self, _: Function, states: Tensor, size: int, tail: None) -> tuple[Tensor, None]:
        return states[:, :, None].expand(-1, -1, size, -1), None

    def compressed(self, _: Function, states: Tensor, bias: Tensor, overlap: int, tail: None) -> Any:
        pooled = states[..., : bias.shape[1] // (1 + overlap)]
        return pooled, torch.zeros_like(pooled[..., 0], dtype=torch.int64), None, None


Keys = ShardedKeys | CachedKeys | KeysAlone


def keys_in(context: Context) -> Keys:
    if isinstance(context, TokensAlone):
        return KeysAlone()
    if step := step_of(context):
        return CachedKeys(step)
    return ShardedKeys(indexable_shard(context))


def indexable_shard(context: Context) -> Shard:
    """The context, where it is neither a trial run nor a step of generation."""
    assert isinstance(context, Shard)
    if context.block_mask is not None:
        raise ValueError(
            "block_mask does not work with a sparse indexer, which chooses by the tokens' order."
        )
    return context
