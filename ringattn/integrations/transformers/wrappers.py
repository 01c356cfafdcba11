"""Everything that `parallelize` wraps inside a model."""

import copy
from typing import Any

from torch import nn
from transformers import PreTrainedConfig

from ringattn.integrations.parallel_model import wrap_forward, wrap_method
from ringattn.integrations.transformers.forward import sharded_backbone, sharded_generate
from ringattn.integrations.transformers.multimodal import (
    multimodal_parts,
    positions_by_document,
    sharded_language_model,
)
from ringattn.integrations.transformers.recurrent import mixers_of, wrap_mixer
from ringattn.integrations.transformers.rotary import show_whole_length
from ringattn.integrations.transformers.support import balances_experts
from ringattn.integrations.transformers.towers import SPLIT_TOWERS, shared_encoding


def own_configs(model: nn.Module) -> None:
    """The attention function is chosen on the config, which other models may share."""
    copies: dict[int, Any] = {}
    for module in model.modules():
        if isinstance(vars(module).get("config"), PreTrainedConfig):
            module.config = copy.deepcopy(module.config, copies)


def wrap_parts(model: Any) -> None:
    multimodal = multimodal_parts(model)
    language_model = multimodal.language_model if multimodal else model
    show_whole_length(language_model)
    for mixer in mixers_of(language_model):
        wrap_mixer(mixer, language_model.config)
    if multimodal:
        wrap_forward(language_model, sharded_language_model, language_model)
        wrappers = {"get_rope_index": positions_by_document}
        if model.config.model_type in SPLIT_TOWERS:
            wrappers |= dict.fromkeys(["get_image_features", "get_video_features"], shared_encoding)
        for name, wrapper in wrappers.items():
            if hasattr(multimodal.owner, name):
                wrap_method(multimodal.owner, name, wrapper)
    if model.base_model is not model:
        wrap_forward(model.base_model, sharded_backbone, model, balances_experts(model))
    if model.can_generate():
        wrap_method(model, "generate", sharded_generate, model)
