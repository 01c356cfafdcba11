"""Build a mesh on which context parallelism has communicators of its own."""

import math
from collections.abc import Mapping
from typing import Any

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh


def init_mesh(
    device_type: str, cp_size: int | tuple[int, int] | None = None, *, tp_size: int = 1
) -> DeviceMesh:
    """A mesh of all ranks, on which context parallelism has a high-priority communicator of its own.

    Attention's transfers then neither queue behind FSDP's collectives nor wait for compute kernels.
    Every rank must call it. Like `init_device_mesh`, it starts the process group if there is none.

    Args:
        device_type: `"cuda"` or `"cpu"`.
        cp_size: The ranks that share a sequence. By default, all that tensor parallelism leaves.
            A pair gives the hybrid strategy's dimensions `"ring"` and `"ulysses"` in place of `"cp"`.
        tp_size: The ranks that share a layer's weights under tensor parallelism.

    Returns:
        A `DeviceMesh` with the dimensions `"dp"` and `"cp"`, and then `"tp"` if `tp_size` is above 1.

    Raises:
        ValueError: The sizes do not divide the number of ranks.

    Example:
        grid = ringattn.init_mesh(device, cp_size=2)
        sharder = ringattn.ZigzagSharder(grid["cp"], 1000)
    """
    if not dist.is_initialized():
        dist.init_process_group()
    world = dist.get_world_size()
    if isinstance(cp_size, tuple):
        context = dict(zip(("ring", "ulysses"), cp_size, strict=True))
    else:
        context = {"cp": world // max(tp_size, 1) if cp_size is None else cp_size}
    sizes = context | ({} if tp_size == 1 else {"tp": tp_size})
    if min(sizes.values()) < 1 or world % math.prod(sizes.values()):
        raise ValueError(f"The sizes are {sizes}; expected a product that divides the {world} ranks.")
    return mesh_with_priority(device_type, {"dp": world // math.prod(sizes.values())} | sizes, *context)


def mesh_with_priority(device_type: str, sizes: Mapping[str, int], *urgent: str) -> DeviceMesh:
    """The `urgent` dimensions get new process groups, even one that spans all ranks."""

    def backend() -> tuple[str, Any]:
        if device_type == "cuda":
            return "nccl", dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
        return dist.Backend.default_device_backend_map[device_type], None

    return init_device_mesh(
        device_type,
        tuple(sizes.values()),
        mesh_dim_names=tuple(sizes),
        backend_override={name: backend() for name in urgent},
    )
