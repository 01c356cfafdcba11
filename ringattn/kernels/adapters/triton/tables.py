"""The tensors that the programs read for the score modifiers."""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from ringattn.kernels.launches import Blocks
from ringattn.kernels.modifiers import Modifiers, token_hash
from ringattn.plan.tokens import INDEX, SAMPLE
from ringattn.tensors import upload

_RUN = 8  # Entries of attn_mask that one load reads, where they lie side by side.
_PADDING = 256  # At least a tile.


def run_length(blocks: Blocks, mask: Tensor | None) -> int:
    """In aligned runs of how many the keys lie side by side in the mask."""
    if mask is None:
        return 1
    *strides, by_key = _broadcast_strides(mask, 4)
    index = blocks.token_tables()[1][INDEX]
    edges = [edge for block in blocks.blocks for edge in (block.k_start, block.k_stop)]
    if by_key != 1 or any(number % _RUN for number in (*strides, *edges, len(index))):
        return 1
    runs = index.reshape(-1, _RUN)
    return _RUN if (runs == runs[:, :1] // _RUN * _RUN + np.arange(_RUN)).all() else 1


def modifier_tensors(q: Tensor, blocks: Blocks, m: Modifiers) -> list[Tensor | None]:
    """In the order of the programs' parameters, with None for what is not used."""
    if not m.has_tensors:
        return [None] * 9
    tables = blocks.derive(
        ("padded", q.device), lambda: [upload(_table(blocks, side), q.device) for side in (0, 1)]
    )
    numbers = (
        *(table.shape[1] for table in tables),
        m.first_head,
        m.dropout_threshold,
        *_broadcast_strides(m.alibi, 2),
        *_broadcast_strides(m.mask, 4),
        *_broadcast_strides(m.mask_grad, 4),
    )
    valid = [_by_row(own, blocks, side, len(q)) for side, own in enumerate((m.valid_queries, m.valid_keys))]
    return [
        _settings(numbers, q.device),
        *tables,
        m.alibi,
        *valid,
        m.seed,
        m.mask,
        m.mask_grad,
    ]


def _table(blocks: Blocks, side: int) -> np.ndarray:
    """The token table of the queries (side 0) or keys (side 1), with dropout's hashes as a fifth row."""
    table = blocks.token_tables()[side]
    return _padded(np.vstack([table, token_hash(table[INDEX].astype(np.int64), side).astype(np.int32)]))


def _padded(table: np.ndarray) -> np.ndarray:
    """So that no tile passes its end."""
    return np.pad(table, ((0, 0), (0, _PADDING + -table.shape[1] % 16)), mode="edge")


def _by_row(valid: Tensor | None, blocks: Blocks, side: int, batch: int) -> Tensor | None:
    """`[batch, rows]`, so that a program need not look up each row's token first."""
    if valid is None:
        return None

    def upload_places() -> Tensor:
        table = _padded(blocks.token_tables()[side])
        samples = (np.arange(batch)[:, None] + table[SAMPLE]) % len(valid)
        return upload(samples * valid.shape[1] + table[INDEX], valid.device)

    return valid.take(blocks.derive(("valid", side, batch, valid.shape), upload_places))


def _broadcast_strides(tensor: Tensor | None, dims: int) -> list[int]:
    if tensor is None:
        return [0] * dims
    return [stride * (size > 1) for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]


@lru_cache(maxsize=1024)
def _settings(numbers: tuple[int, ...], device: torch.device) -> Tensor:
    return upload(np.array(numbers, dtype=np.int64), device)
