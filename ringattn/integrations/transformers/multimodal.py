"""Shard a vision-language or audio-language model where it calls its language model.

Up to there every rank runs the whole batch. So the model's own code places the towers' features, and works
out M-RoPE positions and which tokens form an image.
"""

import inspect
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from ringattn._torch.compiler import uncompiled
from ringattn.integrations.transformers.batch import default_positions, one_document_a_sample
from ringattn.integrations.transformers.context import RUNNING, Shard, find_shard


@uncompiled
def document_positions(_: nn.Module, get_rope_index: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Have the model work out each packed document's M-RoPE positions as if it were a sample."""
    shard = find_shard(kwargs)
    if shard is None or shard.documents is None:
        return get_rope_index(*args, **kwargs)
    given = dict(zip(inspect.signature(get_rope_index).parameters, args, strict=False)) | kwargs
    given["attention_mask"] = shard.attention_mask
    for name in given.keys() & {"input_ids", "mm_token_type_ids", "attention_mask"}:
        given[name] = one_document_a_sample(given[name], shard.documents)
    positions, deltas = get_rope_index(**given)
    is_token = one_document_a_sample(torch.ones_like(shard.attention_mask, dtype=torch.bool), shard.documents)
    # The deltas serve decoding, which would go on from each sample's last document.
    last = is_token.sum(1).cumsum(0) % shard.attention_mask.shape[1] == 0
    return positions[:, is_token].unflatten(1, shard.attention_mask.shape), deltas[last]


def language_model_forward(model: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    if (shard := find_shard(kwargs)) is None or shard.is_pooled:
        return forward(*args, **kwargs)
    return forward(**_local_inputs(model, forward, args, kwargs, shard))


@uncompiled
def _local_inputs(
    model: nn.Module, forward: Any, args: tuple, kwargs: dict[str, Any], shard: Shard
) -> dict[str, Any]:
    whole = dict(zip(inspect.signature(forward).parameters, args, strict=False)) | kwargs
    shape = len(shard.valid), shard.seq_len

    def take(name: str, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: take(name, each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return type(value)(take(name, each) for each in value)
        if not isinstance(value, Tensor) or not value.dim() or name in shard.local_keys:
            return value
        if name == "deepstack_visual_embeds":  # It has a row for each image token.
            marked = whole["visual_pos_masks"].reshape(shape)
            rows = marked.flatten().cumsum(0).view(shape) - 1
            return value[shard.take(rows)[shard.take(marked)].to(value.device)]
        if name == "position_ids":
            return shard.take(value, -1)
        if value.shape[:2] != shape or (name == "attention_mask" and value.dim() > 2):
            raise ValueError(
                f"{type(model).__name__} cannot be made context-parallel: it is given {name} of shape "
                f"{list(value.shape)}, which does not match the batch's {list(shape)} tokens."
            )
        return shard.take(value)

    whole["position_ids"] = text_positions(model, whole, shard)
    shard.last_position = whole["position_ids"].max()
    local = {name: take(name, value) for name, value in whole.items()}
    return local | (_embedded(model, whole, local, shard) if shard.late else {}) | {RUNNING: shard}


def text_positions(model: nn.Module, given: Mapping[str, Any], shard: Shard) -> Tensor:
    """The positions of the batch that the language model is given, as if each document were a sample."""
    if (positions := given.get("position_ids")) is None:
        inputs = given["input_ids"] if given.get("inputs_embeds") is None else given["inputs_embeds"]
        positions = default_positions(model, inputs, shard.attention_mask)
    if not shard.documents or shard.has_positions:
        return positions
    counts_tokens = positions.dim() == 2 or bool((positions == positions[0]).all())
    return _restarted(positions, shard) if counts_tokens else positions


def _embedded(model: nn.Module, whole: dict[str, Any], local: dict[str, Any], shard: Shard) -> dict[str, Any]:
    """The vectors that the numbers of `LateEmbeddings` stand for."""
    late, numbers = shard.late, whole.get("inputs_embeds")
    assert late is not None
    if late.words is None or numbers is None or numbers.dtype != torch.int64:
        raise ValueError(
            f"The model computes with its embeddings before {type(model).__name__}. Leave out memory=."
        )
    embed, ids = late.words
    found: dict[str, Any] = {
        "inputs_embeds": late.fetch(numbers[..., 0], local["inputs_embeds"][..., 0], embed(shard.take(ids)))
    }
    if (levels := whole.get("deepstack_visual_embeds")) is not None:
        marked, blank = whole["visual_pos_masks"].reshape(ids.shape), torch.zeros_like(numbers[..., 0])
        found["deepstack_visual_embeds"] = [
            late.fetch(blank.masked_scatter(marked, level), own[:, 0])
            for level, own in zip(levels, local["deepstack_visual_embeds"], strict=True)
        ]
    late.clear()
    return found


def _restarted(positions: Tensor, shard: Shard) -> Tensor:
    """The model counted on through packed documents. Make each start where the first does."""
    assert shard.documents is not None
    positions = positions.expand(*positions.shape[:-2], len(shard.documents), -1)
    starts = [[a for a, b in pairwise(edges) for _ in range(a, b)] for edges in shard.documents]
    index = torch.tensor(starts, device=positions.device).expand_as(positions)
    return positions - positions.gather(-1, index) + positions[..., :1]
