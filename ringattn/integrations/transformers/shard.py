"""One batch's state, and how it reaches the layers that mix tokens."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from ringattn._torch.recomputation import Scope
from ringattn.comm import Group
from ringattn.integrations.transformers.batch import KEY, LOSS_KEYS, WholeBatch, filled, take
from ringattn.layers.call import uncompiled
from ringattn.sharders import Sharder

NAME = "ringattn"  # In transformers' registries. A config names it while context parallelism is on.


class Shard:
    """It travels among the batch's keywords, and is a plain class because DDP and FSDP2 take tuples apart."""

    draws_per_token = False  # Whether the forward draws dropout masks.
    is_gathered = False  # Whether the model was given the whole batch, and will return whole outputs.
    fills_cache = False  # Whether this is the prefill of `generate`.
    num_items: Tensor | None = None  # What this rank divides its summed token losses by.
    router_logits: tuple[Tensor, ...] | None = None  # On their way from the backbone to the auxiliary loss.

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
        self.local_keys = (*LOSS_KEYS, *batch.extras)  # Even a multimodal model gets these sharded.
        self.has_positions = "position_ids" in batch.tokens
        self.last_position = batch.tokens["position_ids"].max() if self.has_positions else None

        self.block_mask = batch.block_mask
        positions = batch.path_positions()
        self.path_positions = None if positions is None else positions.to(device)

        mask = batch.tokens["attention_mask"]
        self.valid = self.take(mask).to(device)
        self.attention_mask = mask.to(device) if self.is_multimodal else self.valid  # The backbone's.
        whole_mask = filled(mask, sharder.seq_len)
        self.whole_mask = whole_mask.bool().numpy(force=True)
        self._boundaries = batch.boundaries(sharder.seq_len)
        self.kv_sharder = None
        if not mask.all():  # A mask hides keys only: a padded query still attends, and may have a label.
            self.kv_sharder = Sharder.from_ranges(
                batch.mesh,
                sharder._sharding.placement,
                cu_seqlens=self._boundaries,
                padding_mask=whole_mask,
                link_speed=sharder._sharding.link_speed or None,  # type: ignore[arg-type]
            )

    def take(self, tensor: Tensor, dim: int = 1, filler: int = 0) -> Tensor:
        """This rank's tokens of a whole tensor."""
        return take(self.sharder, tensor, dim, filler)

    def unshard(self, tensor: Tensor, dim: int = 1) -> Tensor:
        return self.sharder.unshard(tensor, dim, sum_grad=True).narrow(dim, 0, self.seq_len)

    def spans(self, sample: int) -> list[tuple[int, int]]:
        """Where each of a sample's documents starts and stops."""
        edges = self._boundaries[sample] if self._boundaries else [0, self.seq_len]
        return [(start, stop) for start, stop in pairwise(edges) if start < stop]


# For models that do not pass their keywords on. It reaches recomputation, but not compiled code.
_running: Scope[Shard] = Scope()


def running(shard: Shard | None) -> AbstractContextManager[None]:
    return nullcontext() if torch.compiler.is_compiling() else _running.set(shard)


def find_shard(keywords: Mapping[str, Any]) -> Shard | None:
    return keywords[KEY] if KEY in keywords else _running_shard()


@uncompiled
def _running_shard() -> Shard | None:
    return _running.get()


def require_shard(layer: nn.Module, keywords: Mapping[str, Any]) -> Shard:
    if (shard := find_shard(keywords)) is None:
        raise ValueError(
            f"{name_of(layer)} got no sharded batch. Call model(**cp.shard_batch(batch)) or cp.generate, "
            "parallelize with whole_batches=True, or run inside `with cp.disabled():`. If the batch was "
            "sharded, this model does not pass keywords on to its layers: call the whole model, and compile "
            "only its layers."
        )
    return shard


def name_of(layer: nn.Module) -> str:
    index = getattr(layer, "layer_idx", None)
    return type(layer).__name__ + ("" if index is None else f" of layer {index}")
