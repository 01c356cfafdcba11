"""Around the model's forward: make the mean of the ranks' losses the one-process loss."""

import math
from typing import Any

import torch
from torch import Tensor

from ringattn.comm import Group
from ringattn.integrations.transformers import attention  # noqa: F401 (An unpickled model needs it registered.)
from ringattn.integrations.transformers.batch import IGNORE, KEY
from ringattn.integrations.transformers.shard import NAME, find_shard, running
from ringattn.integrations.transformers.support import Head, router_setting


def sharded_forward(
    model: Any, head: Head, balances_experts: bool, forward: Any, /, *args: Any, **kwargs: Any
) -> Any:
    if KEY not in kwargs:
        with running(None):  # A model that another one calls must not find that one's shard.
            return forward(*args, **kwargs)
    if model.config._attn_implementation != NAME:
        raise ValueError(
            "The batch is sharded, but context parallelism is off: this call is inside cp.disabled(), or the "
            "attention implementation was changed after parallelize."
        )
    for name in ("past_key_values", "cache", "use_cache", "logits_to_keep"):
        if (value := kwargs.get(name)) is not None and (not isinstance(value, int) or value):
            raise ValueError(f"{name} does not work on a sharded sequence. Drop it, or use cp.disabled().")
    return_dict = kwargs.pop("return_dict", None)
    shard, mask = kwargs[KEY], kwargs.get("attention_mask")
    if not isinstance(mask, Tensor) or mask.dim() != 2:
        raise ValueError(
            f"{type(model).__name__} got a shard without its attention_mask. If a model around it replaced "
            "that, it took the shard for the whole sequence: parallelize that model instead."
        )
    if balances_experts:  # The model's own auxiliary loss would be NaN on a shard that is all padding.
        kwargs["attention_mask"] = torch.ones_like(shard.valid)
    # Causal heads divide their sum by num_items_in_batch. The others take a mean, which is weighted below.
    items = kwargs.pop("num_items_in_batch", None) if head == "token" else None

    with running(shard):
        output = forward(*args, **kwargs, return_dict=True)

    if items is not None and output.loss is not None:
        count = (kwargs["labels"] != IGNORE).sum()
        output.loss = torch.where(count > 0, output.loss, 0) * (count / items)
    if balances_experts and output.aux_loss is not None:
        top_k = router_setting(model, "num_experts_per_tok")
        aux_loss = _balancing_loss(output.router_logits, shard.valid, top_k, shard.groups)
        if output.loss is not None:
            output.loss = output.loss + router_setting(model, "router_aux_loss_coef") * (
                aux_loss - output.aux_loss
            )
        output.aux_loss = aux_loss
    if "pooler_output" in output:  # It would pool this rank's first token, not the sequence's.
        output = type(output)(**{name: value for name, value in output.items() if name != "pooler_output"})
    return output if (model.config.return_dict if return_dict is None else return_dict) else output.to_tuple()


def with_true_mask(forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Around the backbone of a head that `sharded_forward` has told that there is no padding."""
    if (shard := find_shard(kwargs)) is not None and "attention_mask" in kwargs:
        kwargs["attention_mask"] = shard.attention_mask
    return forward(*args, **kwargs)


def _balancing_loss(
    router_logits: tuple[Tensor, ...], valid: Tensor, top_k: int, groups: tuple[Group, ...]
) -> Tensor:
    """Experts times the sum, over experts, of their share of the tokens times their mean probability.

    The shares have no gradient, so only they need to come from all ranks.
    """
    weights = valid.reshape(-1, 1).float()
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
