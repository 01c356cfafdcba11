"""Time a new batch's planning, and show how it grows. It needs no GPU and no ranks.

    python -m scripts.planning

Times are process times. The first three tables cover the sharder, the cost model and one rank's schedules,
and a prefix tree's mask. The last adds the rest of a first call: the executor's actions, and the
Triton kernel's tables.
"""

import gc
import itertools
import math
import random
import statistics
import time
import tracemalloc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.testing._internal.distributed.fake_pg import FakeStore

import ringattn
from ringattn.comm import Group
from ringattn.kernels.adapters.math import Math
from ringattn.kernels.adapters.triton import work_tables
from ringattn.kernels.modifiers import Modifiers
from ringattn.masks.reading import pattern_of
from ringattn.plan.sequence import Visibility
from ringattn.plan.steps import BlockPlan
from ringattn.runtime.compute import Compute
from ringattn.runtime.executor import Executor
from ringattn.runtime.schedule import Attend, Schedule
from ringattn.sharders.pool import Pool
from ringattn.sharders.sharder import _placement
from ringattn.strategies.choice import choose
from ringattn.strategies.job import Heads, Job, Links
from ringattn.strategies.passes import schedules
from scripts.pool.documents import DISTRIBUTIONS, LLAMA_LAYER, draw
from scripts.sparse_masks import random_segments

MIXED, SHORT = (256, 32_768), (128, 4_096)
HEADS = Heads(batch=1, heads=32, key_heads=8, head_size=128, value_size=128, dtype=torch.bfloat16)
CAUSAL = (-1, 0)
SHARDERS: dict[str, Callable[..., ringattn.Sharder]] = {
    "balanced": ringattn.BalancedSharder,
    "zigzag": ringattn.ZigzagSharder,
    "per document": partial(ringattn.ZigzagSharder, per_document=True),
    "equipartition": ringattn.EquipartitionSharder,
}


class Size(NamedTuple):
    ranks: int
    samples: int
    documents: int  # In each sample.
    tokens: int


