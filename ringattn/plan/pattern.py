"""A `block_mask` as the plan sees it: any list of disjoint blocks."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from ringattn.plan.blocks import Block


@dataclass(frozen=True)
class Pattern:
    """Every pair of a full block is visible. In a partial block, a `mask_mod` decides.

    Two patterns are equal if their digests are, since a pattern is a key of caches.
    """

    queries: int
    keys: int
    digest: bytes
    full: tuple[list[Block], ...] = field(compare=False)  # For each sample, or one list for them all.
    partial: tuple[list[Block], ...] = field(compare=False)
    batch: int | None = None  # The batch size that it was made for, if it was made for one.

    @staticmethod
    def of(
        queries: int,
        keys: int,
        full: Iterable[list[Block]],
        partial: Iterable[list[Block]] | None = None,
        detail: bytes = b"",
    ) -> "Pattern":
        """`detail` is whatever else should tell two masks apart when the ranks compare them."""
        full = tuple(full)
        partial = tuple([] for _ in full) if partial is None else tuple(partial)
        batch = len(full) if len(full) > 1 else None
        if all(sample == (full[0], partial[0]) for sample in zip(full, partial, strict=True)):
            full, partial = full[:1], partial[:1]
        hashed = hashlib.blake2b(detail, digest_size=16)
        for blocks in (*full, *partial):
            hashed.update(np.array([(len(blocks),) * 6, *blocks], dtype=np.int64).tobytes())
        return Pattern(queries, keys, hashed.digest(), full, partial, batch)

    def __str__(self) -> str:
        blocks = sum(map(len, (*self.full, *self.partial)))
        return f"{self.queries} by {self.keys} tokens in {blocks} block(s) (#{self.digest[:4].hex()})"
