"""What `parallelize` returns for a transformers model."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ringattn.comm import Group, agree
from ringattn.integrations.dropout import draws_per_token
from ringattn.integrations.parallel_model import (
    ContextParallelModel,
    Run,
    is_wrapped,
    wrap_forward,
)
from ringattn.integrations.replicas import replicas_of
from ringattn.integrations.same_inputs import require_same_inputs
from ringattn.integrations.transformers.batch import (
    IGNORE,
    KEY,
    LOSS_KEYS,
    WholeBatch,
    filler_of,
    targets,
)
from ringattn.integrations.transformers.forward import sharded_forward
from ringattn.integrations.transformers.link import Link, attend_with, is_on, link_of
from ringattn.integrations.transformers.misuse import TRIPWIRE_KEY, Tripwire
from ringattn.integrations.transformers.multimodal import (
    Multimodal,
    multimodal_parts,
)
from ringattn.integrations.transformers.recurrent import mixers_of
from ringattn.integrations.transformers.runs import runs
from ringattn.integrations.transformers.shard import NAME, Shard, name_of
from ringattn.integrations.transformers.support import (
    attention_layers,
    backbone_of,
    balances_experts,
    check_model,
    head_of,
    outermost_model,
)
from ringattn.integrations.transformers.wrappers import own_configs, wrap_parts
from ringattn.layers.call import uncompiled
from ringattn.masks.reading import pattern_of
from ringattn.sharders import BalancedSharder, EquipartitionSharder, Sharder, ZigzagSharder


class _Step(NamedTuple):
    """What the caller of a whole batch has asked for, for as long as its call runs."""

    generates: bool = False
    wants_logits: bool = False  # Even beside labels.
    in_lockstep: bool = False  # Whether all data-parallel ranks make the same calls, as in a Trainer.


class TransformersModel(ContextParallelModel):
    """The model takes this rank's shard from `shard_batch`, or with `whole_batches` a whole batch."""

    # Older pickles have none of these.
    _step = _Step()
    _multimodal: Multimodal | None = None
    _mixers: Sequence[nn.Module] = ()

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._inner: Any = outermost_model(self._model)
        outermost = self._inner
        if is_pooled := head_of(outermost) == "pooled":
            self._inner = backbone_of(outermost)  # The head runs on its whole output.
        if getattr(getattr(self._model, "active_peft_config", None), "is_prompt_learning", False):
            raise ValueError(
                "Prompt learning would add its tokens to every shard. Use an adapter such as LoRA."
            )
        self._multimodal = multimodal_parts(self._inner)
        language_model = self._language_model()
        check_model(self._inner, language_model)
        if is_pooled and not self._whole_batches:  # After the checks, so that the advice works.
            raise ValueError(
                f"{type(outermost).__name__} cannot take shards: its head is not known to treat each token "
                "alone, as ForCausalLM, ForMaskedLM and ForTokenClassification do. Pass whole_batches=True."
            )
        self._head, self._mixers = head_of(self._inner), mixers_of(language_model)
        self._is_causal = any(
            getattr(layer, "is_causal", False) for layer in attention_layers(language_model)
        )
        self._shifts = self._head == "causal" or (
            self._head == "none" and (self._is_causal or bool(self._mixers))
        )
        link = link_of(self._inner)
        self._ordinary = link.ordinary if link else language_model.config._attn_implementation

    def shard_batch(
        self, batch: Mapping[str, Any], *, num_items_in_batch: int | Tensor | None = None
    ) -> dict[str, Any]:
        self._wrap_outermost()
        shard = self._shard(batch, num_items_in_batch, self._dp_group)
        self._replicas.before_batch(with_dp_ranks=True)
        return shard

    def count_labels(self, batches: Iterable[Mapping[str, Any]]) -> int:
        labels = (targets(batch, self._shifts) for batch in batches)
        count = sum(int((each != IGNORE).sum()) for each in labels if each is not None)
        return _total(count, self._dp_group, self._device())

    def unshard(self, tensor: Tensor, shard: Mapping[str, Any], dim: int = 1) -> Tensor:
        if KEY not in shard:
            raise ValueError("unshard takes the result of shard_batch, which knows where each token went.")
        return shard[KEY].unshard(tensor, dim)

    def generate(self, input_ids: Tensor | None = None, **options: Any) -> Any:
        if not self._inner.can_generate():
            raise TypeError(
                f"{type(self._inner).__name__} cannot generate, since it has no language-model head."
            )
        with self._asking(generates=True):
            return getattr(self._model, "generate", self._inner.generate)(inputs=input_ids, **options)

    @contextmanager
    def _asking(self, **changes: bool) -> Iterator[None]:
        before, self._step = self._step, self._step._replace(**changes)
        try:
            yield
        finally:
            self._step = before

    @uncompiled
    def _shard_in_group(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """For a whole batch, whose loss is its own and not that of all data-parallel ranks."""
        shard = self._shard(batch, None, Group())
        replicas_of(self._inner, self._group, self._dp_group).before_batch(with_dp_ranks=False)
        shard[KEY].is_gathered = True
        if self._step.in_lockstep:  # The auxiliary loss can then count all ranks' tokens.
            shard[KEY].groups = self._group, self._dp_group
        return shard

    def _shard(self, batch: Mapping[str, Any], items: int | Tensor | None, dp_group: Group) -> dict[str, Any]:
        error: Exception | None = None
        facts, group_facts, device = {}, {}, self._device()
        try:
            self._check_layers()
            whole = self._whole(batch)
            items = _checked_count(whole.num_items_in_batch if items is None else items)
            if whole.block_mask is not None and self._mixers:
                raise ValueError(
                    f"block_mask does not work with {name_of(self._mixers[0])}, which mixes tokens in their "
                    "order whatever the mask. Mark documents with position_ids."
                )
            group_facts = {
                "the batch's block_mask": str(
                    None if whole.block_mask is None else pattern_of(whole.block_mask)
                )
            }
            if not isinstance(keep := whole.rest.get("logits_to_keep", 0), Tensor):
                group_facts["logits_to_keep"] = str(keep)
            # transformers takes a single token for a step of decoding, and does not mask it for a mixer.
            sharder = whole.sharder(self._on_our_link(self._sharder_for(whole)), 2 if self._mixers else 1)
            facts = {"having labels": str("labels" in whole.tokens), "num_items_in_batch": str(items)}
        except (TypeError, ValueError) as caught:
            error = caught
        try:
            require_same_inputs(
                self._group, {} if error else _to_compare(batch), error, facts | group_facts, device
            )
        except (TypeError, ValueError) as caught:
            error = caught
        agree(dp_group, facts, error, device)

        state = Shard(whole, sharder, self._options, (self._group, dp_group), device)
        state.draws_per_token = self._group.size > 1 and draws_per_token(self._language_model(), device)
        tokens = {
            name: tensor
            if whole.is_multimodal and name not in LOSS_KEYS
            else state.take(tensor, 1, filler_of(name))
            for name, tensor in whole.tokens.items()
        }
        shard = whole.for_model(tokens, device)
        if "labels" in tokens:
            if items is None:
                items = _total(int((whole.tokens["labels"] != IGNORE).sum()), dp_group, device)
            # A tensor, so that a new count causes no recompile.
            share = (items or 1) / (self._group.size * dp_group.size)
            state.num_items = torch.tensor(share, dtype=torch.float32, device=device)
            shard["num_items_in_batch"] = state.num_items
        return shard | {"use_cache": False, KEY: state, TRIPWIRE_KEY: Tripwire()}

    def _whole(self, batch: Mapping[str, Any]) -> WholeBatch:
        return WholeBatch(batch, self._inner, self._mesh, self._shifts, self._multimodal is not None)

    def _language_model(self) -> Any:
        return self._inner if self._multimodal is None else self._multimodal.language_model

    def _check_layers(self) -> None:
        """For what may have been added since `parallelize`."""
        variants = (
            v for module in self._inner.modules() for v in vars(module).get("lora_variant", {}).values()
        )
        if any(type(variant).__name__.startswith("ALora") for variant in variants):
            raise ValueError(
                "Activated LoRA (alora_invocation_tokens) would count its offsets in a shard. Use LoRA."
            )

    def _device(self) -> torch.device:
        """The mesh's device, since parameters may be offloaded. A gloo mesh may serve a model on any."""
        own, kind = self._inner.device, self._group.device_type
        return own if kind in ("cpu", own.type) else torch.device(kind)

    def _sharder_for(self, batch: WholeBatch) -> Callable[..., Sharder]:
        if batch.block_mask is not None and self._sharder in (None, BalancedSharder):
            return partial(BalancedSharder, block_mask=batch.block_mask)
        if self._sharder:
            return self._sharder
        if batch.documents:
            return BalancedSharder
        return ZigzagSharder if self._is_causal else EquipartitionSharder

    def _is_taken(self, model: nn.Module) -> bool:
        link = next(filter(None, map(link_of, model.modules())), None)
        return super()._is_taken(model) and not (link and link.is_copy)

    def _install(self) -> None:
        inner = self._inner
        if link_of(inner) is None:  # A copy has its wrappers already.
            own_configs(outermost_model(self._model))
            wrap_parts(inner)
        inner._ringattn = Link(self, self._ordinary, self._whole_batches)
        self._replicas.attach(inner)
        self._wrap_outermost()
        self._switch(True)

    def _wrap_outermost(self) -> None:
        """Again, if something has replaced `forward`, as TRL's fused head does."""
        if not is_wrapped(inner := self._inner):
            wrap_forward(inner, sharded_forward, inner, self._head, balances_experts(inner))

    def _for_copy(self, memo: dict[int, Any]) -> "TransformersModel":
        """The same meshes and options, for the copy of the model that `deepcopy` is making."""
        twin = copy.copy(self)
        twin._inner, twin._multimodal, twin._mixers = copy.deepcopy(
            (self._inner, self._multimodal, self._mixers), memo
        )
        twin._model, twin._step = twin._inner, _Step()
        return twin

    def _switch(self, enabled: bool) -> bool:
        was_enabled = is_on(self._inner)
        attend_with(self._inner, NAME if enabled else self._ordinary)
        return was_enabled

    def _runs(self, batch: Mapping[str, Any]) -> tuple[Run, Run]:
        return runs(self, batch)


def _to_compare(batch: Mapping[str, Any]) -> dict[str, Any]:
    """Of a video's patches, `[patches, pixels]`, the ranks compare one pixel each."""
    return {
        name: value[None] if name.startswith("pixel_values") and isinstance(value, Tensor) else value
        for name, value in batch.items()
    }


def _total(count: int, group: Group, device: torch.device) -> int:
    if group.size == 1:
        return count
    return int(group.all_reduce(torch.tensor(count, device=group.control_device(device))))


def _checked_count(items: Any) -> Any:
    count = items.item() if isinstance(items, Tensor) and items.numel() == 1 else items
    if count is not None and not (isinstance(count, Real) and 0 <= float(count) < math.inf):
        raise ValueError(f"num_items_in_batch is {items!r}; expected the number of labels in the whole step.")
    return None if count is None else float(count)
