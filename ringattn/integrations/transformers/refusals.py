"""What a model's config and settings rule out, before anything has run."""

import inspect
from typing import Any

import transformers
from torch import nn

from ringattn.integrations.transformers.anatomy import attention_layers, language_model_of, recurrent_layers
from ringattn.integrations.transformers.known_models import role_of, users_hooks

# Earlier releases lack the functions that are hooked, or have them with other meanings.
_VERSION = tuple(map(int, transformers.__version__.split(".")[:2]))
_IS_RECENT = _VERSION >= (5, 17)
HAS_TESTED_CACHES = _VERSION >= (5, 27)  # For indexers, and for recurrent layers that take a turn in chunks.

# The kinds in a config's `layer_types`.
_PLAIN_KINDS = {"full_attention", "sliding_attention", "chunked_attention", "mlp", "moe"}
_RECURRENT_KINDS = {"linear_attention", "conv", "hybrid", "hybrid_sliding"}
_INDEXED_KINDS = {"indexed_attention", "compressed_sparse_attention", "heavily_compressed_attention"}
_INDEXER_ROLES = {"indexer", "block indexer", "compressed attention"}

# Settings that make a layer inexact. The census leaves them off, so its table says nothing about them.
_REFUSED_SETTINGS = {
    "trigram_input": "joins each token's embedding to its neighbours' (trigram_input)",
    "token_dropout": "rescales embeddings by a count over the whole sequence (token_dropout)",
    "is_cross_attention": "attends to a second sequence",
    "crossattention": "attends to a second sequence",
    "cross_attention_layers": "attends to a second sequence",
    "keep_window_size": "derives its mask from the whole sequence's values (dynamic mask attention)",
    "use_alibi": "builds an ALiBi bias for its shard alone (alibi)",
    "z_loss_coefficient": "averages a z-loss over its own shard (z_loss_coefficient)",
}


def refusal(model: nn.Module, reason: str) -> ValueError:
    hint = "" if _IS_RECENT else " Hybrid and vision-language models, and Llama 4, need transformers 5.17."
    return ValueError(f"{type(model).__name__} cannot be made context-parallel: {reason}.{hint}")


def check_model(model: Any) -> None:
    language_model = language_model_of(model)
    if reason := (
        _objection_to_towers(model, language_model)
        or _objection_to_settings(model, language_model)
        or _objection_to_layer_types(language_model)
        or _objection_to_version(model, language_model)
    ):
        raise refusal(model, reason)


def check_adapters(model: nn.Module, own_batches: bool = False) -> None:
    """For each batch, since an adapter may be added at any time."""
    if own_batches and has_adapters_by_sample(model):
        raise ValueError(
            "adapter_names does not work with own batches, whose samples move. Use cp.disabled()."
        )
    for module in model.modules():
        for config in (vars(module).get("peft_config") or vars(module).get("_peft_config") or {}).values():
            if config.is_prompt_learning and not own_batches:
                raise ValueError(
                    "Prompt learning would add its tokens to every shard. Use an adapter such as LoRA."
                )
            if getattr(config, "alora_invocation_tokens", None):
                raise ValueError(
                    "Activated LoRA (alora_invocation_tokens) would count its offsets in a shard. Use LoRA."
                )


def has_adapters_by_sample(model: nn.Module) -> bool:
    """PEFT passes `adapter_names` to the layers through hooks."""
    hooks = users_hooks(model.modules()).values()
    return any("adapter_names" in getattr(hook, "keywords", ()) for hook in hooks)


def _objection_to_towers(model: Any, language_model: Any) -> str | None:
    """Whatever encodes another sequence must do so before the language model, and apart from it."""
    config = model.config
    if config.is_encoder_decoder:
        return "its decoder attends to a second sequence"
    if language_model is model:
        towers = [name for name in config.sub_configs if name.startswith(("vision", "audio", "vlm"))]
        # A text-only head may keep the config of the model that it came from.
        built = {id(vars(module).get("config")) for module in model.modules()}
        if any(getattr(config, name) is not None and id(getattr(config, name)) in built for name in towers):
            return "it has a vision or audio tower, but is not an image-text model around a language_model"
        return None
    if language_model.can_generate() and config.model_type != "llama4":
        return "its language model has a head of its own, and the loss may ignore shift_labels"
    sharded = set(language_model.modules())
    for layer in attention_layers(model):
        own = vars(layer).get("config")  # It chooses the attention function.
        if layer not in sharded and (own is config or own is language_model.config):
            return f"{type(layer).__name__}, outside its language model, would take an image for a shard"
    return None


def _objection_to_settings(model: Any, language_model: Any) -> str | None:
    sharded = set(language_model.modules())
    for name, module in model.named_modules():
        for setting, reason in _REFUSED_SETTINGS.items():
            if module in sharded and getattr(module, setting, False):
                return f"layer {name} ({type(module).__name__}) {reason}" if name else f"it {reason}"
    return None


def _objection_to_layer_types(model: Any) -> str | None:
    for index, kind in enumerate(getattr(model.config.get_text_config(), "layer_types", None) or ()):
        if kind not in _PLAIN_KINDS | _RECURRENT_KINDS | _INDEXED_KINDS:
            return f"layer {index} is of type {kind}: ringattn does not know it"
        if kind in _INDEXED_KINDS and not HAS_TESTED_CACHES:
            return f"layer {index} is of type {kind}, which needs transformers 5.27"
        if kind in _INDEXED_KINDS and not _INDEXER_ROLES.intersection(map(role_of, model.modules())):
            return f"layer {index} is of type {kind}, by an indexer that ringattn does not know"
        if kind in _RECURRENT_KINDS and not recurrent_layers(model):
            return f"layer {index} is of type {kind}, by a recurrence that ringattn does not know"
    taken = (inspect.signature(each.forward).parameters for each in (model, model.base_model))
    if attention_layers(model) and not any("position_ids" in names for names in taken):
        return "its forward takes no position_ids, so a shard cannot be told where it lies"
    return None


def _objection_to_version(model: Any, language_model: Any) -> str | None:
    is_llama4 = any(hasattr(layer, "attn_temperature_tuning") for layer in attention_layers(model))
    if not _IS_RECENT and (language_model is not model or recurrent_layers(model) or is_llama4):
        return f"transformers {transformers.__version__} is too old for it"
    return None
