"""The tables that give each program its tile of rows, and the blocks that those rows see."""

import numpy as np

from ringattn.plan.blocks import Block


def work_tables(blocks: list[Block], rows: int, tile: int, by_key: bool) -> tuple[np.ndarray, np.ndarray]:
    """Cut one side's rows into tiles that no block's edge crosses, longest first.

    A row of `work` is (start, stop, first span, last span). A span is a block as seen from that
    side: (start, stop, low, high) of the other side's rows.
    """
    if by_key:
        blocks = [Block(b.k_start, b.k_stop, b.q_start, b.q_stop, -b.high, -b.low) for b in blocks]
    cuts = sorted({0, rows, *(b.q_start for b in blocks), *(b.q_stop for b in blocks)})
    place = {cut: i for i, cut in enumerate(cuts)}
    covering: list[list[Block]] = [[] for _ in cuts[1:]]
    for block in blocks:
        for i in range(place[block.q_start], place[block.q_stop]):
            covering[i].append(block)
    spans = [block[2:] for own in covering for block in own]
    work, first_span = [], 0
    for start, stop, own in zip(cuts, cuts[1:], covering, strict=False):
        work.append((start, stop, first_span, first_span := first_span + len(own)))
    intervals, table = np.array(work, dtype=np.int32), np.array(spans, dtype=np.int32)

    # Each interval between two cuts becomes as many rows as it has tiles.
    tiles = (intervals[:, 1] - intervals[:, 0] + tile - 1) // tile
    tiled = intervals.repeat(tiles, 0)
    top = tiled[:, 0]
    top += tile * _counting_up_to(tiles)
    np.minimum(top + tile, tiled[:, 1], out=tiled[:, 1])

    counts = tiled[:, 3] - tiled[:, 2]
    item = np.arange(len(tiled)).repeat(counts)
    starts, stops, low, high = table[tiled[item, 2] + _counting_up_to(counts)].T
    lengths = np.minimum(stops, top[item] + tile + high) - np.maximum(starts, top[item] + low)
    return tiled[np.bincount(item, -lengths, len(tiled)).argsort(kind="stable")], table


def _counting_up_to(counts: np.ndarray) -> np.ndarray:
    """[2, 3] gives [0, 1, 0, 1, 2]."""
    starts = (counts.cumsum() - counts).repeat(counts)
    return np.arange(len(starts)) - starts
