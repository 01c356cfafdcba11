"""GPUs that this machine does not have, as torch would describe them."""

from contextlib import ExitStack, contextmanager
from importlib import metadata
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import patch

import torch

from ringattn.kernels import contract
from ringattn.tensors import hardware, triton_support


class Gpu(NamedTuple):
    name: str
    capability: tuple
    shared_memory: int  # The most that one block may take, in KiB.
    rocm_target: str | None = None


GPUS = {
    "V100": Gpu("Tesla V100-SXM2-32GB", (7, 0), 96),
    "T4": Gpu("Tesla T4", (7, 5), 64),
    "A100": Gpu("NVIDIA A100-SXM4-80GB", (8, 0), 163),
    "RTX 3090": Gpu("NVIDIA GeForce RTX 3090", (8, 6), 99),
    "RTX 4090": Gpu("NVIDIA GeForce RTX 4090", (8, 9), 99),
    "H100": Gpu("NVIDIA H100 80GB HBM3", (9, 0), 227),
    "H200": Gpu("NVIDIA H200", (9, 0), 227),
    "GH200": Gpu("NVIDIA GH200 480GB", (9, 0), 227),
    "B200": Gpu("NVIDIA B200", (10, 0), 227),
    "RTX 5090": Gpu("NVIDIA GeForce RTX 5090", (12, 0), 99),
    "MI300X": Gpu("AMD Instinct MI300X", (9, 4), 64, "gfx942"),
}
TESTED = {"torch": "2.11.0+cu130", "cudnn": 91900, "triton": "3.6.0", "flash-attn-4": "4.0.0b43"}


@contextmanager
def pretend(name, releases=None):
    """Make every device look like this GPU, with the tested releases but for these. None is missing."""
    gpu, releases = GPUS[name], TESTED | (releases or {})
    properties = SimpleNamespace(name=gpu.name, major=gpu.capability[0], minor=gpu.capability[1])

    def version(package):
        if not releases.get(package):
            raise metadata.PackageNotFoundError(package)
        return releases[package]

    with ExitStack() as stack:
        for owner, attribute, value in (
            (torch.cuda, "get_device_properties", lambda device: properties),
            (torch.cuda, "get_device_capability", lambda device: gpu.capability),
            (torch.version, "hip", gpu.rocm_target and "7.1"),
            (torch, "__version__", type(torch.__version__)(releases["torch"])),
            (torch.backends.cudnn, "version", lambda: releases["cudnn"]),
            (hardware, "metadata", SimpleNamespace(**vars(metadata) | {"version": version})),
            (triton_support, "_usable", {}),
        ):
            stack.enter_context(patch.object(owner, attribute, value))
        caches = hardware.gpu, hardware.release, hardware.is_tested, triton_support.unavailable_reason
        for cached in (*caches, contract.capability):
            cached.cache_clear()
            stack.callback(cached.cache_clear)
        yield gpu
