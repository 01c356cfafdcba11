"""Run one trial of a kernel, in the middle of someone else's forward or backward."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
from torch import Tensor

from ringattn.kernels.contract import HALF, Kernel, Problem

_EXACT = {torch.float64: 1e-10, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
REPEATED = 0.02  # How far two calls of a user's function on the same tokens may differ.


def tolerance(kernel: Kernel, dtype: torch.dtype) -> float:
    """How far a result may be from the true one."""
    return kernel._tolerance if kernel.supports.approximate else _EXACT[dtype]


def reordered_tolerance(kernel: Kernel, dtype: torch.dtype) -> float:
    """How far results on reordered tokens may differ. In 16 bits a user's kernel may round to 8 inside."""
    return 0.15 if dtype in HALF or kernel.supports.approximate else 0.05


class Fault(Exception):
    """A trial raises it, to say what the kernel got wrong."""


class Failure(NamedTuple):
    reason: str
    raised: bool  # Whether the kernel raised, rather than gave a wrong result.


class RandomInputs:
    """Random tensors for a problem. Every trial gets the same sequence of them."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self.generator = problem, torch.Generator().manual_seed(0)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator).to(self.problem.device, self.problem.dtype)

    def uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self.generator).to(self.problem.device)

    def qkv(self, queries: int, keys: int, heads: int = 2, batch: int = 1) -> list[Tensor]:
        head_size, value_size = self.problem.sizes
        sizes = (queries, head_size), (keys, head_size), (keys, value_size)
        return [self.normal(batch, heads, *size) for size in sizes]


def run_trial(trial: Callable[[RandomInputs], None], problem: Problem) -> Failure | None:
    """On a new thread, which is free of the caller's modes and checkpoint hooks. Random state is kept."""
    device, on_gpu = problem.device, problem.device.type == "cuda"
    index = -1 if not on_gpu else torch.cuda.current_device() if device.index is None else device.index

    def run() -> Failure | None:
        with (
            torch.cuda.device(index),
            torch.random.fork_rng([index] if on_gpu else []),
            # During recomputation the caller is autograd's thread for the device, and waits for this one.
            torch.autograd.set_multithreading_enabled(False),
        ):
            try:
                trial(RandomInputs(problem))
            except Fault as fault:
                return Failure(str(fault), raised=False)
            except Exception as error:
                return Failure(f"raised {error!r}", raised=True)
        return None

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(run).result()
