"""Suites of masks that hide more than the future."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from scripts import sparse_masks
from scripts.benchmark.cell import DEVICE, pack, pairs_by_block
from scripts.benchmark.contenders import ours, peers
from scripts.benchmark.measure import Row, measure

from .options import LAYERS, K, Options

DOCUMENTS = {"mixed": (256, 32 * K), "short": (128, 4 * K)}
WINDOW = 4 * K


def packs(options: Options) -> Iterator[Row]:
    """Packed documents: means over packs, each new to the process and planned once in 32 layers."""
    effort = options.effort(repeats=2, burst=0.016, budget=0.03, forward=False, plan_every=LAYERS)
    for workload, lengths in DOCUMENTS.items():
        shortest, longest = (max(length // options.shrink, 1) for length in lengths)
        for empty in options.cells(64 * K, kernel="auto", workload=workload):
            for number in range(-1, options.packs):
                # Each link draws its own packs, or the second would meet packs that are not new.
                seed = f"{empty.world} {empty.link} {number}"
                cell = replace(empty, cu_seqlens=pack(empty.seq_len, shortest, longest, seed))
                contenders = [*options.ours("auto"), *peers(cell)]
                if number < 0:  # a spare pack takes the compiling that a process does once
                    # Later packs may get another strategy than this one does.
                    contenders += [ours(name, layout=options.layout) for name in ("allgather", "ulysses")]
                    measure(cell, contenders, replace(effort, repeats=0, ideal=False, profile=False))
                    continue
                rows = measure(cell, contenders, replace(effort, profile=effort.profile and number == 0))
                yield from (row | {"pack": number} for row in rows)


def window(options: Options) -> Iterator[Row]:
    """One document with a causal window of 4,096 tokens, planned once in 32 layers."""
    effort = options.effort(forward=False, plan_every=LAYERS)
    size = WINDOW // options.shrink
    for cell in options.cells(64 * K, kernel="auto", window=size, workload="window"):
        contenders = [*options.ours("auto"), *peers(cell)]
        # Plans are cached by value, so another window takes the compiling. Triton specialises
        # on whether 16 divides an integer, so this one compiles the same kernels.
        spare = replace(cell, window=size - 16 if size > 16 else size + 16)
        measure(spare, contenders, replace(effort, repeats=0, ideal=False, profile=False))
        yield from measure(cell, contenders, effort)


def sparse(options: Options) -> Iterator[Row]:
    """Block-sparse masks, planned once in 32 layers. The random trees are a mean."""
    effort = options.effort(repeats=2, burst=0.016, budget=0.06, forward=False, plan_every=LAYERS)
    frame = 4 * K // options.shrink
    # Each maker's settings. The first is a spare, which takes the compiling that a process does once.
    workloads: dict[str, tuple[Callable[..., sparse_masks.SparseMask], Sequence[int]]] = {
        "block-causal": (sparse_masks.block_causal, [2 * frame, frame]),
        "shared-prefix": (sparse_masks.shared_prefix, [12, 14]),
        "random-trees": (sparse_masks.random_tree, range(-1, options.packs)),
        "sliding-tiles": (sparse_masks.sliding_tiles, [0, 1]),
    }
    for workload, (make, settings) in workloads.items():
        for empty in options.cells(64 * K, causal=False, kernel="auto", workload=workload):
            for number, setting in enumerate(settings, -1):
                cell = replace(empty, sparse=make(empty.seq_len, setting, DEVICE))
                # Finding the peer's blocks looks at every pair, so it is done before the timing.
                pairs_by_block(cell.sparse, cell.seq_len)
                contenders = [*options.ours("auto"), *peers(cell)]
                if number < 0:
                    contenders += [ours(name, layout=options.layout) for name in ("allgather", "ulysses")]
                    measure(cell, contenders, replace(effort, repeats=0, ideal=False, profile=False))
                else:
                    yield from (row | {"pack": number} for row in measure(cell, contenders, effort))
