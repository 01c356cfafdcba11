"""One layer's keys and values over all ranks: when the pages change, and how a turn attends to them.

It trusts its caller, which is `KVCache` or transformers' `generate`.
"""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from ringattn.api.attention import attention
from ringattn.comm import Group, Mesh, Turn
from ringattn.inference.pages import Pages, can_fuse_on, valid_tokens
from ringattn.sharders import EquipartitionSharder, Sharder, ZigzagSharder, plan_of
from ringattn.sharders.batch_plan import BatchPlan
from ringattn.tensors import upload

Expand = Callable[[Tensor], tuple[Tensor, Tensor]]  # From a latent to every head's keys and values.


def all_can_fuse(group: Group, tokens: int, longest: int, device: torch.device) -> bool:
    """Whether a turn may take the fused step. The ranks decide together, since its collectives differ."""
    return _keys_stay(group, tokens, longest) and all(group.all_gather_json(can_fuse_on(device), device))


def _keys_stay(group: Group, tokens: int, longest: int) -> bool:
    """With a long cache, it is cheaper to merge all queries' outputs than to move any key."""
    return bool(tokens * group.size <= longest)


class WholeTurn(NamedTuple):
    """Many tokens that every rank has. They attend as shards, with each sample's padding moved to its end."""

    sharder: Sharder
    order: Tensor | None

    @staticmethod
    def of(
        group: Group, valid: np.ndarray, longest: int, device: torch.device, link_speed: Any
    ) -> "WholeTurn":
        tokens, order = valid.shape[1], (~valid).argsort(1, kind="stable")
        stay = _keys_stay(group, tokens, longest)
        sharder = (EquipartitionSharder if stay else ZigzagSharder)(
            cast(Mesh, group),
            tokens,
            padding_mask=np.take_along_axis(valid, order, 1),
            replicated=(tokens * stay, 0),
            link_speed=link_speed,
        )
        return WholeTurn(sharder, None if valid.all() else upload(order, device))

    def shard(self, tensor: Tensor) -> Tensor:
        """Its tokens are its last dimension but one."""
        if self.order is not None:
            tensor = _reordered(tensor, self.order)
        return tensor if plan_of(self.sharder).sequence.all_replicated else self.sharder.shard(tensor, -2)

    def unshard(self, tensor: Tensor) -> Tensor:
        if not plan_of(self.sharder).sequence.all_replicated:
            tensor = self.sharder.unshard(tensor, -2)
        return tensor if self.order is None else _reordered(tensor, self.order.argsort(1))


