"""One rank's pages of a KV cache: writing tokens to them, and attending to them.

With pages of 2 tokens on 3 ranks, each sample's positions lie like this:

    position   0 1 | 2 3 | 4 5 | 6 7 | 8 9 | ...
    rank        0     1     2     0     1
    its page    0     0     0     1     1

To decode, a rank attends to each of its pages apart, as in Flash-Decoding. The partial outputs are
merged by their LSEs, first over the pages and then over the ranks.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from einops import rearrange, repeat
from torch import Tensor

from ringattn.api.attention import attention
from ringattn.comm import Group
from ringattn.kernels.registry import requested
from ringattn.plan.ranges import Range
from ringattn.sharders.batch_plan import BatchPlan
from ringattn.tensors import merge_stacked, protect_tables, upload
from ringattn.tensors.triton_support import is_tested_in_triton

LONGEST_STEP = 64  # More new tokens than this go to the attention kernels, whose tiles are larger.


class _Route(NamedTuple):
    """How a sharder's tokens reach their pages. All the layers' caches share it."""

    leaving: Tensor  # The sample, and the place in this rank's shard, of each valid token.
    move: Callable[[Tensor], Tensor]
    arriving: Tensor  # The sample and the position of each token that arrives.


class Pages:
    def __init__(self, group: Group, max_length: int, size: int, key: Tensor, value: Tensor) -> None:
        self._group, self._size, self.max_length = group, size, max_length
        self._count = -(-max_length // (size * group.size))
        self._shape = self._count, *key.shape[:2], size
        # A row is one head of one token. The last is a spare, for what a rank writes and does not keep.
        self._rows = [
            tensor.new_zeros(math.prod(self._shape) + 1, tensor.shape[3]) for tensor in (key, value)
        ]
        self.keys, self.values = (rows[:-1].unflatten(0, self._shape) for rows in self._rows)
        every_rank = torch.arange(self._count * group.size * size, device=key.device).view(
            self._count, -1, size
        )
        self._positions = every_rank[:, group.rank].clone()
        self._decoders: dict[int, Any] = {}
        self._is_fused = max(key.shape[3], value.shape[3]) <= 256 and is_tested_in_triton(
            key.device, key.dtype
        )

    def copy_from(self, fewer: "Pages") -> None:
        self.keys[: fewer._count], self.values[: fewer._count] = fewer.keys, fewer.values

    def write_whole(self, key: Tensor, value: Tensor, valid: Tensor | None, lengths: Tensor) -> Tensor:
        """A rank keeps its own of all the tokens. It advances `lengths`, and returns their positions.

        `valid` and the positions are `[batch, tokens]`. Padding's position is -1.
        """
        if decoder := self._decoder(key):
            return decoder.write(key, value, valid, lengths)
        valid = key.new_ones(len(key), key.shape[2], dtype=torch.bool) if valid is None else valid
        positions = torch.where(valid, lengths[:, None] + valid.cumsum(1) - 1, -1).contiguous()
        lengths += valid.sum(1)
        samples = torch.arange(len(key), device=key.device)[:, None].expand_as(positions)
        entries = [tensor.transpose(1, 2).flatten(0, 1) for tensor in (key, value)]
        self._write(entries, samples.flatten(), positions.flatten())
        return positions

    def write_shards(self, key: Tensor, value: Tensor, plan: BatchPlan, before: np.ndarray) -> None:
        """Each token travels to the rank of its page. `before` is each sample's length without them."""
        (sample, token), move, arrived = plan.derive(_route, self._size, tuple(before.tolist()), key.device)
        self._write([move(tensor[sample, :, token]) for tensor in (key, value)], *arrived)
        protect_tables(key.device)

    def attend(
        self, query: Tensor, positions: Tensor, left: int, sinks: Tensor | None, **options: Any
    ) -> Tensor:
        """For queries that every rank has. Each sees its own position and `left` earlier ones; -1 is all.

        One that is past the cache's end gets NaN.
        """
        if (decoder := self._decoder(query)) and requested("auto") == "auto":
            return decoder.attend(query, positions, self.max_length, left, sinks=sinks, **options)
        heads, pages = self.keys.shape[2], self._count
        distance = positions[None, :, :, None] - self._positions[:, None, None, :]
        visible = distance >= 0 if left < 0 else (distance >= 0) & (distance <= left)
        # The query heads that share a key head become more queries, so that a page is read once.
        group = query.shape[1] // heads
        out, lse = attention(
            repeat(query, "b (h g) t d -> (n b) h (g t) d", n=pages, h=heads),
            self.keys.flatten(0, 1),
            self.values.flatten(0, 1),
            attn_mask=repeat(visible, "n b t p -> (n b) 1 (g t) p", g=group),
            return_lse=True,
            **options,
        )
        out, lse = merge_stacked(out.unflatten(0, (pages, -1)), lse.unflatten(0, (pages, -1)))
        parts = self._group.all_gather(torch.cat([out, lse[..., None]], dim=3))
        parts = rearrange(parts, "rank b h (g t) d -> rank b (h g) t d", g=group)
        out, lse = merge_stacked(parts[..., :-1], parts[..., -1])
        if sinks is not None:  # A sink takes a share of the softmax, and has no value.
            out = out * (lse - sinks[:, None]).sigmoid().nan_to_num()[..., None]
        return out.to(query.dtype).masked_fill((positions >= self.max_length)[:, None, :, None], torch.nan)

    def as_shards(self, length: int) -> tuple[Tensor, Tensor, list[list[Range]]]:
        """The keys and values up to at least this position, and each rank's ranges of positions."""
        ranks, size = self._group.size, self._size
        pages = max(-(-length // (ranks * size)), 1)
        keys, values = (
            rearrange(own[:pages], "n b h p d -> b h (n p) d") for own in (self.keys, self.values)
        )
        starts = np.arange(pages * ranks).reshape(pages, ranks).T * size
        return keys, values, [[(start, start + size) for start in own] for own in starts.tolist()]

    def _decoder(self, new: Tensor) -> Any:
        """The fused step for so many new tokens, if there is one. Triton launches on the current device."""
        tokens = new.shape[2]
        if (
            not self._is_fused
            or tokens > LONGEST_STEP
            or (new.is_cuda and new.get_device() != torch.cuda.current_device())
        ):
            return None
        if tokens not in self._decoders:
            from ringattn.inference.pages_triton import Decoder

            self._decoders[tokens] = Decoder(self._group, self.keys, self.values, tokens)
        return self._decoders[tokens]

    def _write(self, entries: list[Tensor], samples: Tensor, positions: Tensor) -> None:
        """Of keys and values, `[tokens, heads, size]`. Picking out its own would wait for the GPU."""
        (count, batch, heads, size), ranks = self._shape, self._group.size
        page = positions // size
        is_own = (page % ranks == self._group.rank) & (page >= 0) & (page < count * ranks)
        first_head = (page // ranks * batch + samples) * heads
        rows = (first_head[:, None] + torch.arange(heads, device=page.device)) * size + positions[
            :, None
        ] % size
        rows = torch.where(is_own[:, None], rows, len(self._rows[0]) - 1).flatten()
        for stored, new in zip(self._rows, entries, strict=True):
            stored.index_copy_(0, rows, new.flatten(0, 1))


def _route(plan: BatchPlan, page_size: int, lengths: tuple[int, ...], device: torch.device) -> _Route:
    before, group = np.array(lengths), plan.group
    valid = valid_tokens(plan, len(before))
    samples, tokens = valid.nonzero()
    positions = (before[:, None] + valid.cumsum(1) - 1)[samples, tokens]
    holders, local = plan.locations()
    sources, targets = holders[tokens], positions // page_size % group.size
    table = partial(upload, device=device)
    return _Route(
        table(np.stack([samples, local[tokens]])[:, sources == group.rank]),
        group.redistribution(sources, targets, table),
        table(np.stack([samples, positions])[:, targets == group.rank]),
    )


def valid_tokens(plan: BatchPlan, batch: int) -> np.ndarray:
    return np.broadcast_to(True if plan.valid is None else plan.valid, (batch, plan.sequence.length))
