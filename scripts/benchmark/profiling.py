"""Where one step's time goes, on the GPU and on the CPU."""

from __future__ import annotations

import cProfile
import pstats
from collections.abc import Callable
from pathlib import Path

from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity
from torch.profiler import profile as torch_profile

from .cell import ON_GPU
from .ranks import REAL_RANK, clock

TOP = 10


def profile(title: str, step: Callable[[bool], object]) -> None:
    """Print a step's longest kernels and Python functions. Profiling adds CPU overhead, later too."""
    with cProfile.Profile() as python:
        step(True)
    clock()
    timings = pstats.Stats(python).stats  # type: ignore[attr-defined]
    parts = {
        "CPU": [
            (own * 1e3, calls, f"{name} {Path(file).name}:{line}".removesuffix(" ~:0"))
            for (file, line, name), (_, calls, own, _, _) in timings.items()
        ]
    }
    if ON_GPU:
        with torch_profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as device:
            step(True)
            clock()
        parts["GPU"] = [
            (event.self_device_time_total / 1e3, event.count, event.key)
            for event in device.key_averages()
            if event.device_type == DeviceType.CUDA
        ]
    if REAL_RANK == 0:
        print(f"\nProfile of {title}")
        for place, lines in parts.items():
            print(f"{sum(line[0] for line in lines):9.3f} ms in all, {place}")
            for ms, calls, name in sorted(lines, reverse=True)[:TOP]:
                print(f"{ms:9.3f} ms {calls:5} x {name[:70]}", flush=True)
