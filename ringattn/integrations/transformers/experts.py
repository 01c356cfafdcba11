"""A mixture of experts' load-balancing loss, over the tokens of all ranks."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from ringattn.comm import Group
from ringattn.integrations.transformers.anatomy import router_setting


def replace_auxiliary_loss(model: Any, output: Any, aux_loss: Tensor, keywords: Mapping[str, Any]) -> None:
    """The model has computed its own from one shard."""
    if output.get("loss") is not None:
        output.loss = output.loss + weight_of_balancing_loss(model, keywords) * (aux_loss - output.aux_loss)
    output.aux_loss = aux_loss


def weight_of_balancing_loss(model: Any, keywords: Mapping[str, Any]) -> float:
    weight = keywords.get("router_aux_loss_coef")
    return router_setting(model, "router_aux_loss_coef") if weight is None else weight


def balancing_loss(
    model: Any, router_logits: Sequence[Tensor], valid: Tensor, groups: Sequence[Group]
) -> Tensor:
    """Experts times the sum, over experts, of their share of the tokens times their mean probability.

    The shares have no gradient, so only they need to come from all ranks.
    """
    top_k, weights = router_setting(model, "num_experts_per_tok"), valid.reshape(-1, 1).float()
    experts = router_logits[0].shape[-1]
    chosen, probability = weights.new_zeros(experts), weights.new_zeros(experts)
    for logits in router_logits:
        scores = logits.reshape(-1, experts).softmax(-1)
        chosen = chosen.index_add(
            0, scores.topk(top_k).indices.flatten(), weights.expand(-1, top_k).flatten()
        )
        probability = probability + (scores.float() * weights).sum(0)
    for group in groups:
        chosen = group.all_reduce(chosen)
    tokens = (chosen.sum() / top_k).clamp(min=1)
    return (
        experts * math.prod(group.size for group in groups) * (chosen / tokens * probability / tokens).sum()
    )
