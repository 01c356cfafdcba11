"""Which models can be made exact, and what their head does with labels."""

import inspect
from typing import Any, Literal

from torch import nn

Head = Literal["causal", "token", "none"]

_MIXES_TOKENS = "mixes tokens outside attention"
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d)


def head_of(model: Any) -> Head:
    names = [base.__name__ for base in type(model).__mro__]
    if any(name.endswith(("ForCausalLM", "LMHeadModel")) for name in names):
        return "causal"
    if any(name.endswith(("ForMaskedLM", "ForTokenClassification")) for name in names):
        return "token"
    if model.base_model is model:
        return "none"
    raise ValueError(
        f"{type(model).__name__} cannot be made context-parallel: its head is not known to treat each token "
        "alone, as ForCausalLM, ForMaskedLM and ForTokenClassification do. Parallelize its text backbone, "
        "and apply the head to cp.unshard(hidden_states, batch)."
    )


def check_model(model: Any) -> None:
    """Raise unless sharding the model's input and rerouting its attention leaves its result unchanged."""
    title = type(model).__name__
    for name, module in model.named_modules():
        if reason := _objection(module):
            layer = f"layer {name} ({type(module).__name__})" if name else "it"
            raise ValueError(f"{title} cannot be made context-parallel: {layer} {reason}.")
    if reason := _objection_to_whole(model):
        raise ValueError(f"{title} cannot be made context-parallel: {reason}.")


def attention_layers(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if "ALL_ATTENTION_FUNCTIONS" in names_used_by(module)]


def names_used_by(module: nn.Module) -> set[str]:
    """The globals and attributes that a module's `forward` mentions, in its class or those it extends."""
    forwards = (
        inspect.unwrap(vars(base)["forward"]) for base in type(module).__mro__ if "forward" in vars(base)
    )
    return {name for forward in forwards if inspect.isfunction(forward) for name in forward.__code__.co_names}


def _objection(module: nn.Module) -> str | None:
    kind = type(module).__name__
    if isinstance(module, nn.RNNBase) or kind.endswith(("Mixer", "LinearAttention", "LightningAttention")):
        return _MIXES_TOKENS
    if isinstance(module, _CONVOLUTIONS) and max(module.kernel_size) > 1:
        return f"is a convolution, which {_MIXES_TOKENS}"
    if getattr(module, "trigram_input", False):
        return f"{_MIXES_TOKENS} (trigram_input)"
    if kind.endswith("Indexer"):
        return "chooses keys from the whole sequence"
    if kind.endswith("Attention") and not attention_layers(module):
        return "computes attention without transformers' attention registry"
    if getattr(module, "is_cross_attention", False) or hasattr(module, "crossattention"):
        return "attends to a second sequence"
    if getattr(module, "attn_temperature_tuning", False) and not getattr(module, "use_rope", False):
        return "scales queries by their place in the shard (attn_temperature_tuning)"
    if getattr(module, "token_dropout", False):
        return "rescales embeddings by a count over the whole sequence (token_dropout)"
    return None


def _objection_to_whole(model: Any) -> str | None:
    config = model.config.get_text_config()
    if model.config.is_encoder_decoder:
        return "its decoder attends to a second sequence"
    for index, kind in enumerate(getattr(config, "layer_types", None) or ()):
        if kind not in ("full_attention", "sliding_attention"):
            return f"layer {index} is of type {kind}, and only full and sliding attention are exact"
    if not attention_layers(model):
        return "none of its layers uses transformers' attention registry"
    if "position_ids" not in inspect.signature(model.forward).parameters:
        return "its forward takes no position_ids, so a shard cannot be told where it lies"
    names = names_used_by(model)
    if head_of(model) == "causal" and "CrossEntropyLoss" in names:
        return "its head computes a loss of its own, which ignores shift_labels"
    if "load_balancing_loss_func" in names and not all(
        hasattr(model, name) for name in ("num_experts_per_tok", "router_aux_loss_coef")
    ):
        return "its head has an auxiliary loss of an unknown form"
    return None
