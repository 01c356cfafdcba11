"""Which models can be made exact, and what their head does with labels."""

import inspect
from typing import Any, Literal

import transformers
from torch import nn

from ringattn.integrations.transformers.multimodal import multimodal_parts
from ringattn.integrations.transformers.recurrent import mixers_of, seams_of
from ringattn.integrations.transformers.source import calls_in, names_used_by

Head = Literal["causal", "token", "none", "pooled"]  # The last is any head that may need the whole sequence.

# Earlier releases lack the seams, or have them with other meanings.
_IS_RECENT = tuple(map(int, transformers.__version__.split(".")[:2])) >= (5, 17)

# The kinds in a config's `layer_types` that are exact, and what such a layer must contain.
LAYER_KINDS = {
    "full_attention": None,
    "sliding_attention": None,
    "chunked_attention": None,
    "linear_attention": "mixer",
    "conv": "mixer",
    "hybrid": "mixer",
    "hybrid_sliding": "mixer",
    "mlp": None,
    "moe": None,
}
_REFUSED_KINDS = {
    "indexed_attention": "its sparse indexer chooses keys from the whole sequence",
    "compressed_sparse_attention": "it pools neighbouring keys, and its sparse indexer chooses among them",
    "heavily_compressed_attention": "it pools neighbouring keys",
}

# Settings of a layer that make it inexact wherever they are true.
_REFUSED_SETTINGS = {
    "trigram_input": "joins each token's embedding to its neighbours' (trigram_input)",
    "token_dropout": "rescales embeddings by a count over the whole sequence (token_dropout)",
    "is_cross_attention": "attends to a second sequence",
    "crossattention": "attends to a second sequence",
    "keep_window_size": "derives its mask from the whole sequence's values (dynamic mask attention)",
    "use_alibi": "builds an ALiBi bias for its shard alone (alibi)",
    "z_loss_coefficient": "averages a z-loss over its own shard (z_loss_coefficient)",
}

# A last resort, for layers that neither the config nor their code gives away: the end of a class's name.
_REFUSED_NAMES = {
    "Indexer": "is a sparse indexer, which chooses keys from the whole sequence",
    "Mixer": "mixes tokens outside attention, by a recurrence that ringattn does not know",
    "CrossAttention": "attends to a second sequence",
}
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d)


def outermost_model(model: nn.Module) -> Any:
    """The transformers model itself, inside any wrapper such as PEFT's."""
    return next(module for module in model.modules() if isinstance(module, transformers.PreTrainedModel))


def head_of(model: Any) -> Head:
    names = [base.__name__ for base in type(model).__mro__]
    if any(name.endswith(("ForCausalLM", "LMHeadModel")) for name in names):
        return "causal"
    if any(name.endswith(("ForMaskedLM", "ForTokenClassification")) for name in names):
        return "token"
    if multimodal_parts(model) and any(name.endswith("ForConditionalGeneration") for name in names):
        return "causal"
    return "none" if model.base_model is model else "pooled"


def backbone_of(model: Any) -> Any:
    """The part to shard when the head needs the whole sequence. All around it runs whole on every rank."""
    base = model.base_model
    inner = getattr(base, "language_model", None)
    is_plain = isinstance(inner, transformers.PreTrainedModel) and inner.base_model is inner
    return inner if is_plain and not (multimodal_parts(base) or base.config.is_encoder_decoder) else base


def check_model(model: Any, language_model: Any) -> None:
    """Raise unless sharding the language model's input and rerouting its layers changes no result."""
    if reason := (
        _objection_to_towers(model, language_model)
        or _objection_to_layers(model, language_model)
        or _objection_to_whole(language_model)
        or _objection_to_head(model)
        or _objection_to_version(model, language_model)
    ):
        hint = (
            "" if _IS_RECENT else " Hybrid and vision-language models, and Llama 4, need transformers 5.17."
        )
        raise ValueError(f"{type(model).__name__} cannot be made context-parallel: {reason}.{hint}")


def attention_layers(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if "ALL_ATTENTION_FUNCTIONS" in names_used_by(module)]


def balances_experts(model: nn.Module) -> bool:
    return "load_balancing_loss_func" in names_used_by(model)


def router_setting(model: Any, name: str) -> Any:
    """Vision-language heads leave these in the config."""
    return (
        getattr(model, name) if hasattr(model, name) else getattr(model.config.get_text_config(), name, None)
    )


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


def _objection_to_layers(model: Any, language_model: Any) -> str | None:
    sharded = set(language_model.modules())
    for mixer in mixers_of(language_model):
        # A mixer's convolution only holds weights for the seam, unless the mixer also calls it.
        sharded -= {
            child
            for name, child in mixer.named_children()
            if isinstance(child, nn.Conv1d) and not calls_in(mixer, name)
        }
    for name, module in model.named_modules():
        if module in sharded and (reason := _objection(module)):
            return f"layer {name} ({type(module).__name__}) {reason}" if name else f"it {reason}"
    return None


def _objection(module: nn.Module) -> str | None:
    kind = type(module).__name__
    if seams_of(type(module)):
        return None
    if isinstance(module, nn.RNNBase):
        return "is a recurrent network, which mixes tokens outside attention"
    if isinstance(module, _CONVOLUTIONS) and max(module.kernel_size) > 1:
        return "is a convolution that mixes tokens without transformers' causal_conv1d_fn"
    for setting, reason in _REFUSED_SETTINGS.items():
        if getattr(module, setting, False):
            return reason
    for suffix, reason in _REFUSED_NAMES.items():
        if kind.endswith(suffix):
            return reason
    if kind.endswith("Attention") and not attention_layers(module):
        if kind.endswith(("LinearAttention", "LightningAttention")):
            return "is linear attention, by a recurrence that ringattn does not know"
        return "computes attention without transformers' attention registry"
    return None


def _objection_to_whole(model: Any) -> str | None:
    attends, has_mixers = bool(attention_layers(model)), bool(mixers_of(model))
    for index, kind in enumerate(getattr(model.config.get_text_config(), "layer_types", None) or ()):
        if kind not in LAYER_KINDS:
            return f"layer {index} is of type {kind}: {_REFUSED_KINDS.get(kind, 'ringattn does not know it')}"
        if LAYER_KINDS[kind] == "mixer" and not has_mixers:
            return f"layer {index} is of type {kind}, by a recurrence that ringattn does not know"
    if not attends and not has_mixers:
        return "none of its layers uses transformers' attention registry"
    if attends and "position_ids" not in inspect.signature(model.forward).parameters:
        return "its forward takes no position_ids, so a shard cannot be told where it lies"
    return None


def _objection_to_version(model: Any, language_model: Any) -> str | None:
    is_llama4 = any(hasattr(layer, "attn_temperature_tuning") for layer in attention_layers(model))
    if not _IS_RECENT and (language_model is not model or mixers_of(model) or is_llama4):
        return f"transformers {transformers.__version__} is too old for it"
    return None


def _objection_to_head(model: Any) -> str | None:
    if head_of(model) == "causal":
        if "CrossEntropyLoss" in names_used_by(model):
            return "its head computes a loss of its own, which ignores shift_labels"
        if any(all(keyword.arg for keyword in call.keywords) for call in calls_in(model, "loss_function")):
            return "its head does not pass keywords on to its loss, which therefore ignores shift_labels"
    if balances_experts(model) and any(
        router_setting(model, name) is None for name in ("num_experts_per_tok", "router_aux_loss_coef")
    ):
        return "its head has an auxiliary loss of an unknown form"
    return None
