"""What some families of models need beyond their `_cp_plan`, or in place of it. Most need no entry."""

from dataclasses import dataclass, field
from typing import Literal

TextSide = Literal["first", "last"]


@dataclass(frozen=True)
class Override:
    """Modules are named as in a `_cp_plan`: "" is the model, and `*` any index."""

    shard: dict[str, dict[str | int, int | None]] = field(default_factory=dict)
    """For each module, the token dimension of an argument's name or a result's index. None keeps it whole."""
    replaces_plan: bool = False
    """Whether `shard` is the whole plan. The result of `proj_out` is then gathered."""
    text: TextSide | None = None
    """Where joint attention has the text. If no entry says, it is found on the first call."""
    leading_count: str | None = None
    trailing_count: str | None = None
    """An argument that counts the tokens at one end, which the model treats apart from the others."""
    local_attention: tuple[str, ...] = ()
    """The blocks' attention modules whose keys are whole, besides cross-attention to text."""
    whole_queries: tuple[str, ...] = ()
    """The blocks' attention modules whose keys are sharded, and whose queries are not."""
    refused: tuple[str, ...] = ()
    """The model's arguments that do not work on shards."""


_WAN = Override({"": {"timestep": 1}}, text="first")

OVERRIDES = {
    "FluxTransformer2DModel": Override(
        {"": {"img_ids": -2, "controlnet_block_samples": 1, "controlnet_single_block_samples": 1}},
        text="first",
    ),
    "Flux2Transformer2DModel": Override({"": {"img_ids": -2}}, text="first", refused=("kv_cache_mode",)),
    "QwenImageTransformer2DModel": Override(
        {"": {"controlnet_block_samples": 1}, "pos_embed": {1: None}}, text="first"
    ),
    "WanTransformer3DModel": _WAN,
    "ChronoEditTransformer3DModel": _WAN,
    "LTXVideoTransformer3DModel": Override({"": {"timestep": 1}}, text="first"),
    # Audio is short, so it stays whole as text does.
    "LTX2VideoTransformer3DModel": Override(
        {
            "": {"timestep": 1, "video_keyframes_mask": 1},
            "rope": {0: -2, 1: -2},
            "cross_attn_rope": {0: -2, 1: -2},
        },
        text="first",
        local_attention=("audio_attn1", "audio_attn2", "audio_to_video_attn"),
        whole_queries=("video_to_audio_attn",),
    ),
    # Its own plan gathers three times in every block, and misplaces the end of the history on a shard.
    "HeliosTransformer3DModel": Override(
        {"blocks.0": {"hidden_states": 1}, "blocks.*": {"temb": 1, "rotary_emb": 1}, "norm_out": {"temb": 1}},
        replaces_plan=True,
        text="first",
        trailing_count="original_context_length",
    ),
    "HunyuanVideoTransformer3DModel": Override(
        {
            "transformer_blocks.0": {"hidden_states": 1},
            "transformer_blocks.*": {"freqs_cis": 0},
            "single_transformer_blocks.*": {"image_rotary_emb": 0},
        },
        replaces_plan=True,
        text="last",
        leading_count="num_tokens",
    ),
    "CogVideoXTransformer3DModel": Override(
        {"": {"image_rotary_emb": 0}, "transformer_blocks.0": {"hidden_states": 1}},
        replaces_plan=True,
        text="first",
    ),
}
