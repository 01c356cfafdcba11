"""Which tensors each family of models shards, and where.

Image or video tokens are sharded; text stays whole on every rank. Joint attention therefore keeps
the order that masks are written in, and cross-attention to text needs no communication.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Plan:
    """Modules are named as in `named_modules`, with `*` for an index. `proj_out`'s result is gathered."""

    attention: tuple[str, ...]
    """The attention modules whose keys include sharded tokens, after any text."""
    inputs: dict[str, dict[str, int]]
    """For each module, the arguments to shard and their token dimension."""
    outputs: dict[str, dict[int, int]] = field(default_factory=dict)
    """For each module, the indices of the results to shard and their token dimension."""
    tokens: Callable[[Any, Mapping[str, Any]], int] = lambda _, inputs: inputs["hidden_states"].shape[1]
    refused: tuple[str, ...] = ()


def _patches(config: Any, inputs: Mapping[str, Any]) -> int:
    sizes = zip(inputs["hidden_states"].shape[2:], config.patch_size, strict=True)
    return math.prod(size // patch for size, patch in sizes)


_JOINT = ("transformer_blocks.*.attn", "single_transformer_blocks.*.attn")
_CONTROLS = {"controlnet_block_samples": 1, "controlnet_single_block_samples": 1}
_WAN = Plan(
    attention=("blocks.*.attn1",),
    inputs={"": {"timestep": 1}, "blocks.0": {"hidden_states": 1}},
    outputs={"rope": {0: 1, 1: 1}},
    tokens=_patches,
)

PLANS = {
    "FluxTransformer2DModel": Plan(_JOINT, {"": {"hidden_states": 1, "img_ids": -2, **_CONTROLS}}),
    "Flux2Transformer2DModel": Plan(
        _JOINT, {"": {"hidden_states": 1, "img_ids": -2}}, refused=("kv_cache_mode",)
    ),
    "QwenImageTransformer2DModel": Plan(
        attention=("transformer_blocks.*.attn",),
        inputs={
            "": {"hidden_states": 1, "controlnet_block_samples": 1},
            "transformer_blocks.*": {"modulate_index": 1},
        },
        outputs={"pos_embed": {0: 0}},
    ),
    "WanTransformer3DModel": _WAN,
    "ChronoEditTransformer3DModel": _WAN,
    "LTXVideoTransformer3DModel": Plan(
        attention=("transformer_blocks.*.attn1",),
        inputs={"": {"timestep": 1}, "transformer_blocks.0": {"hidden_states": 1}},
        outputs={"rope": {0: 1, 1: 1}},
    ),
}
