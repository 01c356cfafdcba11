"""Each shard draws its own dropout masks. Text is whole on every rank, so its masks are the same on all."""

from collections.abc import Callable
from typing import Literal
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from ringattn.comm import Group
from ringattn.integrations.diffusers.comparison import gathered_counts, is_whole
from ringattn.integrations.diffusers.shards import Shards
from ringattn.integrations.dropout import with_own_generator

Contents = Literal["whole", "shard", "text first", "text last"]


class ShardedDropout:
    """A `_cp_plan` does not say what a dropout layer is given, so the ranks compare its first input."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._contents: WeakKeyDictionary[nn.Module, Contents] = WeakKeyDictionary()

    def run(self, shards: Shards, layer: nn.Module, drop: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        contents = self._contents.get(layer) or self._compare(shards, layer, torch.atleast_2d(x))
        if contents == "whole":
            return drop(x)
        if contents == "shard":
            return with_own_generator(self._group.rank, x.device, drop, x)
        text = x.shape[-2] - shards.local_len
        place = 1 if contents == "text first" else 0
        parts = x.tensor_split([text if place else shards.local_len], -2)
        own = with_own_generator(self._group.rank, x.device, drop, parts[place].clone())
        shared = drop(parts[1 - place].clone())  # Copies, since the layer may work in place.
        return torch.cat([shared, own] if place else [own, shared], -2)

    def _compare(self, shards: Shards, layer: nn.Module, x: Tensor) -> Contents:
        rows, local = x.shape[-2], shards.local_len
        sizes, texts, remainders = gathered_counts(
            self._group, x.device, x.numel(), rows - local, rows % local
        )
        contents: Contents = "shard"
        if len(set(sizes)) == 1 and is_whole(self._group, x):
            if not any(remainders):  # Shards of a constant input look whole too, so ask again next time.
                return "whole" if rows in shards.input_lengths else "shard"
            contents = "whole"
        elif len(set(texts)) == 1 and (text := texts[0]) > 0:
            if is_whole(self._group, x[..., :text, :]):
                contents = "text first"
            elif is_whole(self._group, x[..., local:, :]):
                contents = "text last"
        self._contents[layer] = contents
        return contents
