"""What `generate` keeps between forwards, and between calls.

The user holds transformers' own cache, which is left with the small states of recurrent layers and indexers.
Its methods for keys and values are replaced by those of its `Conversation`.

Samples that have had the same tokens so far are one *row* here. They are computed once, and when they
part they still share their full pages.
"""

import copy
import weakref
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import DynamicCache

from ringattn.comm import Group
from ringattn.integrations.same_inputs import same_inputs
from ringattn.integrations.transformers.generation.prompts import Prompt, distinct_samples, joined
from ringattn.integrations.transformers.generation.step import Layers, run_in_steps, run_sharded
from ringattn.integrations.transformers.parallelism import parallelism_of
from ringattn.integrations.transformers.whole_batches import shard_in_group

CACHE_KEYS = ("cache", "past_key_values", "cache_params")  # Its name differs between releases.
_CONVERSATION = "ringattn_conversation"  # The attribute of transformers' cache.
_UNKNOWN = -1  # The id of a token that came as an embedding.
# A layer calls one of these before it changes the cache. Between turns they raise.
_FOR_LAYERS = ["update", "update_compressed_states", "update_conv_state", "update_recurrent_state"]
_FOR_LAYERS += ["get_conv_state", "get_recurrent_state", "has_previous_state", "increase_count"]


