"""Notice when the ranks of a context-parallel group were given different inputs."""

import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ringattn.comm import Group, agreement

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # By their bytes.
_ADVICE = (
    "Load data with cp.sampler, and draw noise and masks from a generator seeded alike within the group."
)


@contextmanager
def same_inputs(
    group: Group, inputs: Mapping[str, Any], device: torch.device | None
) -> Iterator[dict[str, str]]:
    """An `agreement` that also compares the tensors among the inputs."""
    tensors: dict[str, Tensor] = {}
    try:
        with agreement(group, device) as fields:
            yield fields
            if group.size > 1:
                tensors = {name: v.detach() for name, v in sorted(inputs.items()) if isinstance(v, Tensor)}
            fields["the batch's tensors"] = str(list(tensors))
            fields.update({f"the batch's {name}": _describe(tensor) for name, tensor in tensors.items()})
    except ValueError as error:
        if "disagree on the batch's" in str(error):
            error.args = (f"{error}\n{_ADVICE}",)
        raise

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
