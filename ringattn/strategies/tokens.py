"""The tables that tell a kernel which token each of its rows is, for options that depend on it."""

import numpy as np

from ringattn.plan.ranges import Range
from ringattn.plan.sequence import Mask
from ringattn.rows import expand


def token_table(
    mask: Mask, queries: list[Range], keys: list[Range], mask_rows: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """For q and for k, the four rows that `kernels.modifiers` names."""
    documents = [(row, *entry) for row in range(mask.rows) for entry in mask.documents(row)]
    rows, q_starts, k_starts, shifts = np.array(
        [(row, q.start, k.start, shift) for row, q, k, shift in documents]
    ).T

    def table(ranges: list[Range], length: int, starts: np.ndarray, shifts: np.ndarray) -> np.ndarray:
        tokens = expand(ranges)
        document = np.searchsorted(rows * length + starts, tokens, side="right") - 1
        row, index = np.divmod(tokens, length)
        position = index - starts[document] + shifts[document]
        return np.stack([row, index, position, np.zeros_like(row)]).astype(np.int32)

    q_table = table(queries, mask.queries.length, q_starts, shifts)
    q_table[3] = np.tile(
        np.arange(q_table.shape[1] // mask.rows) if mask_rows is None else mask_rows, mask.rows
    )
    return q_table, table(keys, mask.keys.length, k_starts, 0 * shifts)
