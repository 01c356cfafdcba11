"""Measure the link between ranks for `ringattn check`, and say what `link_speed` to pass."""

import os
import time
from collections.abc import Sequence
from functools import cache
from statistics import median
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from ringattn.testing import run_on_ranks

_LARGE = 64 << 20  # Bytes a rank: the queries of 8K tokens, with 32 heads of size 128 in bfloat16.
_SMALL = 1 << 20  # It keeps the check short on the CPU and on a shared GPU.
_REPEATS = 5
_CALLS = 8  # A repeat makes several calls, so that ranks starting a little apart count for little.


class Machine(NamedTuple):
    """Where one rank runs."""

    ranks: int
    gpus: int


class Timing(NamedTuple):
    """One rank's all-to-all: the bytes that it sent to others, and a call's seconds in each repeat."""

    sent: int
    seconds: list[float]


class Speeds(NamedTuple):
    """GB/s among all ranks and, where they form a grid of machines, along each of its dimensions."""

    overall: float
    between: float | None = None
    within: float | None = None


def report(ranks: int, timeout: float) -> str:
    """Measure the link, and describe it. Under torchrun every rank must call this."""
    if ranks == 1:
        return "Link: one rank has no peer, so a speed would mean nothing."
    machines: list[Machine] = run_on_ranks(_machine, ranks, timeout=timeout)
    shared_gpu = any(0 < machine.gpus < machine.ranks for machine in machines)
    size = _LARGE if all(machine.gpus for machine in machines) and not shared_gpu else _SMALL
    local = machines[0].ranks
    is_grid = 1 < local < ranks and all(machine.ranks == local for machine in machines)

    def measure(dim: int | None) -> float:
        return speed(run_on_ranks(_time_all_to_all, ranks, size, local, dim, timeout=timeout))

    overall = measure(None)
    speeds = Speeds(overall, between=measure(0), within=measure(1)) if is_grid else Speeds(overall)
    heading = f"Link: what a rank sends, and also receives, in an all-to-all of {size >> 20} MiB a rank."
    return f"{heading}\n{describe(speeds, shared_gpu)}"


def speed(timings: Sequence[Timing]) -> float:
    """GB/s in the median repeat. A repeat lasts as long as its slowest rank."""
    repeats = zip(*(timing.seconds for timing in timings), strict=True)
    return timings[0].sent / median(map(max, repeats)) / 1e9


def describe(speeds: Speeds, shared_gpu: bool) -> str:
    """The figures, and the `link_speed` that follows from them."""
    overall = _rounded(speeds.overall)
    figures = [f"  among all ranks: {overall} GB/s"]
    advice = [f"Pass link_speed={overall} to a sharder on a 1-D mesh of these ranks."]
    if speeds.between is not None and speeds.within is not None:
        between, within = _rounded(speeds.between), _rounded(speeds.within)
        figures += [f"  between machines: {between} GB/s", f"  within a machine: {within} GB/s"]
        advice.append(f"On a 2-D mesh of (machines, ranks a machine), pass link_speed=({between}, {within}).")
    if shared_gpu:
        advice = ["Ranks share a GPU and take turns on it, so this means nothing for a real job."]
    return "\n".join(figures + advice)


def _rounded(figure: float) -> str:
    return f"{float(f'{figure:.3g}'):g}"  # The second format turns 1.23e+03 into 1230.


def _machine(mesh: DeviceMesh) -> Machine:
    return Machine(int(os.environ["LOCAL_WORLD_SIZE"]), torch.cuda.device_count())


def _time_all_to_all(mesh: DeviceMesh, size: int, local: int, dim: int | None) -> Timing:
    """Time all ranks together, or else every group along `dim` of the grid of machines at once."""
    group = mesh.get_group() if dim is None else _grid(mesh.device_type, mesh.size(), local).get_group(dim)
    sent = torch.zeros(
        group.size(), size // group.size() // 16 * 16, dtype=torch.uint8, device=mesh.device_type
    )
    received, token = torch.empty_like(sent), torch.zeros(1, device=mesh.device_type)

    def clock() -> float:
        if sent.is_cuda:
            torch.cuda.synchronize()
        return time.perf_counter()

    seconds = []
    for _ in range(1 + _REPEATS):  # The first repeat warms up, and opens the connections.
        dist.all_reduce(token, group=mesh.get_group())  # It lines the ranks up.
        start = clock()
        for _ in range(_CALLS):
            dist.all_to_all_single(received, sent, group=group)
        seconds.append((clock() - start) / _CALLS)
    return Timing(sent[1:].nbytes, seconds[1:])


@cache
def _grid(device_type: str, ranks: int, local: int) -> DeviceMesh:
    return init_device_mesh(device_type, (ranks // local, local))
