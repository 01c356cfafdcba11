"""The suites. Each yields rows as it measures them, and its docstring heads its table."""

from __future__ import annotations

import random
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from scripts import sparse_masks

from . import kernels, llama
from .cell import DEVICE, Cell, pack, random_tensor
from .contenders import Contender, bare_kernel, ours, peers, torch_cp
from .link import Link
from .measure import Effort, Row, describe, measure, one_call, one_call_in_a_graph, prepare, reporting
from .ranks import REAL_WORLD, clock, play, worst

K = 1024
LAYERS = 32  # that share one plan
SPEEDS = (300.0, 40.0)  # GB/s: NVLink, and one InfiniBand card
DOCUMENTS = {"mixed": (256, 32 * K), "short": (128, 4 * K)}
WINDOW = 4 * K


@dataclass(frozen=True)
class Options:
    """What the user asked for in place of a suite's own choices."""

    lengths: Sequence[int] | None = None
    links: Sequence[float] | None = None
    priority: str = Link.priority
    worlds: Sequence[int] | None = None
    strategies: Sequence[str] | None = None
    workloads: Sequence[str] | None = None
    kernel: str | None = None
    layout: str = "bshd"
    head_dim: int = 128
    shrink: int = 1  # divides every length
    packs: int = 8
    steps: int = 50
    effort_changes: dict[str, Any] = field(default_factory=dict)

    def effort(self, **defaults: Any) -> Effort:
        return Effort(**defaults | self.effort_changes)

    def ours(self, *strategies: str) -> list[Contender]:
        return [ours(strategy, layout=self.layout) for strategy in self.strategies or strategies]

    def cells(
        self, *lengths: int, links: Sequence[float] = SPEEDS, worlds: Sequence[int] = (8,), **fields: Any
    ) -> list[Cell]:
        if self.workloads is not None and fields.get("workload", Cell.workload) not in self.workloads:
            return []
        links, worlds = self.links or links, self.worlds or worlds
        if REAL_WORLD is not None:  # there is one link, whose speed ringattn is told, and one size
            links, worlds = links[:1], [REAL_WORLD]
        if self.kernel is not None:
            fields["kernel"] = self.kernel
        return [
            Cell(length // self.shrink, link, world, head_dim=self.head_dim, **fields)
            for length in self.lengths or lengths
            for world in worlds
            for link in (Link(speed, priority=self.priority) for speed in links)
        ]


def dense(options: Options) -> Iterator[Row]:
    """Dense causal attention on zigzag shards."""
    for cell in options.cells(16 * K, 32 * K, 64 * K, 128 * K):
        contenders = options.ours("ring", "allgather", "ulysses", "auto")
        yield from measure(cell, [*contenders, *peers(cell)], options.effort())


def graph(options: Options) -> Iterator[Row]:
    """Dense causal attention, forward plus backward, replayed from a CUDA graph (on the CPU, eager)."""
    effort = replace(options.effort(), forward=False)
    for cell in options.cells(16 * K):
        plain = [peer for peer in peers(cell) if peer.name.startswith("plain Ulysses")]
        for row in measure(cell, [*options.ours("auto"), *plain], effort, one_call_in_a_graph):
            # A replay bypasses both the link's meter and the allocator.
            yield {key: value for key, value in row.items() if key not in ("sent_bytes", "peak_bytes")}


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
            row.pop("forward_flops", None)  # those of one attention call
            yield row | {"tokens": cell.seq_len}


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
    effort = options.effort(repeats=2, forward=False, plan_every=LAYERS)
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
                contenders = [*options.ours("auto"), *peers(cell)]
                if number < 0:
                    contenders += [ours(name, layout=options.layout) for name in ("allgather", "ulysses")]
                    measure(cell, contenders, replace(effort, repeats=0, ideal=False, profile=False))
                else:
                    yield from (row | {"pack": number} for row in measure(cell, contenders, effort))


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


def link(options: Options) -> Iterator[Row]:
    """The link itself: transfers back to back. On an emulated one, the ideal is the time they should take."""
    calls = 50
    for cell in options.cells(128 * K):
        sent = random_tensor("key", cell.world, cell.seq_len // cell.world, cell.head_dim)
        for name, transfer in {
            "all-to-all": _all_to_all,
            "batched send and receive": _send_and_receive,
        }.items():
            received = torch.full_like(sent, torch.nan)
            with play(cell, cell.world // 2) as (mesh, meter):
                group = mesh.get_group()
                if transfer is _send_and_receive:  # It leaves this rank's own part alone.
                    received[group.rank()] = sent[group.rank()]
                call = transfer(group, received, sent)
                call()
                own = torch.equal(received[group.rank()], sent[group.rank()])
                if not (own and 0.9 < received.float().std() < 1.1):
                    raise RuntimeError("the link did not deliver this rank's own part and normal values")
                row = describe(cell, name)
                if meter is not None:
                    row |= {"ideal_ms": 1e3 * meter.seconds, "sent_bytes": meter.sent_bytes}
                start = clock()
                for _ in range(calls):
                    call()
                row["host_ms"] = 1e3 * (time.perf_counter() - start) / calls
                row["ms"] = 1e3 * worst(clock() - start) / calls
            yield row


def _all_to_all(group: dist.ProcessGroup, received: Tensor, sent: Tensor) -> Callable[[], object]:
    asynchronous = dist.AllToAllOptions()
    return lambda: group.alltoall_base(received, sent, [], [], asynchronous).wait()


def _send_and_receive(group: dist.ProcessGroup, received: Tensor, sent: Tensor) -> Callable[[], object]:
    operations = [
        dist.P2POp(operation, parts[peer], group=group, group_peer=peer)
        for peer in range(group.size())
        if peer != group.rank()
        for operation, parts in ((dist.isend, sent), (dist.irecv, received))
    ]
    return lambda: [work.wait() for work in dist.batch_isend_irecv(operations)] if operations else None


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


SUITES: dict[str, Callable[[Options], Iterator[Row]]] = {
    suite.__name__: suite
    for suite in (
        *(link, dense, graph, variants, hybrid, flash, traffic, memory, million),
        *(lengths, overhead, step, packs, window, sparse),
    )
}
