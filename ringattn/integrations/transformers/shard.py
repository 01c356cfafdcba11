"""One batch's state, and how it reaches the layers that mix tokens."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from ringattn._torch.recomputation import Scope
from ringattn.comm import Group
from ringattn.integrations.transformers.batch import KEY, WholeBatch, filled
from ringattn.sharders import Sharder

NAME = "ringattn"  # In transformers' registries. A config names it while context parallelism is on.


class Shard:
    """It travels among the batch's keywords, and is a plain class because DDP and FSDP2 take tuples apart."""

    def __init__(
        self,
        batch: WholeBatch,
        sharder: Sharder,
        options: dict[str, Any],
        groups: tuple[Group, ...],
        device: torch.device,
    ) -> None:
        self.seq_len = batch.seq_len  # Without the filler tokens that `WholeBatch.sharder` may add.
        self.sharder, self.options, self.groups, self.mesh = sharder, options, groups, batch.mesh
        self.is_multimodal, self.documents = batch.is_multimodal, batch.documents
        self.has_positions = "position_ids" in batch.tokens
        self.last_position = batch.tokens["position_ids"].max() if self.has_positions else None

        mask = batch.tokens["attention_mask"]
        self.valid = self.take(mask).to(device)
        self.attention_mask = mask.to(device) if self.is_multimodal else self.valid  # The backbone's.
        self._whole_mask = filled(mask, sharder.seq_len).cpu()
        self._is_padded = not mask.all()
        self._boundaries = batch.boundaries(sharder.seq_len)
        # A mask hides keys only: a padded query still attends, and may have a label.
        self.kv_sharder = self._placed_alike(self._boundaries, self._whole_mask) if self._is_padded else None
        self._chunked: dict[int, tuple[Sharder, Sharder | None]] = {}

    def take(self, tensor: Tensor, dim: int = 1, filler: int = 0) -> Tensor:
        """This rank's tokens of a whole tensor."""
        return self.sharder.shard(filled(tensor, self.sharder.seq_len, dim, filler), dim)

    def chunked(self, size: int) -> tuple[Sharder, Sharder | None]:
        """The queries' and keys' sharders for chunked attention, in which each chunk is a document."""
        if size not in self._chunked:
            documents = self._boundaries or [[0, self.seq_len]] * len(self._whole_mask)
            chunks = []
            for edges, valid in zip(documents, self._whole_mask, strict=True):
                cuts = set(edges)
                for start, stop in pairwise(edges):
                    left_padding = int((valid[start:stop].cumsum(0) == 0).sum())
                    cuts.update(range(start + left_padding, stop, size))
                chunks.append(sorted(cuts))
            keys = self._placed_alike(chunks, self._whole_mask) if self._is_padded else None
            self._chunked[size] = self._placed_alike(chunks, None), keys
        return self._chunked[size]

    def _placed_alike(self, cu_seqlens: list[list[int]] | None, padding_mask: Tensor | None) -> Sharder:
        sharding = self.sharder._sharding
        return Sharder.from_ranges(
            self.mesh,
            sharding.placement,
            cu_seqlens=cu_seqlens,
            padding_mask=padding_mask,
            link_speed=sharding.link_speed or None,  # type: ignore[arg-type]
        )


# For models that do not pass their keywords on. It reaches recomputation, but not compiled code.
_running: Scope[Shard] = Scope()


def running(shard: Shard | None) -> AbstractContextManager[None]:
    return nullcontext() if torch.compiler.is_compiling() else _running.set(shard)


def find_shard(keywords: Mapping[str, Any]) -> Shard | None:
    if KEY in keywords:
        return keywords[KEY]
    return (torch.compiler.disable(_running.get) if torch.compiler.is_compiling() else _running.get)()


def require_shard(layer: nn.Module, keywords: Mapping[str, Any]) -> Shard:
    if (shard := find_shard(keywords)) is None:
        raise ValueError(
            f"{name_of(layer)} got no sharded batch. Call model(**cp.shard_batch(batch)), or run whole "
            "batches and generate inside `with cp.disabled():`. If the batch was sharded, this model does "
            "not pass keywords on to its layers: call the whole model, and compile only its layers."
        )
    return shard


def name_of(layer: nn.Module) -> str:
    index = getattr(layer, "layer_idx", None)
    return type(layer).__name__ + ("" if index is None else f" of layer {index}")
