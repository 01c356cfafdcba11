"""Turn the decoder's inputs for this rank's own batch into those for its pooled shard."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ringattn.comm import agreement
from ringattn.integrations.transformers.anatomy import decoder_of
from ringattn.integrations.transformers.batch import LOSS_KEYS, MEDIA
from ringattn.integrations.transformers.context import RUNNING
from ringattn.integrations.transformers.masks import ImagesMask, LayerMask
from ringattn.integrations.transformers.multimodal import text_positions
from ringattn.integrations.transformers.own_batches.pooled_shard import PooledShard
from ringattn.integrations.transformers.rotary import check_pooled, length_dependent_rotaries
from ringattn.sharders.dtensor import is_dtensor

_POSITIONS, _LAST_POSITION = "position_ids", "the batch's last position"
_ALL_LAYERS = ""  # In place of a type of layer.
_DEEPSTACK, _IMAGE_IDS = "deepstack_visual_embeds", "image ids of "


def pooled_inputs(shard: PooledShard, model: Any, given: dict[str, Any], is_known: bool) -> dict[str, Any]:
    """Every rank calls it. `is_known` says that the decoder reads no tensor that its signature lacks."""
    with agreement(shard.groups[0], shard.valid.device) as fields:
        tensors, rest = _sorted_out(shard, decoder_of(model), given, is_known)
        fields["NEFTune"] = str(embeds_at_home(shard, model))
        if not shard.is_multimodal:
            fields["the decoder's inputs"] = str(_described(tensors))
    masks = _masks(given)
    images: dict[str, Any] = {}
    if shard.is_multimodal:
        tensors, images = _alike_on_all_ranks(shard, model, tensors, masks)
    local: dict[str, Any] = shard.from_owners(tensors)

    shard.last_position = local.pop(_LAST_POSITION, None)
    if local[_POSITIONS].dim() == 3:
        local[_POSITIONS] = local[_POSITIONS].movedim(-1, 0)
    if levels := [name for name in local if name.startswith(_DEEPSTACK)]:
        local[_DEEPSTACK] = [local.pop(name)[local["visual_pos_masks"]] for name in levels]
    for name, options in images.items():
        ids = shard.sharder.unshard(local.pop(_IMAGE_IDS + name), 1) - 1
        masks[name] = ImagesMask(shard.seq_len, ids, *options)
    mask = masks.get(_ALL_LAYERS, masks) if masks else shard.valid
    return rest | local | {"attention_mask": mask, RUNNING: shard}


def embeds_at_home(shard: PooledShard, model: Any) -> bool:
    """Whether the embedding must see this rank's own batch, by whose length NEFTune scales its noise."""
    if shard.is_multimodal or "input_ids" not in shard.own.tokens:
        return False
    return hasattr(embedding := model.get_input_embeddings(), "neftune_noise_alpha") and embedding.training


def _sorted_out(
    shard: PooledShard, decoder: Any, given: dict[str, Any], is_known: bool
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The inputs with a value for each token, and those that are about no token."""
    shape, named = shard.own.shape, inspect.signature(type(decoder).forward).parameters
    positions = text_positions(decoder, given, shard)
    positions = positions.expand(*positions.shape[:-2], *shape)
    # M-RoPE's three axes may follow a fourth, which only marks documents.
    tensors, rest = {_POSITIONS: positions[-3:].movedim(0, -1) if positions.dim() == 3 else positions}, {}
    if rotaries := length_dependent_rotaries(decoder):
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
    return (
        dict(mask)
        if isinstance(mask, Mapping)
        else {_ALL_LAYERS: mask}
        if isinstance(mask, LayerMask)
        else {}
    )


def _tie_to_a_weight(model: Any) -> Tensor | float:
    """Zero. If only an encoder is trained, a rank without images needs some gradient, or it averages none."""
    if any(p.requires_grad for p in decoder_of(model).parameters()):
        return 0.0
    weight = next((p for p in model.parameters() if p.requires_grad and not is_dtensor(p)), None)
    return 0.0 if weight is None else weight.flatten()[:0].sum()


def _described(tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    return {
        name: (str(t.dtype).removeprefix("torch."), list(t.shape[2:]), t.requires_grad)
        for name, t in sorted(tensors.items())
    }


def _alike_on_all_ranks(
    shard: PooledShard, model: Any, tensors: dict[str, Tensor], masks: Mapping[str, Any]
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
                tensors[name] = tensors[name].detach().requires_grad_() + _tie_to_a_weight(model)
    return tensors, {name: options for _, own in reports for name, options in own.items()}
