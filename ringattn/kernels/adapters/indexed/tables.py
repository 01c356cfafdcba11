"""What the programs are given: tensors with their strides, and the tables from indices to rows of keys."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ringattn.kernels.launches import Blocks
from ringattn.plan.tokens import INDEX, SAMPLE
from ringattn.tensors import upload


def strided(tensor: Tensor | None) -> tuple[Any, ...] | None:
    return None if tensor is None else (tensor, *tensor.stride())


def lookup_tables(blocks: Blocks, device: torch.device) -> list[Tensor]:
    """Three tables of int32.

    - `[queries, 4]`: the queries' token table.
    - `[queries, blocks, 2]`: the ranges of rows that each query sees. Spare ones are empty.
    - `[samples, length]`: the row of each key of the sequence, or -1 if this step lacks it.
    """
    return blocks.derive(("lookup", device), partial(_tables, blocks, device))


def _tables(blocks: Blocks, device: torch.device) -> list[Tensor]:
    queries, keys = blocks.token_tables()
    samples = max(queries[SAMPLE].max(), keys[SAMPLE].max()) + 1
    row_of = np.full((samples, keys[INDEX].max() + 1), -1)
    row_of[keys[SAMPLE], keys[INDEX]] = np.arange(keys.shape[1])

    used, entries = np.zeros(queries.shape[1], dtype=np.int64), []
    for block in blocks.blocks:
        rows = np.arange(block.q_start, block.q_stop)
        seen = np.stack([rows + block.low, rows + block.high + 1], axis=1).clip(block.k_start, block.k_stop)
        entries.append((rows, used[rows], seen))
        used[rows] += 1
    bounds = np.zeros((len(used), used.max(), 2), dtype=np.int32)
    for rows, places, seen in entries:
        bounds[rows, places] = seen
    return [upload(table.astype(np.int32), device) for table in (queries.T, bounds, row_of)]
