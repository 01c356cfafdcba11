"""Score queries against index keys on one device, a chunk at a time, and keep each query's best."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from ringattn.tensors import accum_dtype, upload
from ringattn.tensors.triton_support import is_tested_in_triton

SCORES_AT_ONCE = 1 << 27


class Candidates:
    """The groups that each query may choose: the complete ones of its document, up to itself.

    Args:
        first: The number of each query's document's first group.
        seen: How many valid tokens of its document each query sees.
        size: Of a group.
    """

    def __init__(self, first: np.ndarray, seen: np.ndarray, size: int, device: torch.device) -> None:
        self._first, self._stop, self.size = first, first + seen // size, size
        self._table = upload(np.stack([first, self._stop, seen]).astype(np.int32), device)

    @property
    def pairs(self) -> int:
        return int((self._stop - self._first).sum())

    def most(self, queries: slice = slice(None)) -> int:
        """The most candidates that one of these queries has, and at least 1."""
        return int((self._stop[queries] - self._first[queries]).max(initial=1))

    def all(self, queries: slice = slice(None)) -> Tensor:
        """`[queries, most]`: every candidate, and then -1."""
        first, stop, _ = self._table[:, queries, None]
        groups = first + torch.arange(self.most(queries), dtype=torch.int32, device=first.device)
        return groups.masked_fill_(groups >= stop, -1)

    def best(self, query: Tensor, keys: Tensor, weights: Tensor, count: int) -> Tensor:
        """`[queries, count]`: the best candidates, or -1. Of two with one score, the earlier wins.

        Args:
            query, keys, weights: `[queries, heads, size]`, `[groups, size]` and `[queries, heads]`.
        """
        chosen = torch.full((len(query), count), -1, dtype=torch.int32, device=query.device)
        for rows, start, stop in self._chunks():
            first, end = self._table[:2, rows] - start
            scores = _scores(query[rows], keys[start:stop], weights[rows], first, end)
            if scores.is_cuda:  # It takes equal scores in their order, which a test holds it to.
                found = scores.topk(min(count, stop - start), sorted=False).indices
            else:
                found = scores.argsort(descending=True, stable=True)[:, :count]
            is_candidate = (first[:, None] <= found) & (found < end[:, None])
            chosen[rows, : found.shape[1]] = torch.where(is_candidate, found + start, -1)
        return chosen

    def places(self, groups: Tensor, with_unfinished: bool) -> Tensor:
        """The groups' members, as places among the valid tokens of the query's document."""
        (first, stop, seen), size = self._table[..., None], self.size
        members = torch.arange(size, dtype=torch.int32, device=groups.device)
        places = ((groups - first).masked_fill_(groups < 0, -1)[..., None] * size + members).flatten(1)
        if not with_unfinished or size == 1:
            return places
        unfinished = (stop - first) * size + members[:-1]
        return torch.cat([places, unfinished.masked_fill(unfinished >= seen, -1)], dim=1)

    def _chunks(self) -> Iterator[tuple[slice, int, int]]:
        """Some successive queries, and the range of groups that holds all their candidates."""
        top = 0
        while top < len(self._first):
            ahead = slice(top, top + 1 + SCORES_AT_ONCE // max(self._stop[top] - self._first[top], 1 << 13))
            starts, stops = (
                np.minimum.accumulate(self._first[ahead]),
                np.maximum.accumulate(self._stop[ahead]),
            )
            count = max(int(((stops - starts) * np.arange(1, len(stops) + 1) <= SCORES_AT_ONCE).sum()), 1)
            count -= count % 128 * (128 < count < len(self._first) - top)  # The scorer's tiles are then full.
            if starts[count - 1] < stops[count - 1]:
                yield slice(top, top + count), int(starts[count - 1]), int(stops[count - 1])
            top += count


def _scores(query: Tensor, keys: Tensor, weights: Tensor, first: Tensor, stop: Tensor) -> Tensor:
    """A weighted sum over the heads of each one's ReLU. It is -inf outside a query's range."""
    if len(query) >= 16 and query.shape[2] <= 256 and is_tested_in_triton(query.device, query.dtype):
        from ringattn.layers.scoring_triton import fused_scores

        return fused_scores(query, keys, weights, first, stop)
    with torch.autocast(query.device.type.replace("meta", "cpu"), enabled=False):
        query, keys, weights = (x.to(accum_dtype(query.dtype)) for x in (query, keys, weights))
        scores = query.new_zeros(len(query), len(keys))
        step = max(SCORES_AT_ONCE // scores.numel(), 1)
        for heads, own in zip(query.split(step, dim=1), weights.split(step, dim=1), strict=True):
            scores += (own[:, None] @ (heads @ keys.T).relu_())[:, 0]
    columns = torch.arange(len(keys), device=keys.device)
    return scores.masked_fill_((columns < first[:, None]) | (columns >= stop[:, None]), -torch.inf)
