"""What a model keeps of `parallelize`, so that its copies and pickles know what they are."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from ringattn.integrations.transformers.multimodal import multimodal_parts
from ringattn.integrations.transformers.shard import NAME

if TYPE_CHECKING:
    from ringattn.integrations.transformers.model import TransformersModel


class Link:
    """A plain attribute of the model, and so no part of its state dict."""

    def __init__(self, cp: "TransformersModel | None", ordinary: str, whole_batches: bool) -> None:
        self.cp = cp  # A pickle has none, since a mesh belongs to one process.
        self.ordinary = ordinary  # The attention implementation that the model had.
        self.whole_batches = whole_batches
        self.is_copy = False  # A copy has no `ContextParallelModel` that its user could switch it off with.

    def __deepcopy__(self, memo: dict[int, Any]) -> "Link":
        twin = memo[id(self)] = copy.copy(self)
        twin.cp = self.cp and self.cp._for_copy(memo)
        return twin

    def __getstate__(self) -> dict[str, Any]:
        # A Trainer switches whole batches on for its own model only.
        whole_batches = self.cp._whole_batches if self.cp else self.whole_batches
        return vars(self) | {"cp": None, "is_copy": True, "whole_batches": whole_batches}


def link_of(model: Any) -> Link | None:
    """A model that the first release pickled has none."""
    return getattr(model, "_ringattn", None)


def is_on(model: Any) -> bool:
    return model.config._attn_implementation == NAME


def attend_with(model: Any, implementation: str) -> None:
    """Switch context parallelism on, with `NAME`, or off."""
    if multimodal := multimodal_parts(model):
        multimodal.language_model.config._attn_implementation = implementation
        for config in (model.config, model.config.get_text_config()):  # These choose the masks.
            config._attn_implementation = {"": implementation}  # The towers keep their own attention.
    else:
        model.config._attn_implementation = implementation


@contextmanager
def switched_off(model: Any, link: Link) -> Iterator[None]:
    attend_with(model, link.ordinary)
    try:
        yield
    finally:
        attend_with(model, NAME)
