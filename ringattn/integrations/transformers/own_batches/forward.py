"""One forward of the model on its own batch, with its decoder on the pooled shard."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ringattn._torch.compiler import outside_graph, uncompiled
from ringattn._torch.modules import CALL_METHODS
from ringattn.comm import agreement
from ringattn.integrations.transformers.anatomy import by_name, decoder_of
from ringattn.integrations.transformers.batch import IGNORE
from ringattn.integrations.transformers.context import find_shard
from ringattn.integrations.transformers.experts import balancing_loss, weight_of_balancing_loss
from ringattn.integrations.transformers.fused_head import FUSED, SCORED_IDS, as_if_shifted, without_last
from ringattn.integrations.transformers.outputs import ALREADY_WHOLE, kept_positions
from ringattn.integrations.transformers.own_batches.decoder_inputs import embeds_at_home, pooled_inputs
from ringattn.integrations.transformers.own_batches.pooled_shard import PooledShard
from ringattn.integrations.transformers.parallelism import settings_of
from ringattn.integrations.transformers.refusals import refusal
from ringattn.integrations.transformers.shards import as_if_unpadded, call_on_shard
from ringattn.integrations.transformers.trial import needs_trial, objection_to
from ringattn.memory.layers import around

Forward = Callable[..., Any]


class PooledForward:
    """Its methods take the model's inputs without labels. All ranks call the same one."""

    def __init__(
        self, shard: PooledShard, model: Any, module: Any, forward: Forward, as_compiled: Any
    ) -> None:
        self._shard, self._model, self._module, self._forward = shard, model, module, forward
        self._decoder, self._as_compiled, self._device = decoder_of(model), as_compiled, shard.valid.device
        # Ask before a memory recipe wraps the layers, which would miss the cache of `needs_trial`.
        self._is_known = not (needs_trial(model) and needs_trial(self._decoder))
        self._is_head_pooled = False  # If so, the decoder's output stays on the shard.
        self._has_reached_decoder = False  # Until then, the other ranks can be told of an error.
        self._router_logits: Any = None  # The backbone's, which TRL's fused head does not return.

    def with_own_head(self, inputs: dict[str, Any], labels: dict[str, Any]) -> Any:
        labels = {name: t.to(self._device) if isinstance(t, Tensor) else t for name, t in labels.items()}
        return self._run(inputs | labels)

    def with_own_head_in_tiles(self, inputs: dict[str, Any]) -> Any:
        own = self._shard.own
        kept, targets = kept_positions(inputs.pop("logits_to_keep", None), own.seq_len), own.tokens["labels"]
        inputs |= dict.fromkeys(("labels", "shift_labels"), targets.to(self._device))
        positions = None if kept is None else torch.from_numpy(kept).to(self._device)
        return self._run(inputs | {"num_items_in_batch": self._items()}, tiles_head=True, kept=positions)

    def with_pooled_head(self, inputs: dict[str, Any], is_shifted: bool) -> Any:
        shard, is_fused, self._is_head_pooled = self._shard, bool(inputs.get(FUSED)), True
        inputs.pop("logits_to_keep", None)
        for_head = {name: inputs.pop(name) for name in SCORED_IDS if name in inputs}
        for_head = for_head if is_shifted else as_if_shifted(for_head)
        inputs |= shard.from_owners(for_head | {"labels": shard.own.tokens["labels"].long()})
        inputs |= {"shift_labels": inputs["labels"], "num_items_in_batch": 1.0}
        if settings_of(self._model)["balances_experts"]:
            inputs = as_if_unpadded(shard, inputs)
        output = self._run(inputs, tiles_head=not is_fused)

        pooled = {
            name: output[name] for name in output if not name.startswith(("loss", "aux_", *ALREADY_WHOLE))
        }
        router_logits = output.get("router_logits") or self._router_logits
        balances = router_logits and isinstance(output.get("aux_loss"), Tensor)
        own = {**output, **shard.to_owners(pooled | ({"router_logits": router_logits} if balances else {}))}
        # The model's own losses are of the pooled shard, and so of no rank's batch.
        own["loss"] = (-own["log_probs"] if is_fused else own["token_losses"]).sum() / self._items()
        if balances:
            mask = shard.own.tokens["attention_mask"].to(self._device)
            own["aux_loss"] = balancing_loss(self._model, own["router_logits"], mask, ())
            own["loss"] = own["loss"] + weight_of_balancing_loss(self._model, inputs) * own["aux_loss"]
        output = type(output)(**{name: own[name] for name in output})
        return without_last(output) if is_fused and not is_shifted else output

    def _items(self) -> Tensor:
        own = self._shard.own
        given = own.num_items_in_batch
        items = torch.as_tensor((own.tokens["labels"] != IGNORE).sum() if given is None else given)
        return items.where(items > 0, 1).to(self._device)

    def _run(self, inputs: dict[str, Any], tiles_head: bool = False, kept: Tensor | None = None) -> Any:
        shard, decode = (
            self._shard,
            outside_graph(lambda _, /, *args, **kwargs: self._decode(*args, **kwargs)),
        )
        forward = partial(decode, self._forward) if self._module is self._decoder else self._forward
        try:
            with around(self._decoder, decode, *CALL_METHODS):
                return call_on_shard(shard, self._module, forward, tiles_head, kept, **inputs)
        except Exception:
            if self._has_reached_decoder:
                raise
            with agreement(shard.groups[0], self._device):  # The other ranks are waiting at their decoders.
                raise
        finally:  # The graph holds the shard, so that must not hold the graph.
            self._router_logits, shard.router_logits = shard.router_logits, None

    def _decode(self, call: Forward, /, *args: Any, **kwargs: Any) -> Any:
        shard, decoder = self._shard, self._decoder
        if find_shard(kwargs) is not shard:  # Its memory is being measured.
            return call(*args, **kwargs)
        if not self._is_known and (objection := objection_to(decoder, "none", call, {})):
            raise refusal(self._model, objection.reason) from objection.cause
        self._has_reached_decoder = True
        given = by_name(decoder, args, kwargs)
        inputs = pooled_inputs(shard, self._model, given, self._is_known)

        def embed_at_home(embed: Forward, _: Tensor) -> Tensor:
            return shard.from_owners({"embeddings": embed(given["input_ids"])})["embeddings"]

        with ExitStack() as stack:
            if embeds_at_home(shard, self._model):
                embedding = self._model.get_input_embeddings()
                stack.enter_context(around(embedding, uncompiled(embed_at_home), *CALL_METHODS))
            output = self._as_compiled(call)(**inputs | {"return_dict": True})
        if self._is_head_pooled:
            return output
        own = shard.to_owners({name: value for name, value in output.items() if name != "pooler_output"})
        if "pooler_output" in output and hasattr(decoder, "pooler"):
            own["pooler_output"] = decoder.pooler(own["last_hidden_state"])
        return type(output)(**own)
