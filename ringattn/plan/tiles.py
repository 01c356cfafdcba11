"""Join a grid of tiles, such as FlexAttention's, into few blocks."""

from collections.abc import Iterator

import numpy as np

from ringattn.plan.blocks import Block, join, tight

# A staircase becomes a band and a triangle for each step. For narrow rows that is more blocks, not fewer.
_NARROWEST_BAND = 8


def blocks_of_tiles(grid: np.ndarray, tile: tuple[int, int], queries: int, keys: int) -> list[Block]:
    """Disjoint blocks that hold exactly the pairs of the grid's true tiles."""
    blocks = (block for band in _bands(grid, tile[0] == tile[1]) for block in _in_tokens(band, *tile))
    return [clipped for block in blocks if block and (clipped := block.clip(0, queries, 0, keys))]


def _bands(grid: np.ndarray, slanted: bool) -> list[Block]:
    """Blocks that count in tiles. A run of tiles extends the block above it, if they make one block."""
    # Equal rows that follow each other count as one, which is taller.
    cuts = np.flatnonzero([True, *(grid[1:] != grid[:-1]).any(1), True])
    rows, edges = np.nonzero(np.diff(grid[cuts[:-1]], axis=1, prepend=False, append=False))
    runs = np.column_stack([cuts[rows[::2]], cuts[rows[::2] + 1], edges.reshape(-1, 2)])
    growing: dict[tuple[int, int, int], Block] = {}  # By their last row's run.
    for row, end, start, stop in runs.tolist():
        block = Block(row, end, start, stop, start - end + 1, stop - 1 - row)
        moves = (0, 1) if slanted and stop - start >= _NARROWEST_BAND else (0,)
        for above in [(row - 1, start - left, stop - right) for left in moves for right in moves]:
            if above in growing and len(joined := join([growing[above], block])) == 1:
                block = joined[0]
                del growing[above]
                break
        growing[end - 1, start, stop] = block
    return list(growing.values())


def _in_tokens(band: Block, height: int, width: int) -> Iterator[Block | None]:
    """A slanted edge passes through the tiles along it, and leaves a triangle of each."""
    rectangle = band.q_start * height, band.q_stop * height, band.k_start * width, band.k_stop * width
    edges = {"low": band.low * width} if band.cut_left else {}
    edges |= {"high": band.high * width} if band.cut_right else {}
    yield tight(*rectangle, **edges)
    for side, edge in edges.items():
        outside = {"high": edge - 1} if side == "low" else {"low": edge + 1}
        for top in range(
            max(rectangle[0], rectangle[2] - edge), min(rectangle[1], rectangle[3] - edge), height
        ):
            yield tight(top, top + height, top + edge, top + edge + width, **outside)
