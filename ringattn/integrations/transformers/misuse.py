"""Notice a shard that has reached a model which would take it for a whole sequence."""

import inspect
from typing import Any, NoReturn

from torch import nn
from transformers import PreTrainedModel

from ringattn.integrations.transformers.multimodal import multimodal_parts
from ringattn.integrations.transformers.support import head_of

# A keyword whose truth every backbone tests before it computes, and that no batch needs.
TRIPWIRE_KEY = "debug_io"


class Tripwire:
    """A shard carries one, and a context-parallel model takes it out."""

    def __bool__(self) -> NoReturn:
        raise ValueError(
            "A batch from shard_batch reached a model that is not context-parallel, and that would see "
            "only this rank's tokens. Parallelize this model too, or give it the whole batch."
        )


def check_caller(backbone: nn.Module, keywords: dict[str, Any]) -> None:
    """Raise if the backbone was given its shard by a head that needs the whole sequence."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        head = frame.f_locals.get("self") if frame.f_code.co_name == "forward" else None
        if isinstance(head, PreTrainedModel) and head is not backbone and head.base_model is backbone:
            is_theirs = frame.f_globals["__name__"].startswith("transformers.")  # A user's head may unshard.
            balances = keywords.get("output_router_logits") or getattr(
                head.config, "output_router_logits", False
            )
            if is_theirs and (head_of(head) == "pooled" or multimodal_parts(head) or balances):
                raise ValueError(
                    f"{type(head).__name__} got a shard, but only its backbone is context-parallel, so its "
                    "head would see this rank's tokens alone. Parallelize the whole model, with "
                    "whole_batches=True if it pools the sequence."
                )
