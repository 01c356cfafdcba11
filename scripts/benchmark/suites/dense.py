"""Suites of dense attention on Llama's shape."""

from __future__ import annotations

import random
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from scripts.benchmark import kernels, llama
from scripts.benchmark.cell import DEVICE, Cell
from scripts.benchmark.contenders import (
    Contender,
    bare_kernel,
    ours,
    peers,
    plain_ulysses_on_each_kernel,
    torch_cp,
)
from scripts.benchmark.measure import (
    UNSEEN_IN_A_GRAPH,
    Row,
    describe,
    in_a_graph,
    measure,
    one_call,
    prepare,
    reporting,
    without,
)
from scripts.benchmark.ranks import clock, play, worst

from .options import LAYERS, SPEEDS, K, Options


def dense(options: Options) -> Iterator[Row]:
    """Dense causal attention on zigzag shards."""
    for cell in options.cells(16 * K, 32 * K, 64 * K, 128 * K):
        contenders = options.ours("ring", "allgather", "ulysses", "auto")
        yield from measure(cell, [*contenders, *peers(cell)], options.effort())


def graph(options: Options) -> Iterator[Row]:
    """Dense causal attention, forward plus backward, replayed from a CUDA graph (on the CPU, eager)."""
    effort = replace(options.effort(), forward=False)
    for cell in options.cells(16 * K):
        contenders = [*options.ours("auto"), *plain_ulysses_on_each_kernel(cell)]
        for row in measure(cell, contenders, effort, in_a_graph(one_call)):
            yield without(row, *UNSEEN_IN_A_GRAPH)


def variants(options: Options) -> Iterator[Row]:
    """Fewer ranks, as many key heads as query heads, and no mask."""
    for cell in (
        *options.cells(32 * K, worlds=(2, 4), workload="fewer-ranks"),
        *options.cells(32 * K, kv_heads=32, workload="32-key-heads"),
        *options.cells(32 * K, causal=False, workload="not-causal"),
    ):
        contenders = options.ours("ring", "allgather", "ulysses", "auto")
        yield from measure(cell, [*contenders, *peers(cell)], options.effort(ranks=(0, -1), forward=False))


def hybrid(options: Options) -> Iterator[Row]:
    """Nodes of eight ranks, with 300 GB/s within a node and a slower link between them."""
    for cell in options.cells(128 * K, links=SPEEDS[1:], worlds=(32,)):
        cell = replace(cell, link=replace(cell.link, node_speed=SPEEDS[0]))
        contenders = [ours(name, two_dimensional=True, layout=options.layout) for name in ("hybrid", "auto")]
        contenders += [*options.ours("ring", "auto"), *peers(cell)]
        yield from measure(cell, contenders, options.effort(forward=False))


def flash(options: Options) -> Iterator[Row]:
    """Dense causal attention with ringattn free to choose its kernel: flash-attn-4, if it is installed."""
    for cell in options.cells(64 * K, links=SPEEDS[:1], kernel="auto"):
        yield from measure(cell, [*options.ours("auto"), *peers(cell)], options.effort())


def traffic(options: Options) -> Iterator[Row]:
    """Bytes sent, forward plus backward, as the mean over all ranks. Times include warm-up."""
    for cell in options.cells(16 * K, links=SPEEDS[:1]):
        effort = options.effort(ranks=range(cell.world), repeats=0, ideal=False)
        yield from measure(cell, [*options.ours("ring"), *peers(cell)], effort)


def memory(options: Options) -> Iterator[Row]:
    """Peak memory over the inputs, at a fixed number of tokens a rank. Times include warm-up."""
    for cell in options.cells(8 * K, links=SPEEDS[:1], worlds=(4, 8, 16, 32, 64)):
        cell = replace(cell, seq_len=cell.seq_len * cell.world)
        contenders = options.ours("ring") + [torch_cp("alltoall")] * (DEVICE == "cuda")
        yield from measure(cell, contenders, options.effort(ranks=(0, -1), repeats=0, ideal=False))


def million(options: Options) -> Iterator[Row]:
    """One step on a million tokens. Its time includes warm-up."""
    for cell in options.cells(K * K, links=SPEEDS[:1]):
        effort = options.effort(ranks=[(cell.world - 1) // 2], repeats=0, ideal=False)
        yield from measure(cell, options.ours("ring"), effort)


def overhead(options: Options) -> Iterator[Row]:
    """One rank, beside calling the kernel directly."""
    for cell in options.cells(8 * K, links=SPEEDS[:1]):
        cell = replace(cell, world=1)
        contenders = [*options.ours("auto"), bare_kernel(kernels.candidates(cell)[0])]
        yield from measure(cell, contenders, options.effort(repeats=9, ideal=False))


def step(options: Options) -> Iterator[Row]:
    """Forward and backward through four layers of Llama-3-8B's shape. Tokens a second are for all ranks."""
    for cell in options.cells(64 * K):
        effort = options.effort(ranks=(0, -1), budget=0.3, forward=False, ideal=False, skip="ring-flash")
        for row in measure(cell, [*options.ours("auto"), *peers(cell)], effort, llama.TrainingStep(cell)):
            yield without(row, "forward_flops") | {"tokens": cell.seq_len}  # Those are one call's FLOPs.


def lengths(options: Options) -> Iterator[Row]:
    """Steps of 32 layers, each with a new length within a tenth of the fixed one. Extra cost is per FLOP."""
    effort = options.effort(ranks=(3,))
    for cell in options.cells(32 * K, links=SPEEDS[:1]):
        spread = range(cell.seq_len - cell.seq_len // 10, cell.seq_len + cell.seq_len // 10)
        varied = [replace(cell, seq_len=n) for n in random.Random(0).sample(spread, options.steps)]
        for contender in filter(effort.admits, options.ours("auto")):
            for rank in effort.ranks_of(cell):
                row: Row = describe(cell, contender.name) | {"ranks": {rank: {}}}
                with reporting(row):
                    # The first step warms up, and the fixed length is timed before and after the others.
                    seconds = _time_steps(contender, [cell] * 3 + varied + [cell] * 2, rank)
                    fixed, changing = sum(seconds[1:3] + seconds[-2:]) / 4, sum(seconds[3:-2])
                    flops = sum(other.forward_flops for other in varied)
                    row["ms"] = 1e3 * changing / len(varied) / LAYERS
                    row["forward_flops"] = flops / len(varied) / cell.world
                    row["fixed_ms"] = 1e3 * fixed / LAYERS
                    row["extra_cost"] = (changing / flops) / (fixed / cell.forward_flops) - 1
                    row["step_seconds"] = seconds[3:-2]
                yield row


def _time_steps(contender: Contender, cells: Sequence[Cell], rank: int) -> list[float]:
    """Seconds for a step on each cell. It prepares anew only when the cell changes."""
    seconds, previous = [], None
    with play(cells[0], rank) as (mesh, _), torch.autograd.set_multithreading_enabled(False):
        one_call(
            cells[0], prepare(contender, max(cells, key=lambda cell: cell.seq_len), mesh)
        )  # draws inputs
        for cell in cells:
            start = clock()
            if cell != previous:
                layer, previous = one_call(cell, prepare(contender, cell, mesh)), cell
            for _ in range(LAYERS):
                layer(True)
            seconds.append(worst(clock() - start))
    return seconds
