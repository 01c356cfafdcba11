"""Times contenders on a cell: interleaved, medians after warm-up, CPU overhead included.

A sample is a burst of calls between two synchronisations, so the CPU may run ahead as it does from
layer to layer. Backward runs on the calling thread, because a model pays for the hand-over to
autograd's thread once a step and not once a layer. Forward alone is training's forward.
"""

from __future__ import annotations

import gc
import math
import random
import re
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from statistics import fmean, median
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

import ringattn
from ringattn.sharders.batch_plan import forget_recent_batches

from . import kernels
from .cell import ON_GPU, Cell, random_tensor
from .contenders import OURS, Attention, Contender, bare_kernel
from .link import Link, Meter
from .profiling import profile
from .ranks import REAL, REAL_RANK, clock, play, worst

Row = dict[str, Any]
Step = Callable[[bool], object]  # runs forward, and backward too if told so
Workload = Callable[[Cell, Attention], Step]

MIB = 2**20
BACKWARD_FACTOR = 3.5  # forward plus backward, in forwards' FLOPs
GRAPH_WARM_UP = 3  # calls before a capture
UNSEEN_IN_A_GRAPH = ("sent_bytes", "peak_bytes")  # a replay bypasses the link's meter and the allocator


@dataclass(frozen=True)
class Effort:
    """How much to measure."""

    ranks: Sequence[int] | None = None  # by default all for an uneven mask, else first, middle and last
    repeats: int = 3  # samples, at most. With 0 the first call is reported, warm-up included.
    burst: float = 0.04  # seconds that a sample lasts, at least
    budget: float = 0.2  # seconds after which a contender gets no further sample on a rank
    forward: bool = True  # also time forward alone
    ideal: bool = True  # also time the kernel on the whole sequence
    plan_every: int | None = None  # count preparation and the first call's extra once in so many calls
    profile: bool = False
    only: str = ""  # regular expressions on contenders' names
    skip: str | None = None

    def admits(self, contender: Contender) -> bool:
        skipped = self.skip is not None and re.search(self.skip, contender.name)
        return bool(re.search(self.only, contender.name)) and not skipped

    def ranks_of(self, cell: Cell) -> list[int]:
        if REAL:
            return [REAL_RANK]
        if self.ranks is not None:
            return list(dict.fromkeys(rank % cell.world for rank in self.ranks))
        if cell.cu_seqlens is not None or cell.sparse:
            return list(range(cell.world))
        return sorted({0, (cell.world - 1) // 2, cell.world - 1})


def one_call(cell: Cell, attention: Attention) -> Step:
    """The usual workload: one attention call on random shards."""
    tokens = cell.seq_len // cell.world if attention.tokens is None else attention.tokens

    def shard(role: str, heads: int, size: int) -> torch.Tensor:
        middle = (tokens, heads) if attention.layout == "bshd" else (heads, tokens)
        return random_tensor(role, cell.batch, *middle, size)

    inputs = [
        shard("query", cell.heads, cell.head_dim).requires_grad_(),
        shard("key", cell.kv_heads, cell.head_dim).requires_grad_(),
        shard("value", cell.kv_heads, cell.value_size).requires_grad_(),
    ]
    grad_out = shard("gradient", cell.heads, cell.value_size)

    def step(backward: bool) -> object:
        out = attention.attend(*inputs)
        return torch.autograd.grad(out, inputs, grad_out) if backward else out

    return step


def in_a_graph(workload: Workload) -> Workload:
    """The whole step, replayed from a CUDA graph. On the CPU it stays eager."""
    return (lambda cell, attention: _Replay(workload(cell, attention))) if ON_GPU else workload


def without_backward(workload: Workload) -> Workload:
    """For inference: the whole step is a forward that keeps no graph."""

    def make(cell: Cell, attention: Attention) -> Step:
        step = torch.no_grad()(workload(cell, attention))
        return lambda backward: step(False)

    return make


class _Replay:
    """A captured step. It keeps the eager one, whose input tensors the graph reads."""

    def __init__(self, eager: Step) -> None:
        self._eager, self._graph = eager, torch.cuda.CUDAGraph()
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(GRAPH_WARM_UP):
                eager(True)
            with torch.cuda.graph(self._graph, stream=stream):
                self._results = eager(True)

    def __call__(self, backward: bool) -> object:
        self._graph.replay()
        return self._results


def prepare(contender: Contender, cell: Cell, mesh: DeviceMesh) -> Attention:
    prepared = contender.prepare(cell, mesh)
    return prepared if isinstance(prepared, Attention) else Attention(prepared)


def describe(cell: Cell, contender: str) -> Row:
    """The columns that say what a row is about."""
    link = str(cell.link) if cell.world > 1 else None
    return {
        "workload": cell.workload,
        "seq_len": cell.seq_len,
        "world": cell.world,
        "link": link,
        "contender": contender,
    }


def without(row: Row, *keys: str) -> Row:
    return {key: value for key, value in row.items() if key not in keys}


@contextmanager
def reporting(row: Row) -> Iterator[None]:
    """Put a failure in the row, and its traceback on stderr, so that the others can go on."""
    try:
        yield
    except Exception as error:
        print(f"{row['contender']} failed:\n{traceback.format_exc()}", file=sys.stderr)
        row["error"] = f"{type(error).__name__}: {error}".splitlines()[0][:120]
        if REAL:
            raise  # the other ranks are waiting in a collective
        clock()  # its transfers must end before their buffers are used again


@dataclass
class _Run:
    """One contender on one rank."""

    row: Row  # the contender's, over all ranks
    attention: Attention
    step: Step
    first: float  # seconds to prepare and make the first call
    sent_bytes: int | None
    peak_bytes: float | None
    samples: dict[bool, list[float]] = field(default_factory=dict)  # by whether backward ran too
    cpu: list[float] = field(default_factory=list)
    first_of_equal: float | None = None  # `first` again, for an equal sharder built afterwards
    first_of_planned: float | None = None  # The first call alone, after `plan_ahead`

    def sample(self, backward: bool, effort: Effort) -> None:
        share = 1 if backward else 1 / BACKWARD_FACTOR
        samples = self.samples.setdefault(backward, [])
        if samples and sum(samples) >= effort.budget * share:
            return
        with self.attention.context():
            if samples:
                estimate = samples[-1]
            else:
                estimate, cpu = self._time(backward, 1)
            calls = math.ceil(effort.burst * share / estimate)
            seconds = estimate
            if samples or calls > 1:  # else the call that sized the burst was a sample already
                seconds, cpu = self._time(backward, max(calls, 1))
        samples.append(seconds)
        if backward:
            self.cpu.append(cpu)

    def _time(self, backward: bool, calls: int) -> tuple[float, float]:
        worst(0.0)
        start = clock()
        for _ in range(calls):
            self.step(backward)
        queued = time.perf_counter()
        return worst(clock() - start) / calls, (queued - start) / calls

    def result(self, effort: Effort) -> Row:
        seconds = median(self.samples.get(True) or [self.first])
        result = {"ms": 1e3 * seconds, "sent_bytes": self.sent_bytes, "peak_bytes": self.peak_bytes}
        if self.cpu:
            result["host_ms"] = 1e3 * median(self.cpu)
        if self.samples.get(False):
            result["forward_ms"] = 1e3 * median(self.samples[False])
        if effort.plan_every is not None:
            planning = max(self.first - seconds, 0.0)
            result["planning_ms"] = 1e3 * planning
            result["ms"] = 1e3 * (seconds + planning / effort.plan_every)
        if self.first_of_equal is not None:
            result["equal_sharder_ms"] = 1e3 * max(self.first_of_equal - seconds, 0.0)
        if self.first_of_planned is not None:
            result["planned_ahead_ms"] = 1e3 * max(self.first_of_planned - seconds, 0.0)
        return result

    def plan_ahead(self, contender: Contender, cell: Cell, mesh: DeviceMesh, workload: Workload) -> None:
        forget_recent_batches()
        attention = prepare(contender, cell, mesh)
        assert attention.sharder and self.attention.sharder
        ringattn.plan_ahead(attention.sharder, like=self.attention.sharder)
        step, start = workload(cell, attention), clock()
        step(True)
        self.first_of_planned = worst(clock() - start)


def _start(
    row: Row, contender: Contender, cell: Cell, mesh: DeviceMesh, meter: Meter | None, workload: Workload
) -> _Run:
    """Prepare and make the first call, which warms up and gives the bytes and the memory."""
    start = clock()
    attention = prepare(contender, cell, mesh)
    preparing = clock() - start
    step = workload(cell, attention)
    with attention.context():
        sent = meter.sent_bytes if meter else 0
        if ON_GPU:
            torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.memory_allocated() if ON_GPU else 0
        worst(0.0)
        start = clock()
        step(True)
        first = worst(preparing + clock() - start)
    peak = worst(torch.cuda.max_memory_allocated() - held) if ON_GPU else None
    run = _Run(row, attention, step, first, meter.sent_bytes - sent if meter else None, peak)
    with attention.context():
        for _ in range(contender.warm_up):
            step(True)
    return run


def _measure_rank(
    cell: Cell, rank: int, entries: Sequence[tuple[Contender, Row]], effort: Effort, workload: Workload
) -> None:
    with play(cell, rank) as (mesh, meter), torch.autograd.set_multithreading_enabled(False):
        runs, order = [], random.Random(0 if REAL else rank)
        for contender, row in entries:
            with reporting(row):
                run = _start(row, contender, cell, mesh, meter, workload)
                if effort.plan_every is not None and effort.repeats and contender.name.startswith(OURS):
                    run.first_of_equal = _start(row, contender, cell, mesh, meter, workload).first
                runs.append(run)
        for backward in (True, False) if effort.forward else (True,):
            # The GPU's clock follows its recent load, so no contender should always follow the same one.
            for run in (run for _ in range(effort.repeats) for run in order.sample(runs, len(runs))):
                if "error" not in run.row:
                    with reporting(run.row):
                        run.sample(backward, effort)
        for run in runs:
            if "error" in run.row:
                continue
            if run.first_of_equal is not None and not cell.sparse:
                run.plan_ahead(next(c for c, row in entries if row is run.row), cell, mesh, workload)
            run.row["ranks"][rank] = run.result(effort)
            if effort.profile and len(run.row["ranks"]) == 1:
                with reporting(run.row), run.attention.context():
                    profile(f"{run.row['contender']}, {cell.workload}, {cell.seq_len}, rank {rank}", run.step)


def measure(
    cell: Cell, contenders: Sequence[Contender], effort: Effort | None = None, workload: Workload = one_call
) -> list[Row]:
    """A row for each contender, with its slowest rank's times and each rank's under "ranks"."""
    effort = effort or Effort()
    # A full collection takes longer than most calls. This way later ones look only at new objects.
    gc.collect()
    gc.freeze()
    entries: list[tuple[Contender, Row]] = [
        (c, describe(cell, c.name) | {"ranks": {}}) for c in contenders if effort.admits(c)
    ]
    for rank in effort.ranks_of(cell):
        due = [(c, row) for c, row in entries if "error" not in row and not (c.one_rank and row["ranks"])]
        if due:
            _measure_rank(cell, rank, due, effort, workload)
    ideal = _ideal(cell, effort) if effort.ideal and entries else {}
    return [row if "error" in row else row | _over_ranks(cell, row["ranks"]) | ideal for _, row in entries]


def _over_ranks(cell: Cell, ranks: dict[int, Row]) -> Row:
    slowest = max(ranks, key=lambda rank: ranks[rank]["ms"])
    row = {"slowest_rank": None if REAL else slowest, "forward_flops": cell.forward_flops / cell.world}
    for key, value in ranks[slowest].items():
        if value is not None:
            row[key] = (fmean if key == "sent_bytes" else max)(result[key] for result in ranks.values())
    return row


_ideals: dict[Cell, Row] = {}


def _ideal(cell: Cell, effort: Effort) -> Row:
    """The kernel on the whole sequence, divided by the number of ranks."""
    whole = replace(cell, world=1, link=Link(math.inf), workload="")
    kernel = kernels.candidates(cell)[0]
    if whole not in _ideals or (effort.forward and "forward_ms" not in _ideals[whole]):
        plain = Effort(None, max(effort.repeats, 1), effort.burst, effort.budget, effort.forward, ideal=False)
        (_ideals[whole],) = measure(whole, [bare_kernel(kernel)], plain)
    row = _ideals[whole]
    times = {f"ideal_{key}": row[key] / cell.world for key in ("ms", "forward_ms") if key in row}
    return times | {"ideal_kernel": kernel}
