"""One rank's pages of a KV cache: laying them out, writing tokens to them, and attending to them.

With pages of 2 tokens on 3 ranks, each sample's positions lie like this:

    position   0 1 | 2 3 | 4 5 | 6 7 | 8 9 | ...
    rank        0     1     2     0     1
    round       0     0     0     1     1

A table says which of the rank's pages serves each sample in each round. Samples may share a full page.
To decode, a rank attends to parts of its keys apart, as in Flash-Decoding. The partial outputs are merged by
their LSEs, first over the parts and then over the ranks.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from einops import rearrange, repeat
from torch import Tensor

from ringattn.api.attention import attention
from ringattn.comm import Group
from ringattn.kernels.registry import use_kernel
from ringattn.sharders.batch_plan import BatchPlan
from ringattn.tensors import merge_stacked, protect_tables, upload
from ringattn.tensors.eight_bit import FLOAT8
from ringattn.tensors.triton_support import is_tested_in_triton

LONGEST_STEP = 64  # Up to this many new tokens attend to the pages in place, on any device.
# The limits for the Triton kernel. Above them it is faster to copy the pages out and call `attention`.
_LONGEST_FUSED_STEP, _LONGEST_IN_EIGHT_BITS = 2048, 256
_KEYS_A_PART = 256


class Rows(NamedTuple):
    """Keys or values, page after page. The last row is a spare, for what a rank writes and does not keep."""

    numbers: Tensor  # [heads, rows, size]. In eight bits they are bytes, since torch cannot index float8.
    scales: Tensor | None  # [heads, rows], in eight bits.

    def write(self, rows: Tensor, new: Tensor) -> None:
        if self.scales is not None:
            scales = new.float().abs().amax(2).clamp(min=1e-30) / torch.finfo(FLOAT8).max
            self.scales.index_copy_(1, rows, scales)
            new = (new / scales[..., None]).to(FLOAT8).view(torch.uint8)
        self.numbers.index_copy_(1, rows, new)

    def read(self, rows: Any, dtype: torch.dtype) -> Tensor:
        if self.scales is None:
            return self.numbers[:, rows]
        return (self.numbers[:, rows].view(FLOAT8).float() * self.scales[:, rows, None]).to(dtype)


class _Route(NamedTuple):
    """How a sharder's tokens reach their pages. All the layers' caches share it."""

    leaving: Tensor  # The sample, and the place in this rank's shard, of each valid token.
    move: Callable[[Tensor], Tensor]
    arriving: Tensor  # The sample and the position of each token that arrives.


class Pages:
    """An integer `value` is the size of values that are the start of the keys, as for `attention`."""

    def __init__(self, group: Group, size: int, key: Tensor, value: Tensor | int, eight_bit: bool) -> None:
        self._group, self.size, self.round_size = group, size, size * group.size
        self.dtype, self.device, self.latent_size = (
            key.dtype,
            key.device,
            value if type(value) is int else None,
        )
        self.stored = [
            Rows(
                x.new_zeros(x.shape[1], 1, x.shape[3], dtype=torch.uint8 if eight_bit else x.dtype),
                x.new_zeros(x.shape[1], 1, dtype=torch.float32) if eight_bit else None,
            )
            for x in _tensors(key, value)
        ]
        self._table = np.zeros((len(key), 0), dtype=np.int64)  # -1 where a sample has no page.
        self._decoders: dict[int, Any] = {}
        is_small = isinstance(value, Tensor) and max(key.shape[3], value.shape[3]) <= 256
        longest = _LONGEST_IN_EIGHT_BITS if eight_bit else _LONGEST_FUSED_STEP
        self.longest_fused_step = longest if is_small and key.dtype.itemsize == 2 else 0

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for rows in self.stored for tensor in rows if tensor is not None)

    def lay_out(
        self, samples: np.ndarray, firsts: np.ndarray, lengths: np.ndarray, stops: np.ndarray
    ) -> None:
        """Give each sample pages from its first position up to its stop, with the tokens of one of the old.

        All pages are copied, which costs less than two decoding steps, and happens once a round.
        """
        rounds = np.arange(max(-(-stops.max() // self.round_size), 1))
        starts = rounds * self.round_size
        is_needed = (starts + self.round_size > firsts[:, None]) & (starts < np.maximum(stops, 1)[:, None])
        old = np.pad(self._table[samples], ((0, 0), (0, len(rounds))), constant_values=-1)[:, rounds]
        is_full = starts + (self._group.rank + 1) * self.size <= lengths[:, None]
        names = np.where(is_full, old, -2 - np.arange(old.size).reshape(old.shape))[is_needed]
        _, places, pages = np.unique(names, return_index=True, return_inverse=True)
        self._table = np.full_like(old, -1)
        self._table[is_needed] = pages
        sources = old[is_needed][places]
        kept, origins = (
            upload(own, self.device) for own in (np.flatnonzero(sources >= 0), sources[sources >= 0])
        )

        def moved(tensor: Tensor) -> Tensor:
            new = tensor.new_zeros(len(tensor), len(sources) * self.size + 1, *tensor.shape[2:])
            by_page = [
                x[:, :-1].unflatten(1, ((x.shape[1] - 1) // self.size, self.size)) for x in (new, tensor)
            ]
            by_page[0].index_copy_(1, kept, by_page[1].index_select(1, origins))
            return new

        with torch.inference_mode(False):  # Or only calls in that mode could write to them.
            self.stored = [
                Rows(moved(x), None if scales is None else moved(scales)) for x, scales in self.stored
            ]
        self.table, self._decoders = upload(self._table.clip(min=0), self.device), {}
        self.first_round = int(firsts.min()) // self.round_size
        protect_tables(self.device)

    def write_whole(self, key: Tensor, value: Tensor | int, valid: Tensor | None, lengths: Tensor) -> Tensor:
        """A rank keeps its own of all the tokens. It advances `lengths`, and returns their positions.

        `valid` and the positions are `[batch, tokens]`. Padding's position is -1.
        """
        if decoder := self._decoder(key):
            return decoder.write(key, value, valid, lengths)
        valid = key.new_ones(len(key), key.shape[2], dtype=torch.bool) if valid is None else valid
        positions = torch.where(valid, lengths[:, None] + valid.cumsum(1) - 1, -1).contiguous()
        lengths += valid.sum(1)
        rows = self._rows_of(torch.arange(len(key), device=key.device)[:, None], positions).flatten()
        for stored, new in zip(self.stored, _tensors(key, value), strict=True):
            stored.write(rows % stored.numbers.shape[1], new.transpose(0, 1).flatten(1, 2))
        return positions

    def write_shards(self, key: Tensor, value: Tensor | int, plan: BatchPlan, before: np.ndarray) -> None:
        """Each token travels to the rank of its page. `before` is each sample's length without them."""
        (sample, token), move, arrived = plan.derive(_route, self.size, tuple(before.tolist()), key.device)
        rows = self._rows_of(*arrived)
        for stored, new in zip(self.stored, _tensors(key, value), strict=True):
            stored.write(rows, move(new[sample, :, token]).transpose(0, 1))
        protect_tables(key.device)

    def attend(
        self,
        query: Tensor,
        positions: Tensor,
        limit: int,
        left: int,
        indices: Tensor | None,
        sinks: Tensor | None,
        **options: Any,
    ) -> Tensor:
        """For queries that every rank has. Each sees its own position and `left` earlier ones; -1 is all.

        `indices` narrow that to some positions. A query at `limit` or past it gets NaN.
        """
        if indices is None and (decoder := self._decoder(query)):
            return decoder.attend(query, positions, limit, left, sinks=sinks, **options)
        if indices is None:
            indices = self._positions(self.first_round, self.table.shape[1])[None, None]
        indices, own = indices if indices.dim() == 4 else indices[:, None], positions[:, None, :, None]
        seen = indices.where((indices <= own) & ((left < 0) | (indices >= own - left)), -1)
        rows = self._rows_of(torch.arange(len(query), device=self.device).view(-1, 1, 1, 1), seen)
        # A GPU has work for all its multiprocessors only if each part of a query's keys is a query too.
        parts = -(-rows.shape[3] // _KEYS_A_PART) if query.is_cuda else 1
        rows = F.pad(rows, (0, -rows.shape[3] % parts), value=-1)
        key, *value = (stored.read(slice(-1), self.dtype)[None] for stored in self.stored)
        with use_kernel("auto"):  # Few kernels take indices.
            out, lse = attention(
                repeat(query, "b h t d -> 1 h (part b t) d", part=parts),
                key,
                self.latent_size or value[0],
                indices=rearrange(rows, "b h t (part n) -> 1 h (part b t) n", part=parts),
                return_lse=True,
                **options,
            )
        by_part = "1 h (part b t) ... -> part b h t ..."
        out, lse = merge_stacked(*(rearrange(x, by_part, part=parts, b=len(query)) for x in (out, lse)))
        by_rank = self._group.all_gather(torch.cat([out, lse[..., None]], dim=3))
        out, lse = merge_stacked(by_rank[..., :-1], by_rank[..., -1])
        if sinks is not None:  # A sink takes a share of the softmax, and has no value.
            out = out * (lse - sinks[:, None]).sigmoid().nan_to_num()[..., None]
        return out.to(query.dtype).masked_fill((positions >= limit)[:, None, :, None], torch.nan)

    def as_shards(self, stop_round: int) -> tuple[Tensor, Tensor | int]:
        """This rank's keys and values from `first_round` on, as `[batch, heads, tokens, size]`."""
        pages = self.table[:, self.first_round : stop_round, None]
        rows = (pages * self.size + torch.arange(self.size, device=self.device)).flatten(1)
        key, *value = (stored.read(rows, self.dtype).transpose(0, 1) for stored in self.stored)
        return key, self.latent_size or value[0]

    def _positions(self, first_round: int, stop_round: int) -> Tensor:
        starts = torch.arange(first_round, stop_round, device=self.device)[:, None] * self.round_size
        return (starts + self._group.rank * self.size + torch.arange(self.size, device=self.device)).flatten()

    def _rows_of(self, samples: Tensor, positions: Tensor) -> Tensor:
        """-1 for a position that is not this rank's. Picking out its own would wait for the GPU."""
        rounds, count = positions // self.round_size, self.table.shape[1]
        is_own = (positions // self.size % self._group.size == self._group.rank) & (positions >= 0)
        rows = self.table[samples, rounds.clamp(0, count - 1)] * self.size + positions % self.size
        return rows.where(is_own & (rounds < count), -1)

    def _decoder(self, new: Tensor) -> Any:
        """The fused step for so many new tokens, if there is one."""
        tokens = new.shape[2]
        if not (self.longest_fused_step and can_fuse_on(new.device)):
            return None
        if tokens not in self._decoders:
            from ringattn.inference.pages_triton import Decoder

            self._decoders[tokens] = Decoder(self._group, self.stored, self.table, self.size, tokens)
        return self._decoders[tokens]


def can_fuse_on(device: torch.device) -> bool:
    """Whether the fused step can run there. Triton launches only on the current device."""
    is_current = device.type != "cuda" or device.index == torch.cuda.current_device()
    return is_current and is_tested_in_triton(device, torch.bfloat16)


def _tensors(key: Tensor, value: Tensor | int) -> list[Tensor]:
    return [key, value] if isinstance(value, Tensor) else [key]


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
