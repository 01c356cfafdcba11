"""One run of the model on some new tokens, which are sharded or whole, and which attend to the cache."""

from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ringattn.api.attention import autocast
from ringattn.comm import Group
from ringattn.comm.history import signature
from ringattn.inference.pages import LONGEST_STEP
from ringattn.inference.store import Store, WholeTurn, all_can_fuse
from ringattn.integrations.transformers.anatomy import (
    attention_layers,
    language_model_of,
    name_of,
    recurrent_layers,
)
from ringattn.integrations.transformers.batch import KEY
from ringattn.integrations.transformers.context import RUNNING, Shard, running
from ringattn.integrations.transformers.generation.prompts import Prompt, drops_its_state
from ringattn.integrations.transformers.latent import Latent
from ringattn.integrations.transformers.masks import LayerMask
from ringattn.integrations.transformers.parallelism import Parallelism
from ringattn.integrations.transformers.refusals import HAS_TESTED_CACHES
from ringattn.integrations.transformers.shards import run_shard
from ringattn.integrations.transformers.whole_batches import gathered, shard_in_group
from ringattn.sharders import plan_of
from ringattn.tensors import protect_tables, upload


class Layers:
    """What the attention layers have cached, for each row."""

    def __init__(self, group: Group, is_eight_bit: bool) -> None:
        self.group, self.is_eight_bit, self.page_size = group, is_eight_bit, 0
        self.stores: list[Store] = []  # In the order of the calls, since some models repeat a layer.
        self.windows: dict[int, Tensor] = {}  # DeepSeek-V4's, which every rank has.
        self.valid = np.zeros((0, 0), dtype=bool)
        self.lengths = np.zeros(0, dtype=np.int64)  # Without padding.
        self.length_for_the_model = 0  # To the model, a sharded step is a first prompt.

    @property
    def length(self) -> int:
        return self.valid.shape[1]

    def select(self, rows: np.ndarray, valid: np.ndarray | None) -> None:
        """Keep these rows. `valid` may hide their last tokens."""
        valid = self.valid[rows] if valid is None else valid
        if np.array_equal(rows, np.arange(len(self.valid))) and np.array_equal(valid, self.valid):
            return
        self.valid, self.lengths = valid, valid.sum(1)
        self.windows = {layer: window[rows.tolist()] for layer, window in self.windows.items()}
        for store in self.stores:
            store.select(rows, self.lengths)


