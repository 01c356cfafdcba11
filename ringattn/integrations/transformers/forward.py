"""Around the forward of a model and of its backbone.

A shard runs so that the mean of the ranks' losses is the one-process loss. A whole batch is sharded first,
if the model takes those.
"""

import inspect
import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ringattn.comm import Group
from ringattn.integrations.dropout import with_own_generator
from ringattn.integrations.replicas import replicas_of
from ringattn.integrations.transformers import attention, generation  # noqa: F401 (An unpickled model needs `attention` registered.)
from ringattn.integrations.transformers.batch import IGNORE, KEY
from ringattn.integrations.transformers.link import is_on, link_of, switched_off
from ringattn.integrations.transformers.misuse import TRIPWIRE_KEY, Tripwire, check_caller
from ringattn.integrations.transformers.outputs import KeptPositions
from ringattn.integrations.transformers.own_loss import check_loss, unwatched, watch_loss_inputs
from ringattn.integrations.transformers.shard import Shard, find_shard, running
from ringattn.integrations.transformers.support import Head, router_setting
from ringattn.integrations.transformers.whole import by_name, whole_forward
from ringattn.layers.call import uncompiled

# Passed down with a shard. After someone has wrapped or replaced `forward`, it is wrapped once more, and
# only the outermost wrapper may act.
_ENTERED = "ringattn_entered"


def sharded_forward(
    model: Any, head: Head, balances_experts: bool, forward: Any, /, *args: Any, **kwargs: Any
) -> Any:
    if _ENTERED in kwargs:
        return forward(*args, **kwargs)
    run_shard = partial(_run_shard, model, model, head, balances_experts, forward)
    if KEY in kwargs:
        return run_shard(*args, **kwargs)
    with running(None):  # A model that another one calls must not find that one's shard.
        return _without_shard(model, model, run_shard, forward, args, kwargs)


