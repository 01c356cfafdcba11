"""Dynamic RoPE and LongRoPE choose their frequencies from the largest position that they are shown."""

from typing import Any

import torch
from torch import Tensor, nn

from ringattn.integrations.parallel_model import wrap_forward
from ringattn.integrations.transformers.shard import find_shard


def show_whole_length(model: nn.Module) -> None:
    for parent in model.modules():
        for child in parent.children():
            if any(kind in str(getattr(child, "rope_type", "")) for kind in ("dynamic", "longrope")):
                relay = _Relay()
                wrap_forward(parent, relay.parent)
                wrap_forward(child, relay.rotary)


class _Relay:
    """Hands the last position from a module, which gets the batch's keywords, to its rotary embedding."""

    last_position: Tensor | None = None

    def parent(self, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        shard = find_shard(kwargs)
        self.last_position = None if shard is None else shard.last_position
        return forward(*args, **kwargs)

    def rotary(self, forward: Any, /, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
        if self.last_position is None:
            return forward(x, position_ids, *args, **kwargs)
        extended = torch.cat(
            [position_ids, self.last_position.to(position_ids).expand(*position_ids.shape[:-1], 1)], dim=-1
        )
        tables = forward(x, extended, *args, **kwargs)
        return (
            tables[..., :-1, :]
            if isinstance(tables, Tensor)
            else tuple(table[..., :-1, :] for table in tables)
        )
