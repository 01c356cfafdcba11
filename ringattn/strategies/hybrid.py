"""Ulysses around a ring, as in USP (Fang and Zhao, 2024), on a mesh of shape (ring, Ulysses).

    ranks  0  1  2      Ulysses runs along each row, within a machine.
           3  4  5      The ring runs along each column, between machines.

After its row's all-to-all, a rank holds some heads of all that row's tokens. The ranks of a column
hold the same heads, and run Ring Attention on them.
"""

from ringattn.strategies.job import Job, Links, Strategy
from ringattn.strategies.ring import Ring
from ringattn.strategies.ulysses import Ulysses


def hybrid(job: Job) -> Strategy:
    (rows, row_length), (ring_speed, _) = job.links
    # The ring sees each row as one rank, which holds all of that row's tokens.
    column = job._replace(
        plan=job.plan.pooled(row_length), links=Links((rows,), (ring_speed,)), rank=job.rank // row_length
    )
    return Ring(job) if row_length == 1 else Ulysses(job, column)
