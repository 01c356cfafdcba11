"""Put ringattn's hooks on a model, and take them off again.

Each hook is `partial(hook, kind, subject, method)` in place of a module's method. Its subject is that module,
unless the kind needs more. torch's own hooks would be skipped, because PEFT calls `forward` directly, and a
closure would make a deep copy run the original's weights.

A pickled model names `hook` and nothing else of ringattn, so keep its name, its place and the kinds' names.
"""

import copy
from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.integrations import is_deepspeed_zero3_enabled

from ringattn._torch.compiler import uncompiled
from ringattn._torch.data_parallel import gather_as_one
from ringattn._torch.modules import CALL_METHODS
from ringattn.integrations.transformers import attention  # noqa: F401 (It registers the attention function.)
from ringattn.integrations.transformers.anatomy import (
    balances_experts,
    decoder_of,
    head_of,
    language_model_of,
    multimodal_parts,
)
from ringattn.integrations.transformers.context import NAME
from ringattn.integrations.transformers.forward import backbone_forward, model_forward
from ringattn.integrations.transformers.generation import generate
from ringattn.integrations.transformers.layer_hooks import LAYER_HOOKS, hooked_methods
from ringattn.integrations.transformers.multimodal import document_positions, language_model_forward
from ringattn.integrations.transformers.parallelism import PARALLELISM, SETTINGS, Batches, Settings, switch
from ringattn.integrations.transformers.rotary import (
    length_dependent_children,
    parent_forward,
    rotary_forward,
)
from ringattn.integrations.transformers.vision_encoder import SPLIT_ENCODERS, shared_encoding
from ringattn.memory.layers import layers_of

PART = "_ringattn_part"  # It marks each model inside one that has the hooks, as "backbone" or "other".


def hook(kind: str, subject: Any, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return _HOOKS[kind](subject, method, *args, **kwargs)


def install(model: Any, batches: Batches, implementation: str | None = None) -> None:
    """`implementation` is the attention that the model goes back to. By default it is the present one."""
    language_model = language_model_of(model)
    vars(model)[SETTINGS] = Settings(
        implementation=implementation or ordinary_attention(language_model),
        batches=batches,
        head=head_of(model),
        balances_experts=balances_experts(model),
    )
    for parent in language_model.modules():
        for rotary in length_dependent_children(parent):
            _add(parent, "forward", "rotary parent")
            _add(rotary, "forward", "rotary")
    for layer, method, kind in hooked_methods(language_model):
        for name in CALL_METHODS if kind == "recurrent" else ():
            _add(layer, name, "recurrent call", (layer, language_model.config))
        _add(layer, method, kind, (layer, language_model.config))
    if multimodal := multimodal_parts(model):
        _add(language_model, "forward", "language model")
        _add(multimodal.owner, "get_rope_index", "positions")
        if model.config.model_type in SPLIT_ENCODERS:
            _add(multimodal.owner, "get_image_features", "encoder")
            _add(multimodal.owner, "get_video_features", "encoder")
    if model.base_model is not model:
        _add(model.base_model, "forward", "backbone", model)
    for part in model.modules():
        if isinstance(part, PreTrainedModel) and part is not model:
            vars(part)[PART] = "backbone" if part is model.base_model else "other"
    if model.can_generate():
        _add(model, "generate", "generate")
    hook_outermost(model)
    switch(model, on=True)


def uninstall(model: Any) -> None:
    """A hook that someone else has since wrapped stays inside their wrapper, and does nothing twice."""
    switch(model, on=False)
    for module in model.modules():
        remove_wrappers(module, lambda wrapper: wrapper.func is hook)
        vars(module).pop(PART, None)
    del vars(model)[SETTINGS]
    vars(model).pop(PARALLELISM, None)


def remove_wrappers(module: nn.Module, is_ours: Callable[[partial], bool]) -> None:
    """Each is a `partial` whose last argument is the method that it wraps."""
    for name, value in list(vars(module).items()):
        method = value
        while isinstance(method, partial) and is_ours(method):
            method = method.args[-1]
        if method is not value:
            del vars(module)[name]
            if getattr(module, name, None) != method:
                vars(module)[name] = method


def gather_whole_layers(model: Any) -> None:
    """ZeRO-3 would gather each weight of a layer apart, and so again for every tile."""
    if is_deepspeed_zero3_enabled():
        for layer in layers_of(decoder_of(model)):
            gather_as_one(layer)


def ordinary_attention(model: Any) -> str:
    """The model's own. One that was built like a parallelized model names ours, and gets the default."""
    name = model.config._attn_implementation
    return name if name != NAME else "sdpa" if model._supports_sdpa else "eager"


def own_configs(model: nn.Module) -> None:
    """The attention function is chosen on the config, which other models may share."""
    copies: dict[int, Any] = {}
    for module in model.modules():
        if isinstance(vars(module).get("config"), PreTrainedConfig):
            module.config = copy.deepcopy(module.config, copies)


def hook_outermost(model: nn.Module) -> None:
    """Again, if something has wrapped or replaced `forward`, as TRL's fused head does."""
    if not torch.compiler.is_compiling():
        _add(model, "forward", "model")


def _add(module: nn.Module, name: str, kind: str, argument: Any = None) -> None:
    method = getattr(module, name, None)
    if method is None or (isinstance(method, partial) and method.func is hook and method.args[0] == kind):
        return
    # It keeps the method's signature. Annotations are not copied, since some cannot be pickled.
    copied = "__name__", "__qualname__", "__module__", "__doc__"
    wrapper = partial(hook, kind, module if argument is None else argument, method)
    vars(module)[name] = update_wrapper(wrapper, method, copied, updated=())


def _backbone(model: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    hook_outermost(model)  # For the next call, if this one has come round the model's own hook.
    return backbone_forward(model, forward, *args, **kwargs)


def _generate(model: nn.Module, method: Any, /, *args: Any, **kwargs: Any) -> Any:
    hook_outermost(model)
    return generate(model, method, *args, **kwargs)


def _recurrent_call(place: tuple[nn.Module, Any], call: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A pretrained model picks its kernels anew in `train` and `eval`, which resets some layers' `forward`.

    That may come at any time, even between a forward and its recomputation.
    """
    uncompiled(_add)(place[0], "forward", "recurrent", place)
    return call(*args, **kwargs)


_HOOKS: dict[str, Callable[..., Any]] = {
    "model": model_forward,
    "backbone": _backbone,
    "generate": _generate,
    "language model": language_model_forward,
    "positions": document_positions,
    "encoder": shared_encoding,
    **LAYER_HOOKS,
    "recurrent call": _recurrent_call,
    "rotary parent": parent_forward,
    "rotary": rotary_forward,
}
