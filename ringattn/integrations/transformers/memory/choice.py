"""Choose the recipe for a batch: the fastest that fits on every rank."""

import dataclasses
import logging
from collections.abc import Mapping
from itertools import pairwise
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from ringattn._torch.data_parallel import gathered_at_once, sharded_parameters
from ringattn.integrations.transformers.anatomy import decoder_of
from ringattn.integrations.transformers.context import Shard
from ringattn.integrations.transformers.known_models import fingerprint
from ringattn.integrations.transformers.memory.layers import hooks_inside
from ringattn.integrations.transformers.memory.profile import measure
from ringattn.memory import budget, tiles
from ringattn.memory.layers import layers_of
from ringattn.memory.prediction import (
    RECIPES,
    Batch,
    Model,
    Prediction,
    predict,
    ranked,
    ranks_that_would_fit,
)
from ringattn.memory.recipe import Memory
from ringattn.sharders import plan_of

logger = logging.getLogger("ringattn.memory")
_GIB = 2**30
_profiles: WeakKeyDictionary[nn.Module, dict[Any, Model]] = WeakKeyDictionary()


def profile_for(module: Any, forward: Any, shard: Shard, keywords: Mapping[str, Any]) -> Model | None:
    """None if this call needs no prediction. It is measured once, until the model changes."""
    if not torch.is_grad_enabled() or (isinstance(shard.memory, Memory) and not shard.memory.offload):
        return None
    trained = sum(parameter.requires_grad for parameter in module.parameters())
    key = fingerprint(module), trained, module.training, torch.is_autocast_enabled(shard.valid.device.type)
    if key not in (known := _profiles.setdefault(module, {})):
        known[key] = measure(module, forward, keywords, {"kernel": shard.options["kernel"]})
    model = known[key]
    # Hooks are not in the key: one rank may add some, and under FSDP it cannot run the model alone.
    if any(map(hooks_inside, layers_of(decoder_of(module)))):
        model = model._replace(layers=[layer._replace(can_tile=False) for layer in model.layers])
    return model if model.layers else None


def choose(module: Any, model: Model | None, shard: Shard, must_checkpoint: bool, logits: int) -> Memory:
    """All ranks of `shard.groups` call it, and get the same. It raises on all of them if nothing fits."""
    batch, device = _batch(shard)._replace(logits=logits), shard.valid.device
    if isinstance(asked := shard.memory, Memory):
        asked = dataclasses.replace(asked, checkpoint=asked.checkpoint or must_checkpoint)
        if model is not None:
            _agree(shard, model, batch, [predict(model, batch, asked)], torch.inf, 0)
        return asked
    if model is None:  # Without gradients nothing is saved, and only one layer's temporaries count.
        return Memory(checkpoint=must_checkpoint, tile=batch.tokens > 8 * tiles.TILE_TOKENS)
    gradients, moments = budget.still_to_come(sharded_parameters(module))
    free = budget.device_bytes(device) - gradients - gathered_at_once(module)
    recipes = [recipe for recipe in RECIPES if recipe.checkpoint or not must_checkpoint]
    chosen = _agree(shard, model, batch, [predict(model, batch, recipe) for recipe in recipes], free, moments)
    logger.info(
        "%d tokens a rank: %s, predicted to take %.1f of %.1f free GiB, and %.1f on the host",
        *(
            batch.tokens,
            chosen.recipe,
            chosen.device / _GIB,
            max(free - moments, chosen.device) / _GIB,
            chosen.host / _GIB,
        ),
    )
    return chosen.recipe


def _agree(
    shard: Shard, model: Model, batch: Batch, own: list[Prediction], free: float, wanted: float
) -> Prediction:
    """`wanted` bytes are left free if that can be done. If not, the smallest recipe is taken."""
    device, recipes = shard.valid.device, [p.recipe for p in own]
    host = budget.host_bytes(shard.groups[0].neighbours * shard.groups[1].neighbours)
    order = [p.recipe for p in ranked(model, batch, recipes)]
    order = [recipe for recipe in order if own[recipes.index(recipe)].device <= free - wanted]
    order += [p.recipe for p in sorted(own, key=lambda p: p.device) if p.recipe not in order]
    rows = [[order.index(p.recipe), p.device > free, p.host > host] for p in own]
    smallest = min(own, key=lambda p: (max(p.device - free, 0), p.host))
    ranks = 0
    if all(any(row[1:]) for row in rows):
        ranks = ranks_that_would_fit(model, batch, shard.groups[0].size, recipes, free, host) or 1 << 30
    needs = [ranks, int(smallest.device / 2**20), int(smallest.host / 2**20)] if ranks else [0, 0, 0]
    table = torch.tensor([*rows, needs], dtype=torch.int64, device="cpu")
    for group in shard.groups:
        if group.size > 1:  # Each recipe's worst place and verdicts on any rank.
            table = group.all_gather(table.to(group.control_device(device))).amax(0)
    *rows, (ranks, device_need, host_need) = table.tolist()
    if fitting := [(row[0], i) for i, row in enumerate(rows) if not any(row[1:])]:
        return own[min(fitting)[1]]
    advice = (
        f"{ranks} ranks for each sequence would do" if 0 < ranks < 1 << 30 else "Use a smaller batch or model"
    )
    on_device = (
        f"{device_need / 1024:.1f} GiB on the device, where {max(free, 0) / _GIB:.1f} are free here, and "
    )
    raise torch.OutOfMemoryError(
        f"The batch does not fit. A rank would need {on_device if free < torch.inf else ''}"
        f"{host_need / 1024:.1f} GiB of host memory, where its share is {host / _GIB:.1f}. {advice}."
    )


def _batch(shard: Shard) -> Batch:
    plan, samples = plan_of(shard.sharder), len(shard.valid)
    lengths = [stop - start for edges in plan.boundaries for start, stop in pairwise(edges)]
    others = samples * min(max(lengths), sum(plan.counts) - max(plan.counts))
    return Batch(samples * max(plan.counts), sum(n * n for n in lengths) / 2 / sum(lengths), others)
