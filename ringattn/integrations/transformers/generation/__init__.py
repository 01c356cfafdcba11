"""transformers' `generate`, with a sharded prefill and a sharded KV cache.

transformers runs its own loop on every rank. The first forward is sharded, and each attention layer puts
its keys and values in a `KVCache`. Later forwards take their one token whole, and attend to those caches.
transformers' own cache is left with the small states of recurrent and convolutional layers.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import StoppingCriteriaList

from ringattn.comm import Group, agreement
from ringattn.integrations.transformers.anatomy import language_model_of, name_of, recurrent_layers
from ringattn.integrations.transformers.batch import KEY
from ringattn.integrations.transformers.context import RUNNING, Shard, running
from ringattn.integrations.transformers.masks import LayerMask
from ringattn.integrations.transformers.parallelism import (
    Parallelism,
    batches_of,
    is_on,
    parallelism_of,
    switched_off,
)
from ringattn.integrations.transformers.shards import run_shard
from ringattn.integrations.transformers.whole_batches import gathered, shard_in_group
from ringattn.layers import KVCache
from ringattn.sharders import plan_of
from ringattn.tensors import default_generator

_CACHE_KEYS = ("cache", "past_key_values", "cache_params")  # Its name differs between releases.
# Settings that generation from a sharded cache cannot honour, and their values that change nothing.
_REFUSED: dict[str, tuple[Any, ...]] = {
    "num_beams": (1,),
    "guidance_scale": (1,),
    "penalty_alpha": (0,),
    "cache_implementation": ("dynamic", "hybrid"),
    **dict.fromkeys(
        ["assistant_model", "assistant_early_exit", "prompt_lookup_num_tokens", "use_mtp"], (False,)
    ),
    **dict.fromkeys(["dola_layers", "custom_generate", "prefill_chunk_size", "output_attentions"], (False,)),
    **dict.fromkeys(["token_healing", *_CACHE_KEYS], (False,)),
}


def generate(model: Any, ordinary: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    parallelism = parallelism_of(model)
    if batches_of(model) == "own":  # Each rank has prompts of its own, and stops when it likes.
        with switched_off(model):
            return ordinary(*args, **options)
    if not (parallelism and is_on(model) and (batches_of(model) == "whole" or parallelism.generates)):
        return ordinary(*args, **options)
    group, device = parallelism.group, parallelism.device(model)
    if len(args) > 1:
        raise TypeError("With context parallelism, generate takes everything but the prompt by keyword.")

    def setting(name: str) -> Any:
        if name in options:  # Even None overrides the configs.
            return options[name]
        configs = options.get("generation_config"), model.generation_config
        values = (getattr(config, name, None) for config in configs)
        return next((value for value in values if value is not None), None)

    settings = {name: setting(name) for name in model.generation_config.to_dict() if not name.startswith("_")}
    fields = {
        name: str(value.tolist() if isinstance(value, Tensor) else value) for name, value in settings.items()
    }
    fields["logits_processor"] = str([type(each).__name__ for each in options.get("logits_processor") or ()])
    fields["synced_gpus"] = str(options.get("synced_gpus"))
    with agreement(group, device, fields=fields):
        _check_settings(model, setting)
    if setting("do_sample"):
        generator = default_generator(device)
        generator.set_state(group.broadcast(generator.get_state().to(group.control_device(device))).cpu())
    with parallelism.asking(generation=Generation(parallelism, model)), _ending_steps_together(model, group):
        output = ordinary(*args, **options)
    if isinstance(output, Tensor):
        return output
    return type(output)(**{name: value for name, value in output.items() if name not in _CACHE_KEYS})


def _check_settings(model: Any, setting: Callable[[str], Any]) -> None:
    for name, harmless in _REFUSED.items():
        if (value := setting(name)) is not None and not (
            isinstance(value, int | float | str) and value in harmless
        ):
            raise ValueError(f"{name} does not work with a sharded KV cache. Drop it, or use cp.disabled().")
    if "chunked_attention" in (getattr(model.config.get_text_config(), "layer_types", None) or ()):
        raise ValueError("Chunked attention does not work with a sharded KV cache. Use cp.disabled().")


@contextmanager
def _ending_steps_together(model: Any, group: Group) -> Iterator[None]:
    """This method of transformers builds the final stopping criteria, which are called after each step."""
    build, replaced = model._get_stopping_criteria, vars(model).get("_get_stopping_criteria")
    model._get_stopping_criteria = lambda *args, **kwargs: _GroupCriteria(build(*args, **kwargs), group)
    try:
        yield
    finally:
        del model._get_stopping_criteria
        if replaced:
            model._get_stopping_criteria = replaced


class _GroupCriteria(StoppingCriteriaList):
    """Whatever the callbacks do, the ranks leave a step with the same tokens and the same samples stopped."""

    def __init__(self, criteria: StoppingCriteriaList, group: Group) -> None:
        super().__init__(criteria)
        self._group = group

    def __call__(self, input_ids: Any, scores: Any, **kwargs: Any) -> Any:
        own = torch.stack([input_ids[:, -1], super().__call__(input_ids, scores, **kwargs)])
        device = self._group.control_device(own.device) if self._group.size > 1 else own.device
        tokens, is_done = self._group.all_gather(own.to(device)).unbind(1)
        if (tokens != tokens[0]).any():
            raise ValueError(
                f"The ranks chose different tokens at position {input_ids.shape[1] - 1}: {tokens.tolist()}. "
                "Pass the same prefix_allowed_tokens_fn and logits processors on every rank, and let no "
                "callback draw random numbers on some ranks only."
            )
        return is_done.any(0).to(own.device)


class Generation:
    """The state of one call of `generate`."""

    last_position = None

    def __init__(self, parallelism: Parallelism, model: Any) -> None:
        self._parallelism, self._model, self._group = parallelism, model, parallelism.group
        self.length = self._page_size = 0
        self._caches: list[KVCache] = []  # In the order of the calls, since some models repeat a layer.
        self._layer = 0
        self._padding_mask: Tensor | None = None

    def forward(self, module: nn.Module, forward: Callable[..., Any], batch: dict[str, Any]) -> Any:
        def run_whole(**inputs: Any) -> Any:
            with running(self):
                return forward(**inputs, **{RUNNING: self})

        run_sharded = partial(run_shard, self._model, module, forward)
        tokens = batch["input_ids"] if batch.get("inputs_embeds") is None else batch["inputs_embeds"]
        cache = {name: batch.pop(name) for name in _CACHE_KEYS if batch.get(name) is not None}
        if not cache and batch.get("use_cache"):
            raise ValueError(
                "The model has dropped its cache, as Phi-3 does where LongRoPE changes its frequencies, and "
                "a sharded one cannot be filled again. Pass use_cache=False, or use cp.disabled()."
            )
        self._layer = 0
        if not cache:  # With use_cache=False, every step is a prefill.
            inputs = shard_in_group(self._parallelism, self._model, batch)
            output = gathered(run_sharded(**inputs), inputs)
        elif self.length:
            self._padding_mask = None
            output = run_whole(**batch, **cache)
        else:
            output = self._prefill(run_sharded, run_whole, batch, cache)
        self.length += tokens.shape[1]
        # The ranks' kernels may round differently, and the ranks must choose the same token.
        output.logits = self._group.broadcast(output.logits)
        return output

    def _prefill(
        self,
        run_sharded: Callable[..., Any],
        run_whole: Callable[..., Any],
        batch: dict[str, Any],
        cache: dict[str, Any],
    ) -> Any:
        (theirs,) = cache.values()
        theirs.update = lambda key, value, *_, **__: (key, value)
        theirs.get_seq_length = lambda *_, **__: self.length
        inputs = shard_in_group(self._parallelism, self._model, batch | {"use_cache": False})
        shard: Shard = inputs[KEY]
        valid = shard.whole_mask[:, : shard.seq_len]
        if shard.documents or (valid[:, :-1] > valid[:, 1:]).any():  # A window would count other tokens.
            raise ValueError(
                "With context parallelism, a prompt is one document, padded on the left only. Set the "
                "tokenizer's padding_side='left', and pass no position_ids that jump."
            )
        ranks = self._group.size
        self._page_size = _page_size(shard.seq_len, ranks)
        (last_rank, tail), recurrent = _tail(shard), recurrent_layers(language_model_of(self._model))
        # A prompt runs whole if it is too short to shard, or if no scan's state has to cross ranks.
        if tail < _convolution_width(recurrent) or (recurrent and ranks == 1):
            self._padding_mask = torch.from_numpy(valid)
            return run_whole(**batch, **cache)
        shard.cache = self
        output = gathered(run_sharded(**inputs | cache | {"use_cache": True}), inputs)
        for state in _states(theirs):  # They are right on the rank that holds the prompt's end.
            state.copy_(self._group.broadcast(state, last_rank))
        return output

    def store(self, key: Tensor, value: Tensor, shard: Shard) -> None:
        self._next_cache().append(key, value, shard.kv_sharder or shard.sharder)

    def attend(
        self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: LayerMask, **options: Any
    ) -> Tensor:
        if type(mask) is not LayerMask or not mask.is_causal:
            raise ValueError(
                f"{name_of(module)} cannot decode from a sharded KV cache, which is causal only."
            )
        cache = self._next_cache()
        cache.append(key, value, padding_mask=self._padding_mask)
        return cache.attend(query, window_size=mask.window_size, **options)

    def _next_cache(self) -> KVCache:
        if not self.length:
            self._caches.append(KVCache(self._parallelism.mesh, page_size=self._page_size))
        self._layer += 1
        return self._caches[self._layer - 1]


def _page_size(prompt_length: int, ranks: int) -> int:
    """A short prompt gets small pages, so that it too is spread over the ranks."""
    return next((size for size in (256, 64) if 4 * size * ranks <= prompt_length), 16)


def _tail(shard: Shard) -> tuple[int, int]:
    """The rank whose shard ends with the prompt's last token, and how many of the last it has in a row."""
    for rank, ranges in enumerate(plan_of(shard.sharder).placement):
        if ranges and ranges[-1][1] == shard.seq_len == shard.sharder.seq_len:
            return rank, shard.seq_len - ranges[-1][0]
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
