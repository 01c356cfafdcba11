"""A tiny random model of any type, with the settings that its released checkpoints switch on."""

import copy
import dataclasses
import inspect
import re
import sys
from itertools import count, cycle, islice
from typing import Any

import torch
import transformers
from transformers import PreTrainedConfig

VOCAB, FIRST_WORD = 96, 32  # Special tokens get the ids below the first word's.
WIDTH, LAYERS = 64, 4
_MAX_PARAMETERS = 30_000_000

# For each setting whose default is a number. The first pattern that matches its name gives its size.
_SIZES = {
    r"(unpadded_|decoder_)?vocab_size(_per_layer_input)?": VOCAB,
    # With few heads many scores are exactly zero, and one process breaks those ties as it likes.
    r"index(er)?_(n|num)_heads|index(er)?_head_dim": 24,
    r"indexer_kv_heads": 1,
    r"index_topk|indexer_budget": 6,
    r"index_kpool|indexer_compress_ratio|index_block_size": 3,
    r"index_topk_blocks|o_groups|heads_per_ngram": 2,
    r"ple_embed_dim|hc_lowrank|ngram_vocab_size_base": 16,
    r"hidden_size_per_layer_input|.*(lora_rank|dt_rank|adapter_rank)|rotary_dim|qk_(rope|nope)_head_dim": 8,
    r"(mamba_d_|ssm_)?state(_size)?|(mamba_)?chunk_size|linear_(key_|value_)?head_dim": 8,
    r"(.*_)?head_dim|kv_channels|mamba_d_head|query_pre_attn_scalar": 16,
    r"mamba_(n|num)_heads": 8,
    r"mamba_d_ssm": 2 * WIDTH,
    r"(.*_)?num_key_value_heads|num_kv_heads|linear_num_key_heads|n_groups": 2,
    r".*heads|n_head": 4,
    r"(.*_)?(intermediate_size|ffn_dim|ffn_hidden_size|mlp_dim)(_mlp)?": 32,
    r"d_ff|dff|moe_hidden_size|share_expert_dim": 32,
    r"(.*_)?hidden_size|d_model|n_embd|emb_dim|embed_dim|.*embedding_size|word_embed_proj_dim": WIDTH,
    r"projection_dim|(vision_|projector_)?output_dim|projector_input_dim|lru_width": WIDTH,
    r"num_hidden_layers|num_layers|n_layers?|(en|de)coder_layers|depth": LAYERS,
    r"(moe_)?num_(local_)?experts|n_routed_experts|zero_expert_num": 4,
    r"num_experts_per_tok(en)?|moe_topk|moe_k|max_window_layers": 2,
    r"n_group|topk_group|num_expert_group|first_k_dense_replace": 1,
    r"sliding_window(_size)?|attention_chunk_size|floor_scale": 5,
    r"local_attention": 10,
    r"max_position_embeddings|n_positions|n_ctx|max_seq_len": 128,
    r"image_size": 16,
    r"patch_size": 4,
}

# Features that default configs leave off, wherever a config has the setting.
_SWITCHED_ON = {
    "is_decoder": True,
    "use_sliding_window": True,
    "output_router_logits": True,
    "router_aux_loss_coef": 0.5,
    "image_grid_pinpoints": [[32, 16]],
    "initializer_range": 0.1,  # Large enough that attention is far from uniform.
}