def sharded_backbone(model: Any, balances_experts: bool, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A fused head, or a user, may call the backbone without passing through the model's own wrapper."""
    run_shard, kwargs = (
        partial(_run_shard, model, model.base_model, "none", False, forward),
        unwatched(kwargs),
    )
    if KEY in kwargs and _ENTERED not in kwargs:
        return run_shard(*args, **kwargs)
    if (shard := find_shard(kwargs)) is None:
        return _without_shard(model, model.base_model, run_shard, forward, args, kwargs)
    if not balances_experts:
        return forward(*args, **kwargs)
    if "attention_mask" in kwargs:  # The head was told that there is no padding.
        kwargs["attention_mask"] = shard.attention_mask
    output = forward(*args, **kwargs)
    shard.router_logits = getattr(output, "router_logits", None)  # A fused head does not return them.
    return output


def _without_shard(
    model: Any, module: Any, run_shard: Any, forward: Any, args: tuple, kwargs: dict[str, Any]
) -> Any:
    if (link := link_of(model)) is None or not is_on(model):
        return forward(*args, **kwargs)
    if (active := generation.current.get()) and active.cp is link.cp:
        if active.is_running:
            return forward(*args, **kwargs)
        return active.forward(run_shard, forward, by_name(module, args, kwargs))
    if link.whole_batches:
        if link.cp is None:
            raise ValueError("This model was pickled, and has lost its mesh. Call parallelize on it again.")
        link.cp._wrap_outermost()  # For the next call, if this one has come round the model's wrapper.
        return whole_forward(link.cp, module, run_shard, by_name(module, args, kwargs))
    if link.is_copy:
        with switched_off(model, link):
            return forward(*args, **kwargs)
    return forward(*args, **kwargs)  # Its first layer raises, and says what to do.


def sharded_generate(model: Any, generate: Any, /, *args: Any, **kwargs: Any) -> Any:
    link = link_of(model)
    if link and link.cp and is_on(model) and (link.whole_batches or link.cp._step.generates):
        link.cp._wrap_outermost()
        return generation.generate(link.cp, generate, args, kwargs)
    return generate(*args, **kwargs)


def _run_shard(
    owner: Any, model: Any, head: Head, balances_experts: bool, forward: Any, /, *args: Any, **kwargs: Any
) -> Any:
    shard: Shard = kwargs[KEY]
    _check_call(model, shard, kwargs)
    replicas = replicas_of(owner, *shard.groups)
    if (
        (link := link_of(owner)) and link.is_copy and not shard.is_gathered
    ):  # Another model has made the shard.
        replicas.before_batch(with_dp_ranks=True)
    replicas.before_forward()
    count = kwargs.get("num_items_in_batch")
    if isinstance(count, Tensor) and shard.num_items is not None and count.dtype != shard.num_items.dtype:
        # FSDP2's mixed precision casts every input, and bfloat16 cannot hold a count above 256.
        was_cast = count == shard.num_items.to(count.dtype)
        kwargs["num_items_in_batch"] = torch.where(was_cast, shard.num_items, count.float())
    if isinstance(kwargs.get(TRIPWIRE_KEY), Tripwire):
        del kwargs[TRIPWIRE_KEY]
    return_dict, kept = kwargs.pop("return_dict", None), _kept_positions(model, head, shard, kwargs)
    if balances_experts:  # The model's own auxiliary loss would be NaN on a shard that is all padding.
        kwargs["attention_mask"] = torch.ones_like(shard.valid)
    # Causal heads divide their sum by num_items_in_batch. The others take a mean, which is weighted below.
    items = kwargs.pop("num_items_in_batch", None) if head == "token" else None
    watched = watch_loss_inputs(forward, kwargs) if head == "causal" else {}
    if shard.draws_per_token and not torch.compiler.is_compiling():  # A graph cannot reseed a generator.
        forward = partial(with_own_generator, shard.groups[0].rank, shard.valid.device, forward)

    with running(shard):
        output = forward(*args, **(kwargs | watched), **{_ENTERED: True}, return_dict=True)

    if watched:
        check_loss(model, output.get("loss"), watched, shard.is_gathered)
    if items is not None and output.loss is not None:
        count = (kwargs["labels"] != IGNORE).sum()
        output.loss = torch.where(count > 0, output.loss, 0) * (count / items)
    if balances_experts and output.aux_loss is not None:
        _balance_over_ranks(model, output, shard, kwargs.get("router_aux_loss_coef"))
    if kept:
        output.logits = kept.unshard(
            output.logits if "logits_to_keep" in kwargs else output.logits[:, kept.local]
        )
    if "pooler_output" in output and (
        shard.documents or not (shard.is_gathered and hasattr(model, "pooler"))
    ):
        # It has pooled this rank's first token, not the sequence's.
        output = type(output)(**{name: value for name, value in output.items() if name != "pooler_output"})
    return output if (model.config.return_dict if return_dict is None else return_dict) else output.to_tuple()


def _check_call(model: Any, shard: Shard, kwargs: dict[str, Any]) -> None:
    if not is_on(model):
        raise ValueError(
            "The batch is sharded, but context parallelism is off: this call is inside cp.disabled(), or the "
            "attention implementation was changed after parallelize."
        )
    for name in () if shard.fills_cache else ("past_key_values", "cache", "use_cache"):
        if (value := kwargs.get(name)) is not None and (not isinstance(value, int) or value):
            raise ValueError(f"{name} does not work on a sharded sequence. Drop it, or use cp.generate.")
    if not isinstance(mask := kwargs.get("attention_mask"), Tensor) or mask.dim() != 2:
        raise ValueError(
            f"{type(model).__name__} got a shard without its attention_mask. If a model around it replaced "
            "that, it took the shard for the whole sequence: parallelize that model instead."
        )
    if model.base_model is model and not (shard.is_gathered or torch.compiler.is_compiling()):
        check_caller(model, kwargs)


def _kept_positions(model: Any, head: Head, shard: Shard, kwargs: dict[str, Any]) -> KeptPositions | None:
    """It leaves `logits_to_keep` among the keywords only where the head can project just those positions."""
    keep = kwargs.pop("logits_to_keep", None)
    if not isinstance(keep, Tensor) and not keep:
        return None
    if head == "none" or kwargs.get("fused_lm_head"):
        raise ValueError(f"logits_to_keep needs logits, and this call of {type(model).__name__} makes none.")
    kept = uncompiled(KeptPositions)(keep, shard)
    if kwargs.get("labels") is None and "logits_to_keep" in inspect.signature(type(model).forward).parameters:
        kwargs["logits_to_keep"] = kept.local
    return kept


def _balance_over_ranks(model: Any, output: Any, shard: Shard, weight: float | None) -> None:
    """Replace a mixture of experts' auxiliary loss, which is of one shard."""
    router_logits, shard.router_logits = output.get("router_logits") or shard.router_logits, None
    if router_logits:
        top_k = router_setting(model, "num_experts_per_tok")
        aux_loss = _balancing_loss(router_logits, shard.valid, top_k, shard.groups)
        if output.loss is not None:
            weight = router_setting(model, "router_aux_loss_coef") if weight is None else weight
            output.loss = output.loss + weight * (aux_loss - output.aux_loss)
        output.aux_loss = aux_loss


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
