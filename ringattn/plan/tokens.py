"""The tables that tell a kernel which token each of its rows is, for options that depend on it."""

import numpy as np

from ringattn.plan.ranges import Range, expand
from ringattn.plan.steps import Step

# What a token table says of each token. POSITION is within the document, and MASK_ROW is of attn_mask.
SAMPLE, INDEX, POSITION, MASK_ROW = range(4)


def token_tables(step: Step, mask_rows: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """`[4, tokens]` for the step's queries, and for its keys. By default query i uses row i of attn_mask."""
    mask = step.mask
    samples, q_starts, k_starts, shifts = np.array(
        [(b, q.start, k.start, shift) for b in range(mask.samples) for q, k, shift in mask.documents(b)]
    ).T

    def table(ranges: list[Range], length: int, starts: np.ndarray, shifts: np.ndarray) -> np.ndarray:
        tokens = expand(ranges)
        document = np.searchsorted(samples * length + starts, tokens, side="right") - 1
        sample, index = np.divmod(tokens, length)
        position = index - starts[document] + shifts[document]
        return np.stack([sample, index, position, np.zeros_like(sample)]).astype(np.int32)

    q_table = table(step.queries, mask.queries.length, q_starts, shifts)
    if mask_rows is None:
        mask_rows = np.tile(np.arange(q_table.shape[1] // mask.samples), mask.samples)
    q_table[MASK_ROW] = mask_rows
    return q_table, table(step.keys, mask.keys.length, k_starts, 0 * shifts)
