"""The memory that a step may use, on the device and on the host."""

import math
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook
from torch.utils.weak import WeakIdKeyDictionary

from ringattn._torch.data_parallel import is_flattened
from ringattn.sharders.dtensor import is_dtensor

SPARE = 0.08  # The share that is left for the allocator's fragments, and for the prediction's error.
LEAST_SPARE = 1 << 30  # Bytes that are left besides, since a small budget fragments most.
_stepped = WeakIdKeyDictionary()  # The parameters whose optimizer has made its state.


def device_bytes(device: torch.device) -> float:
    """What is free, counting what torch holds and does not use."""
    if device.type != "cuda":
        return host_bytes(1)
    allocated = torch.cuda.memory_allocated(device)
    free, total = torch.cuda.mem_get_info(device)
    allowed = total * torch.cuda.get_per_process_memory_fraction(device)
    return (min(free + torch.cuda.memory_reserved(device), allowed) - allocated) * (1 - SPARE) - LEAST_SPARE


def host_bytes(neighbours: int) -> float:
    """This rank's share of what is free among so many on its host, and what it has pinned already."""
    if not (meminfo := Path("/proc/meminfo")).exists():  # Without Linux there is no NCCL, and no such need.
        return math.inf
    free = 1024 * _entries(meminfo)["MemAvailable:"]
    limit, stat = Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory.stat")
    if limit.exists() and limit.read_text().strip().isdecimal():  # A container is killed at its own limit.
        free = min(free, int(limit.read_text()) - _entries(stat)["anon"] - _entries(stat)["shmem"])
    pinned = (
        torch.cuda.host_memory_stats().get("allocated_bytes.current", 0) if torch.cuda.is_initialized() else 0
    )
    return (free / neighbours + pinned) * (1 - SPARE)


def still_to_come(parameters: list[nn.Parameter]) -> tuple[int, int]:
    """The bytes of the gradients that do not exist yet, and of Adam's two moments until it has stepped.

    The second is a guess: the optimizer may be another, or may have loaded its state.
    """
    _watch_optimizers()
    # DeepSpeed allocates both as it starts.
    trained = [p for p in parameters if p.requires_grad and not is_flattened(p)]
    gradients = sum(_local(p).nbytes for p in trained if p.grad is None)
    return gradients, 2 * sum(_local(p).nbytes for p in trained if p not in _stepped)


@cache
def _watch_optimizers() -> None:
    def note(optimizer: Optimizer, *_: object) -> None:
        for group in optimizer.param_groups:
            _stepped.update((parameter, None) for parameter in group["params"] if parameter.grad is not None)

    register_optimizer_step_post_hook(note)


def _local(tensor: Any) -> Tensor:
    return tensor.detach().to_local() if is_dtensor(tensor) else tensor


def _entries(path: Path) -> dict[str, int]:
    return {name: int(number) for name, number, *_ in map(str.split, path.read_text().splitlines())}
