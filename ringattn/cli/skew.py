"""`ringattn plan FILE`: how evenly fixed groups, and own batches, would share a dataset's work."""

import argparse
import heapq
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ringattn.cli import common
from ringattn.plan.pool import AttentionLayer, Cost, place

_MOST_STEPS = 200
_WEIGHTS = 13  # Of a layer, in squares of its width, as in Llama 3.


def read_lengths(path: Path) -> np.ndarray:
    try:
        lines = path.read_text("utf-8-sig", errors="replace").splitlines()
    except OSError as error:
        raise ValueError(
            f"expected lengths, or a file of them; cannot read {path}: {error.strerror}"
        ) from error
    for number, line in enumerate(lines, 1):
        if not (re.fullmatch(r"\s*[0-9]{1,8}\s*", line) and int(line)):
            raise ValueError(
                f"{path}, line {number}: expected a length from 1 to 99999999; got {line[:40]!r}"
            )
    if not lines:
        raise ValueError(f"{path} is empty; expected a length on each line")
    return np.array(list(map(int, lines)))


def report(lengths: np.ndarray, a: argparse.Namespace) -> str:
    layer = AttentionLayer(a.heads, a.key_heads, a.head_size, None if a.window[0] < 0 else a.window[0] + 1)
    cost = Cost(_WEIGHTS * (a.heads * a.head_size) ** 2, ((layer, 1),))
    steps = list(_steps(lengths, a.ranks * a.tokens))
    ideal = sum(cost.whole(step).sum() for step in steps) / a.ranks
    # Groups are tried up to a node, or until they can hold the longest document.
    largest = max(a.node_size, 2 * lengths.max() / a.tokens)
    results = {
        f"dp {a.ranks // size} x cp {size}, at best": [
            _in_groups(step, a.ranks, size, cost) for step in steps
        ]
        for size in (1 << power for power in range(a.ranks.bit_length()))
        if a.ranks % size == 0 and size <= largest
    }
    results["own batches"] = [_pooled(step, np.arange(a.ranks) // a.node_size, cost) for step in steps]
    rows = [("layout", "share of ideal", "most tokens on a rank")]
    for name, by_step in results.items():
        times, tokens = np.array(by_step).T
        rows.append((name, f"{ideal / times.sum():.0%}", f"{tokens.max():,.0f}"))
    return (
        f"{len(lengths):,} documents, of up to {lengths.max():,} tokens, in {len(steps)} shuffled step(s) of "
        f"{a.tokens:,} tokens a rank.\nPredicted, not measured: whole causal layers on H100s in nodes of "
        f"{a.node_size}. Only own batches pay for transfers.\n\n{common.table(rows)}"
    )


def _steps(lengths: np.ndarray, tokens: int) -> Iterator[np.ndarray]:
    shuffled = np.random.default_rng(0).permutation(lengths)
    ends, start = shuffled.cumsum(), 0
    for number in range(_MOST_STEPS):
        stop = ends.searchsorted(ends[start] - shuffled[start] + tokens) + 1
        if stop <= len(shuffled) or not number:  # A last step that is part full would look uneven.
            yield shuffled[start:stop]
        if (start := stop) >= len(shuffled):
            break


def _in_groups(step: np.ndarray, ranks: int, size: int, cost: Cost) -> tuple[float, float]:
    """The slowest rank's time, and the most tokens on one, if the groups get packs of equal length."""
    packs = [(0, 0)] * (ranks // size)
    for length, time in sorted(zip(step.tolist(), cost.whole(step).tolist(), strict=True), reverse=True):
        heapq.heapreplace(packs, (packs[0][0] + length, packs[0][1] + time))
    return max(time for _, time in packs) / size, max(packs)[0] / size


def _pooled(step: np.ndarray, nodes: np.ndarray, cost: Cost) -> tuple[float, float]:
    pieces, _, times = place(step, nodes.tolist(), cost)
    return times.max(), np.bincount(pieces.ranks, pieces.stops - pieces.starts).max()