class Step:
    """`valid` covers the cached tokens and the new ones, and `own` are this rank's of the new, among all."""

    def __init__(
        self, parallelism: Parallelism, layers: Layers, hf_cache: Any, new: np.ndarray, shard: Shard | None
    ) -> None:
        self.hf_cache, self.tokens, self._new, self._layers = hf_cache, new.shape[1], new, layers
        self._before = layers.lengths if layers.length else np.zeros(len(new), dtype=np.int64)
        self.lengths, self._link_speed = self._before + new.sum(1), parallelism.link_speed
        self.valid = np.concatenate([layers.valid, new], axis=1) if layers.length else new
        self._sharder = shard and (shard.kv_sharder or shard.sharder)
        self._options = parallelism.options
        self._local = plan_of(self._sharder).indices if self._sharder else np.arange(self.tokens)
        self.own, self._calls = layers.length + self._local, 0
        self.last_position: Tensor | None = None
        self.device = torch.device("cpu")

    @cached_property
    def seen(self) -> np.ndarray:
        """How many valid tokens each of this rank's sees. Padding sees none."""
        return ((self._before[:, None] + self._new.cumsum(1)) * self._new)[:, self._local]

    @cached_property
    def counts(self) -> Tensor:
        """How many valid tokens lie before each place, as transformers tells an indexer."""
        return F.pad(upload(self.valid, self.device).cumsum(1), (1, 0))

    def whole(self, tensor: Tensor) -> Tensor:
        return self._sharder.unshard(tensor, 1) if self._sharder else tensor

    def window(self, left: int) -> Tensor:
        """`[batch, own, left + 1]`: the valid tokens in each one's window, or -1."""
        tokens = upload(self.own, self.device)[:, None] - torch.arange(left + 1, device=self.device)
        return torch.where((tokens >= 0) & (self.counts.diff() > 0)[:, tokens.clamp(min=0)], tokens, -1)

    def recent(self, layer: int, tensor: Tensor, count: int) -> Tensor:
        """All of the step's tokens of a tensor, after the last `count` of earlier steps."""
        windows, tensor = self._layers.windows, self.whole(tensor)
        tensor = torch.cat([windows[layer], tensor], dim=1) if layer in windows else tensor
        windows[layer] = tensor[:, max(tensor.shape[1] - count, 0) :].clone()
        return tensor

    def attend(
        self,
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor | Latent,
        mask: LayerMask,
        indices: Tensor | None,
        on_shard: Callable[..., Tensor] | None,
        **options: Any,
    ) -> Tensor:
        """Cache the keys, and return `[batch, tokens, heads, size]`. `indices` count valid tokens."""
        layers, is_opening = self._layers, on_shard and not self._layers.length and indices is None
        if not is_opening and not mask.is_causal_after(layers.length_for_the_model):
            raise ValueError(
                f"{name_of(module)} cannot attend to a sharded KV cache, which is causal only. If this turn "
                "has images whose tokens see each other, pass the whole history without a cache."
            )
        query, key = autocast(query), autocast(key)
        stored = value.size if isinstance(value, Latent) else autocast(value)
        if not layers.length:
            layers.stores.append(Store(layers.group, key, stored, layers.page_size, layers.is_eight_bit))
        store, self._calls = layers.stores[self._calls], self._calls + 1
        if self._sharder:
            store.append_shards(key, stored, plan_of(self._sharder), self._before)
        else:
            self._positions = store.append_whole(key, stored, self._padding_mask, self._before)

        attend = partial(self._attend_to, store, mask.reach, indices, options)
        if on_shard and is_opening:  # The shards suit the kernels better than pages do.
            out = on_shard(query, key, value)
        elif not isinstance(value, Latent):
            out = attend(query)
        elif self._is_short or indices is not None:
            out = value.attend(query, attend, like=key)
        else:
            out = attend(query, expand=value.expand)
        if mask.reach >= 0:
            store.forget(self.lengths, but_last=mask.reach)
        protect_tables(self.device)
        return out

    def _attend_to(
        self, store: Store, left: int, indices: Tensor | None, options: dict, query: Tensor, **expand: Any
    ) -> Tensor:
        if left >= 0 and self._has_padding_within(left):  # transformers' window counts padding too.
            tokens = self.window(min(left, self.valid.shape[1]))
            indices = (
                self.counts.gather(1, tokens.clamp(min=0).flatten(1)).view_as(tokens).where(tokens >= 0, -1)
            )
        fits = indices is None and self.tokens <= store.pages.longest_fused_step
        if self._is_short or (fits and self._all_can_fuse):
            return store.attend_step(
                query, self._positions, self._signature, left, indices, **options
            ).transpose(1, 2)
        options = options | expand | {"window_size": (left, 0)}
        if self._sharder:
            out = store.attend_shards(
                query, plan_of(self._sharder), self.lengths, indices, **options | self._options
            )
        else:
            out = store.attend_whole(query, self._turn, self.lengths, indices, **options)
        return out.transpose(1, 2)

    def _has_padding_within(self, left: int) -> bool:
        recent = self.valid[:, -(self.tokens + left + 1) :]
        is_short_of_tokens = ~recent[:, 0] & (recent.sum(1) < self.lengths)
        return bool((recent[:, :-1] > recent[:, 1:]).any() or is_short_of_tokens.any())

    @property
    def _is_short(self) -> bool:
        return not self._sharder and self.tokens <= LONGEST_STEP

    @cached_property
    def _all_can_fuse(self) -> bool:
        group, longest = self._layers.group, self.lengths.max()
        return not self._sharder and all_can_fuse(group, self.tokens, longest, self.device)

    @cached_property
    def _padding_mask(self) -> Tensor | None:
        return None if self._new.all() else upload(self._new, self.device)

    @cached_property
    def _turn(self) -> WholeTurn:
        return WholeTurn.of(self._layers.group, self._new, self.lengths.max(), self.device, self._link_speed)

    @cached_property
    def _signature(self) -> str:
        return signature({"the call": "a step of generate", "the samples and tokens": self._new.shape})


