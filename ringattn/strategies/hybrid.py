"""Ulysses around a ring, as in USP (Fang and Zhao, 2024), on a mesh of shape (ring, Ulysses).

    ranks  0  1  2      Ulysses runs along each row, within a machine.
           3  4  5      The ring runs along each column, between machines.

After its row's all-to-all, a rank holds some heads of all that row's tokens. The ranks of a column
hold the same heads, and run Ring Attention on them.
"""

from ringattn.runtime.schedule import Operands
from ringattn.strategies.job import Job, Strategy
from ringattn.strategies.ring import Ring
from ringattn.strategies.ulysses import Ulysses


def hybrid(job: Job, x: Operands) -> Strategy:
    _, row_length = job.mesh_shape
    if row_length == 1:
        return Ring(job._replace(axis=0))
    # The ring sees each row as one rank, which holds all of that row's tokens.
    column = job._replace(plan=job.plan.pooled(row_length), rank=job.rank // row_length, axis=0)
    return Ulysses(job, x, column)
