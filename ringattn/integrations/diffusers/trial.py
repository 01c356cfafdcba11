"""Run a model that is not known before trusting it.

If tokens reach each other only through the attention that is sharded, and nothing counts positions in a
shard, then the output does not depend on which rank has which token. That needs no unsharded run, which
might not fit in memory.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ringattn.comm import Group, Mesh
from ringattn.integrations.diffusers.comparison import gathered_counts, leaves
from ringattn.integrations.diffusers.hooks import without_caches
from ringattn.integrations.dropout import DROPOUT_LAYERS
from ringattn.plan.ranges import chunks
from ringattn.sharders import Sharder

_CHUNKS_PER_RANK = 3
_TOLERANCE, _TOLERANCE_IN_16_BITS = 5e-3, 0.1  # The first leaves room for TF32.


def dealt_in_turn(mesh: Mesh, seq_len: int, *, replicated: tuple[int, int]) -> Sharder:
    """A placement whose cuts are not those of any usual sharder."""
    ranks = Group.of(mesh).size
    parts = chunks(replicated[0], seq_len - replicated[1], _CHUNKS_PER_RANK * ranks)
    return Sharder.from_ranges(mesh, [parts[rank::ranks] for rank in range(ranks)], replicated=replicated)


def check_placements(model: nn.Module, group: Group, device: torch.device, *runs: Callable[[], Any]) -> bool:
    """Raise on every rank if the runs' outputs differ. Say whether they could have: zeros prove nothing."""
    dropouts = [layer for layer in model.modules() if isinstance(layer, DROPOUT_LAYERS) and layer.training]
    outputs = []
    try:
        for layer in dropouts:
            layer.eval()
        for run in runs:
            devices = [] if device.type == "cpu" else [device]
            with torch.no_grad(), without_caches(model), torch.random.fork_rng(devices):
                outputs.append([x.float() for _, x in leaves("output", run()) if isinstance(x, Tensor)])
    finally:
        for layer in dropouts:
            layer.train()

    is_narrow = torch.is_autocast_enabled(device.type) or any(
        p.element_size() < 4 for p in model.parameters()
    )
    limit = _TOLERANCE_IN_16_BITS if is_narrow else _TOLERANCE
    pairs = [(a, b) for a, b in zip(*outputs, strict=True) if a.numel()]
    differs = any(a.shape != b.shape or (a - b).abs().max() > limit * a.abs().max() for a, b in pairs)
    varies = any(a.std() > 0 for a, _ in pairs)
    verdicts = gathered_counts(group, device, differs, varies)
    if any(verdicts[0]):
        raise ValueError(
            f"{type(model).__name__} cannot be made context-parallel: its output depends on which rank has "
            "which token. Outside attention, a layer mixes tokens, counts their positions or draws noise for "
            "them, or the _cp_plan leaves out a tensor. Shard it yourself, with ringattn.context_parallel."
        )
    return all(verdicts[1])
