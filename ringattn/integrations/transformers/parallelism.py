"""What a model keeps of `parallelize`: plain settings that are pickled, and the meshes, which are not."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from numbers import Real
from typing import Any, Literal, TypedDict

import torch
from torch import Tensor, nn

from ringattn.api.planning import plan_calls
from ringattn.comm import Group, Mesh, agreement
from ringattn.integrations.dropout import draws_per_token
from ringattn.integrations.same_inputs import same_inputs
from ringattn.integrations.transformers.anatomy import (
    Head,
    attention_layers,
    language_model_of,
    multimodal_parts,
    name_of,
    recurrent_layers,
)
from ringattn.integrations.transformers.batch import IGNORE, KEY, WholeBatch, filler_of
from ringattn.integrations.transformers.context import NAME, Shard
from ringattn.integrations.transformers.padding import without_padding
from ringattn.integrations.transformers.refusals import check_adapters
from ringattn.masks.reading import pattern_of
from ringattn.memory.recipe import Memory
from ringattn.plan.pool import Cost
from ringattn.sharders import BalancedSharder, EquipartitionSharder, Sharder, ZigzagSharder, plan_of
from ringattn.sharders.batch_plan import BatchPlan

SETTINGS, PARALLELISM = "_ringattn_settings", "_ringattn_parallelism"  # The model's two attributes.
Batches = Literal["shards", "whole", "own"]  # What the model's forward takes.
_PLANS_KEPT = 2  # Batches may be sharded so far ahead of the one that is running.


class Settings(TypedDict):
    implementation: str  # The attention implementation that the model had.
    batches: Batches
    head: Head
    balances_experts: bool


@dataclass(eq=False)
class Parallelism:
    """How one model's batches are spread over the ranks."""

    cp: Any  # What `parallelize` returned. A deep copy of the model has none.
    mesh: Mesh
    group: Group
    dp_group: Group
    options: dict[str, Any]  # For `attention`.
    sharder: Callable[..., Sharder] | None
    link_speed: float | tuple[float, ...] | None
    memory: Memory | str | None = None
    cost: Cost | None = None  # For own batches.
    # What the caller has asked for. A trainer asks for its own model, and not for the model's copies.
    whole_batches: bool = False
    wants_logits: bool = False  # Even beside labels.
    in_lockstep: bool = False  # Whether all data-parallel ranks make the same calls.
    generates: bool = False
    generation: Callable[..., Any] | None = None  # Within `generate`, what runs each forward.
    # Newest first. A new batch is planned for the calls of the last one that has run.
    recent_plans: list[BatchPlan] = field(default_factory=list)

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        return type(None), ()  # A mesh belongs to one process.

    def __deepcopy__(self, memo: dict[int, Any]) -> "Parallelism":
        ranks, options = (self.mesh, self.group, self.dp_group), copy.copy(self.options)
        return Parallelism(None, *ranks, options, self.sharder, self.link_speed, self.memory, self.cost)

    @contextmanager
    def asking(self, **changes: Any) -> Iterator[None]:
        before = {name: getattr(self, name) for name in changes}
        vars(self).update(changes)
        try:
            yield
        finally:
            vars(self).update(before)

    def device(self, model: Any) -> torch.device:
        """The mesh's device, since parameters may be offloaded. A gloo mesh may serve a model on any."""
        own, kind = model.device, self.group.device_type
        return own if kind in ("cpu", own.type) else torch.device(kind)

    def read(self, model: Any, batch: Mapping[str, Any]) -> WholeBatch:
        return WholeBatch(batch, model, self.mesh, shifts_labels(model), bool(multimodal_parts(model)))

    def shard(
        self,
        model: Any,
        batch: Mapping[str, Any],
        items: int | Tensor | None,
        dp_group: Group,
        drops_padding: bool = False,
    ) -> dict[str, Any]:
        """The model's keywords on this rank. The loss counts the labels of all ranks of `dp_group`."""
        device, language_model = self.device(model), language_model_of(model)
        earlier, self.recent_plans = self.recent_plans, []  # An error may leave the ranks with other ones.
        with agreement(dp_group, device) as in_all, same_inputs(self.group, batch, device) as in_group:
            check_adapters(model)
            whole = self.read(model, batch)
            whole = without_padding(whole, model) if drops_padding and not self.sharder else whole
            items = checked_count(whole.num_items_in_batch if items is None else items)
            sharder = self._sharder_for(whole, language_model)
            kv_sharder = whole.kv_sharder(sharder)
            has_dropout = self.group.size > 1 and draws_per_token(language_model, device)
            # Before the comparison, which waits for the GPU to finish the last step.
            queries, keys = plan_of(sharder), plan_of(kv_sharder or sharder)
            like = next((plan for plan in earlier if plan.calls_made or plan.operations()), queries)
            plan_calls(list(like.calls_made), queries, keys, whole.shape[0])

            in_all.update({"having labels": str("labels" in whole.tokens), "num_items_in_batch": str(items)})
            in_group.update(in_all | queries.fields | {"the last batch's calls": str(like.operations())})
            mask = None if whole.block_mask is None else pattern_of(whole.block_mask)
            in_group["the batch's block_mask"] = str(mask)
            if not isinstance(keep := whole.rest.get("logits_to_keep", 0), Tensor):
                in_group["logits_to_keep"] = str(keep)
        for plan in (queries, keys):
            plan.inherit(like.operations())
        self.recent_plans = [queries, *earlier[:_PLANS_KEPT]]

        shard = Shard(whole, sharder, kv_sharder, self.options, (self.group, dp_group), device)
        shard.draws_per_token, shard.implementation = has_dropout, settings_of(model)["implementation"]
        shard.memory, shard.wants_logits, shard.made_for = self.memory, self.wants_logits, id(model)
        tokens = {
            name: tensor
            if whole.is_multimodal and name not in shard.local_keys
            else shard.take(tensor, 1, filler_of(name))
            for name, tensor in whole.tokens.items()
        }
        inputs = whole.for_model(tokens, device)
        if "labels" in tokens:
            if items is None:
                items = total(int((whole.tokens["labels"] != IGNORE).sum()), dp_group, device)
            # A tensor, so that a new count causes no recompile.
            share = (items or 1) / (self.group.size * dp_group.size)
            shard.num_items = torch.tensor(share, dtype=torch.float32, device=device)
            inputs["num_items_in_batch"] = shard.num_items
        return inputs | {"use_cache": False, KEY: shard}

    def _sharder_for(self, batch: WholeBatch, language_model: nn.Module) -> Sharder:
        build: Callable[..., Sharder]
        recurrent = recurrent_layers(language_model)
        if batch.block_mask is not None and recurrent:
            raise ValueError(
                f"block_mask does not work with {name_of(recurrent[0])}, which mixes tokens in their "
                "order whatever the mask. Mark documents with position_ids."
            )
        if batch.block_mask is not None and self.sharder in (None, BalancedSharder):
            build = partial(BalancedSharder, block_mask=batch.block_mask)
        elif self.sharder:
            build = self.sharder
        elif batch.documents:
            build = BalancedSharder
        else:
            build = ZigzagSharder if _has_causal_attention(language_model) else EquipartitionSharder
        if self.link_speed is not None:
            build = partial(build, link_speed=self.link_speed)
        # transformers takes a single token for a step of decoding, and a recurrent layer then masks nothing.
        return batch.sharder(build, least=2 if recurrent else 1, is_prompt=self.generation is not None)


