"""Put `indices`, and values that are part of the keys, in the operator's form."""

import torch
from torch import Tensor

from ringattn.api.shapes import check_mask
from ringattn.kernels.modifiers import chosen_keys, indices_by_head

_INTEGERS = (torch.int8, torch.int16, torch.int32, torch.int64)
_STAND_IN = 8  # The size of a key that the values leave nothing of. A tensor that travels cannot be empty.


def as_rows(indices: Tensor, query: Tensor, key: Tensor) -> tuple[Tensor, int]:
    """`[batch, 1, queries, heads * n]` in int32, and the number of those heads."""
    if indices.dtype not in _INTEGERS:
        raise TypeError(f"indices is {indices.dtype}; expected signed integers.")
    (batch, _, queries, _), key_heads = query.shape, key.shape[1]
    by_head = indices.unsqueeze(1) if indices.dim() == 3 else indices
    fits = by_head.dim() == 4 and (len(by_head), by_head.shape[2]) == (batch, queries)
    if not fits or by_head.shape[1] not in (1, key_heads) or not by_head.shape[3]:
        raise ValueError(
            f"indices has shape {list(indices.shape)}; expected [batch, local queries, n] = "
            f"[{batch}, {queries}, n], or [{batch}, {key_heads}, {queries}, n] with a list for each key head."
        )
    if indices.device != query.device:
        raise ValueError(f"indices is on {indices.device} but query is on {query.device}. Move it there.")
    if indices.dtype == torch.int64:  # A cast alone would wrap a large index round to a valid one.
        by_head = by_head.clamp(-1, torch.iinfo(torch.int32).max)
    return by_head.int().transpose(1, 2).flatten(2).unsqueeze(1).contiguous(), by_head.shape[1]


def into_mask(mask: Tensor, rows: Tensor, index_heads: int, heads: int, keys: int) -> Tensor:
    """`attn_mask`, narrowed to the chosen keys."""
    check_mask(mask, [len(rows), heads, rows.shape[2], keys])
    chosen = chosen_keys(indices_by_head(rows, index_heads), keys)
    if index_heads > 1:
        chosen = chosen.repeat_interleave(heads // index_heads, dim=1)
    return mask.where(chosen, -torch.inf) if mask.is_floating_point() else mask & chosen


def split_latent(query: Tensor, key: Tensor, size: int, keeps_keys_whole: bool) -> tuple[Tensor, Tensor]:
    """The keys, or what the values leave of them; and the values."""
    if not 0 < size <= key.shape[-1]:
        raise ValueError(
            f"value is {size}; expected a tensor, or a size from 1 to the keys' {key.shape[-1]}."
        )
    if query.shape[-1] != key.shape[-1]:
        raise ValueError(f"query has head size {query.shape[-1]} and key {key.shape[-1]}; expected the same.")
    if keeps_keys_whole:
        return key, key[..., :size]
    return key[..., size:] if size < key.shape[-1] else key[..., :_STAND_IN], key[..., :size]
