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
    tables: list[Tensor] = []
    # Pooled tokens each have the last position of their own batch.
    for own in last.unique() if last.dim() else [last]:
        extended = torch.cat([position_ids, own.to(position_ids).expand(*position_ids.shape[:-1], 1)], dim=-1)
        new = forward(x, extended.minimum(extended[..., -1:]), *args, **kwargs)
        cut = [table[..., :-1, :] for table in ([new] if isinstance(new, Tensor) else new)]
        tables = [a.where((last == own)[..., None], b) for a, b in zip(cut, tables, strict=False)] or cut
    return tables[0] if isinstance(new, Tensor) else tuple(tables)


def check_pooled(rotaries: list[Any], last_position: int) -> None:
    """Beyond its trained length, dynamic RoPE also depends on the batches that the process met earlier."""
    for rotary in rotaries:
        if "dynamic" in str(rotary.rope_type) and last_position >= rotary.original_max_seq_len:
            raise ValueError(
                f"With own batches, dynamic RoPE takes at most {rotary.original_max_seq_len} positions; got "
                f"{last_position + 1}. Choose a fixed scaling such as YaRN, or use whole_batches=True."
            )
