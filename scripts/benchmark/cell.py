"""What is measured: a shape, a mask, a number of ranks and a link."""

from __future__ import annotations

import math
import random
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise

import torch
from torch import Tensor

from scripts.sparse_masks import SparseMask

from .link import Link

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
DTYPE = torch.bfloat16 if ON_GPU else torch.float32
FLEX_BLOCK = 128


@dataclass(frozen=True)
class Cell:
    """One attention call. The default heads are Llama-3-8B's."""

    seq_len: int
    link: Link
    world: int = 8
    heads: int = 32
    kv_heads: int = 8
    head_dim: int = 128
    causal: bool = True
    cu_seqlens: tuple[int, ...] | None = None
    window: int | None = None  # how many keys a query sees, its own included
    sparse: SparseMask | None = None  # instead of the three above
    kernel: str = "cudnn" if ON_GPU else "auto"  # as ringattn names it
    workload: str = "causal"
    value_dim: int | None = None  # if it is not `head_dim`
    batch: int = 1
    valid: tuple[int, ...] | None = None  # each sample's tokens before its padding, under a causal mask
    replicated: int = 0  # leading tokens that ringattn keeps on every rank. The peers shard them too.
    softcap: float | None = None
    dropout: float = 0.0
    modifier: str | None = None  # "bias", "alibi" or "holes", on one rank
    sinks: bool = False  # for ringattn only, which can only favour the peers

    @property
    def value_size(self) -> int:
        return self.value_dim or self.head_dim

    @property
    def dense(self) -> bool:
        return self.cu_seqlens is None and self.window is None and self.sparse is None

    @property
    def boundaries(self) -> tuple[int, ...]:
        return self.cu_seqlens or (0, self.seq_len)

    @property
    def pairs(self) -> int:
        """How many (query, key) pairs are visible."""
        if self.sparse:
            return int(pairs_by_block(self.sparse, self.seq_len).sum())
        total = 0
        for length in self.valid or [stop - start for start, stop in pairwise(self.boundaries)] * self.batch:
            reach = min(self.window or length, length)
            total += reach * length - reach * (reach - 1) // 2 if self.causal else length * length
        return total

    @property
    def forward_flops(self) -> int:
        """Over all ranks, counting visible pairs only. Backward does 2.5 times as many."""
        return 2 * self.pairs * self.heads * (self.head_dim + self.value_size)


@lru_cache(maxsize=1)
def pairs_by_block(sparse: SparseMask, tokens: int) -> Tensor:
    """How many pairs are visible in each of FlexAttention's blocks."""
    index = torch.arange(tokens, device=DEVICE)
    strips = (sparse.mask_mod(0, 0, queries[:, None], index) for queries in index.split(FLEX_BLOCK))
    return torch.stack([strip.sum(0).view(-1, FLEX_BLOCK).sum(1) for strip in strips])


def pack(seq_len: int, shortest: int, longest: int, seed: int | str) -> tuple[int, ...]:
    """Boundaries of documents with log-uniform lengths. The last one is cut to fit."""
    rng = random.Random(seed)
    boundaries = [0]
    while boundaries[-1] < seq_len:
        length = round(math.exp(rng.uniform(math.log(shortest), math.log(longest))))
        boundaries.append(min(boundaries[-1] + length, seq_len))
    return tuple(boundaries)


_pools: dict[str, Tensor] = {}


def random_tensor(role: str, *shape: int) -> Tensor:
    """Normal values. Tensors of one role share memory, so that a new cell draws nothing."""
    size = math.prod(shape)
    if role not in _pools or _pools[role].numel() < size:
        _pools[role] = torch.randn(size, dtype=DTYPE, device=DEVICE)
    return _pools[role][:size].view(shape).detach()
