"""Run a model on this rank's shard, so that the mean of the ranks' losses is the one-process loss."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ringattn._torch.compiler import uncompiled
from ringattn._torch.data_parallel import gathers_inside
from ringattn.integrations.dropout import with_own_generator
from ringattn.integrations.replicas import replicas_of
from ringattn.integrations.transformers.anatomy import Head
from ringattn.integrations.transformers.batch import IGNORE, KEY
from ringattn.integrations.transformers.context import RUNNING, Shard, running
from ringattn.integrations.transformers.experts import balancing_loss, replace_auxiliary_loss
from ringattn.integrations.transformers.fused_head import FUSED
from ringattn.integrations.transformers.known_models import users_hooks
from ringattn.integrations.transformers.memory import forward_in_little_memory
from ringattn.integrations.transformers.memory.head import forward_without_logits
from ringattn.integrations.transformers.outputs import KeptPositions
from ringattn.integrations.transformers.parallelism import is_on, settings_of
from ringattn.integrations.transformers.trial import has_plain_loss


def head_in(model: Any, module: Any) -> Head:
    """`module` is the parallelized model or its backbone."""
    return settings_of(model)["head"] if module is model else "none"


def run_shard(model: Any, module: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """`forward` is that of `module`, which is the parallelized model or its backbone."""
    shard: Shard = kwargs.pop(KEY)
    head = head_in(model, module)
    balances_experts = module is model and settings_of(model)["balances_experts"]
    _check_call(module, shard, kwargs)
    check_labels(head, kwargs)
    replicas_of(model, *shard.groups).before_forward()
    return_dict, kept = kwargs.pop("return_dict", None), _kept_positions(module, head, shard, kwargs)
    if "num_items_in_batch" in kwargs:
        kwargs["num_items_in_batch"] = _unrounded(kwargs["num_items_in_batch"], shard)
    # Causal heads divide their sum by num_items_in_batch. The others take a mean, which is weighted below.
    items = kwargs.pop("num_items_in_batch", None) if head == "token" else None
    tiles_head = False
    if shard.memory is not None and not shard.step:
        tiles_head = head == "causal" and not shard.wants_logits and can_tile_head(module, forward, kwargs)
    if shard.is_multimodal and "logits_to_keep" in kwargs:
        forward = partial(_projecting_only_kept, module.get_output_embeddings(), forward)
    if balances_experts:
        kwargs = as_if_unpadded(shard, kwargs)
    output = call_on_shard(shard, module, forward, tiles_head, kept and kept.local, *args, **kwargs)

    if items is not None and output.loss is not None:
        count = (kwargs["labels"] != IGNORE).sum()
        output.loss = torch.where(count > 0, output.loss, 0) * (count / items)
    if balances_experts:
        router_logits, shard.router_logits = output.get("router_logits") or shard.router_logits, None
        if router_logits and output.get("aux_loss") is not None:
            aux_loss = balancing_loss(model, router_logits, shard.valid, shard.groups)
            replace_auxiliary_loss(model, output, aux_loss, kwargs)
    if kept:
        is_cut = "logits_to_keep" in kwargs or tiles_head
        output.logits = kept.unshard(output.logits if is_cut else output.logits[:, kept.local])
    if "pooler_output" in output and (
        shard.documents or not (shard.is_gathered and hasattr(module, "pooler"))
    ):
        # It has pooled this rank's first token, not the sequence's.
        output = type(output)(**{name: value for name, value in output.items() if name != "pooler_output"})
    return (
        output if (module.config.return_dict if return_dict is None else return_dict) else output.to_tuple()
    )


def as_if_unpadded(shard: Shard, kwargs: dict[str, Any]) -> dict[str, Any]:
    """For a head whose auxiliary loss would be NaN on a shard of padding. Its backbone gets the true mask."""
    return kwargs | {"attention_mask": torch.ones_like(shard.valid)}


def call_on_shard(
    shard: Shard,
    module: Any,
    forward: Callable[..., Any],
    tiles_head: bool,
    kept: Any,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """The forward itself, in the shard's context. With `tiles_head`, it builds only the `kept` logits."""
    if shard.memory is not None and not shard.step:
        forward = partial(forward_in_little_memory, module, forward, shard, tiles_head, kept)
    elif tiles_head:
        forward = partial(forward_without_logits, module, forward, kept)
    if shard.draws_per_token:
        forward = partial(with_own_generator, shard.groups[0].rank, shard.valid.device, forward)
    with running(shard):
        return forward(*args, **kwargs, **{RUNNING: shard}, return_dict=True)


