"""What `parallelize` returns for a transformers model."""

import copy
import math
from collections.abc import Callable, Iterable, Mapping
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from ringattn.comm import Group, agree
from ringattn.integrations.parallel_model import ContextParallelModel, Run, backward, probe_loss, wrap_forward
from ringattn.integrations.same_inputs import require_same_inputs
from ringattn.integrations.transformers.attention import NAME
from ringattn.integrations.transformers.batch import IGNORE, KEY, Shard, WholeBatch, targets
from ringattn.integrations.transformers.forward import sharded_forward
from ringattn.integrations.transformers.rotary import show_whole_length
from ringattn.integrations.transformers.support import attention_layers, check_model, head_of, names_used_by
from ringattn.sharders import BalancedSharder, EquipartitionSharder, Sharder, ZigzagSharder


class TransformersModel(ContextParallelModel):
    """The model takes this rank's shard of a batch, from `shard_batch`, and returns its tokens' outputs."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._inner: Any = next(m for m in self._model.modules() if isinstance(m, PreTrainedModel))
        if getattr(getattr(self._model, "active_peft_config", None), "is_prompt_learning", False):
            raise ValueError(
                "Prompt learning would add its tokens to every shard. Use an adapter such as LoRA."
            )
        check_model(self._inner)
        self._head = head_of(self._inner)
        self._is_causal = any(getattr(layer, "is_causal", False) for layer in attention_layers(self._inner))
        self._shifts = self._head == "causal" or (self._head == "none" and self._is_causal)
        self._ordinary = self._inner.config._attn_implementation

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
        facts, device = {}, self._device()
        try:
            whole = WholeBatch(batch, self._inner, self._mesh, self._shifts)
            items = _checked_count(whole.num_items_in_batch if items is None else items)
            sharder = whole.sharder(self._sharder or self._best_sharder(whole))
            facts = {"having labels": str("labels" in whole.tokens), "num_items_in_batch": str(items)}
        except (TypeError, ValueError) as caught:
            error = caught
        try:
            require_same_inputs(self._group, {} if error else batch, error, facts, device)
        except (TypeError, ValueError) as caught:
            error = caught
        agree(dp_group, facts, error, device)

        shard = {
            name: sharder.shard(whole.filled(name, sharder.seq_len), 1).to(device) for name in whole.tokens
        }
        if "labels" in shard:
            if items is None:
                items = _total(int((whole.tokens["labels"] != IGNORE).sum()), dp_group, device)
            # A tensor, so that a new count causes no recompile.
            share = (items or 1) / (self._group.size * dp_group.size)
            shard["num_items_in_batch"] = torch.tensor(share, dtype=torch.float32, device=device)
        state = Shard(whole, sharder, self._options, (self._group, dp_group))
        return whole.rest | shard | {"use_cache": False, KEY: state}

    def _device(self) -> torch.device:
        """The mesh's device, since parameters may be offloaded. A gloo mesh may serve a model on any."""
        own, kind = self._inner.device, self._group.device_type
        return own if kind in ("cpu", own.type) else torch.device(kind)

    def _best_sharder(self, batch: WholeBatch) -> Callable[..., Sharder]:
        if batch.documents:
            return BalancedSharder
        return ZigzagSharder if self._is_causal else EquipartitionSharder

    def _install(self) -> None:
        # The attention function is chosen on the config, which other models may share.
        copies: dict[int, Any] = {}
        for module in self._inner.modules():
            if isinstance(vars(module).get("config"), PreTrainedConfig):
                module.config = copy.deepcopy(module.config, copies)
        show_whole_length(self._inner)
        balances_experts = "load_balancing_loss_func" in names_used_by(self._inner)
        wrap_forward(self._inner, sharded_forward, self._inner, self._head, balances_experts)
        self._switch(True)

    def _switch(self, enabled: bool) -> bool:
        was_enabled = self._inner.config._attn_implementation == NAME
        self._inner.config._attn_implementation = NAME if enabled else self._ordinary
        return was_enabled

    def _runs(self, batch: Mapping[str, Any]) -> tuple[Run, Run]:
        self._shard(batch, None, Group())  # Bad batches raise here, on every rank.
        whole = WholeBatch(batch, self._inner, self._mesh, self._shifts)
        device = self._device()
        inputs = whole.rest | {name: tensor.detach().to(device) for name, tensor in whole.tokens.items()}
        # A padded query may see no key, and there attention implementations differ among themselves.
        valid = inputs["attention_mask"].bool()
        for name in inputs.keys() & {"labels", "shift_labels"}:
            inputs[name] = inputs[name].masked_fill(~valid, IGNORE)
        has_loss = self._head != "none" and "labels" in inputs and bool((inputs["labels"] != IGNORE).any())
        if batch.get("attention_mask") is None:
            del inputs["attention_mask"]

        def run_whole() -> Tensor:
            with self.disabled():
                self._inner.config._attn_implementation = "eager"
                output = self._model(**inputs | {"use_cache": False, "return_dict": True})
                return backward(output.loss if has_loss else probe_loss(_per_token(output)[valid]))

        def run_sharded() -> Tensor:
            shard = self._shard(inputs, None, Group())
            output = self._model(**shard | {"return_dict": True})
            return backward(
                output.loss if has_loss else probe_loss(self.unshard(_per_token(output), shard)[valid])
            )

        return run_whole, run_sharded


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
