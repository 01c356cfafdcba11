"""Diffusion transformers take and give whole tensors, with one process's outputs and gradients."""

import copy

import pytest
import torch
from torch.distributed.fsdp import fully_shard

import ringattn
from ringattn.testing import run_on_ranks
from tests.checkpoints import CHECKPOINTS
from tests.models import zoo

diffusers = pytest.importorskip("diffusers")

TEXT = 5
HEADS = {"num_attention_heads": 3, "attention_head_dim": 12}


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


def _build(family, device, tokens=19, variant=0):
    torch.manual_seed(0)
    model, inputs = family(tokens, variant)
    inputs = torch.utils._pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), inputs)
    torch.backends.cudnn.allow_tf32 = False
    return model.to(device), inputs


def _step(model, *calls):
    outputs = [model(**inputs).sample for inputs in calls]
    result = zoo.step(model, sum((out - out.detach().roll(1, -1)).square().mean() for out in outputs))
    return result | {f"output {i}": out.detach() for i, out in enumerate(outputs)}


def _error(model, reference, *calls):
    return zoo.worst_error(zoo.mean_over_ranks(_step(model, *calls)), _step(reference, *calls))[0]


def _parity(mesh, family, variants):
    errors = []
    for variant in range(variants):
        reference, inputs = _build(family, mesh.device_type, variant=variant)
        # Two sizes before one backward; in the second, a rank holds as many tokens as the text has.
        other = _build(family, mesh.device_type, TEXT * mesh.size() - 1, variant)[1]
        model = copy.deepcopy(reference)
        ringattn.parallelize(model, mesh)
        assert model.state_dict().keys() == reference.state_dict().keys()
        errors.append(_error(model, reference, inputs))
        model.enable_gradient_checkpointing()
        errors.append(_error(model, reference, inputs, other))
    errors.append(_error(model, reference, _build(family, mesh.device_type, 3, variant)[1]))
    with torch.inference_mode():
        torch.testing.assert_close(model(**inputs, return_dict=False), reference(**inputs, return_dict=False))
    return max(errors)


@pytest.mark.parametrize(
    ("family", "variants"), [(flux, 4), (flux2, 1), (wan, 3), (chrono_edit, 1), (qwen_image, 2), (ltx, 2)]
)
@pytest.mark.parametrize("ranks", [2, 4])
def test_matches_one_process(ranks, family, variants):
    error = max(run_on_ranks(_parity, ranks, family, variants))
    print(f"{family.__name__} at CP = {ranks}: {error:.1e}")
    assert error < zoo.TOLERANCE


def _checkpointed(mesh, name):
    (reference, inputs), (model, _) = (_build(wan, mesh.device_type) for _ in range(2))
    ringattn.parallelize(model, mesh)
    for each in (reference, model):
        each.enable_gradient_checkpointing(
            lambda block, x, *rest: CHECKPOINTS[name](lambda x: block(x, *map(_detached, rest)), x)
        )
    return _error(model, reference, inputs, _build(wan, mesh.device_type, 9)[1])


def _detached(value):
    return value.detach() if isinstance(value, torch.Tensor) else value


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_any_library_may_checkpoint_the_blocks(name):
    assert max(run_on_ranks(_checkpointed, 2, name)) < zoo.TOLERANCE


def _shards_verifies_and_refuses(mesh):
    model, inputs = _build(flux, mesh.device_type)
    cp = ringattn.parallelize(model, mesh, strategy="ulysses", sharder=ringattn.ZigzagSharder)
    seen = []
    model.x_embedder.register_forward_hook(lambda _, __, out: seen.append(out.shape[1]))
    for module in (*model.transformer_blocks, model):
        fully_shard(module, mesh=mesh)
    assert max(cp.verify(inputs).values()) < zoo.TOLERANCE
    assert seen == [19, ringattn.ZigzagSharder(mesh, 19).local_len]
    assert isinstance(cp, ringattn.ContextParallelModel)
    with pytest.raises(TypeError, match="shard_batch is for transformers models"):
        cp.shard_batch(inputs)

    model, inputs = _build(flux, mesh.device_type)
    ringattn.parallelize(model, mesh)
    with pytest.raises(ValueError, match="disagree on the batch's hidden_states"):
        model(**inputs | {"hidden_states": inputs["hidden_states"] + mesh.get_local_rank()})
    model.transformer_blocks[0].attn.processor = _Bypass()
    with pytest.raises(ValueError, match=r"transformer_blocks\.0\.attn did not call"):
        model(**inputs)
    with pytest.raises(ValueError, match="DiTTransformer2DModel cannot"):
        ringattn.parallelize(diffusers.DiTTransformer2DModel(1, 8, num_layers=1), mesh)


class _Bypass:
    def __call__(self, attn, hidden_states, encoder_hidden_states, attention_mask, image_rotary_emb):
        return hidden_states, encoder_hidden_states


def test_shards_verifies_and_refuses():
    run_on_ranks(_shards_verifies_and_refuses, 2)


def _adapters(mesh):
    import peft
    from diffusers.models.transformers.transformer_flux import FluxIPAdapterAttnProcessor

    (reference, inputs), (model, _) = (_build(flux, mesh.device_type) for _ in range(2))
    ringattn.parallelize(model, mesh)
    assert _error(model, reference, inputs) < zoo.TOLERANCE
    for each in (reference, model):
        torch.manual_seed(1)
        each.add_adapter(peft.LoraConfig(r=2, target_modules=["to_q", "proj_out"], init_lora_weights=False))
        each.transformer_blocks[0].attn.set_processor(FluxIPAdapterAttnProcessor(36, 8).to(mesh.device_type))
    inputs["joint_attention_kwargs"] = {"ip_hidden_states": [torch.randn(2, 10, 8, device=mesh.device_type)]}
    assert _error(model, reference, inputs) < zoo.TOLERANCE


def test_lora_and_ip_adapter_loaded_afterwards():
    pytest.importorskip("peft")
    run_on_ranks(_adapters, 2)


def _compiled(mesh):
    torch.compiler.reset()
    (reference, inputs), (model, _) = (_build(wan, mesh.device_type) for _ in range(2))
    ringattn.parallelize(model, mesh)
    model.compile(backend="aot_eager")
    return _error(model, reference, inputs)


def test_compiled():
    assert max(run_on_ranks(_compiled, 2, timeout=300)) < zoo.TOLERANCE