class Store:
    """With a `max_length`, its pages are laid out once, so that a CUDA graph can hold them."""

    def __init__(
        self,
        group: Group,
        key: Tensor,
        value: Tensor | int,
        page_size: int,
        eight_bit: bool,
        max_length: int | None = None,
    ) -> None:
        self._group, self._max_length = group, max_length
        with torch.inference_mode(False):  # Or only calls in that mode could write to them.
            self.pages = Pages(group, page_size, key, value, eight_bit)
            self.lengths = torch.zeros(len(key), dtype=torch.int64, device=key.device)
        self._firsts = np.zeros(len(key), dtype=np.int64)  # Each sample's earliest position that is kept.
        self._lay_out(np.zeros_like(self._firsts), 0)

    def append_whole(
        self, key: Tensor, value: Tensor | int, valid: Tensor | None, before: np.ndarray | None = None
    ) -> Tensor:
        """It returns the tokens' positions, or -1 for padding. `before` spares waiting for the lengths."""
        if key.shape[2] > self._room and self._max_length is None:
            self._lay_out(self.lengths_on_cpu() if before is None else before, key.shape[2])
        self._room -= key.shape[2]
        return self.pages.write_whole(key, value, valid, self.lengths)

    def append_shards(self, key: Tensor, value: Tensor | int, plan: BatchPlan, before: np.ndarray) -> None:
        new = valid_tokens(plan, len(key)).sum(1)
        if self._max_length is None:
            self._lay_out(before, new)
            self._room = self.pages.size
        self.pages.write_shards(key, value, plan, before)
        self.lengths.copy_(torch.from_numpy(before + new), non_blocking=True)

    def attend_step(
        self,
        query: Tensor,
        positions: Tensor,
        signature: str,
        left: int,
        indices: Tensor | None,
        **options: Any,
    ) -> Tensor:
        """For whole tokens. Only outputs and LSEs travel."""
        with Turn(self._group, signature, query.device, is_barrier=True) as turn:
            out = self.pages.attend(query, positions, self._max_length or 1 << 30, left, indices, **options)
            turn.seal([out])
        return out

    def attend_shards(
        self,
        query: Tensor,
        plan: BatchPlan,
        lengths: np.ndarray,
        indices: Tensor | None = None,
        expand: Expand | None = None,
        **options: Any,
    ) -> Tensor:
        """For the newest tokens, which `plan` shards. `lengths` count them too."""
        pages, first = self.pages, self.pages.first_round * self.pages.round_size
        rounds = max(-(-int(lengths.max() - first) // pages.round_size), 1)
        sharder, kv_sharder = plan.derive(_sharders, tuple((lengths - first).tolist()), rounds, pages.size)
        key, value = pages.as_shards(pages.first_round + rounds)
        key, value = expand(key) if expand else (key, value)
        indices = indices - first if first and indices is not None else indices
        options |= {"is_causal": True, "align": "bottom_right", "indices": indices}
        return attention(query, key, value, sharder, kv_sharder=kv_sharder, **options)

    def attend_whole(
        self,
        query: Tensor,
        turn: WholeTurn,
        lengths: np.ndarray,
        indices: Tensor | None = None,
        **options: Any,
    ) -> Tensor:
        indices = None if indices is None else turn.shard(indices)
        return turn.unshard(
            self.attend_shards(turn.shard(query), plan_of(turn.sharder), lengths, indices, **options)
        )

    def forget(self, lengths: np.ndarray, but_last: int) -> None:
        """Free the pages of tokens that a window has left behind."""
        before, self._firsts = self._firsts, np.maximum(self._firsts, lengths - but_last)
        if (before // self.pages.round_size != self._firsts // self.pages.round_size).any():
            self._lay_out(lengths, 0)

    def select(self, samples: np.ndarray, lengths: np.ndarray) -> None:
        """Keep these samples, some perhaps several times, and of each only so many tokens."""
        self._firsts = np.minimum(self._firsts[samples], lengths)
        self._lay_out(lengths, 0, samples)
        with torch.inference_mode(False):
            self.lengths = torch.tensor(lengths, device=self.lengths.device)

    def lengths_on_cpu(self) -> np.ndarray:
        return self.lengths.numpy(force=True).copy()

    def __deepcopy__(self, memo: object) -> "Store":
        twin = copy.copy(self)
        twin.pages, lengths = copy.copy(self.pages), self.lengths_on_cpu()
        twin.select(np.arange(len(lengths)), lengths)  # It copies the pages.
        return twin

    def _lay_out(self, lengths: np.ndarray, new: np.ndarray | int, samples: np.ndarray | None = None) -> None:
        """With room for the new tokens, and for at least a page more."""
        stops = lengths + new + self.pages.size
        if self._max_length is not None:
            stops = np.full_like(lengths, self._max_length)
        self.pages.lay_out(
            np.arange(len(lengths)) if samples is None else samples, self._firsts, lengths, stops
        )
        self._room = int((stops + -stops % self.pages.round_size - lengths).min())


def _sharders(plan: BatchPlan, lengths: tuple[int, ...], rounds: int, size: int) -> tuple[Sharder, Sharder]:
    """For cross-attention in which each sample is three documents: padding, its valid tokens, and padding."""
    mesh, ranks, valid = cast(Mesh, plan.group), plan.group.size, valid_tokens(plan, len(lengths))
    starts = valid.argmax(1)
    queries = Sharder.from_ranges(
        mesh,
        plan.placement,
        cu_seqlens=[
            [0, a, b, plan.sequence.length] for a, b in zip(starts, starts + valid.sum(1), strict=True)
        ],
        padding_mask=valid.copy(),
        replicated=plan.sequence.replicated,
        link_speed=plan.link_speed or None,
    )
    pages = np.arange(rounds * ranks).reshape(rounds, ranks).T * size
    ranges = [[(start, start + size) for start in own] for own in pages.tolist()]
    documents = [[0, 0, length, pages.size * size] for length in lengths]
    return queries, Sharder.from_ranges(mesh, ranges, cu_seqlens=documents)


def _reordered(tensor: Tensor, order: Tensor) -> Tensor:
    return tensor.take_along_dim(order.view(len(order), *[1] * (tensor.dim() - 3), -1, 1), dim=-2)