@uncompiled
def can_tile_head(model: Any, forward: Callable[..., Any], kwargs: dict[str, Any]) -> bool:
    """TRL's fused head has tiles of its own. Under ZeRO-3, a head's adapters would gather for each tile."""
    if kwargs.get("labels") is None or kwargs.get(FUSED) or not has_plain_loss(model, forward, kwargs):
        return False
    head = model.get_output_embeddings()
    return not (gathers_inside(head) or users_hooks(head.modules()))


def check_labels(head: Head, keywords: Mapping[str, Any]) -> None:
    """Labels must have been shifted and counted on the whole sequence."""
    if head == "none" or keywords.get("labels") is None:
        return
    if keywords.get("num_items_in_batch") is None or (
        head == "causal" and keywords.get("shift_labels") is None
    ):
        raise ValueError(
            "The model got labels for a shard without the shift_labels and num_items_in_batch that go with "
            "them. Put the labels in the batch that you give shard_batch, and pass on all that it returns."
        )


def _projecting_only_kept(
    head: Any, forward: Callable[..., Any], /, *args: Any, logits_to_keep: Tensor, **kwargs: Any
) -> Any:
    """Given the keyword, some models pass it on to their language model, or apply it to the whole batch."""
    with head.register_forward_pre_hook(lambda _, hidden: hidden[0][:, logits_to_keep]):
        return forward(*args, **kwargs)


def _check_call(module: Any, shard: Shard, kwargs: dict[str, Any]) -> None:
    if not is_on(module):
        raise ValueError(
            "The batch is sharded, but context parallelism is off: this call is inside cp.disabled(), or the "
            "attention implementation was changed after parallelize."
        )
    for name in () if shard.step else ("past_key_values", "cache", "use_cache"):
        if (value := kwargs.get(name)) is not None and (not isinstance(value, int) or value):
            raise ValueError(f"{name} does not work on a sharded sequence. Drop it, or use cp.generate.")
    if not isinstance(mask := kwargs.get("attention_mask"), Tensor) or mask.dim() != 2:
        raise ValueError(
            f"{type(module).__name__} got a shard without its attention_mask. If a model around it replaced "
            "that, it took the shard for the whole sequence: parallelize that model instead."
        )


def _unrounded(count: Any, shard: Shard) -> Any:
    """FSDP2's mixed precision casts every input, and bfloat16 cannot hold a count above 256."""
    if not isinstance(count, Tensor) or shard.num_items is None or count.dtype == shard.num_items.dtype:
        return count
    return torch.where(count == shard.num_items.to(count.dtype), shard.num_items, count.float())


def _kept_positions(module: Any, head: Head, shard: Shard, kwargs: dict[str, Any]) -> KeptPositions | None:
    """It leaves `logits_to_keep` among the keywords only where the head can project just those positions."""
    keep = kwargs.pop("logits_to_keep", None)
    if not isinstance(keep, Tensor) and not keep:
        return None
    if head == "none" or kwargs.get(FUSED):
        raise ValueError(f"logits_to_keep needs logits, and this call of {type(module).__name__} makes none.")
    kept = uncompiled(KeptPositions)(keep, shard)
    if (
        kwargs.get("labels") is None
        and "logits_to_keep" in inspect.signature(type(module).forward).parameters
    ):
        kwargs["logits_to_keep"] = kept.local
    return kept
