"""This rank's share of all ranks' documents, and the way there from its own batch and back."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ringattn._torch.trees import flatten
from ringattn.comm import Group
from ringattn.integrations.dropout import draws_per_token
from ringattn.integrations.transformers.anatomy import language_model_of, recurrent_layers
from ringattn.integrations.transformers.batch import WholeBatch, filler_of
from ringattn.integrations.transformers.context import Shard
from ringattn.integrations.transformers.padding import needed_tokens
from ringattn.integrations.transformers.parallelism import Parallelism, settings_of
from ringattn.sharders.pool import Pool


class PooledShard(Shard):
    """All ranks build it together.

    To the layers it is a shard of its subgroup's documents. But what `Shard` says of the batch that the model
    was given, such as `documents`, is about `own`: this rank's own batch.
    """

    is_pooled = True

    def __init__(self, parallelism: Parallelism, model: Any, own: WholeBatch, drops_padding: bool) -> None:
        group, device, language_model = parallelism.group, parallelism.device(model), language_model_of(model)
        lengths, places = needed_tokens(own, model, drops_padding)
        mask = own.tokens["attention_mask"]
        is_padding = ~mask.bool().numpy(force=True).ravel()[places]
        edges = np.flatnonzero(np.diff(is_padding, prepend=False, append=False))
        reports = group.all_gather_json({"lengths": lengths.tolist(), "padding": edges.tolist()}, device)

        # transformers takes a single token for a step of decoding.
        least = 2 if recurrent_layers(language_model) else 1
        assert parallelism.cost
        pool = Pool(
            group, [each["lengths"] for each in reports], parallelism.cost, least, parallelism.link_speed
        )
        self._route, self._real_tokens = pool.route(places, own.shape.numel(), device), pool.real_tokens

        blank = torch.zeros(1, pool.sharder.seq_len, dtype=torch.int64, device="cpu")
        marks = {"input_ids": blank, "position_ids": blank, "attention_mask": _mask_of(pool, reports)}
        marks["cu_seq_lens_q"] = torch.tensor(pool.boundaries, device="cpu")
        sequence = WholeBatch(marks, model, pool.subgroup, shift=False, is_multimodal=False)
        kv_sharder = sequence.kv_sharder(pool.sharder)
        super().__init__(sequence, pool.sharder, kv_sharder, parallelism.options, (group, Group()), device)
        self.own, self.given_shape, self.documents = own, own.shape, own.documents
        self.is_multimodal, self.has_positions = own.is_multimodal, "position_ids" in own.tokens
        self.attention_mask = mask.to(device) if own.is_multimodal else self.valid
        self.draws_per_token = draws_per_token(language_model, device)
        self.implementation, self.memory = settings_of(model)["implementation"], parallelism.memory

    def from_owners(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """From `[batch, seq_len, ...]` of each rank's own batch, to `[1, tokens, ...]` of its shard."""
        names = sorted(tensors)
        rows = self._route(*(tensors[name].flatten(0, 1).to(self.valid.device) for name in names))
        for name, tensor in zip(names, rows, strict=True):
            if filler := filler_of(name):
                tensor[self._real_tokens :] = filler
        return {name: tensor[None] for name, tensor in zip(names, rows, strict=True)}

    def to_owners(self, outputs: Mapping[str, Any]) -> dict[str, Any]:
        """The way back, for outputs of the model. Padding that was dropped gets zeros."""
        tokens, (tensors, rebuild) = self.sharder.local_len, flatten(dict(outputs))
        # A router lays the samples end to end.
        flat = {id(tensor) for tensor in flatten(outputs.get("router_logits"))[0] if tensor.dim() == 2}
        for name, value in outputs.items():
            if any(t.shape[:2] != (1, tokens) and id(t) not in flat for t in flatten(value)[0]):
                raise ValueError(
                    f"The model's output {name} is not [batch, tokens, ...], so it cannot be sent to the "
                    "ranks whose tokens it is about. Do not ask for it."
                )
        rows = self._route.reversed()(*(t if id(t) in flat else t[0] for t in tensors))
        pairs = zip(tensors, rows, strict=True)
        return rebuild([own if id(t) in flat else own.unflatten(0, self.own.shape) for t, own in pairs])


def _mask_of(pool: Pool, reports: list[dict[str, Any]]) -> Tensor:
    """The attention mask of the subgroup's sequence. Each rank has reported its padding's edges."""
    mask, first, edges = np.ones(pool.sharder.seq_len, dtype=np.int64), 0, []
    for report in reports:
        edges += [first + edge for edge in report["padding"]]
        first += sum(report["lengths"])
    if edges:
        mask[np.flatnonzero(np.searchsorted(edges, pool.tokens(), side="right") % 2)] = 0
    return torch.from_numpy(mask)[None]