_HYBRID = ["linear_attention", "full_attention"] * 2
_GEMMA4 = {
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
    "use_bidirectional_attention": "vision",
    "final_logit_softcapping": 30.0,
    "global_head_dim": 32,
}
_ZAMBA = {"layers_block_type": ["linear_attention", "hybrid"] * 2}
_MOE = {"num_experts_per_tok": 2, "n_routed_experts": 4, "n_shared_experts": 1}
_ROPE = {"rope_type": "default", "rope_theta": 100.0}
_QWEN4_INDEXER = {"indexer_n_heads": 24, "indexer_head_dim": 24, "indexer_kv_heads": 1}
_QWEN4_INDEXER |= {"indexer_budget": 8, "indexer_compress_ratio": 4}
# Only in the first layer: the gate's square root magnifies earlier layers' rounding to 1e-4 in one process.
_NGRAMS = {"ple_layer_ids": [1], "eos_token_id": 40}
_SWA = {"num_attention_heads": 2, "num_key_value_heads": 2, "q_lora_rank": 8, "kv_lora_rank": 12}
_SWA |= {"head_dim": 24, "qk_nope_head_dim": 16, "v_head_dim": 16}
_SHARED_INDICES = {"indexer_types": ["full", "shared"] * 2}
_DEEPSTACK = {"deepstack_visual_indexes": [0, 2]}

# By model type: more of the same, and what the patterns get wrong.
_SETTINGS: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _ROPE | {"mrope_section": [3, 3, 2]}}},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 100.0, "clip_qkv": 8.0}},
    "deepseek_v2": _MOE,
    "deepseek_v4": {
        "layer_types": [
            "sliding_attention",
            "compressed_sparse_attention",
            "heavily_compressed_attention",
            "compressed_sparse_attention",
        ],
        "compress_rates": {"compressed_sparse_attention": 3, "heavily_compressed_attention": 7},
        "index_topk": 2,
        "num_key_value_heads": 1,
    },
    "dots1": _MOE,
    "dots3_note_audio_encoder": {"adapter_input_size": WIDTH, "adapter_out_dim": WIDTH},
    "dots3_note_vision_encoder": {"adapter_in_dim": WIDTH, "adapter_out_dim": WIDTH},
    "dots3_note_text": {f"swa_{name}": size for name, size in _SWA.items()} | {"sliding_window": 5},
    "glm_moe_dsa": _SHARED_INDICES,
    "minimax_m3_vl_text": {"layer_types": ["full_attention", "indexed_attention"] * 2, "index_n_heads": 2},
    "gemma3n_text": {"layer_types": _GEMMA4["layer_types"], "num_kv_shared_layers": 2},
    "gemma3": {"mm_tokens_per_image": 16},  # More than the window.
    "gemma4": {"vision_config": "gemma4_vision"},
    "gemma4_text": _GEMMA4,
    "gemma4_unified": {"vision_config": "gemma4_unified_vision"},
    "gemma4_unified_vision": {"pooling_kernel_size": 1, "mm_embed_dim": WIDTH, "output_proj_dims": WIDTH},
    "gemma4_unified_text": _GEMMA4,
    "gemma4_vision": {"pooling_kernel_size": 2},
    "granitemoehybrid": {"layer_types": _HYBRID},
    "hunyuan_v1_dense": {"head_dim": 16},
    "hunyuan_v1_moe": {"head_dim": 16},
    "hunyuan_vl_text": {"head_dim": 16},
    "hy_v4_vl_text": {"rope_parameters": _ROPE | {"mrope_section": [2, 1, 1]}},
    "internvl_vision": {"image_size": 16, "patch_size": 4},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "llama4_vision_model": {"intermediate_size": 4 * WIDTH},
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"num_heads": 8},
    "ministral": {"head_dim": 16},
    "molmo2_adapter": {"vision_feature_layer": [3, 1]},
    "molmo3_adapter": {"vision_feature_layer": [3, 1]},
    "nemotron": {"num_key_value_heads": 2},
    "qwen2_5_vl_vision": {"fullatt_block_indexes": [1, 3], "window_size": 8},
    "qwen3_vl_moe_vision": _DEEPSTACK,
    "qwen3_vl_vision": _DEEPSTACK,
    "qwen4_exp_text": _QWEN4_INDEXER | _NGRAMS,
    "qwen4_moe_text": _NGRAMS,
    "step3p5": {"sliding_window": 5},
    "vipllava": {"vision_feature_layers": [-2, 1]},
    "xmod": {"default_language": "en_XX"},
    "zamba": _ZAMBA,
    "zamba2": _ZAMBA | {"use_mem_rope": True, "use_shared_attention_adapter": True},
}


