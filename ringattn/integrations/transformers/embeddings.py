"""Let a vision-language model place its images without the whole sequence's embeddings.

Its own code runs on the whole batch, but on one integer for each token in place of a vector: 0 for a word,
and for a row of an encoder's features that row's number. At the language model each rank then embeds its own
words, and fetches its own rows from the ranks that encoded them.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ringattn.comm import Group
from ringattn.comm.route import Route
from ringattn.sharders import Sharder, plan_of


class _Features(NamedTuple):
    own: Tensor  # `[rows, size]`: those that this rank encoded.
    first: int  # The number of the first rank's first row.
    counts: list[int]  # Of each rank's rows.


class LateEmbeddings:
    def __init__(self, group: Group, sharder: Sharder) -> None:
        self._group, self._sharder = group, sharder
        self._features: list[_Features] = []
        self._next = 1
        self.words: tuple[Any, Tensor] | None = None  # The embedding's call, and the ids that it was given.

    def in_place_of_words(self, embed: Any, ids: Tensor) -> Tensor:
        self.words = embed, ids
        return ids.new_zeros((*ids.shape, 1), dtype=torch.int64)

    def in_place_of_features(self, own: Tensor, counts: list[int]) -> Tensor:
        """`counts` are the ranks' lengths along the first dimension."""
        rows = [count * own.shape[1:-1].numel() for count in counts]
        self._features.append(_Features(own.flatten(0, -2), self._next, rows))
        numbers = torch.arange(self._next, self._next + sum(rows), device=own.device)
        self._next += sum(rows)
        return numbers.view(sum(counts), *own.shape[1:-1], 1)

    def fetch(self, numbers: Tensor, local: Tensor, into: Tensor | None = None) -> Tensor:
        """Put the rows that `local` names in `into`, or a new tensor. `numbers` is `[batch, seq_len]`."""
        whole, holders = numbers.numpy(force=True), plan_of(self._sharder).locations()[0]
        holders = np.broadcast_to(holders[: whole.shape[1]], whole.shape)
        for own, first, counts in self._features:
            is_one = (first <= whole) & (whole < first + sum(counts))
            if not is_one.any():
                continue
            order = whole[is_one].argsort()
            if not np.array_equal(whole[is_one][order], first + np.arange(sum(counts))):
                raise ValueError(
                    "The model does not use each of an image's features once. Leave out memory=."
                )
            sources, targets = np.arange(len(counts)).repeat(counts), holders[is_one][order]
            (arrived,) = Route.between(self._group, "image features", sources, targets, own.device)(own)
            places = ((first <= local) & (local < first + sum(counts))).nonzero(as_tuple=True)
            into = own.new_zeros(*local.shape, own.shape[1]) if into is None else into
            into = into.index_put(places, arrived[local[places].argsort().argsort()].to(into))
        assert into is not None
        return into

    def clear(self) -> None:
        self._features, self.words = [], None
