"""Try a kernel out in the middle of someone else's forward or backward."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

T = TypeVar("T")


def isolated(device: torch.device, trial: Callable[[], T]) -> T:
    """Run on a new thread, which is free of the caller's modes and checkpoint hooks. Random state is kept."""
    on_gpu = device.type == "cuda"
    index = -1 if not on_gpu else torch.cuda.current_device() if device.index is None else device.index

    def run() -> T:
        with (
            torch.cuda.device(index),
            torch.random.fork_rng([index] if on_gpu else []),
            # During recomputation the caller is autograd's thread for the device, and waits for this one.
            torch.autograd.set_multithreading_enabled(False),
        ):
            return trial()

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(run).result()