class Conversation:
    def __init__(self, model: Any, group: Group, is_eight_bit: bool) -> None:
        self._model, self._layers = weakref.ref(model), Layers(group, is_eight_bit)
        self._dtype = _dtype_of(model)
        self._rows = np.zeros(0, dtype=np.int64)  # Each sample's.
        self._ids: Tensor | None = None  # Each sample's tokens, and the newest, which is not cached yet.
        self._rope_deltas: Tensor | None = None  # Each sample's. A model keeps only its last prompt's.
        self._samples_a_prompt = 1
        self._hf_cache: Any = None  # Only during a turn, since a cycle would keep the pages from being freed.
        self._is_first_forward = self._is_in_step = False

    @staticmethod
    def of(cache: Any, model: Any, group: Group, is_eight_bit: bool) -> "Conversation":
        """The one that a cache belongs to, or a new one."""
        if (own := getattr(cache, _CONVERSATION, None)) is None:
            if cache is not None and (type(cache) is not DynamicCache or cache.offloading or _is_used(cache)):
                raise ValueError("The cache must be an empty DynamicCache, or one that cp.generate returned.")
            return Conversation(model, group, is_eight_bit)
        if own._model() is not model:
            raise ValueError("The cache is from another model. Leave it out.")
        if not own._layers.group.same_ranks(group):
            raise ValueError("The cache is from another mesh. Leave it out.")
        if own._is_in_step:
            raise ValueError(
                "The cache is from a call that failed, or that synced_gpus kept going. Leave it out."
            )
        if own._dtype != (dtype := _dtype_of(model)):
            raise ValueError(f"The cache was filled in {own._dtype}, and the model now runs in {dtype}.")
        if is_eight_bit and not own._layers.is_eight_bit:
            raise ValueError("cache_dtype differs from that of the cache. Leave one of them out.")
        return own

    def check_prompt(self, ids: Any, mask: Any, samples_a_prompt: int) -> None:
        """transformers would skip the cache's number of tokens, whatever they were."""
        length = self._layers.length
        if self._ids is None or ids is None or (mask is not None and mask.shape != ids.shape):
            return
        # The cache has a sample for each prompt, or as transformers would have it, for each answer.
        fits = len(self._ids) in (len(ids), len(ids) * samples_a_prompt) and ids.shape[1] > length
        if fits:
            cached = self._ids[:, :length].unflatten(0, (len(ids), -1))
            differs = (ids[:, None, :length].to(cached.device) != cached) & (cached != _UNKNOWN)
            fits = not (differs if mask is None else differs & mask[:, None, :length].to(differs)).any()
        if not fits:
            raise ValueError(
                f"The prompt must begin with the cache's {len(self._ids)} x {length} tokens, and go on. "
                "Append the new turn to the sequences that generate returned."
            )

    @contextmanager
    def turn(self, cache: Any, samples_a_prompt: int) -> Iterator[None]:
        self._samples_a_prompt, self._is_first_forward = samples_a_prompt, True
        if self._layers.length:
            self._adopt(cache)
        backbone = cast(Any, self._model()).base_model
        earlier = None if self._ids is None else self._ids[:, : self._layers.length]
        if self._rope_deltas is not None:
            backbone.rope_deltas = self._rope_deltas
        try:
            yield
            deltas = getattr(backbone, "rope_deltas", None)
            if deltas is not None and len(self._rows) % len(deltas) == 0:
                self._rope_deltas = deltas.repeat_interleave(len(self._rows) // len(deltas), dim=0)
        finally:
            hf_cache, self._hf_cache = self._hf_cache, None
            if hf_cache is not None:
                vars(hf_cache).update(dict.fromkeys(_FOR_LAYERS, self._refuse))
            if self._ids is not None and not self._is_in_step:
                self._ids = _with_history(self._ids, earlier, self._layers.length + 1)

    def end_step(self, ids: Tensor) -> None:
        self._ids, self._is_in_step = ids, False

    def forward(self, module: nn.Module, forward: Any, batch: dict[str, Any], require_exact: Callable) -> Any:
        model = self._model()
        parallelism = parallelism_of(model)
        assert parallelism is not None
        cache = {name: batch.pop(name) for name in CACHE_KEYS if batch.get(name) is not None}
        if self._is_in_step and not any(own is self._hf_cache for own in cache.values()):
            raise ValueError("A logits processor has called the model. Let it do so inside cp.disabled().")
        if not cache and batch.get("use_cache"):
            raise ValueError(
                "The model has dropped its cache, as Phi-3 does where LongRoPE changes its frequencies, and "
                "a sharded one cannot be filled again. Pass use_cache=False, or use cp.disabled()."
            )
        is_first, self._is_first_forward = self._is_first_forward, False
        if is_first:
            require_exact()
        if not cache:  # With use_cache=False, every forward is a prefill.
            output = run_sharded(model, module, forward, shard_in_group(parallelism, model, batch))
        else:
            prompt = Prompt(batch, self._layers.length)
            if is_first or prompt.tokens > 1:
                with same_inputs(parallelism.group, batch, parallelism.device(model)):
                    prompt.read_mask()
                    self._check(prompt, is_first)
            self._is_in_step = True
            prompt = self._to_rows(prompt, *cache.values())
            outputs = run_in_steps(parallelism, model, module, forward, prompt, cache, self._layers)
            output = joined(outputs, self._rows)
        # The ranks' kernels may round differently, and the ranks must choose the same token.
        output.logits = parallelism.group.broadcast(output.logits)
        return output

    @property
    def nbytes(self) -> int:
        return sum(store.pages.nbytes for store in self._layers.stores)

    def __str__(self) -> str:
        digest = 0 if self._ids is None else zlib.crc32(self._ids.numpy(force=True).tobytes())
        dtype = "float8" if self._layers.is_eight_bit else self._dtype
        return f"{len(self._rows)} x {self._layers.length} tokens in {dtype}, whose digest is {digest:08x}"

    def __reduce__(self) -> NoReturn:
        raise TypeError("A sharded cache belongs to its ranks, and cannot be pickled.")

    def __deepcopy__(self, memo: dict[int, Any]) -> "Conversation":
        twin = object.__new__(Conversation)
        vars(twin).update(vars(self), _layers=copy.deepcopy(self._layers, memo))
        return twin

    def _check(self, prompt: Prompt, is_first: bool) -> None:
        layers, rows = self._layers, self._rows
        if is_first and len(rows) * self._samples_a_prompt == prompt.samples:
            rows = rows.repeat(self._samples_a_prompt)
        if layers.length and len(rows) != prompt.samples:
            raise ValueError(f"The cache has {len(self._rows)} samples, and the prompt {prompt.samples}.")
        prompt.check(self._model(), layers.valid[rows] if layers.length else None)

    def _to_rows(self, prompt: Prompt, hf_cache: Any) -> Prompt:
        """The prompt with one sample of each kind, and the cache with a row for each of those."""
        layers = self._layers
        if not layers.length:
            self._adopt(hf_cache)
            self._rows = np.zeros(prompt.samples, dtype=np.int64)
        elif prompt.valid is None and np.array_equal(self._rows, np.arange(len(layers.valid))):
            return prompt
        before = self._rows.repeat(prompt.samples // len(self._rows))
        firsts, self._rows = distinct_samples(cast(Any, self._model()), prompt, before)
        prompt, sources = prompt.of_samples(firsts), before[firsts]
        if layers.length:
            if not np.array_equal(sources, np.arange(len(layers.valid))):
                type(hf_cache).reorder_cache(hf_cache, torch.from_numpy(sources))
            layers.select(sources, None if prompt.valid is None else prompt.valid[:, : layers.length])
        return prompt

    def _adopt(self, hf_cache: Any) -> None:
        self._hf_cache = hf_cache
        for name in _FOR_LAYERS:
            vars(hf_cache).pop(name, None)
        vars(hf_cache).update({_CONVERSATION: self, "update": self._update, "get_seq_length": self._length})
        vars(hf_cache).update(reorder_cache=self._select, batch_select_indices=self._select)
        vars(hf_cache).update(batch_repeat_interleave=self._repeat, crop=self._refuse, reset=self._refuse)

    def _update(self, key: Tensor, value: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return key, value

    def _length(self, *_: Any, **__: Any) -> int:
        return self._layers.length_for_the_model

    def _select(self, samples: Any) -> None:
        samples = torch.as_tensor(samples).cpu()
        self._rows = self._rows[samples.numpy()]
        self._ids = None if self._ids is None else self._ids[samples]
        self._rope_deltas = None if self._rope_deltas is None else self._rope_deltas[samples]

    def _repeat(self, repeats: int) -> None:
        self._select(torch.arange(len(self._rows)).repeat_interleave(repeats))

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise ValueError(
            "A sharded cache serves only its model's cp.generate, and cannot be cropped or reset."
        )


def _with_history(ids: Tensor, earlier: Tensor | None, length: int) -> Tensor:
    """A copy, since the caller gets `ids` too. They may lack earlier turns, and what came as embeddings."""
    missing = max(length - ids.shape[1], 0)
    known = ids[:, :0] if earlier is None else earlier[:, :missing]
    known = F.pad(
        known.repeat_interleave(len(ids) // len(known), dim=0), (0, missing - known.shape[1]), value=_UNKNOWN
    )
    return torch.cat([known, ids], dim=1)


def _dtype_of(model: Any) -> torch.dtype:
    kind = model.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else model.dtype


def _is_used(cache: Any) -> bool:
    states = (getattr(layer, "has_previous_state", None) or {} for layer in cache.layers)
    return any(getattr(layer, "keys", None) is not None for layer in cache.layers) or any(
        any(own.values()) if isinstance(own, dict) else own for own in states
    )
