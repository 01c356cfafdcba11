"""The two runs that `verify` compares: the model as it was, and the sharded one."""

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import Tensor

from ringattn.comm import Group
from ringattn.integrations.parallel_model import Run, backward, probe_loss
from ringattn.integrations.transformers.batch import IGNORE, LOSS_KEYS, filler_of, one_document_a_sample
from ringattn.integrations.transformers.link import attend_with
from ringattn.integrations.transformers.shard import NAME
from ringattn.integrations.transformers.support import head_of, outermost_model

if TYPE_CHECKING:
    from ringattn.integrations.transformers.model import TransformersModel


def runs(cp: "TransformersModel", batch: Mapping[str, Any]) -> tuple[Run, Run]:
    if head_of(outermost_model(cp._model)) == "pooled":
        return partial(_run_pooled, cp, batch, "eager"), partial(_run_pooled, cp, batch, NAME)
    cp._wrap_outermost()
    cp._shard(batch, None, Group())  # Bad batches raise here, on every rank.
    whole, device = cp._whole(batch), cp._device()
    if whole.block_mask is not None:
        raise ValueError("The unsharded model takes no block_mask. Run verify on a batch without one.")
    tokens = {name: tensor.detach() for name, tensor in whole.tokens.items()}
    # A padded query may see no key, and there attention implementations differ among themselves.
    valid = tokens["attention_mask"].bool()
    labels = {name: tokens[name].masked_fill(~valid, IGNORE) for name in tokens.keys() & LOSS_KEYS}
    has_loss = cp._head != "none" and "labels" in labels and bool((labels["labels"] != IGNORE).any())

    def run_whole() -> Tensor:
        # Many models let packed documents see each other, so each becomes a sample of its own.
        alone = {
            name: one_document_a_sample(t, whole.documents, filler_of(name))
            for name, t in (tokens | labels).items()
        }
        inputs = whole.for_model(alone, device)
        with cp.disabled():
            attend_with(cp._inner, "eager")
            output = cp._model(**inputs | {"use_cache": False, "return_dict": True})
            kept = alone["attention_mask"].bool().to(device)
            return backward(output.loss if has_loss else probe_loss(_per_token(output)[kept]))

    def run_sharded() -> Tensor:
        given = {name: v.detach() if isinstance(v, Tensor) else v for name, v in batch.items()}
        shard = cp._shard(given | labels | {"num_items_in_batch": None}, None, Group())
        output = cp._model(**shard | {"return_dict": True})
        if has_loss:
            return backward(output.loss)
        return backward(probe_loss(cp.unshard(_per_token(output), shard)[valid.to(device)]))

    return run_whole, run_sharded


def _run_pooled(cp: "TransformersModel", batch: Mapping[str, Any], implementation: str) -> Tensor:
    inputs = {name: v.to(cp._device()) if isinstance(v, Tensor) else v for name, v in batch.items()}
    with cp.disabled():
        attend_with(cp._inner, implementation)
        output = cp._model(**inputs | {"return_dict": True})
        return backward(output.loss if "loss" in output else probe_loss(output[0]))


def _per_token(output: Any) -> Tensor:
    return output.logits if "logits" in output else output.last_hidden_state
