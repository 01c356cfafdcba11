"""Where a rank runs, and so how fast the link between any ranks is."""

import ctypes
import hashlib
import socket
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

# GB/s in each direction, for when the user states none: NVLink, one InfiniBand card, and PCIe 4.
WITHIN_NODE, BETWEEN_NODES, OVER_PCIE = 300.0, 40.0, 25.0

_MOST_NVLINKS = 18
_FABRIC_IS_READY, _REMOTE_IS_GPU = 3, 0


class Location(NamedTuple):
    """Hashes of two names, so that a location travels as two integers."""

    host: int
    domain: int  # GPUs of one domain reach each other by NVLink. An NVL72 rack is one, across its hosts.


def locate(device_type: str) -> Location:
    """This rank's. Without NVML, as on the CPU or on ROCm, a host counts as one domain."""
    host = domain = socket.gethostname()
    if device_type == "cuda" and (nvml := _nvml()):
        domain = nvlink_domain(nvml, f"GPU-{torch.cuda.get_device_properties().uuid}", host)
    return Location(*(int.from_bytes(hashlib.sha1(name.encode()).digest()[:7]) for name in (host, domain)))


def link_speeds(locations: Sequence[Location], shape: tuple[int, ...]) -> tuple[float, ...]:
    """For each dimension of a mesh, the slowest link between two ranks along it, anywhere in the mesh."""
    ranks = np.arange(len(locations)).reshape(shape)
    return tuple(
        min(_slowest({locations[r] for r in line}) for line in np.moveaxis(ranks, dim, -1).reshape(-1, size))
        for dim, size in enumerate(shape)
    )


def _slowest(locations: set[Location]) -> float:
    if len({location.domain for location in locations}) == 1:
        return WITHIN_NODE
    has_split_host = len({location.host for location in locations}) < len(locations)
    return OVER_PCIE if has_split_host else BETWEEN_NODES


class _Fabric(ctypes.Structure):
    """NVML's `nvmlGpuFabricInfo_t`."""

    _fields_ = (
        ("cluster", ctypes.c_ubyte * 16),
        ("status", ctypes.c_int),
        ("clique", ctypes.c_uint),
        ("state", ctypes.c_ubyte),
    )


def nvlink_domain(nvml: Any, uuid: str, host: str) -> str:
    """A name that a GPU shares with all that it reaches by NVLink. NVML's calls return 0 on success."""
    gpu, fabric, number = ctypes.c_void_p(), _Fabric(), ctypes.c_uint()
    pci = ctypes.create_string_buffer(128)  # An `nvmlPciInfo_t`, which begins with the bus address as text.
    if nvml.nvmlDeviceGetHandleByUUID(uuid.encode(), ctypes.pointer(gpu)):
        return host
    if hasattr(nvml, "nvmlDeviceGetGpuFabricInfo"):  # Drivers before 525 lack it.
        nvml.nvmlDeviceGetGpuFabricInfo(gpu, ctypes.pointer(fabric))
    if fabric.state == _FABRIC_IS_READY and not fabric.status and any(fabric.cluster):
        return f"{bytes(fabric.cluster).hex()} {fabric.clique}"
    nvml.nvmlDeviceGetPciInfo_v3(gpu, pci)
    addresses = [pci.value]
    for link in range(_MOST_NVLINKS):
        if nvml.nvmlDeviceGetNvLinkState(gpu, link, ctypes.pointer(number)) or not number.value:
            continue
        failed = nvml.nvmlDeviceGetNvLinkRemoteDeviceType(gpu, link, ctypes.pointer(number))
        if failed or number.value != _REMOTE_IS_GPU:
            return host  # A switch joins all of the host's GPUs.
        nvml.nvmlDeviceGetNvLinkRemotePciInfo_v2(gpu, link, pci)
        addresses.append(pci.value)
    return f"{host} {min(addresses).decode()}"


def _nvml() -> Any:
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return None
    return None if nvml.nvmlInit_v2() else nvml
