"""Read any `block_mask`: one of ours, or FlexAttention's `BlockMask`."""

from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from ringattn._torch.private import unseen_by_modes, version
from ringattn.masks import Mask
from ringattn.plan.pattern import Pattern
from ringattn.plan.tiles import blocks_of_tiles
from ringattn.tensors import upload

MaskMod = Callable[..., Tensor]
_HIDDEN, _PARTIAL, _FULL = range(3)


def pattern_of(block_mask: Any) -> Pattern:
    return block_mask._pattern if isinstance(block_mask, Mask) else _tiles_of(block_mask).pattern


def handle_of(mask: Mask) -> Tensor:
    """What stands for the mask in a compiled graph."""
    return mask._handle


def mask_mod_of(block_mask: Any, heads: int, device: torch.device) -> MaskMod | None:
    """What decides in the partial blocks, if there are any. It is true throughout the full ones."""
    return None if isinstance(block_mask, Mask) else _tiles_of(block_mask).mask_mod(block_mask, heads, device)


class _Tiles:
    """A `BlockMask`'s tiles. One is full if it is so for all heads, and hidden if it is so for all."""

    def __init__(self, block_mask: Any, mask_mod_hides: bool) -> None:
        (queries, keys), self._size = block_mask.seq_lengths, tuple(block_mask.BLOCK_SIZE)
        grid = -(-queries // self._size[0]), -(-keys // self._size[1])
        partial = _listed(block_mask.kv_num_blocks, block_mask.kv_indices, grid)
        full = np.zeros_like(partial)
        if block_mask.full_kv_num_blocks is not None:
            full = _listed(block_mask.full_kv_num_blocks, block_mask.full_kv_indices, grid)
        if full.shape != partial.shape or (full & partial).any():
            raise ValueError("block_mask lists a block as both full and partial, or in tables of two shapes.")
        self._states = np.int8(_FULL) * full + np.int8(_PARTIAL if mask_mod_hides else _FULL) * partial
        self._uploaded: dict[torch.device, Tensor] = {}
        always = (self._states == _FULL).all(1)
        by_kind = always, (self._states != _HIDDEN).any(1) & ~always
        blocks = ([blocks_of_tiles(sample, self._size, queries, keys) for sample in own] for own in by_kind)
        by_head = self._states.tobytes() if self._states.shape[1] > 1 else b""
        self.pattern = Pattern.of(queries, keys, next(blocks), next(blocks), by_head)

    def mask_mod(self, block_mask: Any, heads: int, device: torch.device) -> MaskMod | None:
        if self._states.shape[1] not in (1, heads):
            raise ValueError(
                f"block_mask was made for {self._states.shape[1]} heads; expected 1 or the query's {heads}."
            )
        if not any(self.pattern.partial):
            return None
        if device not in self._uploaded:
            self._uploaded[device] = upload(self._states, device)
        states, given, (height, width) = self._uploaded[device], block_mask.mask_mod, self._size
        by_sample, by_head = (int(size > 1) for size in states.shape[:2])

        def visible(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
            state = states[b * by_sample, h * by_head, i // height, j // width]
            return (state == _FULL) | ((state == _PARTIAL) & given(b, h, i, j))

        return visible


class _Read(NamedTuple):
    state: object
    tables: object  # Kept, so that no other tensor gets their ids.
    tiles: _Tiles


# Reading a mask waits for the GPU, so each is read once, unless its tables change.
_read: WeakKeyDictionary[Any, _Read] = WeakKeyDictionary()


def _tiles_of(block_mask: Any) -> _Tiles:
    from torch.nn.attention.flex_attention import BlockMask, noop_mask

    if not isinstance(block_mask, BlockMask):
        raise TypeError(
            f"block_mask must be FlexAttention's BlockMask or come from ringattn.masks; got "
            f"{type(block_mask).__name__}. Pass a tensor as attn_mask, and a function as mask_mod."
        )
    m, mask_mod_hides = block_mask, block_mask.mask_mod is not noop_mask
    tables = m.kv_num_blocks, m.kv_indices, m.full_kv_num_blocks, m.full_kv_indices
    state = (
        m.seq_lengths,
        m.BLOCK_SIZE,
        mask_mod_hides,
        [t is not None and (id(t), version(t)) for t in tables],
    )
    if block_mask not in _read or _read[block_mask].state != state:
        _read[block_mask] = _Read(state, tables, _Tiles(block_mask, mask_mod_hides))
    return _read[block_mask].tiles


def _listed(counts: Tensor, indices: Tensor, grid: tuple[int, int]) -> np.ndarray:
    """`[batch, heads, *grid]`: the tiles that a pair of a `BlockMask`'s tables lists."""
    with unseen_by_modes():
        count, index = counts.numpy(force=True), indices.numpy(force=True)
    if not 2 <= index.ndim <= 4 or count.shape != index.shape[:-1] or count.shape[-1] != grid[0]:
        raise ValueError(
            f"block_mask has tables of shapes {list(count.shape)} and {list(index.shape)}; for its "
            f"seq_lengths and BLOCK_SIZE, expected [batch, heads, {grid[0]}] and one more dimension."
        )
    *rows, slots = np.nonzero(np.arange(index.shape[-1]) < count[..., None])
    columns = index[*rows, slots]
    tiles = np.zeros((*count.shape, grid[1]), dtype=bool)
    if ((columns >= 0) & (columns < grid[1])).all():
        tiles[*rows, columns] = True
    if (tiles.sum(-1) != count).any():
        raise ValueError(
            f"block_mask lists a key block twice, or one outside 0 to {grid[1] - 1}, or fewer than it counts."
        )
    return tiles[(None,) * (4 - tiles.ndim)]
