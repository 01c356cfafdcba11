"""A tiny model of each diffusers family, with inputs of so many tokens. Variants switch features on."""

from inspect import signature

import pytest
import torch

from tests.integrations import zoo

diffusers = pytest.importorskip("diffusers")

TEXT = 5
HEADS = {"num_attention_heads": 3, "attention_head_dim": 12}


def need(name, *inputs):
    """Skip unless diffusers has this class, and its forward takes these inputs."""
    kind = getattr(diffusers, name, None)
    if kind is None or any(given not in signature(kind.forward).parameters for given in inputs):
        pytest.skip(f"needs a release of the package diffusers that has {' with '.join([name, *inputs])}")


def _text_mask():
    return torch.arange(TEXT) < torch.tensor([[TEXT], [2]])


def _flux_inputs(tokens):
    return {
        "hidden_states": torch.randn(2, tokens, 4),
        "encoder_hidden_states": torch.randn(2, TEXT, 8),
        "timestep": torch.rand(2),
        "img_ids": torch.rand(tokens, 3) * 9,
        "txt_ids": torch.zeros(TEXT, 3),
    }


def flux(tokens, variant):
    options = {"joint_attention_dim": 8, "pooled_projection_dim": 8, "axes_dims_rope": (4, 4, 4)}
    model = diffusers.FluxTransformer2DModel(
        in_channels=4, num_layers=1, num_single_layers=1, **HEADS, **options
    )
    inputs = _flux_inputs(tokens) | {"pooled_projections": torch.randn(2, 8)}
    visible = torch.cat([_text_mask(), torch.ones(2, tokens, dtype=torch.bool)], dim=1)
    if variant:
        masks = [visible[:, None, None], visible, torch.randn(2, 1, TEXT + tokens, TEXT + tokens)]
        inputs["joint_attention_kwargs"] = {"attention_mask": masks[variant - 1]}
        inputs["controlnet_block_samples"] = [torch.randn(2, tokens, 36)]
    return model, inputs


def flux2(tokens, variant):
    options = {"joint_attention_dim": 8, "axes_dims_rope": (4, 4, 4), "timestep_guidance_channels": 8}
    model = diffusers.Flux2Transformer2DModel(
        in_channels=4, num_layers=1, num_single_layers=1, **HEADS, **options
    )
    return model, _flux_inputs(tokens) | {"guidance": torch.rand(2)}


def wan(tokens, variant, kind="WanTransformer3DModel"):
    options = {
        "in_channels": 4,
        "out_channels": 4,
        "text_dim": 8,
        "freq_dim": 8,
        "ffn_dim": 16,
        "num_layers": 2,
    }
    inputs = {
        "hidden_states": torch.randn(2, 4, 1, 2, 2 * tokens),
        "timestep": torch.rand(2, tokens) * 9 if variant == 1 else torch.rand(2) * 9,
        "encoder_hidden_states": torch.randn(2, 512 if variant == 2 else TEXT, 8),
    }
    if variant == 2:  # Image to video.
        options |= {"image_dim": 4, "added_kv_proj_dim": 36}
        inputs["encoder_hidden_states_image"] = torch.randn(2, 3, 4)
    return getattr(diffusers, kind)(**HEADS, **options, rope_max_seq_len=32), inputs


def chrono_edit(tokens, variant):
    return wan(tokens, variant, "ChronoEditTransformer3DModel")


def qwen_image(tokens, variant):
    options = {"in_channels": 4, "out_channels": 1, "joint_attention_dim": 8, "axes_dims_rope": (4, 4, 4)}
    return diffusers.QwenImageTransformer2DModel(
        num_layers=2, zero_cond_t=variant == 1, **HEADS, **options
    ), {
        "hidden_states": torch.randn(2, tokens, 4),
        "encoder_hidden_states": torch.randn(2, TEXT, 8),
        "encoder_hidden_states_mask": _text_mask(),
        "timestep": torch.rand(2),
        "img_shapes": [[(1, 1, tokens - 1), (1, 1, 1)]] * 2,
    }


def ltx(tokens, variant):
    options = {"in_channels": 4, "out_channels": 4, "cross_attention_dim": 36, "caption_channels": 8}
    return diffusers.LTXVideoTransformer3DModel(num_layers=2, **HEADS, **options), {
        "hidden_states": torch.randn(2, tokens, 4),
        "encoder_hidden_states": torch.randn(2, TEXT, 8),
        "encoder_attention_mask": _text_mask(),
        "timestep": torch.rand(2, tokens if variant == 1 else 1) * 9,
        "num_frames": 1,
        "height": 1,
        "width": tokens,
    }


def _video(tokens):
    """One row of patches of 2 x 2."""
    return torch.randn(2, 4, 1, 2, 2 * tokens)


def pan2(tokens, variant):
    sizes = {"in_channels": 4, "out_channels": 4, "text_embed_dim": 8, "rope_axes_dim": (4, 4, 4)}
    model = diffusers.PAN2Transformer3DModel(
        num_layers=2, num_refiner_layers=1, mlp_ratio=1, **HEADS, **sizes
    )
    inputs = {"timestep": torch.rand(2), "encoder_hidden_states": torch.randn(2, TEXT, 8)}
    return model, inputs | {"hidden_states": _video(tokens)}


def helios(tokens, variant):
    sizes = {"in_channels": 4, "out_channels": 4, "text_dim": 8, "freq_dim": 8, "ffn_dim": 16}
    model = diffusers.HeliosTransformer3DModel(
        num_layers=2, rope_dim=(4, 4, 4), is_amplify_history=True, **HEADS, **sizes
    )
    inputs = {"timestep": torch.rand(2) * 9, "encoder_hidden_states": torch.randn(2, TEXT, 8)}
    if variant:  # With a history, whose keys are scaled and which does not attend to the text.
        inputs["latents_history_short"] = torch.randn(2, 4, 2, 2, 2 * tokens)
        inputs["indices_latents_history_short"] = torch.tensor([[1, 2]] * 2)
    return model, inputs | {"hidden_states": _video(tokens)}


