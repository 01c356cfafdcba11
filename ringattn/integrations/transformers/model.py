"""What `parallelize` returns for a transformers model."""

import copy
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial, update_wrapper
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from ringattn.comm import Group, agree
from ringattn.integrations.parallel_model import (
    ContextParallelModel,
    Run,
    backward,
    is_wrapped,
    probe_loss,
    wrap_forward,
)
from ringattn.integrations.same_inputs import require_same_inputs
from ringattn.integrations.transformers.batch import (
    IGNORE,
    KEY,
    LOSS_KEYS,
    WholeBatch,
    filler_of,
    one_document_a_sample,
    targets,
)
from ringattn.integrations.transformers.forward import sharded_forward, with_true_mask
from ringattn.integrations.transformers.multimodal import (
    Multimodal,
    multimodal_parts,
    positions_by_document,
    sharded_language_model,
)
from ringattn.integrations.transformers.recurrent import mixers_of, sharded_mixer
from ringattn.integrations.transformers.rotary import show_whole_length
from ringattn.integrations.transformers.shard import NAME, Shard, name_of
from ringattn.integrations.transformers.support import (
    attention_layers,
    balances_experts,
    check_model,
    head_of,
)
from ringattn.integrations.transformers.towers import SPLIT_TOWERS, shared_encoding
from ringattn.masks.reading import pattern_of
from ringattn.sharders import BalancedSharder, EquipartitionSharder, Sharder, ZigzagSharder