def settings_of(model: Any) -> Settings:
    return getattr(model, SETTINGS)


def parallelism_of(model: Any) -> Parallelism | None:
    """None for a model that was pickled, or never parallelized."""
    return getattr(model, PARALLELISM, None)


def hooked_model(module: nn.Module) -> Any:
    """The model that has ringattn's hooks, in this module or inside it, or None."""
    return next((each for each in module.modules() if SETTINGS in vars(each)), None)


def is_copy(model: Any) -> bool:
    """A copy has no `ContextParallelModel` that its user could switch it off with."""
    return (parallelism := parallelism_of(model)) is None or parallelism.cp is None


def batches_of(model: Any) -> Batches:
    parallelism = parallelism_of(model)
    return "whole" if parallelism and parallelism.whole_batches else settings_of(model)["batches"]


@contextmanager
def switched_off(model: Any) -> Iterator[None]:
    was_on = is_on(model)
    switch(model, on=False)
    try:
        yield
    finally:
        switch(model, on=was_on)


def shifts_labels(model: Any) -> bool:
    if (head := settings_of(model)["head"]) == "none":
        language_model = language_model_of(model)
        return _has_causal_attention(language_model) or bool(recurrent_layers(language_model))
    return head == "causal"


def is_on(model: Any) -> bool:
    return model.config._attn_implementation == NAME


def switch(model: Any, on: bool) -> None:
    implementation = NAME if on else settings_of(model)["implementation"]
    if multimodal := multimodal_parts(model):
        multimodal.language_model.config._attn_implementation = implementation
        for config in (model.config, model.config.get_text_config()):  # These choose the masks.
            config._attn_implementation = {"": implementation}  # The towers keep their own attention.
    else:
        model.config._attn_implementation = implementation


def total(count: int, group: Group, device: torch.device) -> int:
    if group.size == 1:
        return count
    return int(group.all_reduce(torch.tensor(count, device=group.control_device(device))))


def _has_causal_attention(language_model: nn.Module) -> bool:
    return any(layer.is_causal for layer in attention_layers(language_model))


def checked_count(items: Any) -> Any:
    count = items.item() if isinstance(items, Tensor) and items.numel() == 1 else items
    if count is not None and not (isinstance(count, Real) and 0 <= float(count) < math.inf):
        raise ValueError(f"num_items_in_batch is {items!r}; expected the number of labels in the whole step.")
    return None if count is None else float(count)
