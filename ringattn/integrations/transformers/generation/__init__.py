"""transformers' `generate`, with a sharded prefill and a sharded KV cache.

transformers runs its own loop on every rank. Each forward goes to the `Conversation`, which runs it as one
or more `Step`s. A long step is sharded, and a short one is whole on every rank.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import StoppingCriteriaList

from ringattn.api.arguments import eight_bit
from ringattn.comm import Group, agreement
from ringattn.integrations.transformers.generation.conversation import CACHE_KEYS, Conversation
from ringattn.integrations.transformers.parallelism import batches_of, is_on, parallelism_of, switched_off
from ringattn.tensors import default_generator

# Settings that generation from a sharded cache cannot honour, and their values that change nothing.
_REFUSED: dict[str, tuple[Any, ...]] = {
    "num_beams": (1,),
    "guidance_scale": (1,),
    "penalty_alpha": (0,),
    "prefill_chunk_size": (),  # A long prompt is cut into chunks anyway.
    "cache_implementation": ("dynamic", "hybrid"),
    **dict.fromkeys(
        ["assistant_model", "assistant_early_exit", "prompt_lookup_num_tokens", "use_mtp"], (False,)
    ),
    **dict.fromkeys(["dola_layers", "custom_generate", "output_attentions", "token_healing"], (False,)),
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
        is_eight_bit = eight_bit(options.pop("cache_dtype", None), "cache_dtype")
        given = next((options[name] for name in CACHE_KEYS if options.get(name) is not None), None)
        if given is not None and setting("use_cache") is False:
            raise ValueError("A cache was given, but use_cache is False. Pass use_cache=True.")
        conversation = Conversation.of(given, model, group, is_eight_bit)
        prompts = (*args, *(options.get(name) for name in ("inputs", "input_ids")))
        prompt = next((ids for ids in prompts if ids is not None), None)
        samples = setting("num_return_sequences") or 1
        conversation.check_prompt(prompt, options.get("attention_mask"), samples)
        fields["the cache"] = str(conversation)
    if setting("do_sample"):
        generator = default_generator(device)
        generator.set_state(group.broadcast(generator.get_state().to(group.control_device(device))).cpu())
    # transformers would compile a recurrent model's steps on a GPU, and then stop a step late.
    if (config := options.get("generation_config")) is None:
        options["disable_compile"] = True
    else:
        options["generation_config"] = config = copy.copy(config)
        config.disable_compile = True
    with (
        parallelism.asking(generation=conversation.forward),
        conversation.turn(given, samples),
        _ending_steps_together(model, group, conversation.end_step),
    ):
        return ordinary(*args, **options)


def _check_settings(model: Any, setting: Callable[[str], Any]) -> None:
    for name, harmless in _REFUSED.items():
        if (value := setting(name)) is not None and not (
            isinstance(value, int | float | str) and value in harmless
        ):
            raise ValueError(f"{name} does not work with a sharded KV cache. Drop it, or use cp.disabled().")
    if "chunked_attention" in (getattr(model.config.get_text_config(), "layer_types", None) or ()):
        raise ValueError("Chunked attention does not work with a sharded KV cache. Use cp.disabled().")


@contextmanager
def _ending_steps_together(model: Any, group: Group, end_step: Callable[[Tensor], None]) -> Iterator[None]:
    """This method of transformers builds the final stopping criteria, which are called after each step."""
    build, replaced = model._get_stopping_criteria, vars(model).get("_get_stopping_criteria")
    model._get_stopping_criteria = lambda *a, **k: _GroupCriteria(build(*a, **k), group, end_step)
    try:
        yield
    finally:
        del model._get_stopping_criteria
        if replaced:
            model._get_stopping_criteria = replaced


class _GroupCriteria(StoppingCriteriaList):
    """Whatever the callbacks do, the ranks leave a step with the same tokens and the same samples stopped."""

    def __init__(
        self, criteria: StoppingCriteriaList, group: Group, end_step: Callable[[Tensor], None]
    ) -> None:
        super().__init__(criteria)
        self._group, self._end_step = group, end_step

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
        self._end_step(input_ids)
        return is_done.any(0).to(own.device)