def ltx2(tokens, variant, **options):
    video = {"in_channels": 4, "out_channels": 4, "cross_attention_dim": 36, "caption_channels": 8, **HEADS}
    audio = {f"audio_{name}": size for name, size in video.items() if name != "caption_channels"}
    inputs = ltx(tokens, variant)[1] | {
        "audio_hidden_states": torch.randn(2, 7, 4),
        "audio_encoder_hidden_states": torch.randn(2, TEXT, 8),
        "audio_timestep": torch.rand(2) * 9,
        "audio_num_frames": 7,
    }
    options["rope_type"] = "split" if variant else "interleaved"
    return diffusers.LTX2VideoTransformer3DModel(num_layers=2, **video, **audio, **options), inputs


def ltx2_guided(tokens, variant):
    """With keyframes, a mask over the video, and guidance that skips one block's attention."""
    model, inputs = ltx2(tokens, 1, perturbed_attn=True, use_keyframes_abs_pos_embedding=True)
    return model, inputs | {
        "spatio_temporal_guidance_blocks": [1],
        "video_keyframes_mask": torch.rand(2, tokens, 1) - 0.5,
        "video_self_attention_mask": (torch.rand(2, tokens, tokens) + torch.eye(tokens) > 0.5).float(),
    }


def _minimax(kind, counts, **options):
    """Its modalities are scattered over one sequence."""
    sizes = {
        "hidden_size": 16,
        "ffn_dim": 16,
        "in_channels": 1,
        "text_dim": 8,
        "freq_dim": 8,
        "rope_freq_dim": 2,
    }
    sizes |= {"time_embed_hidden_dim": 8, "time_embed_dim": 8, "num_layers": 2, "num_refiner_layers": 1}
    length = sum(counts.values())
    return getattr(diffusers, kind)(**HEADS, **sizes, **options), {
        "encoder_hidden_states": torch.randn(2, counts["text_indices"], 8),
        "timestep": torch.rand(2),
        "timestep_indices": torch.randint(2, (length,)),
        "token_tags": torch.randint(3, (length,)),
        "position_ids": torch.rand(length, 3) * 9,
        **dict(zip(counts, torch.randperm(length).split(list(counts.values())), strict=True)),
    }


def minimax_h3(tokens, variant):
    counts = {"video_indices": tokens, "audio_indices": 2, "text_indices": TEXT}
    model, inputs = _minimax("MiniMaxH3Transformer3DModel", counts, audio_in_channels=4)
    inputs["audio_hidden_states"] = torch.randn(2, 2, 4)
    return model, inputs | {"hidden_states": torch.randn(2, tokens, 4)}


def minimax_h3_image(tokens, variant):
    counts = {"image_indices": tokens, "text_indices": TEXT}
    model, inputs = _minimax("MiniMaxH3ImageTransformer2DModel", counts, num_pdd_heads=2)
    return model, inputs | {"hidden_states": torch.randn(2, tokens, 4), "pdd_step_index": 1}


def hunyuan_video(tokens, variant):
    sizes = {"in_channels": 4, "out_channels": 4, "text_embed_dim": 8, "pooled_projection_dim": 8}
    layers = {"num_layers": 1, "num_single_layers": 1, "num_refiner_layers": 1, "rope_axes_dim": (4, 4, 4)}
    condition = "token_replace" if variant else None  # The first frame then has a timestep of its own.
    return diffusers.HunyuanVideoTransformer3DModel(
        image_condition_type=condition, **HEADS, **sizes, **layers
    ), {
        "hidden_states": torch.randn(2, 4, 1 + 2 * variant, 2, 2 * tokens),
        "timestep": torch.rand(2) * 9,
        "encoder_hidden_states": torch.randn(2, TEXT, 8),
        "encoder_attention_mask": _text_mask(),
        "pooled_projections": torch.randn(2, 8),
        "guidance": torch.rand(2),
    }


def cogvideox(tokens, variant):
    sizes = {"in_channels": 4, "out_channels": 4, "time_embed_dim": 8, "text_embed_dim": 8, "num_layers": 2}
    sizes |= {"sample_width": 2, "sample_height": 2, "sample_frames": 1, "max_text_seq_length": TEXT}
    model = diffusers.CogVideoXTransformer3DModel(
        3, 16, use_rotary_positional_embeddings=variant == 1, **sizes
    )
    angles = torch.rand(tokens, 16)
    return model, {
        "hidden_states": _video(tokens).transpose(1, 2),
        "encoder_hidden_states": torch.randn(2, TEXT, 8),
        "timestep": torch.rand(2) * 9,
        "image_rotary_emb": (angles.cos(), angles.sin()) if variant else None,
    }


def build(family, device, tokens=19, variant=0):
    torch.manual_seed(0)
    model, inputs = family(tokens, variant)
    inputs = torch.utils._pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), inputs)
    return model.to(device), inputs


def _step(model, *calls):
    outputs = [out for inputs in calls for out in model(**inputs, return_dict=False)]
    result = zoo.step(model, sum((out - out.detach().roll(1, -1)).square().mean() for out in outputs))
    return result | {f"output {i}": out.detach() for i, out in enumerate(outputs)}


def error_of(model, reference, *calls):
    return zoo.worst_error(zoo.mean_over_ranks(_step(model, *calls)), _step(reference, *calls))[0]
