"""Stop a shard at any transformers model that would take it for a whole sequence."""

from functools import cache
from typing import Any

from transformers import PreTrainedModel

from ringattn._torch.compiler import uncompiled
from ringattn.integrations.transformers.anatomy import head_of, multimodal_parts
from ringattn.integrations.transformers.batch import KEY
from ringattn.integrations.transformers.context import find_context
from ringattn.integrations.transformers.install import PART, hook_outermost, ordinary_attention, own_configs
from ringattn.integrations.transformers.known_models import has_stock_loss, is_stock
from ringattn.integrations.transformers.migration import migrate
from ringattn.integrations.transformers.parallelism import SETTINGS, hooked_model, is_on
from ringattn.integrations.transformers.shards import check_labels


@cache
def guard_all_models() -> None:
    """Such a model was never parallelized, so only its class can notice. Other calls pass through."""

    def call(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        if KEY in kwargs:
            if hasattr(model, SETTINGS):
                hook_outermost(model)
            elif getattr(model, PART, None) != "backbone":
                _check_receiver(model, kwargs)
        elif is_on(model) and not (hasattr(model, SETTINGS) or hasattr(model, PART)):
            _restore_attention(model, kwargs)
        return super(PreTrainedModel, model).__call__(*args, **kwargs)

    PreTrainedModel.__call__ = call  # type: ignore[method-assign]


@uncompiled
def _restore_attention(model: Any, keywords: dict[str, Any]) -> None:
    """TRL builds a reference model with the attention of its policy, but of course without the hooks."""
    migrate(model)
    if hooked_model(model) is None and find_context(keywords) is None:
        own_configs(model)
        for part in [part for part in model.modules() if isinstance(part, PreTrainedModel) and is_on(part)]:
            part.config._attn_implementation = {"": ordinary_attention(part)}


@uncompiled
def _check_receiver(model: Any, keywords: dict[str, Any]) -> None:
    migrate(model)
    if (hooked := hooked_model(model)) is model:
        return
    if hooked is None:
        raise ValueError(
            "A batch from shard_batch reached a model that is not context-parallel, and that would see "
            "only this rank's tokens. Parallelize this model too, or give it the whole batch."
        )
    if not is_stock(model):  # A head of one's own may unshard the backbone's output.
        return
    balances = keywords.get("output_router_logits") or getattr(model.config, "output_router_logits", False)
    needs_hooks = head_of(model) == "token" or not has_stock_loss(model)  # Its loss, that is.
    if (
        head_of(model) == "pooled"
        or multimodal_parts(model)
        or balances
        or (needs_hooks and keywords.get("labels") is not None)
    ):
        raise ValueError(
            f"{type(model).__name__} got a shard, but only its backbone is context-parallel, so its "
            "head would see this rank's tokens alone. Parallelize the whole model, with "
            "whole_batches=True if it pools the sequence."
        )
    check_labels(head_of(model), keywords)
