"""What changes the scores, beyond the blocks of the mask."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from ringattn.plan.ranges import Range
from ringattn.tensors import heads_of

Integers = TypeVar("Integers", Tensor, np.ndarray)  # Of int64.

MIX = (0x21F0AAAD, 0x735A2D97)  # Below 2**31, so that products fit in int64.
# Further down, a float32 LSE is too coarse to merge by. A bias that grows with position, such as
# MPT's ALiBi, must stay above it, so it is no nearer to zero than it has to be.
HIDING_SCORE = -(2.0**18)


def hiding_entry(dtype: torch.dtype) -> float:
    """An entry of an additive mask that is no higher than this hides its pair, as -inf does."""
    return max(HIDING_SCORE, torch.finfo(dtype).min)


class Modifiers(NamedTuple):
    """One call's options. Per-head tensors cover just the heads at hand; gradients are summed in place."""

    scale: float
    softcap: float | None = None
    alibi: Tensor | None = None  # [1 or batch, heads]
    mask: Tensor | None = None  # [1 or batch, 1 or heads, 1 or rows, 1 or all keys]
    mask_grad: Tensor | None = None
    sinks: Tensor | None = None  # [1, heads]
    sinks_grad: Tensor | None = None
    valid_queries: Tensor | None = None  # [batch, whole length], where padding has holes.
    valid_keys: Tensor | None = None
    dropout_p: float = 0.0
    seed: Tensor | None = None  # [2]
    mask_mod: Callable[..., Tensor] | None = None
    score_mod: Callable[..., Tensor] | None = None
    first_head: int = 0
    captured: Sequence[Tensor] = ()  # Leaves that `score_mod` reads, in backward.
    captured_grads: Sequence[Tensor] = ()
    index_heads: int = 0  # Of the whole call's indices.
    indices: Tensor | None = None  # [batch, 1 or key heads, rows, n]
    is_latent: bool = False  # Whether each key is its value and then k, as far as the query reaches.
    lse_grad: Tensor | None = None  # Only a kernel that takes indices is given it.

    def with_indices(self, rows: Tensor, key_heads: Range) -> "Modifiers":
        by_head = indices_by_head(rows, self.index_heads)
        return self._replace(indices=by_head[:, slice(*key_heads)] if self.index_heads > 1 else by_head)

    def for_heads(self, heads: Range) -> "Modifiers":
        """From those of the whole call. The executor adds the mask, and sinks never reach a kernel."""
        if self.alibi is None and not (self.dropout_p or self.mask_mod or self.score_mod):
            return self
        alibi = None if self.alibi is None else heads_of(self.alibi, heads)
        return self._replace(first_head=self.first_head + heads[0], alibi=alibi)

    @property
    def has_tensors(self) -> bool:
        """Whether a tensor changes the scores."""
        return not (self.mask is self.alibi is self.valid_queries is self.valid_keys is self.seed is None)

    @property
    def dropout_threshold(self) -> int:
        return round(self.dropout_p * 2**32)

    @property
    def dropout_gain(self) -> float:
        return 1 / (1 - self.dropout_p) if self.dropout_p < 1 else 0.0

    def keeps(self, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        """Dropout's mask. It is a hash of the pair's place in the whole problem, so no cut changes it."""
        assert self.seed is not None
        factor = _mix(_mix(self.seed[0] ^ batch) ^ self.seed[1] ^ (head + self.first_head)) | 1
        pair = _times(token_hash(query.long(), 0), token_hash(key.long(), 1))
        return _times(factor, pair) >= self.dropout_threshold


def indices_by_head(rows: Tensor, heads: int) -> Tensor:
    """From `[batch, 1, queries, heads * n]`, in which they travel, to `[batch, heads, queries, n]`."""
    return rows[:, 0].unflatten(2, (heads, -1)).transpose(1, 2)


def chosen_keys(indices: Tensor, keys: int) -> Tensor:
    """From `[..., n]` to a boolean `[..., keys]`. An index out of range is none."""
    places = indices.where((indices >= 0) & (indices < keys), keys).long()
    none = places.new_zeros(*places.shape[:-1], keys + 1, dtype=torch.bool)
    return none.scatter(-1, places, True)[..., :keys]


def pick(tensor: Tensor, *indices: Tensor) -> tuple[Tensor, ...]:
    """Indices into a tensor that may be broadcast along any dimension."""
    return tuple(
        i if size > 1 else torch.zeros_like(i) for size, i in zip(tensor.shape, indices, strict=True)
    )


def token_hash(index: Integers, side: int) -> Integers:
    """An odd number for each query (side 0) or key (side 1). With these, a pair's hash is one product."""
    return _mix(2 * index + side + 1 & 0xFFFFFFFF) | 1


def _mix(x: Integers) -> Integers:
    x = (x ^ x >> 16) * MIX[0] & 0xFFFFFFFF
    x = (x ^ x >> 15) * MIX[1] & 0xFFFFFFFF
    return x ^ x >> 15


def _times(x: Tensor, y: Tensor) -> Tensor:
    """As a GPU multiplies in 32 bits. One factor is made signed, so that the product fits in int64."""
    return x * (y - (y >> 31 << 32)) & 0xFFFFFFFF
