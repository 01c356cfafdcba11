"""Notice when the ranks of a context-parallel group were given different inputs."""

import zlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ringattn.comm import Group, agree

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # By their bytes.
_ADVICE = (
    "Load data with cp.sampler, and draw noise and masks from a generator seeded alike within the group."
)


def require_same_inputs(
    group: Group,
    inputs: Mapping[str, Any],
    error: Exception | None,
    facts: dict[str, str],
    device: torch.device | None,
) -> None:
    """Raise on every rank if one has an error, or if their tensors or `facts` differ."""
    if group.size == 1:
        return agree(group, {}, error)
    tensors = {name: value.detach() for name, value in sorted(inputs.items()) if isinstance(value, Tensor)}
    fields = {f"the batch's {name}": _describe(tensor) for name, tensor in tensors.items()}
    try:
        agree(
            group,
            {} if error else {"the batch's tensors": str(list(tensors))} | fields | facts,
            error,
            device,
        )
    except ValueError as caught:
        if "disagree on the batch's" not in str(caught):
            raise
        raise ValueError(f"{caught}\n{_ADVICE}") from error

    # Floats may come out of kernels that round differently on each rank, so they need only be close.
    floats = {
        name: tensor for name, tensor in tensors.items() if tensor.is_floating_point() and tensor.numel()
    }
    if not floats:
        return
    device = group.control_device(device)
    checksums = group.all_gather(torch.tensor([_checksum(t) for t in floats.values()], device=device))
    for (name, tensor), differs in zip(
        floats.items(), (checksums != checksums[0]).any(0).tolist(), strict=True
    ):
        if differs:
            own = tensor.to(device, torch.float32).nan_to_num().contiguous()
            first = group.broadcast(own)
            is_far = (own - first).abs().max() > 0.02 * first.abs().max()
            if ranks := group.all_gather(is_far.int()).nonzero().flatten().tolist():
                raise ValueError(
                    f"The ranks disagree on the batch's {name}: {ranks} differ from rank 0. {_ADVICE}"
                )


def _describe(tensor: Tensor) -> str:
    description = f"{tensor.dtype} {list(tensor.shape)}"
    if tensor.is_floating_point() or tensor.is_complex():
        return description
    return f"{description} #{zlib.crc32(tensor.numpy(force=True).tobytes()):08x}"


def _checksum(tensor: Tensor) -> int:
    """Of every element's bits. Only the sums of its rows and columns leave the device."""
    bits = tensor.reshape(-1, tensor.shape[-1] if tensor.dim() else 1).view(_INTEGERS[tensor.element_size()])
    return zlib.crc32(torch.cat([bits.sum(0), bits.sum(1)]).numpy(force=True).tobytes())
