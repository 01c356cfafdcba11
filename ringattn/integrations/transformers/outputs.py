"""From a shard's outputs to those of the whole batch, the same on every rank of the group.

Whatever is then computed from them, alike on every rank, gives gradients to be averaged over the ranks.
"""

from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ringattn.integrations.transformers.context import Shard
from ringattn.sharders import Sharder, plan_of

ALREADY_WHOLE = ("image_", "video_", "audio_", "rope_deltas", "cache", "past_key_values")  # How names begin.


def whole_output(name: str, value: Any, shard: Shard) -> Any:
    """One field of a model's output."""
    if value is None or isinstance(value, int) or name.startswith(ALREADY_WHOLE):
        return value
    if isinstance(value, tuple | list):
        return type(value)(whole_output(name, each, shard) for each in value)
    group, local_shape = shard.groups[0], shard.valid.shape
    if name in ("loss", "aux_loss"):
        return group.all_reduce(value.detach()) / group.size + (value - value.detach())
    if name == "router_logits" and value.dim() == 2:
        return shard.unshard(value.unflatten(0, local_shape)).flatten(0, 1)
    if name == "pooler_output":
        return _from_first_token(value, shard)
    if not isinstance(value, Tensor) or value.shape[:2] != local_shape:
        raise ValueError(
            f"The model's output {name} is of one shard, and is not [batch, tokens, ...], so the whole "
            "batch's is unknown. Do not ask for it, or use shard_batch."
        )
    return shard.unshard(value)


def _from_first_token(pooled: Tensor, shard: Shard) -> Tensor:
    """A pooler reads its input's first token, so it is right on the rank whose shard starts the sequence."""
    if not any(ranges and ranges[0][0] == 0 for ranges in plan_of(shard.sharder).placement):
        raise ValueError("This model pools its first token, which the sharder must put first on some rank.")
    first = KeptPositions(torch.zeros(1, dtype=torch.int64), shard)
    return first.unshard(pooled[:, None][:, : len(first.local)])[:, 0]


def kept_positions(keep: Any, seq_len: int) -> np.ndarray | None:
    """Those that `logits_to_keep` names, if any: the last so many, or those in a tensor."""
    if isinstance(keep, Tensor) and keep.dim() == 1 and len(keep) and not keep.is_floating_point():
        try:
            return np.arange(seq_len)[keep.numpy(force=True)]
        except IndexError as error:
            raise ValueError(f"logits_to_keep does not fit {seq_len} tokens: {error}.") from None
    if keep is None or (isinstance(keep, int) and keep >= 0):
        return np.arange(seq_len)[-keep:] if keep else None
    raise ValueError(f"logits_to_keep is {keep!r}; expected a count, or a 1-D tensor of positions.")


class KeptPositions:
    """This rank's share of `kept_positions`."""

    def __init__(self, keep: Any, shard: Shard) -> None:
        plan, positions = plan_of(shard.sharder), kept_positions(keep, shard.seq_len)
        holders, places = (own[positions] for own in plan.locations())
        self.local = torch.from_numpy(places[holders == plan.group.rank]).to(shard.valid.device)
        ranges: list[list[tuple[int, int]]] = [[] for _ in plan.placement]
        for start, stop in pairwise([0, *(np.flatnonzero(np.diff(holders)) + 1).tolist(), len(holders)]):
            ranges[holders[start]].append((start, stop))
        self._sharder = Sharder.from_ranges(shard.mesh, ranges)

    def unshard(self, local: Tensor) -> Tensor:
        return self._sharder.unshard(local, 1, sum_grad=True)
