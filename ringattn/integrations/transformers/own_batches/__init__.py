"""Call a model on this rank's own batch, while all ranks share the work.

The model runs on its own batch up to its decoder, so a vision encoder keeps its images. There all ranks'
tokens are pooled. What comes back depends on what is wanted:

- If every rank wants only a language model's loss, the head runs on the pooled shard too, and each token's
  loss comes back. Padding is dropped.
- Otherwise the hidden states do, and any head runs as it would alone. It may read padding, which stays.

Gradients flow back along the same routes. So the ranks' gradients add up to those of all their losses.
"""

from enum import IntEnum
from typing import Any

import torch
from torch import nn

from ringattn._torch.compiler import outside_graph
from ringattn.comm import Group, agreement
from ringattn.integrations.replicas import replicas_of
from ringattn.integrations.transformers.anatomy import Head, decoder_of
from ringattn.integrations.transformers.batch import IGNORE, LOSS_KEYS, WholeBatch
from ringattn.integrations.transformers.fused_head import FUSED
from ringattn.integrations.transformers.known_models import users_hooks
from ringattn.integrations.transformers.outputs import kept_positions
from ringattn.integrations.transformers.own_batches.forward import Forward, PooledForward
from ringattn.integrations.transformers.own_batches.pooled_shard import PooledShard
from ringattn.integrations.transformers.padding import asks_for
from ringattn.integrations.transformers.parallelism import Parallelism, checked_count
from ringattn.integrations.transformers.refusals import check_adapters
from ringattn.integrations.transformers.shards import can_tile_head, head_in
from ringattn.integrations.transformers.trial import objection_to


class Wish(IntEnum):
    """What a rank wants of a call. All ranks serve the largest."""

    LOSS = 0
    LOSS_AND_SOME_LOGITS = 1
    EVERYTHING = 2


@outside_graph
def run_own_batch(
    as_compiled: Any,
    parallelism: Parallelism,
    model: Any,
    module: Any,
    forward: Forward,
    batch: dict[str, Any],
) -> Any:
    """`forward` is that of `module`, which is the parallelized model or its backbone."""
    return_dict, device = batch.pop("return_dict", None), parallelism.device(model)
    with agreement(parallelism.group, device) as fields:
        check_adapters(model, own_batches=True)
        own, head = parallelism.read(model, batch), head_in(model, module)
        _check_batch(module, head, own)
        wish = _wish(module, head, own)
        settings = {name: value for name, value in own.rest.items() if isinstance(value, int | float | str)}
        settings.pop("logits_to_keep", None)
        fields["the model's call"] = f"{type(module).__name__} with {sorted(settings.items())}"
        fields["gradients"] = "on" if torch.is_grad_enabled() else "off"
        fields["the model's sizes"] = str(parallelism.cost)
    wish = Wish(max(parallelism.group.all_gather_json(wish, device)))
    # A trial run may gather weights, so either all ranks make it or none does.
    if wish != Wish.EVERYTHING and not _has_loss_for_each_token(module, forward, batch):
        wish = Wish.EVERYTHING
    shows_padding = wish != Wish.LOSS or asks_for("hidden_states", model, batch)
    shard = PooledShard(parallelism, model, own, drops_padding=not shows_padding)
    replicas = replicas_of(model, parallelism.group, Group())
    replicas.before_batch(with_dp_ranks=False)
    replicas.before_forward()

    run = PooledForward(shard, model, module, forward, as_compiled)
    inputs = own.for_model({name: t for name, t in own.tokens.items() if name not in LOSS_KEYS}, device)
    inputs["use_cache"] = False
    if wish == Wish.EVERYTHING:
        output = run.with_own_head(inputs, {name: batch[name] for name in batch.keys() & LOSS_KEYS})
    elif wish == Wish.LOSS_AND_SOME_LOGITS:
        output = run.with_own_head_in_tiles(inputs)
    else:
        output = run.with_pooled_head(inputs, is_shifted=batch.get("shift_labels") is not None)
    return (
        output if (module.config.return_dict if return_dict is None else return_dict) else output.to_tuple()
    )


def _check_batch(module: Any, head: Head, own: WholeBatch) -> None:
    """Here a bad token raises on all ranks. Later it would only on the one that happens to hold it."""
    checked_count(own.num_items_in_batch)
    kept_positions(own.rest.get("logits_to_keep"), own.seq_len)
    if own.block_mask is not None:
        raise ValueError("block_mask does not work with own batches. Use whole_batches=True, or shard_batch.")
    words = module.config.get_text_config().vocab_size
    # A multimodal model may give its images' tokens numbers beyond the vocabulary.
    limits = {} if own.is_multimodal else {"input_ids": words}
    if head != "none":
        limits["labels"] = module.config.num_labels if module.get_output_embeddings() is None else words
    tables = (name for name, m in decoder_of(module).named_modules() if isinstance(m, nn.Embedding))
    if any(name.endswith(("wpe", "positions", "position_embeddings")) for name in tables):
        limits["position_ids"] = module.config.get_text_config().max_position_embeddings
    if types := getattr(module.config, "type_vocab_size", None):
        limits["token_type_ids"] = types
    for name in limits.keys() & own.tokens.keys():
        values = own.tokens[name]
        nothing = {"labels": IGNORE, "position_ids": -1}.get(name, 0)  # OPT gives padding -1.
        is_valid = (values >= 0) & (values < limits[name]) | (values == nothing)
        if values.is_floating_point() or not is_valid.all():
            raise ValueError(f"{name} must be whole numbers from 0 to {limits[name] - 1}.")


def _wish(module: Any, head: Head, own: WholeBatch) -> Wish:
    projection = module.get_output_embeddings() if head == "causal" else None
    if projection is None or "labels" not in own.tokens or users_hooks(projection.modules()):
        return Wish.EVERYTHING
    if kept_positions(own.rest.get("logits_to_keep"), own.seq_len) is not None:
        return Wish.EVERYTHING if own.rest.get(FUSED) else Wish.LOSS_AND_SOME_LOGITS
    # The stock Trainer cannot ask for the logits that its metrics read.
    is_evaluation = not module.training and not torch.is_grad_enabled()
    return Wish.EVERYTHING if is_evaluation and not own.rest.get(FUSED) else Wish.LOSS


def _has_loss_for_each_token(module: Any, forward: Forward, batch: dict[str, Any]) -> bool:
    if objection_to(module, "causal", forward, batch):
        return False
    return bool(batch.get(FUSED)) or can_tile_head(module, forward, batch)
