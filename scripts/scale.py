"""The cost model's predictions for many ranks, and its error against a benchmark's results.

python -m scripts.scale [RESULTS.json ...]
"""

import json
import sys
from pathlib import Path
from statistics import fmean

import torch

from ringattn.plan.sequence import Sequence, Visibility
from ringattn.plan.steps import BlockPlan
from ringattn.sharders.placements import split_ring_shards, zigzag
from ringattn.strategies import choice, cost
from ringattn.strategies.job import Heads, Links

HEADS = Heads(batch=1, heads=32, key_heads=8, head_size=128, value_size=128, dtype=torch.bfloat16)
NODE, WITHIN, BETWEEN = 8, 300e9, 40e9
M = 2**20


def causal_plan(tokens: int, ranks: int, ulysses_ranks: int = 1) -> BlockPlan:
    sequence = Sequence.plain(tokens)
    placement = split_ring_shards(zigzag(sequence, ranks // ulysses_ranks), ulysses_ranks)
    return BlockPlan(Visibility(sequence, sequence, (-1, 0)), placement, placement)


def predictions() -> None:
    print("| Ranks | Tokens | Ideal, s | Ring | Allgather | Ulysses | Hybrid |\n" + "|---" * 7 + "|")
    for ranks in (64, 256, 1024):
        for tokens in (M, 4 * M, 16 * M):
            plan = causal_plan(tokens, ranks)
            ideal = fmean(plan.pairs) * HEADS.flops_per_pair / cost.FLOPS
            grid = Links((ranks // NODE, NODE), (BETWEEN, WITHIN))
            hybrid = choice.estimate("hybrid", causal_plan(tokens, ranks, NODE), HEADS, grid)
            flat = choice.estimates(plan, HEADS, Links((ranks,), (BETWEEN,)))
            shares = [f"{ideal / e.price.seconds:.0%}" for e in (*flat, hybrid)]
            print(f"| {ranks} | {tokens // M}M | {ideal:.3g} | {' | '.join(shares)} |")


def errors(paths: list[str]) -> None:
    """Over the dense suite's cells for each named strategy."""
    suites = [json.loads(Path(path).read_text())["suites"] for path in paths]
    found = []
    for row in (row for suite in suites if "dense" in suite for row in suite["dense"]["rows"]):
        plan = causal_plan(row["seq_len"], row["world"])
        for estimate in choice.estimates(plan, HEADS, Links((row["world"],), (float(row["link"]) * 1e9,))):
            if row["contender"] == f"ringattn: {estimate.strategy}" and "ms" in row:
                found.append(estimate.price.seconds * 1e3 / row["ms"] - 1)
    spread = f"{min(found):+.0%} to {max(found):+.0%}"
    print(f"\nError over {len(found)} cells: {fmean(map(abs, found)):.0%} on average, from {spread}")


if __name__ == "__main__":
    predictions()
    if sys.argv[1:]:
        errors(sys.argv[1:])