class TransformersModel(ContextParallelModel):
    """The model takes this rank's shard of a batch, from `shard_batch`, and returns its tokens' outputs."""

    # Older pickles have neither.
    _multimodal: Multimodal | None = None
    _mixers: Sequence[nn.Module] = ()

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._inner: Any = next(m for m in self._model.modules() if isinstance(m, PreTrainedModel))
        if getattr(getattr(self._model, "active_peft_config", None), "is_prompt_learning", False):
            raise ValueError(
                "Prompt learning would add its tokens to every shard. Use an adapter such as LoRA."
            )
        self._multimodal = multimodal_parts(self._inner)
        language_model = self._language_model()
        check_model(self._inner, language_model)
        self._head, self._mixers = head_of(self._inner), mixers_of(language_model)
        self._is_causal = any(
            getattr(layer, "is_causal", False) for layer in attention_layers(language_model)
        )
        self._shifts = self._head == "causal" or (
            self._head == "none" and (self._is_causal or bool(self._mixers))
        )
        self._ordinary = language_model.config._attn_implementation

    def shard_batch(
        self, batch: Mapping[str, Any], *, num_items_in_batch: int | Tensor | None = None
    ) -> dict[str, Any]:
        return self._shard(batch, num_items_in_batch, self._dp_group)

    def count_labels(self, batches: Iterable[Mapping[str, Any]]) -> int:
        labels = (targets(batch, self._shifts) for batch in batches)
        count = sum(int((each != IGNORE).sum()) for each in labels if each is not None)
        return _total(count, self._dp_group, self._device())

    def unshard(self, tensor: Tensor, shard: Mapping[str, Any], dim: int = 1) -> Tensor:
        if KEY not in shard:
            raise ValueError("unshard takes the result of shard_batch, which knows where each token went.")
        return shard[KEY].sharder.unshard(tensor, dim, sum_grad=True).narrow(dim, 0, shard[KEY].seq_len)

    def _shard(self, batch: Mapping[str, Any], items: int | Tensor | None, dp_group: Group) -> dict[str, Any]:
        error: Exception | None = None
        facts, masks, device = {}, {}, self._device()
        try:
            self._check_mixers()
            whole = self._whole(batch)
            items = _checked_count(whole.num_items_in_batch if items is None else items)
            if whole.block_mask is not None and self._mixers:
                raise ValueError(
                    f"block_mask does not work with {name_of(self._mixers[0])}, which mixes tokens in their "
                    "order whatever the mask. Mark documents with position_ids."
                )
            masks = {
                "the batch's block_mask": str(
                    None if whole.block_mask is None else pattern_of(whole.block_mask)
                )
            }
            # transformers takes a single token for a step of decoding, and does not mask it for a mixer.
            sharder = whole.sharder(self._sharder_for(whole), 2 if self._mixers else 1)
            facts = {"having labels": str("labels" in whole.tokens), "num_items_in_batch": str(items)}
        except (TypeError, ValueError) as caught:
            error = caught
        try:
            require_same_inputs(
                self._group, {} if error else _to_compare(batch), error, facts | masks, device
            )
        except (TypeError, ValueError) as caught:
            error = caught
        agree(dp_group, facts, error, device)

        state = Shard(whole, sharder, self._options, (self._group, dp_group), device)
        tokens = {
            name: tensor
            if whole.is_multimodal and name not in LOSS_KEYS
            else state.take(tensor, 1, filler_of(name))
            for name, tensor in whole.tokens.items()
        }
        shard = whole.for_model(tokens, device)
        if "labels" in shard:
            if items is None:
                items = _total(int((whole.tokens["labels"] != IGNORE).sum()), dp_group, device)
            # A tensor, so that a new count causes no recompile.
            share = (items or 1) / (self._group.size * dp_group.size)
            shard["num_items_in_batch"] = torch.tensor(share, dtype=torch.float32, device=device)
        return shard | {"use_cache": False, KEY: state}

    def _whole(self, batch: Mapping[str, Any]) -> WholeBatch:
        return WholeBatch(batch, self._inner, self._mesh, self._shifts, self._multimodal is not None)

    def _language_model(self) -> Any:
        return self._inner if self._multimodal is None else self._multimodal.language_model

    def _check_mixers(self) -> None:
        for mixer in self._mixers:
            if not is_wrapped(mixer):
                raise ValueError(
                    f"The forward of {name_of(mixer)} was replaced after parallelize, so it would mix only "
                    "this rank's tokens. Call parallelize last."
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

    def _install(self) -> None:
        # The attention function is chosen on the config, which other models may share.
        copies: dict[int, Any] = {}
        for module in self._inner.modules():
            if isinstance(vars(module).get("config"), PreTrainedConfig):
                module.config = copy.deepcopy(module.config, copies)
        inner, language_model = self._inner, self._language_model()
        show_whole_length(language_model)
        for mixer in self._mixers:
            wrap_forward(mixer, sharded_mixer, mixer, language_model.config)
        if self._multimodal:
            wrap_forward(language_model, sharded_language_model, language_model)
            owner: Any = self._multimodal.owner
            _wrap_method(owner, "get_rope_index", positions_by_document)
            if owner.config.model_type in SPLIT_TOWERS:
                _wrap_method(owner, "get_image_features", shared_encoding)
                _wrap_method(owner, "get_video_features", shared_encoding)
        if balances_experts(inner) and inner.base_model is not inner:
            wrap_forward(inner.base_model, with_true_mask)
        wrap_forward(inner, sharded_forward, inner, self._head, balances_experts(inner))
        self._switch(True)

    def _switch(self, enabled: bool) -> bool:
        was_enabled = self._inner.config._attn_implementation == NAME
        self._attend_with(NAME if enabled else self._ordinary)
        return was_enabled

    def _attend_with(self, implementation: str) -> None:
        self._language_model().config._attn_implementation = implementation
        if self._multimodal:  # These choose the masks. The towers keep their own attention.
            for config in (self._inner.config, self._inner.config.get_text_config()):
                config._attn_implementation = {"": implementation}

    def _runs(self, batch: Mapping[str, Any]) -> tuple[Run, Run]:
        self._shard(batch, None, Group())  # Bad batches raise here, on every rank.
        whole, device = self._whole(batch), self._device()
        if whole.block_mask is not None:
            raise ValueError("The unsharded model takes no block_mask. Run verify on a batch without one.")
        tokens = {name: tensor.detach() for name, tensor in whole.tokens.items()}
        # A padded query may see no key, and there attention implementations differ among themselves.
        valid = tokens["attention_mask"].bool()
        labels = {name: tokens[name].masked_fill(~valid, IGNORE) for name in tokens.keys() & LOSS_KEYS}
        has_loss = self._head != "none" and "labels" in labels and bool((labels["labels"] != IGNORE).any())

        def run_whole() -> Tensor:
            # Many models let packed documents see each other, so each becomes a sample of its own.
            alone = {
                name: one_document_a_sample(t, whole.documents, filler_of(name))
                for name, t in (tokens | labels).items()
            }
            inputs = whole.for_model(alone, device)
            with self.disabled():
                self._attend_with("eager")
                output = self._model(**inputs | {"use_cache": False, "return_dict": True})
                kept = alone["attention_mask"].bool().to(device)
                return backward(output.loss if has_loss else probe_loss(_per_token(output)[kept]))

        def run_sharded() -> Tensor:
            given = {name: v.detach() if isinstance(v, Tensor) else v for name, v in batch.items()}
            shard = self._shard(given | labels | {"num_items_in_batch": None}, None, Group())
            output = self._model(**shard | {"return_dict": True})
            if has_loss:
                return backward(output.loss)
            return backward(probe_loss(self.unshard(_per_token(output), shard)[valid.to(device)]))

        return run_whole, run_sharded


def _wrap_method(module: nn.Module, name: str, wrapper: Callable[..., Any]) -> None:
    """As `wrap_forward`, for a method that the module may not have. `generate` reads its signature."""
    if method := getattr(module, name, None):
        setattr(module, name, update_wrapper(partial(wrapper, method), method))


def _to_compare(batch: Mapping[str, Any]) -> dict[str, Any]:
    """Of a video's patches, `[patches, pixels]`, the ranks compare one pixel each."""
    return {
        name: value[None] if name.startswith("pixel_values") and isinstance(value, Tensor) else value
        for name, value in batch.items()
    }


def _per_token(output: Any) -> Tensor:
    return output.logits if "logits" in output else output.last_hidden_state


def _total(count: int, group: Group, device: torch.device) -> int:
    if group.size == 1:
        return count
    return int(group.all_reduce(torch.tensor(count, device=group.control_device(device))))


def _checked_count(items: Any) -> Any:
    count = items.item() if isinstance(items, Tensor) and items.numel() == 1 else items
    if count is not None and not (isinstance(count, Real) and 0 <= float(count) < math.inf):
        raise ValueError(f"num_items_in_batch is {items!r}; expected the number of labels in the whole step.")
    return None if count is None else float(count)
