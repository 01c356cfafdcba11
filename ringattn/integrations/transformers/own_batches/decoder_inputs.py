"""Turn the decoder's inputs for this rank's own batch into those for its pooled shard."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ringattn.comm import agreement
from ringattn.integrations.transformers.batch import LOSS_KEYS, MEDIA
from ringattn.integrations.transformers.context import RUNNING
from ringattn.integrations.transformers.masks import ImagesMask, LayerMask
from ringattn.integrations.transformers.multimodal import text_positions
from ringattn.integrations.transformers.own_batches.pooled_shard import PooledShard
from ringattn.integrations.transformers.rotary import check_pooled, length_dependent_children

_POSITIONS, _LAST_POSITION = "position_ids", "the batch's last position"
_DEEPSTACK, _IMAGE_IDS = "deepstack_visual_embeds", "image ids of "


def pooled_inputs(shard: PooledShard, decoder: Any, given: dict[str, Any], is_known: bool) -> dict[str, Any]:
    """Every rank calls it. `is_known` says that the decoder reads no tensor that its signature lacks."""
    with agreement(shard.groups[0], shard.valid.device) as fields:
        tensors, rest = _sorted_out(shard, decoder, given, is_known)
        if not shard.is_multimodal:
            fields["the decoder's inputs"] = str(_described(tensors))
    masks = _masks(given)
    if shard.is_multimodal:
        tensors, images = _alike_on_all_ranks(shard, tensors, masks)
    local: dict[str, Any] = shard.from_owners(tensors)

    shard.last_position = local.pop(_LAST_POSITION, None)
    if local[_POSITIONS].dim() == 3:
        local[_POSITIONS] = local[_POSITIONS].movedim(-1, 0)
    if levels := [name for name in local if name.startswith(_DEEPSTACK)]:
        local[_DEEPSTACK] = [local.pop(name)[local["visual_pos_masks"]] for name in levels]
    for name, options in images.items() if shard.is_multimodal else ():
        ids = shard.sharder.unshard(local.pop(_IMAGE_IDS + name), 1) - 1
        masks[name] = ImagesMask(shard.seq_len, ids, *options)
    mask = masks.get("", masks) or shard.valid
    return rest | local | {"attention_mask": mask, RUNNING: shard}


def _sorted_out(
    shard: PooledShard, decoder: Any, given: dict[str, Any], is_known: bool
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The inputs with a value for each token, and those that are about no token."""
    shape, named = shard.own.shape, inspect.signature(type(decoder).forward).parameters
    positions = text_positions(decoder, given, shard)
    positions = positions.expand(*positions.shape[:-2], *shape)
    # M-RoPE's three axes may follow a fourth, which only marks documents.
    tensors, rest = {_POSITIONS: positions[-3:].movedim(0, -1) if positions.dim() == 3 else positions}, {}
    if rotaries := [child for module in decoder.modules() for child in length_dependent_children(module)]:
        check_pooled(rotaries, int(positions.max()))
        tensors[_LAST_POSITION] = positions.max().expand(shape)
    for name, value in given.items():
        if name in (_POSITIONS, "attention_mask", "cache_position", *LOSS_KEYS) or value is None:
            continue
        if name == _DEEPSTACK:  # Each has a row for each image token.
            marked = given["visual_pos_masks"].reshape(shape)
            for number, level in enumerate(value):
                tensors[f"{name} {number:03}"] = level.new_zeros(*shape, level.shape[1]).index_put(
                    (marked,), level
                )
        elif not isinstance(value, Tensor):
            rest[name] = value
        elif value.shape[:2] == shape and not name.startswith(MEDIA):
            tensors[name] = value.long() if value.dtype == torch.int32 else value
        elif value.dim() and (name in named or not is_known):
            raise ValueError(
                f"{type(decoder).__name__} is given {name} of shape {list(value.shape)}, which does not "
                f"match the batch's {list(shape)} tokens, and so cannot travel with them. Leave it out."
            )
    tensors[_POSITIONS] = tensors[_POSITIONS].long()
    return tensors, rest


def _masks(given: Mapping[str, Any]) -> dict[str, Any]:
    """Those that a vision-language model has built for its decoder, by the type of layer."""
    mask = given.get("attention_mask")
    return dict(mask) if isinstance(mask, Mapping) else {"": mask} if isinstance(mask, LayerMask) else {}


def _described(tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    return {
        name: (str(t.dtype).removeprefix("torch."), list(t.shape[2:]), t.requires_grad)
        for name, t in sorted(tensors.items())
    }


def _alike_on_all_ranks(
    shard: PooledShard, tensors: dict[str, Tensor], masks: Mapping[str, Any]
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """A rank without images lacks some inputs, and gets zeros for them.

    It also returns the options of the masks in which any rank's images see themselves both ways.
    """
    images = {name: mask for name, mask in masks.items() if isinstance(mask, ImagesMask)}
    shape, device = shard.own.shape, shard.valid.device
    for name, mask in images.items():
        tensors[_IMAGE_IDS + name] = torch.tensor(mask.ids, device=device).expand(shape) + 1
    report = _described(tensors), {name: (mask.window, mask.beyond_window) for name, mask in images.items()}
    reports = shard.groups[0].all_gather_json(report, device)
    for described, _ in reports:
        for name, (dtype, sizes, requires_grad) in described.items():
            if name not in tensors:
                tensors[name] = torch.zeros((), dtype=getattr(torch, dtype), device=device).expand(
                    *shape, *sizes
                )
            elif name == _POSITIONS and sizes and tensors[name].dim() == 2:  # Text has three equal axes.
                tensors[name] = tensors[name][..., None].expand(*shape, *sizes)
            if requires_grad and not tensors[name].requires_grad:  # So that it takes part in backward.
                tensors[name] = tensors[name].detach().requires_grad_()
    return tensors, {name: options for _, own in reports for name, options in own.items()}
