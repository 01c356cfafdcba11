"""Dynamic RoPE and LongRoPE choose their frequencies from the largest position that they are shown."""

from typing import Any

import torch
from torch import Tensor, nn

from ringattn.integrations.transformers.context import find_context

_LAST_POSITION = "_ringattn_last_position"


def length_dependent_children(parent: nn.Module) -> list[nn.Module]:
    return [
        child
        for child in parent.children()
        if any(kind in str(getattr(child, "rope_type", "")) for kind in ("dynamic", "longrope"))
    ]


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
    extended = torch.cat([position_ids, last.to(position_ids).expand(*position_ids.shape[:-1], 1)], dim=-1)
    tables = forward(x, extended, *args, **kwargs)
    return (
        tables[..., :-1, :] if isinstance(tables, Tensor) else tuple(table[..., :-1, :] for table in tables)
    )
