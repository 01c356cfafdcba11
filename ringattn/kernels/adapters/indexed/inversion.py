"""Invert the indices where keys are chosen in groups, so that a group sums its own gradient.

A *run* is four successive entries of a query that are four successive rows. Reading the query's few heads
once for a run costs less than its four atomic adds. A query's entries are runs up to the first that is none.
"""

from types import ModuleType

import torch
from torch import Tensor

from ringattn.kernels.adapters.indexed.tables import strided
from ringattn.kernels.adapters.indexed.tilings import Tiling
from ringattn.kernels.adapters.triton.tilings import width

RUN = 4


class Runs:
    """A chunk of queries' runs, grouped by their first key row with a counting sort."""

    def __init__(self, programs: ModuleType, tiling: Tiling, rows: Tensor, counts: Tensor, keys: int) -> None:
        self._programs, self._tiling, key_heads = programs, tiling, rows.shape[1]
        if not rows.stride(1):  # All key heads share their indices.
            rows, counts = rows[:, :1], counts[:, :1]
        lengths = torch.empty_like(counts)

        def tally(totals: Tensor, places: Tensor | None) -> None:
            tensors = map(strided, (rows, counts, lengths, totals, places))
            programs.tally[(counts.numel(),)](*tensors, *counts.shape[1:], rows.shape[3] // RUN, RUN, 128)

        totals = rows.new_zeros(*rows.shape[:2], keys + -keys % RUN + 1)
        tally(totals[..., 1:], None)
        starts = totals.flatten().cumsum(0, dtype=torch.int32).view_as(totals)
        self._places = rows.new_empty(rows.numel() // RUN)  # A run is stored as `query * RUNS + its number`.
        tally(starts.clone(), self._places)
        self._starts = starts.expand(-1, key_heads, -1)  # Where each row's runs start among the places.
        self.lengths = lengths.expand(-1, key_heads, -1)  # How many of a query's entries lie in runs.

    def add(self, total: Tensor, weights: Tensor, vectors: Tensor) -> None:
        """Add each run's weights times its query's vectors to its rows."""
        (batch, key_heads, _, size), stretches = total.shape, self._starts.shape[2] // RUN
        group, columns = weights.shape[1] // key_heads, min(width(size), self._tiling.columns)
        self._programs.add_runs[(batch * key_heads * -(-size // columns) * stretches,)](
            *map(strided, (total, self._places, self._starts, weights, vectors)),
            *(key_heads, stretches, weights.shape[3] // RUN, size, RUN),
            *(group, 1 << (group - 1).bit_length(), self._tiling.keys, columns),
            num_warps=self._tiling.warps,
            num_stages=self._tiling.stages,
        )
