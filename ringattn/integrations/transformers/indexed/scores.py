"""Learn an indexer's queries and its heads' weights, while it scores a few keys instead of all.

It multiplies its queries by `StandInKeys`, and is given made-up products: for each head a key that only it
scores, and then two keys that show whether the score is a weighted sum of ReLUs.
"""

from typing import Any

import torch
from torch import Tensor


class StandInKeys:
    """Anything but a change of layout or dtype, and that one product, raises."""

    query: Tensor  # [batch, tokens, heads, size]

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype

    def _as_it_is(self, *_: Any) -> "StandInKeys":
        return self

    transpose = unsqueeze = float = _as_it_is

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: tuple, kwargs: Any = None) -> Any:
        if function is not torch.matmul or not isinstance(keys := args[1], cls) or args[0].dim() != 4:
            return NotImplemented
        query = args[0]
        keys.query = query.to(keys._dtype)
        one_hot = torch.eye(query.shape[2], dtype=query.dtype, device=query.device)
        ones = one_hot.sum(1, keepdim=True)
        return torch.cat([one_hot, -ones, 2 * ones], dim=1).expand(*query.shape[:2], -1, -1)


def weights_in(scores: Tensor) -> Tensor:
    return scores[..., :-2]


def is_sum_of_relus(scores: Tensor) -> bool:
    weights, (negative, doubled) = weights_in(scores).float(), scores[..., -2:].unbind(-1)
    error = negative.abs() + (doubled - 2 * weights.sum(-1)).abs()
    return not (error > 0.05 * weights.abs().sum(-1)).any()
