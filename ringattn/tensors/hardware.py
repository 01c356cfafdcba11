"""Which GPU and which releases this process has, and whether ringattn has ever been run on them."""

import re
from functools import cache
from importlib import metadata
from typing import NamedTuple

import torch

# What ringattn's GPU tests have passed on. Add to these only after running them.
TESTED_GPUS = ("H100", "H200")
TESTED_RELEASES = {
    "torch": "2.11.0",
    "cudnn": "9.19",
    "triton": "3.6",
    "flash-attn-4": "4.0.0b43",
    "nvidia-cudnn-frontend": "1.35.1",
    "nvidia-cutlass-dsl-libs-cu13": "4.8.1",
}


class Gpu(NamedTuple):
    name: str
    capability: tuple[int, int]  # ROCm reports one too: an MI300 is (9, 4), and yet no Hopper.
    is_rocm: bool

    @property
    def is_hopper(self) -> bool:
        return self.capability[0] == 9 and not self.is_rocm

    @property
    def has_large_shared_memory(self) -> bool:
        """At least 163 KiB a block, as from the A100 to the B200. Consumer cards have 99, and an MI300 64."""
        return not self.is_rocm and (self.capability == (8, 0) or 9 <= self.capability[0] <= 11)


@cache
def gpu(device: torch.device) -> Gpu:
    properties = torch.cuda.get_device_properties(device)
    return Gpu(properties.name, (properties.major, properties.minor), bool(torch.version.hip))


@cache
def release(package: str) -> str | None:
    """The installed release, such as "3.6.0", found without importing the package."""
    if package == "torch":
        return torch.__version__.partition("+")[0]
    if package == "cudnn":
        return _cudnn_release()
    try:
        return metadata.version(package).partition("+")[0]
    except metadata.PackageNotFoundError:
        return None


def numbers(release: str) -> tuple[int, ...]:
    """For comparing releases of one kind: "4.0.0b8" gives (4, 0, 0, 8)."""
    return tuple(map(int, re.findall(r"\d+", release)))


@cache
def is_tested(device: torch.device, *packages: str) -> bool:
    """Whether this GPU, this torch and these packages' releases are all among the tested ones."""
    return any(word in TESTED_GPUS for word in re.split(r"\W", gpu(device).name)) and all(
        f"{release(package)}.".startswith(f"{TESTED_RELEASES[package]}.") for package in ("torch", *packages)
    )


def _cudnn_release() -> str | None:
    try:
        number = None if torch.version.hip else torch.backends.cudnn.version()
    except RuntimeError:  # The library that was found is not the one that torch was built for.
        return None
    if number is None:
        return None
    major, rest = divmod(number, 10000 if number >= 90000 else 1000)
    return f"{major}.{rest // 100}.{rest % 100}"
