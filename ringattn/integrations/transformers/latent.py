"""Keep MLA's latent unexpanded, where attention has indices or a cache.

Every head's keys and values are a linear map of one latent. Folded into the queries and the output, that map
leaves attention with one key head, whose values are the start of its keys.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from einops import einsum
from torch import Tensor, nn

from ringattn._torch.compiler import uncompiled
from ringattn._torch.modules import has_backward_hooks
from ringattn.integrations.transformers.context import NAME, find_context, step_of
from ringattn.integrations.transformers.known_models import is_stock, users_hooks
from ringattn.sharders.dtensor import is_dtensor


class Latent(NamedTuple):
    """It takes the place of the values, while the keys are the latent and then its rotated part."""

    size: int
    expand_kv: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]

    def expand(self, key: Tensor) -> tuple[Tensor, Tensor]:
        return self.expand_kv(key[..., : self.size], key[..., self.size :])

    def attend(self, query: Tensor, attention: Callable[[Tensor], Tensor], like: Tensor) -> Tensor:
        """`attention` maps `[batch, heads, tokens, size]` to the same with the tokens first."""
        # The layer's own expansion of unit vectors gives its matrices, with any adapter's share.
        to_keys, to_values = self.expand(
            torch.eye(like.shape[3], dtype=like.dtype, device=like.device)[None, None]
        )
        folded = einsum(query, to_keys[0].to(query.dtype), "b h t d, h l d -> b h t l")
        return einsum(attention(folded), to_values[0, :, : self.size], "b t h l, h l d -> b t h d")


def keep_latent(place: tuple[Any, Any], expand_kv: Any, /, *args: Any, **kwargs: Any) -> Any:
    layer, config = place
    kinds = getattr(config, "layer_types", None)
    is_indexed = bool(kinds) and config.layer_types[layer.layer_idx] == "indexed_attention"
    if config._attn_implementation == NAME and (is_indexed or not torch.compiler.is_compiling()):
        context = None if is_indexed else find_context({})
        if (is_indexed or (context and step_of(context))) and _is_linear(layer):
            latent, rotated = *args, *kwargs.values()
            return torch.cat([latent, rotated.to(latent.dtype)], dim=3), Latent(latent.shape[3], expand_kv)
    return expand_kv(*args, **kwargs)


@uncompiled
def _is_linear(layer: Any) -> bool:
    """With a bias, dropout, a hook or unknown code, the latent is expanded as on one device."""
    parts = list(layer.kv_b_proj.modules())
    # A fixed scale for eight-bit activations was not chosen for unit vectors, and would distort them.
    spoilers = ("bias", "activation_scale")
    return (
        is_stock(layer)
        and all(map(_is_linear_part, parts))
        and not any(name.endswith(spoilers) for name, _ in layer.kv_b_proj.named_parameters())
        and not (users_hooks(parts) or any(map(has_backward_hooks, parts)))
        # Under tensor parallelism, its backward sums the latent's gradient over the ranks.
        and not any(map(is_dtensor, layer.kv_b_proj.parameters()))
    )


def _is_linear_part(module: nn.Module) -> bool:
    """Torch also has activations, and peft a LoRA that routes each token, so the linear ones are listed."""
    if isinstance(module, nn.Dropout):
        return not (module.training and module.p)
    if isinstance(module, nn.Linear | nn.Identity | nn.Sequential | nn.ModuleDict | nn.ParameterDict):
        return is_stock(module)
    return type(module).__module__ in ("peft.tuners.lora.layer", "peft.tuners.lora.dora")
