"""The hooks that single layers get, by what the census has found each to be."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch import nn

from ringattn._torch.compiler import uncompiled
from ringattn.integrations.transformers.anatomy import by_name
from ringattn.integrations.transformers.context import NAME, require_context
from ringattn.integrations.transformers.indexed.blocks import block_indexer_forward
from ringattn.integrations.transformers.indexed.compressed import compressed_attention_forward
from ringattn.integrations.transformers.indexed.indexer import indexer_forward
from ringattn.integrations.transformers.indexed.ngrams import ngrams_forward
from ringattn.integrations.transformers.known_models import mixing_functions, role_of
from ringattn.integrations.transformers.latent import keep_latent
from ringattn.integrations.transformers.recurrent import recurrent_forward


@uncompiled
def _in_context(run: Any, place: tuple[nn.Module, Any], forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    layer, config = place
    if config._attn_implementation != NAME:
        return forward(*args, **kwargs)
    return run(layer, require_context(layer, kwargs), forward, by_name(layer, args, kwargs))


# Each is given the layer and its model's config, and then the method and its arguments.
LAYER_HOOKS: dict[str, Callable[..., Any]] = {
    "recurrent": recurrent_forward,
    "latent": keep_latent,
    "indexer": partial(_in_context, indexer_forward),
    "block indexer": partial(_in_context, block_indexer_forward),
    "compressed attention": partial(_in_context, compressed_attention_forward),
    "n-grams": partial(_in_context, ngrams_forward),
}


def hooked_methods(language_model: nn.Module) -> Iterator[tuple[nn.Module, str, str]]:
    """Each layer that needs a hook, with the method's name and the hook's."""
    for layer in language_model.modules():
        if kind := "recurrent" if mixing_functions(layer) else role_of(layer):
            yield layer, "expand_kv" if kind == "latent" else "forward", kind