def tiny_model(class_name: str, device: str = "cpu", **changes: Any) -> Any:
    kind = getattr(transformers, class_name)
    config = tiny_config(kind.config_class, **changes)
    config._attn_implementation = "eager"
    with torch.device("meta"):
        if (size := sum(p.numel() for p in kind(copy.deepcopy(config)).parameters())) > _MAX_PARAMETERS:
            raise ValueError(f"It still has {size} parameters.")
    torch.manual_seed(0)
    model = kind(config)
    if config.model_type == "granitemoehybrid":  # Some releases fail when asked for what they do not record.
        config.output_router_logits &= "router_logits" in model._can_record_outputs
    with torch.no_grad():
        # Trained models' padding is not zeros. From zeros, Gemma 3n's own gradients are NaN under SDPA.
        model.get_input_embeddings().weight[:3].normal_(std=0.1)
        for name, parameter in model.named_parameters():
            if name.endswith("A_log"):  # States must outlast a shard, for a lost one to show.
                parameter.uniform_(-3, 0)
            elif not parameter.any():  # Zeros would hide what lies behind them.
                parameter.normal_(std=0.1)
            elif name.endswith("q_norm.weight") and "gemma4" in config.model_type:
                parameter.mul_(0.25)  # Gemma 4 learns its softmax's scale here. At 1, rounding reaches 1e-4.
    return model.to(device).train()


def tiny_config(kind: type[PreTrainedConfig], **changes: Any) -> PreTrainedConfig:
    default, special = kind(), count(3)
    settings: dict[str, Any] = {}
    for field in dataclasses.fields(kind):
        name, value = field.name, vars(default).get(field.name)
        size = next((size for pattern, size in _SIZES.items() if re.fullmatch(pattern, name)), None)
        if isinstance(value, PreTrainedConfig):
            settings[name] = type(value)
        elif name in _SWITCHED_ON:
            settings[name] = _SWITCHED_ON[name]
        elif re.search("drop|jitter", name) and isinstance(value, float):
            settings[name] = 0.0
        elif re.search("token_(id|index)$", name) and isinstance(value, int | list):
            settings[name] = value if value in (0, 1, 2) else next(special)
        elif size is not None and type(field.default) is int and field.default > 0:
            settings[name] = size
        elif name.endswith("layer_types") and value:  # One of each kind, even if it is rare.
            settings[name] = list(islice(cycle(dict.fromkeys(value)), LAYERS))
    if vars(default).get("kv_lora_rank") and "num_key_value_heads" in settings:
        settings["num_key_value_heads"] = settings["num_attention_heads"]  # MLA has no GQA.
    settings |= copy.deepcopy(_SETTINGS.get(kind.model_type, {})) | changes
    if isinstance(settings.get("vision_config"), str):  # The type of a tower that is off by default.
        settings["vision_config"] = transformers.CONFIG_MAPPING[settings["vision_config"]]
    config = kind(**{name: tiny_config(v) if inspect.isclass(v) else v for name, v in settings.items()})
    _fit_rope(config)
    return config


def _fit_rope(config: PreTrainedConfig) -> None:
    rope = vars(config).get("rope_parameters") or {}
    if "original_max_position_embeddings" in rope:  # Some scalings begin only there.
        rope["original_max_position_embeddings"] = 8
    modeling = sys.modules.get(type(config).__module__.replace("configuration_", "modeling_"))
    is_text = "rope_theta" in rope and "vision" not in config.model_type
    if (
        is_text
        and config.model_type != "hy_v4_vl_text"
        and modeling
        and "mrope_section" in inspect.getsource(modeling)
    ):
        pairs = int(8 * rope.get("partial_rotary_factor", 1))  # A head's frequencies, for three axes.
        rope["mrope_section"] = [(pairs + axis) // 3 for axis in (2, 1, 0)]
