"""Notice when the ranks of a context-parallel group were given different inputs."""

import zlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ringattn.comm import Group, agree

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
    for name, tensor in tensors.items():
        if tensor.is_floating_point() and tensor.numel():
            sample = tensor[..., 0] if tensor.dim() > 2 else tensor
            samples = group.all_gather(
                sample.flatten().to(group.control_device(device), torch.float32)
            ).nan_to_num()
            differs = (samples - samples[0]).abs().amax(1) > 0.02 * samples[0].abs().max()
            if ranks := differs.nonzero().flatten().tolist():
                raise ValueError(
                    f"The ranks disagree on the batch's {name}: {ranks} differ from rank 0. {_ADVICE}"
                )


def _describe(tensor: Tensor) -> str:
    description = f"{tensor.dtype} {list(tensor.shape)}"
    if tensor.is_floating_point() or tensor.is_complex():
        return description
    return f"{description} #{zlib.crc32(tensor.numpy(force=True).tobytes()):08x}"
