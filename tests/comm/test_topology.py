"""The link's speed follows from where the ranks run, and is the same on every rank."""

import os
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

import ringattn
from ringattn.comm import topology
from ringattn.comm.topology import Location, link_speeds, nvlink_domain
from tests.cases import ON_GPU, leaves, on_ranks, random_qkv

NOT_SUPPORTED = 3


class Nvml:
    """One GPU as NVML shows it. A link leads to a switch, or to the GPU at an address."""

    def __init__(self, address, links=(), fabric=None):
        self.address, self.links, self.fabric = address, links, fabric

    def nvmlDeviceGetHandleByUUID(self, uuid, gpu):
        return 0

    def nvmlDeviceGetGpuFabricInfo(self, gpu, info):
        if self.fabric is None:
            return NOT_SUPPORTED
        info.contents.cluster[0], info.contents.clique = self.fabric
        info.contents.state = 3
        return 0

    def nvmlDeviceGetPciInfo_v3(self, gpu, pci):
        pci.value = b"%d" % self.address

    def nvmlDeviceGetNvLinkState(self, gpu, link, state):
        state.contents.value = 1
        return 0 if link < len(self.links) else NOT_SUPPORTED

    def nvmlDeviceGetNvLinkRemoteDeviceType(self, gpu, link, kind):
        kind.contents.value = 2 if self.links[link] == "switch" else 0
        return 0

    def nvmlDeviceGetNvLinkRemotePciInfo_v2(self, gpu, link, pci):
        pci.value = b"%d" % self.links[link]


# For a rank, its host and its GPU.
CLUSTERS = {
    "nodes of eight": lambda r: (r // 8, Nvml(r % 8, ["switch"], fabric=(0, 0))),
    "nodes of four": lambda r: (r // 4, Nvml(r % 4, [i for i in range(4) if i != r % 4])),
    "dealt in turn": lambda r: (r % 2, Nvml(r // 2, ["switch"])),
    "PCIe": lambda r: (r // 8, Nvml(r % 8)),
    "bridged pairs": lambda r: (r // 8, Nvml(r % 8, [r % 8 ^ 1])),
    "NVL72": lambda r: (r // 4, Nvml(r % 4, ["switch"], fabric=(1, r // 72))),
}


@pytest.mark.parametrize(
    ("cluster", "shape", "speeds"),
    [
        ("nodes of eight", (8,), (300,)),
        ("nodes of eight", (2, 8), (40, 300)),
        ("nodes of eight", (4, 3), (40, 40)),
        ("nodes of four", (4,), (300,)),
        ("nodes of four", (8,), (40,)),
        ("dealt in turn", (4, 2), (300, 40)),
        ("PCIe", (2, 8), (40, 25)),
        ("bridged pairs", (4, 2), (25, 300)),
        ("NVL72", (72,), (300,)),
        ("NVL72", (2, 72), (40, 300)),
    ],
)
def test_a_dimension_takes_its_slowest_link(cluster, shape, speeds):
    ranks = map(CLUSTERS[cluster], range(torch.Size(shape).numel()))
    locations = [Location(host, nvlink_domain(nvml, "GPU-0", str(host))) for host, nvml in ranks]
    assert link_speeds(locations, shape) == speeds


@on_ranks(4)
def test_every_rank_learns_the_same_speed_whatever_the_launcher_says(mesh):
    for hosts, speed in (("aaab", 40), ("aaaa", 300)):
        group = dist.new_group()
        sharder = ringattn.ZigzagSharder(group, 16)
        shards = leaves(random_qkv(16), sharder)
        with (
            patch("socket.gethostname", return_value=hosts[mesh.get_rank()]),
            patch.dict(os.environ, LOCAL_WORLD_SIZE=str(1 + mesh.get_rank())),
        ):
            if mesh.get_rank() == 0:  # What it plans before the ranks have met must not be used.
                ringattn.explain(*shards, sharder)
            ringattn.attention(*shards, sharder).cpu()
        assert f"at {speed} GB/s" in ringattn.explain(*shards, sharder)
        dist.destroy_process_group(group)


@pytest.mark.skipif(not ON_GPU or torch.version.hip, reason="needs an NVIDIA GPU")
def test_nvml_knows_this_gpu():
    nvml, uuid = topology._nvml(), f"GPU-{torch.cuda.get_device_properties().uuid}"
    with patch.object(nvml, "nvmlDeviceGetNvLinkState", return_value=NOT_SUPPORTED):
        assert nvlink_domain(nvml, uuid, "host") != "host"  # It has found the GPU's address, or its fabric.
    print(nvlink_domain(nvml, uuid, "host"))