def run_in_steps(
    parallelism: Parallelism,
    model: Any,
    module: nn.Module,
    forward: Callable[..., Any],
    prompt: Prompt,
    cache: dict[str, Any],
    layers: Layers,
) -> list[Any]:
    """Each step's output. `cache` has transformers' own, under its name."""
    (hf_cache,), group, outputs = cache.values(), parallelism.group, []
    layers.page_size = layers.page_size or _page_size(prompt.tokens, group.size)
    valid = (
        np.ones((prompt.samples, 1), dtype=bool) if prompt.valid is None else prompt.valid[:, prompt.past :]
    )
    cuts = prompt.cuts(group.size, prompt.valid is not None and _needs_one_piece(model, prompt))
    for start, stop, is_sharded in cuts:
        batch = prompt.piece(start, stop)
        inputs = _sharded(parallelism, model, batch, stop - start, layers.length) if is_sharded else None
        step = Step(parallelism, layers, hf_cache, valid[:, start:stop], inputs and inputs[KEY])
        step.device = parallelism.device(model)
        context: Any = inputs[KEY] if inputs else step
        if cuts[1:] and "position_ids" in batch:  # A RoPE that follows the length must follow the prompt's.
            context.last_position = prompt.batch["position_ids"].max()
        if inputs:
            context.step, layers.length_for_the_model = step, 0
            outputs.append(run_sharded(model, module, forward, inputs | cache | {"use_cache": True}))
            for state in _states(hf_cache):  # They are right on the rank that holds the step's end.
                state.copy_(group.broadcast(state, _ends(context)[0]))
        else:
            if step.tokens > 1 and isinstance(keep := batch.get("logits_to_keep"), int) and keep:
                # Given a count, Gemma 4 drops the other queries in the layers that share keys.
                last = torch.arange(max(step.tokens - keep, 0), step.tokens, device=step.device)
                batch = batch | {"logits_to_keep": last}
            with running(step):
                outputs.append(forward(**batch, **cache, **{RUNNING: step}))
        layers.valid, layers.lengths, layers.length_for_the_model = (
            step.valid,
            step.lengths,
            step.valid.shape[1],
        )
    return outputs


def run_sharded(model: Any, module: nn.Module, forward: Callable[..., Any], inputs: dict[str, Any]) -> Any:
    """The whole output, from this rank's keywords."""
    output = run_shard(model, module, forward, **inputs)
    # `generate` does not read it, and Moshi's has only the kept tokens.
    fields = {name: value for name, value in output.items() if name != "last_hidden_state"}
    return gathered(type(output)(**fields), inputs)


def _needs_one_piece(model: Any, prompt: Prompt) -> bool:
    """Whether the model might not go on where a chunk has left off."""
    inner = language_model_of(model)
    if recurrent_layers(inner) and (drops_its_state(model) or not HAS_TESTED_CACHES):
        return True
    return bool(attention_layers(inner)) and "position_ids" not in prompt.batch


def _sharded(parallelism: Parallelism, model: Any, batch: dict[str, Any], tokens: int, past: int) -> Any:
    """The model's keywords on this rank, or None if the tokens must run whole."""
    recurrent = recurrent_layers(language_model_of(model))
    prompt = Prompt(batch, past)
    if past and _needs_one_piece(model, prompt):
        return None
    batch = batch | {name: t.narrow(dim + 1, -tokens, tokens) for name, t, dim in prompt.by_token()}
    if (positions := batch.get("position_ids")) is not None and positions.dim() == 3 and len(positions) == 1:
        batch = batch | {"position_ids": positions[0]}  # In a later turn, M-RoPE's axes come as one.
    inputs = shard_in_group(parallelism, model, batch | {"use_cache": False})
    if inputs[KEY].documents:
        raise ValueError(
            "With context parallelism, a prompt is one document. Pass no position_ids that jump."
        )
    # A convolution's state must lie on one rank, and a scan's comes only from a document that is cut.
    is_too_short = _ends(inputs[KEY])[1] < _convolution_width(recurrent)
    return None if is_too_short or (recurrent and parallelism.group.size == 1) else inputs


def _page_size(prompt_length: int, ranks: int) -> int:
    """A short prompt gets small pages, so that it too is spread over the ranks."""
    return next((size for size in (256, 64) if 4 * size * ranks <= prompt_length), 16)


def _ends(shard: Shard) -> tuple[int, int]:
    """The rank whose shard ends with the last token, and how many tokens in a row lie at either end."""
    placement = plan_of(shard.sharder).placement
    head = max((ranges[0][1] for ranges in placement if ranges and ranges[0][0] == 0), default=0)
    for rank, ranges in enumerate(placement):
        if ranges and ranges[-1][1] == shard.seq_len == shard.sharder.seq_len:
            return rank, min(head, shard.seq_len - ranges[-1][0])
    return 0, 0


def _convolution_width(recurrent: list[nn.Module]) -> int:
    layers = [layer for each in recurrent for layer in each.modules() if isinstance(layer, nn.Conv1d)]
    return max((layer.kernel_size[0] * layer.dilation[0] for layer in layers), default=1)


def _states(cache: Any) -> Iterator[Tensor]:
    for layer in cache.layers:
        for name in ("conv_states", "recurrent_states"):
            states = getattr(layer, name, None)
            yield from (
                s for s in (states.values() if isinstance(states, dict) else [states]) if s is not None
            )
