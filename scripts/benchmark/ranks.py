"""Where a measurement runs: on an emulated rank, or under torchrun on this process's real one."""

from __future__ import annotations

import gc
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from ringattn.kernels.adapters import cudnn

from .cell import DEVICE, ON_GPU, Cell
from .link import Meter, emulate

REAL = "TORCHELASTIC_RUN_ID" in os.environ
REAL_RANK = int(os.environ["RANK"]) if REAL else 0
REAL_WORLD = int(os.environ["WORLD_SIZE"]) if REAL else None


@contextmanager
def real_group(priority: str) -> Iterator[None]:
    """Under torchrun, the default process group. NCCL's streams get `priority`."""
    if REAL:
        # Unlike a group's own option, this also reaches the groups that meshes make.
        os.environ["TORCH_NCCL_HIGH_PRIORITY"] = str(int(priority == "high"))
        if ON_GPU:
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("nccl" if ON_GPU else "gloo")
    yield
    if REAL:
        # A group that a mesh keeps alive until the interpreter exits can abort the process.
        _real_meshes.clear()
        gc.unfreeze()
        gc.collect()
        dist.barrier()
        dist.destroy_process_group()


@contextmanager
def play(cell: Cell, rank: int) -> Iterator[tuple[DeviceMesh, Meter | None]]:
    """The mesh of a cell's ranks, and on an emulated link its meter."""
    if REAL:
        # With one rank to a cell, each process runs its own.
        shape = (dist.get_world_size() // cell.world, cell.world)
        if shape not in _real_meshes:
            _real_meshes[shape] = init_device_mesh(DEVICE, shape, mesh_dim_names=("copies", "cp"))["cp"]
        yield _real_meshes[shape], None
    else:
        cudnn._calls.clear()  # Each rank stands for a process of its own, which has met no other lengths.
        with emulate(rank, cell.world, cell.link) as meter:
            yield init_device_mesh(DEVICE, (cell.world,)), meter


_real_meshes: dict[tuple[int, int], DeviceMesh] = {}


def clock() -> float:
    """The time once this rank's device is idle."""
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


def worst(value: float) -> float:
    """The largest over real ranks, which also lines them up and keeps their decisions alike."""
    if not REAL:
        return value
    shared = torch.tensor(value, dtype=torch.float64, device=DEVICE)
    dist.all_reduce(shared, dist.ReduceOp.MAX)
    return shared.item()
