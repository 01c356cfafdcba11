"""Contenders that keep a KV cache: ringattn's, and a decoding step that a user could write."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

import ringattn
from ringattn.layers import KVCache

from .cell import ON_GPU, Cell, random_tensor
from .contenders import OURS, Attention, Contender

NEW_TOKENS = 4096  # more than a measurement appends


def _prefill(cell: Cell, mesh: DeviceMesh) -> Attention:
    sharder = ringattn.ZigzagSharder(mesh, cell.seq_len, link_speed=cell.link.speed)

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        cache = KVCache(mesh, cell.seq_len)
        cache.append(k, v, sharder)
        return cache.attend(q)

    return Attention(attend, "bhsd", len(sharder.indices))


def _decoding(cell: Cell, mesh: DeviceMesh, dtype: torch.dtype | None = None) -> Attention:
    cache = KVCache(mesh, cell.seq_len + NEW_TOKENS, dtype=dtype)
    cache.append(*_keys_and_values(cell, cell.seq_len))

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        cache.append(k, v)
        return cache.attend(q)

    return Attention(attend, "bhsd", tokens=1)


def _hand_written(cell: Cell, mesh: DeviceMesh) -> Attention:
    keys, values = (t.clone() for t in _keys_and_values(cell, cell.seq_len // cell.world))
    group = mesh.get_group()

    def all_gather(own: Tensor) -> Tensor:
        parts = own.new_empty(cell.world, *own.shape)
        group._allgather_base(parts.flatten(0, 1), own).wait()
        return parts

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        keys[:, :, -1:], values[:, :, -1:] = k, v
        return decoding_step(q, keys, values, all_gather)

    return Attention(attend, "bhsd", tokens=1)


def decoding_step(q: Tensor, keys: Tensor, values: Tensor, all_gather: Callable[[Tensor], Tensor]) -> Tensor:
    """The kernel on this rank's keys, one all-gather, and a merge."""
    aten = torch.ops.aten
    kernel = (
        aten._scaled_dot_product_flash_attention
        if ON_GPU
        else aten._scaled_dot_product_flash_attention_for_cpu
    )
    # The query heads that share a key head become more queries, so that the keys are read once.
    out, lse, *_ = kernel.default(q.view(*keys.shape[:2], -1, q.size(3)), keys, values)
    parts = all_gather(torch.cat([out, lse[..., None]], dim=3))
    return (parts[..., :-1] * parts[..., -1:].softmax(0)).sum(0).to(q.dtype).view_as(q)


def _keys_and_values(cell: Cell, tokens: int) -> list[Tensor]:
    return [random_tensor(role, 1, cell.kv_heads, tokens, cell.head_dim) for role in ("key", "value")]


PREFILL = Contender(f"{OURS}: KVCache", _prefill)
DECODING = Contender(f"{OURS}: KVCache", _decoding)
EIGHT_BIT_DECODING = Contender(f"{OURS}: KVCache, float8", partial(_decoding, dtype=torch.float8_e4m3fn))
HAND_WRITTEN = Contender("hand-written", _hand_written)
