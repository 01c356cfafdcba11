"""Dynamic RoPE and LongRoPE choose their frequencies from the largest position that they are shown."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ringattn._torch.trees import flatten
from ringattn.integrations.transformers.context import find_context

_LAST_POSITION = "_ringattn_last_position"


def length_dependent_children(parent: nn.Module) -> list[nn.Module]:
    return [
        child
        for child in parent.children()
        if any(kind in str(getattr(child, "rope_type", "")) for kind in ("dynamic", "longrope"))
    ]


def length_dependent_rotaries(model: nn.Module) -> list[Any]:
    return [child for parent in model.modules() for child in length_dependent_children(parent)]


@contextmanager
def frequencies_kept(model: nn.Module) -> Iterator[None]:
    """Around a short run of our own. Dynamic RoPE keeps its frequencies until it meets a short sequence."""
    rotaries = length_dependent_rotaries(model)
    before = [(dict(vars(rotary)), dict(rotary.named_buffers(remove_duplicate=False))) for rotary in rotaries]
    try:
        yield
    finally:
        for rotary, (attributes, buffers) in zip(rotaries, before, strict=True):
            vars(rotary).update(attributes)
            for name, buffer in buffers.items():
                setattr(rotary, name, buffer)


def parent_forward(parent: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The parent gets the batch's keywords, and its rotary embedding does not."""
    context = find_context(kwargs)
    for rotary in length_dependent_children(parent):
        setattr(rotary, _LAST_POSITION, None if context is None else context.last_position)
    return forward(*args, **kwargs)


def rotary_forward(
    rotary: nn.Module, forward: Any, /, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any
) -> Any:
    if (last := getattr(rotary, _LAST_POSITION, None)) is None:
        return forward(x, position_ids, *args, **kwargs)

    def up_to(last: Tensor) -> Any:
        column = last.to(position_ids).expand(*position_ids.shape[:-1], 1)
        tables, rebuild = flatten(
            forward(x, torch.cat([position_ids.minimum(column), column], -1), *args, **kwargs)
        )
        return [table[..., :-1, :] for table in tables], rebuild

    # Pooled tokens each have the last position of their own batch.
    first, *others = last.unique() if last.dim() else [last]
    tables, rebuild = up_to(first)
    for other in others:
        tables = [
            new.where((last == other)[..., None], old)
            for new, old in zip(up_to(other)[0], tables, strict=True)
        ]
    return rebuild(tables)


def check_pooled(rotaries: list[Any], last_position: int) -> None:
    """Beyond its trained length, dynamic RoPE also depends on the batches that the process met earlier."""
    for rotary in rotaries:
        if "dynamic" in str(rotary.rope_type) and last_position >= rotary.original_max_seq_len:
            raise ValueError(
                f"With own batches, dynamic RoPE takes at most {rotary.original_max_seq_len} positions; got "
                f"{last_position + 1}. Choose a fixed scaling such as YaRN, or use whole_batches=True."
            )
