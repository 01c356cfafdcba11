"""Tell a tensor that is whole on every rank from a shard, by comparing it between the ranks."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from ringattn._torch.private import unseen_by_modes
from ringattn.comm import Group

_SAMPLES = 16  # Tokens that the ranks compare.


def is_whole(group: Group, tokens: Tensor) -> bool:
    """Whether `[..., tokens, features]` is the same on every rank, but for rounding."""
    with unseen_by_modes():
        chosen = torch.linspace(0, tokens.shape[-2] - 1, _SAMPLES, device=tokens.device).long()
        samples = gathered(group, tokens.detach()[..., chosen, :].float())
        # Sums, since a few huge channels, alike in all tokens, would hide the rest from a maximum.
        return bool((samples - samples[0]).abs().sum(1).max() <= 0.05 * samples[0].abs().sum())


def gathered(group: Group, tensor: Tensor) -> Tensor:
    with unseen_by_modes():  # A selective checkpoint must see the same operators in recomputation.
        return group.all_gather(tensor.flatten().to(group.control_device(tensor.device)))


def gathered_counts(group: Group, device: torch.device, *counts: int) -> list[tuple[int, ...]]:
    """For each of these numbers, its values on all ranks."""
    with unseen_by_modes():
        return list(zip(*gathered(group, torch.tensor(counts, device=device)).tolist(), strict=True))


def leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """What an argument or a result holds in its lists and dicts, each with its path."""
    if isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from leaves(f"{name}[{key!r}]", item)
    else:
        yield name, value