# What grows tenfold, and from what.
GROWTH = {
    "samples": Size(8, 13, 16, 1 << 13),
    "documents": Size(8, 1, 64, 1 << 18),
    "ranks": Size(64, 1, 4, 1 << 18),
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


def plan_call(
    sharder: ringattn.Sharder, strategy: str = "auto", block_mask: Any = None
) -> tuple[str, list[Schedule]]:
    """The strategy that runs, and this rank's schedules."""
    sharding = sharder._plan
    mask = Visibility(sharding.sequence, sharding.sequence, CAUSAL)
    if block_mask is not None:
        mask = Visibility(sharding.sequence, sharding.sequence, pattern=pattern_of(block_mask))
    plan = BlockPlan(mask, sharding.placement, sharding.placement)
    links = Links(sharding.group.shape, (300e9,) * len(sharding.group.shape))
    strategy, tuning, _ = choose(strategy, plan, HEADS, links)
    return strategy, list(schedules(strategy, Job(plan, HEADS, links, sharding.group.rank, tuning)))


def first_call(mesh: DeviceMesh, kind: str, strategy: str, size: Size) -> str:
    """All that a first call does before it computes. Returns the strategy that runs."""
    _placement.cache_clear()
    boundaries = [pack_of(size.documents, size.tokens, seed) for seed in range(size.samples)]
    strategy, passes = plan_call(SHARDERS[kind](mesh, size.tokens, cu_seqlens=boundaries), strategy)
    compute = Compute(Math(), torch.device("cpu"), Modifiers(1.0))
    for schedule in passes:
        Executor(schedule, compute)
    for op in {op.step: op for op in passes[0].operations if isinstance(op, Attend)}.values():
        for launch in compute.launches(op):
            work_tables(launch.mask["blocks"].blocks, launch.queries.count, 64, by_key=False)
            work_tables(launch.mask["blocks"].blocks, launch.keys.count, 64, by_key=True)
    return strategy


@contextmanager
def fake_mesh(*shape: int, rank: int | None = None) -> Iterator[DeviceMesh]:
    ranks = math.prod(shape)
    dist.init_process_group(
        "fake", rank=ranks // 2 if rank is None else rank, world_size=ranks, store=FakeStore()
    )
    try:
        yield DeviceMesh("cpu", torch.arange(ranks).view(shape))
    finally:
        dist.destroy_process_group()


def milliseconds(run: Callable[[], Any]) -> float:
    start = time.process_time()
    run()
    return (time.process_time() - start) * 1e3


def report(ranks: int, workloads: dict[str, list[list[int]]], kinds: list[str]) -> None:
    def plan(kind: str, boundaries: list[int]) -> None:
        plan_call(SHARDERS[kind](mesh, boundaries[-1], cu_seqlens=boundaries))

    with fake_mesh(ranks) as mesh:
        for name, packs in workloads.items():
            for kind in kinds:
                median = statistics.median(milliseconds(partial(plan, kind, own)) for own in packs)
                print(f"| {ranks} | {name} | {kind} | {median:.1f} |", flush=True)


def report_trees(ranks: int, tokens: int, bounds: tuple[int, int]) -> None:
    def plan(lengths: list[int], parents: list[int]) -> None:
        tree = ringattn.masks.prefix_tree(lengths, parents)
        plan_call(ringattn.BalancedSharder(mesh, tokens, block_mask=tree), block_mask=tree)

    trees = [random_segments(tokens, bounds, seed) for seed in range(15)]
    with fake_mesh(ranks) as mesh:
        times = [milliseconds(partial(plan, *tree)) for tree in trees]
    segments = statistics.median(len(lengths) for lengths, _ in trees)
    print(f"| {ranks} | {tokens:,} | {segments:,} | {statistics.median(times):.1f} | {max(times):.1f} |")


def report_pool(ranks: int) -> None:
    """A step of own batches, on a rank that shares the longest document: placement, routes, schedules."""

    def plan(lengths: list[list[int]]) -> None:
        pool, tokens = Pool(Group.of(mesh), lengths, LLAMA_LAYER), sum(lengths[0])
        pool.route(np.arange(tokens), tokens, torch.device("cpu"))
        plan_call(pool.sharder)

    with fake_mesh(ranks, rank=0) as mesh, patch.object(Group, "nodes", [rank // 8 for rank in range(ranks)]):
        steps = [draw(name, ranks << 14, seed) for name in DISTRIBUTIONS for seed in range(10)]
        times = [
            milliseconds(partial(plan, [own.tolist() for own in np.array_split(s, ranks)])) for s in steps
        ]
    print(f"| {ranks} | {statistics.median(times):.1f} | {max(times):.1f} |", flush=True)


def measure(kind: str, strategy: str, size: Size) -> tuple[str, float, float]:
    """The strategy that runs, the better of two times in ms, and the peak memory in MiB."""
    with fake_mesh(size.ranks) as mesh:
        run = partial(first_call, mesh, kind, strategy, size)
        best = min(milliseconds(run) for _ in range(2))
        tracemalloc.start()
        strategy = run()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    return strategy, best, peak / 2**20


def report_growth(name: str, size: Size) -> None:
    tenfold = size._replace(**{name: 10 * getattr(size, name)})
    for kind, asked in itertools.product(SHARDERS, ("auto", "ring", "allgather")):
        ran, times, peaks = zip(*(measure(kind, asked, own) for own in (size, tenfold)), strict=True)
        cells = [f"{a:.1f} | {b:.1f} | {b / a:.1f}x" for a, b in (times, peaks)]
        strategy = ", ".join(dict.fromkeys((asked, *ran)))
        print(f"| {getattr(size, name)} {name} | {kind} | {strategy} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    gc.freeze()  # A collection would otherwise walk all of torch's objects, whatever the input.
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

    print("\n| Ranks | Tokens | A prefix tree's segments | Median ms | Worst |\n" + "|---" * 5 + "|")
    for ranks, tokens in ((8, 1 << 16), (64, 1 << 20)):
        for bounds in ((256, 8192), (64, 1024)):
            report_trees(ranks, tokens, bounds)

    print("\n| Ranks with own batches of 16K tokens | Median ms | Worst |\n|---|---|---|")
    for ranks in (64, 256, 1024):
        report_pool(ranks)

    print(
        "\n| From | Sharder | Strategy | ms | At 10x | Growth | MiB | At 10x | Growth |\n" + "|---" * 9 + "|"
    )
    for name, size in GROWTH.items():
        report_growth(name, size)


if __name__ == "__main__":
    main()
