"""The parts of a transformers model: its head, its backbone, its language model and its recurrent layers."""

import inspect
from typing import Any, Literal, NamedTuple

import numpy as np
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.models.auto import modeling_auto

from ringattn._torch.compiler import uncompiled
from ringattn.integrations.transformers.known_models import mixing_functions
from ringattn.memory.layers import layers_of

# A causal head predicts each next token, a token head labels each token, and a pooled one reads them all.
Head = Literal["causal", "token", "pooled", "none"]

# Any other audio-language model takes whole batches, which only its language model shards.
_MULTIMODAL_TYPES = {*modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES, "voxtral"}
_TOKEN_HEADS = {
    *modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES.values(),
    *modeling_auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES.values(),
}


class Multimodal(NamedTuple):
    owner: nn.Module  # It encodes the images or sounds, and calls the language model.
    language_model: Any


def outermost_model(model: nn.Module) -> Any:
    """The transformers model itself, inside any wrapper such as PEFT's."""
    return next(module for module in model.modules() if isinstance(module, PreTrainedModel))


def head_of(model: Any) -> Head:
    stock = {
        kind.__name__ for kind in type(model).__mro__ if kind.__module__.startswith("transformers.models.")
    }
    if stock & set(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()):
        return "causal"
    if model.can_generate():  # An audio model generates too, but does not say where its tokens are sharded.
        return (
            "causal"
            if multimodal_parts(model) or not hasattr(model.base_model, "language_model")
            else "pooled"
        )
    if model.base_model is model:
        return "none"
    # A head of one's own is taken to label tokens until its trial run shows otherwise.
    is_own = not type(model).forward.__module__.startswith("transformers.") and not any(
        kind.__name__ in stock and "forward" in vars(kind) for kind in type(model).__mro__
    )
    return "token" if is_own or stock & _TOKEN_HEADS else "pooled"


def backbone_of(model: Any) -> Any:
    """The part to shard when the head needs the whole sequence. All around it runs whole on every rank."""
    base = model.base_model
    inner = getattr(base, "language_model", None)
    is_plain = isinstance(inner, PreTrainedModel) and inner.base_model is inner
    return inner if is_plain and not (multimodal_parts(base) or base.config.is_encoder_decoder) else base


def multimodal_parts(model: Any) -> Multimodal | None:
    if model.config.model_type not in _MULTIMODAL_TYPES:  # CLIP has a text model too, but pools its output.
        return None
    for owner in (model, model.base_model):
        for name, child in owner.named_children():
            if name in ("language_model", "text_model") and isinstance(child, PreTrainedModel):
                return Multimodal(owner, child)
    return None


def language_model_of(model: Any) -> Any:
    """The part that sees only a shard."""
    return multimodal.language_model if (multimodal := multimodal_parts(model)) else model


def decoder_of(model: Any) -> Any:
    """The innermost model that holds the language model's layers."""
    models = [m for m in language_model_of(model).modules() if isinstance(m, PreTrainedModel)]
    return max(reversed(models), key=lambda each: len(layers_of(each)))


def attention_layers(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if hasattr(module, "is_causal")]


def recurrent_layers(model: nn.Module) -> list[nn.Module]:
    """Those that mix tokens by a convolution or a scan."""
    return list(filter(mixing_functions, model.modules()))


def balances_experts(model: Any) -> bool:
    """Whether its head may add a load-balancing loss."""
    settings = (router_setting(model, name) for name in ("num_experts_per_tok", "router_aux_loss_coef"))
    return head_of(model) == "causal" and model.base_model is not model and None not in settings


def router_setting(model: Any, name: str) -> Any:
    """Vision-language heads leave these in the config."""
    return (
        getattr(model, name) if hasattr(model, name) else getattr(model.config.get_text_config(), name, None)
    )


def active_share(model: Any, weight: Tensor) -> float:
    """The share of a weight that is active for one token: top-k over the number of experts, or all of it."""
    if weight.dim() != 3:  # A layer's experts are stacked in the first of three dimensions.
        return 1
    top_k = router_setting(model, "num_experts_per_tok") or router_setting(model, "top_k_experts")
    return min(float(np.mean(top_k)) / len(weight), 1) if top_k else 1  # Hunyuan lists one for each layer.


def named_arguments(module: nn.Module) -> list[str]:
    _, *parameters = inspect.signature(type(module).forward).parameters.values()
    return [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]


@uncompiled
def by_name(module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(named_arguments(module), args, strict=False)) | kwargs


def name_of(layer: nn.Module) -> str:
    index = getattr(layer, "layer_idx", None)
    return type(layer).__name__ + ("" if index is None else f" of layer {index}")
