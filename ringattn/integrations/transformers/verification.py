"""The two runs that `verify` compares: the model as it was, and the sharded one."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from ringattn.comm import Group, agreement
from ringattn.integrations.parallel_model import Run, backward, probe_loss
from ringattn.integrations.transformers.anatomy import outermost_model
from ringattn.integrations.transformers.batch import IGNORE, KEY, LOSS_KEYS, filler_of, one_document_a_sample
from ringattn.integrations.transformers.parallelism import Parallelism, batches_of, is_on, settings_of, switch


def runs(parallelism: Parallelism, outer: nn.Module, model: Any, batch: Mapping[str, Any]) -> tuple[Run, Run]:
    """`outer` is what `parallelize` was given, and `model` the part of it that has the hooks."""
    device = parallelism.device(model)
    if model is not outermost_model(outer):  # Its head pools the backbone's gathered output.
        inputs = {name: v.to(device) if isinstance(v, Tensor) else v for name, v in batch.items()}

        def run_pooled(is_sharded: bool) -> Tensor:
            with _as_eager(model, is_sharded):
                output = outer(**inputs | {"return_dict": True})
                return backward(output.loss if "loss" in output else probe_loss(output[0]))

        return partial(run_pooled, False), partial(run_pooled, True)

    with agreement(parallelism.group, device):
        whole = parallelism.read(model, batch)
        if whole.block_mask is not None:
            raise ValueError("The unsharded model takes no block_mask. Run verify on a batch without one.")
    if not (takes_own := batches_of(model) == "own"):
        parallelism.shard(model, batch, None, Group())  # It raises if the ranks' batches differ.
    tokens = {name: tensor.detach() for name, tensor in whole.tokens.items()}
    # A padded query may see no key, and there attention implementations differ among themselves.
    valid = tokens["attention_mask"].bool()
    labels = {name: tokens[name].masked_fill(~valid, IGNORE) for name in tokens.keys() & LOSS_KEYS}
    has_labels = "labels" in labels and bool((labels["labels"] != IGNORE).any())
    has_loss = settings_of(model)["head"] != "none" and has_labels

    def run_whole() -> Tensor:
        # Many models let packed documents see each other, so each becomes a sample of its own.
        alone = {
            name: one_document_a_sample(t, whole.documents, filler_of(name))
            for name, t in (tokens | labels).items()
        }
        with _as_eager(model, is_sharded=False):
            output = outer(**whole.for_model(alone, device) | {"use_cache": False, "return_dict": True})
            kept = alone["attention_mask"].bool().to(device)
            return backward(output.loss if has_loss else probe_loss(_per_token(output)[kept]))

    def run_sharded() -> Tensor:
        given = {name: v.detach() if isinstance(v, Tensor) else v for name, v in batch.items()}
        given |= labels | {"num_items_in_batch": None}
        with _as_eager(model, is_sharded=True):
            inputs: Any = given if takes_own else parallelism.shard(model, given, None, Group())
            output = outer(**inputs | {"return_dict": True} | ({} if has_loss else dict.fromkeys(labels)))
            if has_loss:
                return backward(output.loss)
            per_token = _per_token(output) if takes_own else inputs[KEY].unshard(_per_token(output))
            return backward(probe_loss(per_token[valid.to(device)]))

    return run_whole, run_sharded


@contextmanager
def _as_eager(model: Any, is_sharded: bool) -> Iterator[None]:
    """Eager attention is the reference, since it alone applies every model's options."""
    settings, was_on = settings_of(model), is_on(model)
    implementation, settings["implementation"] = settings["implementation"], "eager"
    switch(model, on=is_sharded)
    try:
        yield
    finally:
        settings["implementation"] = implementation
        switch(model, on=was_on)


def _per_token(output: Any) -> Tensor:
    return output.logits if "logits" in output else output.last_hidden_state
