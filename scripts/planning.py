"""Time the sharder and the plan. It needs no GPU and no ranks.

    python -m scripts.planning

Times are process times. They include building the sharder, the cost model, and one rank's schedules.
"""

import math
import random
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.testing._internal.distributed.fake_pg import FakeStore

import ringattn
from ringattn.plan.sequence import Mask
from ringattn.plan.steps import Plan
from ringattn.strategies.choice import choose
from ringattn.strategies.job import Heads, Job, Links
from ringattn.strategies.passes import schedules

MIXED, SHORT = (256, 32_768), (128, 4_096)
HEADS = Heads(batch=1, heads=32, key_heads=8, head_size=128, value_size=128, dtype=torch.bfloat16)
CAUSAL = (-1, 0)
SHARDERS = {
    "balanced": ringattn.BalancedSharder,
    "zigzag": ringattn.ZigzagSharder,
    "per document": partial(ringattn.ZigzagSharder, per_document=True),
}


def _lengths(bounds: tuple[int, int], seed: int) -> Callable[[], float]:
    generator = random.Random(seed)
    return lambda: math.exp(generator.uniform(*map(math.log, bounds)))


def pack(tokens: int, bounds: tuple[int, int], seed: int) -> list[int]:
    """Boundaries of documents of log-uniform lengths. The last is cut to fit."""
    draw, boundaries = _lengths(bounds, seed), [0]
    while boundaries[-1] < tokens:
        boundaries.append(min(boundaries[-1] + round(draw()), tokens))
    return boundaries


def pack_of(documents: int, tokens: int, seed: int) -> list[int]:
    """Mixed lengths, scaled so that there are exactly so many documents."""
    draw, sums = _lengths(MIXED, seed), [0.0]
    for _ in range(documents):
        sums.append(sums[-1] + draw())
    return [round(tokens * total / sums[-1]) for total in sums]


def milliseconds(mesh: DeviceMesh, kind: str, boundaries: list[int]) -> float:
    start = time.process_time()
    sharding = SHARDERS[kind](mesh, boundaries[-1], cu_seqlens=boundaries)._sharding
    plan = Plan(Mask(sharding.sequence, sharding.sequence, CAUSAL), sharding.placement, sharding.placement)
    links = Links((plan.size,), (300e9,))
    strategy, tuning, _ = choose("auto", plan, HEADS, links)
    list(schedules(strategy, Job(plan, HEADS, links, sharding.group.rank, tuning)))
    return (time.process_time() - start) * 1e3


def report(ranks: int, workloads: dict[str, list[list[int]]], kinds: list[str]) -> None:
    dist.init_process_group("fake", rank=ranks // 2, world_size=ranks, store=FakeStore())
    mesh = DeviceMesh("cpu", list(range(ranks)))
    for name, packs in workloads.items():
        for kind in kinds:
            median = statistics.median(milliseconds(mesh, kind, boundaries) for boundaries in packs)
            print(f"| {ranks} | {name} | {kind} | {median:.1f} |", flush=True)
    dist.destroy_process_group()


def main() -> None:
    print("| Ranks | Workload | Sharder | ms |\n|---|---|---|---|")
    packs = {
        f"64K tokens, {name}": [pack(1 << 16, bounds, seed) for seed in range(15)]
        for name, bounds in (("mixed", MIXED), ("short", SHORT))
    }
    report(8, packs | {"64K tokens, one document": [[0, 1 << 16]] * 15}, list(SHARDERS))
    packs = {
        f"1M tokens, {documents:,} documents": [pack_of(documents, 1 << 20, seed) for seed in range(5)]
        for documents in (200, 2_000, 20_000)
    }
    report(64, packs, ["balanced", "zigzag"])
    # It gives every rank two pieces of every document, so its cost grows with their product.
    report(64, {"1M tokens, 200 documents": [pack_of(200, 1 << 20, 0)]}, ["per document"])


if __name__ == "__main__":
    main()
