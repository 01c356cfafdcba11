"""Invert the indices where keys are chosen in groups, so that a group sums its own gradient.

A *run* is four successive entries of a query that are four successive rows. Reading the query's few heads
once for a run costs less than its four atomic adds. A query's entries are runs up to the first that is none.
"""

from typing import NamedTuple

import torch
from torch import Tensor

RUN = 4


class Runs(NamedTuple):
    lengths: Tensor  # [batch, key heads, queries]: how many of a query's entries lie in runs.
    places: Tensor  # [batch, key heads, runs], by first row: `query * runs a query + number`.
    starts: Tensor  # [batch, key heads, rows + 1]: where those that begin with each row start in `places`.

    @staticmethod
    def of(rows: Tensor, counts: Tensor, keys: int) -> "Runs":
        key_heads = rows.shape[1]
        if not rows.stride(1):  # All key heads share their indices.
            rows, counts = rows[:, :1], counts[:, :1]
        keys += -keys % RUN  # What is no run is sorted there, past every program's rows.
        by_run = rows.unflatten(3, (-1, RUN))
        numbers = torch.arange(by_run.shape[3], dtype=torch.int32, device=rows.device)
        breaks = torch.where((by_run.diff() == 1).all(4), len(numbers), numbers).amin(3)
        runs = torch.minimum(breaks, counts // RUN)
        firsts, places = by_run[..., 0].where(numbers < runs[..., None], keys).flatten(2).sort(stable=True)
        every_row = torch.arange(keys + 1, dtype=torch.int32, device=rows.device).repeat(*firsts.shape[:2], 1)
        tables = runs * RUN, places, torch.searchsorted(firsts, every_row, out_int32=True)
        return Runs(*(table.expand(-1, key_heads, -1) for table in tables))
