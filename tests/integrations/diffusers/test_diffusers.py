"""Diffusion transformers take and give whole tensors, with one process's outputs and gradients."""

import copy
from unittest.mock import patch

import pytest
import torch
from torch.distributed.fsdp import fully_shard

import ringattn
from ringattn.api.call import Call
from ringattn.integrations.diffusers.overrides import OVERRIDES
from ringattn.testing import run_on_ranks
from scripts.census.compare import small_pieces
from tests.api.checkpoints import CHECKPOINTS
from tests.integrations import zoo
from tests.integrations.diffusers import diffusion_zoo as families
from tests.integrations.diffusers.diffusion_zoo import TEXT, build, diffusers, error_of, flux, wan


def _parity(mesh, family, variants):
    errors = []
    for variant in range(variants):
        reference, inputs = build(family, mesh.device_type, variant=variant)
        # Two sizes before one backward; in the second, a rank holds as many tokens as the text has.
        other = build(family, mesh.device_type, TEXT * mesh.size() - 1, variant)[1]
        model = copy.deepcopy(reference)
        ringattn.parallelize(model, mesh)
        assert model.state_dict().keys() == reference.state_dict().keys()
        with patch("ringattn.integrations.torch.sdpa.attention", wraps=ringattn.attention) as attention:
            errors.append(error_of(model, reference, inputs))
        assert attention.call_count >= 2, "the blocks must have run on shards"
        model.enable_gradient_checkpointing()
        errors.append(error_of(model, reference, inputs, other))
    errors.append(error_of(model, reference, build(family, mesh.device_type, 3, variant)[1]))
    with torch.inference_mode():
        torch.testing.assert_close(model(**inputs, return_dict=False), reference(**inputs, return_dict=False))
    return max(errors)


# With each family's class, its number of variants, and any input that older releases of the class lack.
FAMILIES = {
    "flux": ("FluxTransformer2DModel", 4),
    "flux2": ("Flux2Transformer2DModel", 1),
    "wan": ("WanTransformer3DModel", 3),
    "chrono_edit": ("ChronoEditTransformer3DModel", 1),
    "qwen_image": ("QwenImageTransformer2DModel", 2),
    "ltx": ("LTXVideoTransformer3DModel", 2),
    "ltx2": ("LTX2VideoTransformer3DModel", 2),
    "ltx2_guided": ("LTX2VideoTransformer3DModel", 1, "video_keyframes_mask"),
    "helios": ("HeliosTransformer3DModel", 2),
    "pan2": ("PAN2Transformer3DModel", 1),
    "minimax_h3": ("MiniMaxH3Transformer3DModel", 1),
    "minimax_h3_image": ("MiniMaxH3ImageTransformer2DModel", 1),
    "hunyuan_video": ("HunyuanVideoTransformer3DModel", 2),
    "cogvideox": ("CogVideoXTransformer3DModel", 2),
}
ON_FOUR_RANKS = ("flux", "flux2", "wan", "chrono_edit", "qwen_image", "ltx", "helios", "hunyuan_video")


@pytest.mark.parametrize(("ranks", "name"), [*((2, n) for n in FAMILIES), *((4, n) for n in ON_FOUR_RANKS)])
def test_matches_one_process(ranks, name):
    family, (kind, variants, *inputs) = getattr(families, name), FAMILIES[name]
    families.need(kind, *inputs)
    error = max(run_on_ranks(_parity, ranks, family, variants))
    print(f"{family.__name__} at CP = {ranks}: {error:.1e}")
    assert error < zoo.TOLERANCE


def _unknown_family(mesh):
    """Models that ringattn has no entry for, as those of a later diffusers will be."""

    def parallelized(family, edit=lambda model: None):
        reference, inputs = build(family, mesh.device_type, TEXT * mesh.size())  # Shards as long as the text.
        model = copy.deepcopy(reference)
        edit(model)
        with patch.dict(OVERRIDES, clear=True):
            ringattn.parallelize(model, mesh, sharder=ringattn.ZigzagSharder)
        return model, reference, inputs

    for family in (flux, wan, families.ltx, families.pan2):  # The text is first, apart, and last.
        assert error_of(*parallelized(family)) < zoo.TOLERANCE

    def mistake_self_attention(model):
        model.blocks[1].attn1.is_cross_attention = True

    model, _, inputs = parallelized(wan, mistake_self_attention)
    with pytest.raises(ValueError, match=r"blocks\.1\.attn1 was taken for attention to text"):
        model(**inputs)
    with patch.dict(OVERRIDES, clear=True):  # Its plan leaves out the audio.
        model, inputs = build(families.ltx2, mesh.device_type)
        ringattn.parallelize(model, mesh)
    with pytest.raises(ValueError, match="audio_attn1 was taken for self-attention"):
        model(**inputs)
    model, _, inputs = parallelized(flux)
    with pytest.raises(ValueError, match="does not show whether they come first or last"):
        model(**inputs | {name: torch.zeros_like(inputs[name]) for name in ("hidden_states", "img_ids")})


def test_a_cp_plan_is_enough_and_wrong_guesses_are_refused():
    families.need("PAN2Transformer3DModel")
    run_on_ranks(_unknown_family, 2)


def _checkpointed(mesh, name):
    (reference, inputs), (model, _) = (build(wan, mesh.device_type) for _ in range(2))
    ringattn.parallelize(model, mesh)
    for each in (reference, model):
        each.enable_gradient_checkpointing(
            lambda block, x, *rest: CHECKPOINTS[name](lambda x: block(x, *map(_detached, rest)), x)
        )
    return error_of(model, reference, inputs, build(wan, mesh.device_type, 9)[1])


def _detached(value):
    return value.detach() if isinstance(value, torch.Tensor) else value


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_any_library_may_checkpoint_the_blocks(name):
    assert max(run_on_ranks(_checkpointed, 2, name)) < zoo.TOLERANCE


def _in_little_memory(mesh, family):
    (reference, inputs), (model, _) = (build(family, mesh.device_type) for _ in range(2))
    with pytest.raises(ValueError, match="neither tiles nor"):
        ringattn.parallelize(model, mesh, memory="auto")
    model.enable_gradient_checkpointing()
    ringattn.parallelize(model, mesh, memory=ringattn.Memory(keep_attention=True, offload=True))
    with small_pieces(), patch.object(Call, "forward", autospec=True, side_effect=Call.forward) as attention:
        with torch.no_grad():
            model(**inputs)
        in_forward = attention.call_count
        error = error_of(model, reference, inputs)
    assert attention.call_count == 2 * in_forward > 0
    return error


@pytest.mark.parametrize("family", [wan, flux])
def test_kept_attention_and_offloading(family):
    assert max(run_on_ranks(_in_little_memory, 2, family)) < zoo.TOLERANCE


def _shards_verifies_and_refuses(mesh):
    model, inputs = build(flux, mesh.device_type)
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

    model, inputs = build(flux, mesh.device_type)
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

    (reference, inputs), (model, _) = (build(flux, mesh.device_type) for _ in range(2))
    ringattn.parallelize(model, mesh)
    assert error_of(model, reference, inputs) < zoo.TOLERANCE
    for each in (reference, model):
        torch.manual_seed(1)
        each.add_adapter(peft.LoraConfig(r=2, target_modules=["to_q", "proj_out"], init_lora_weights=False))
        each.transformer_blocks[0].attn.set_processor(FluxIPAdapterAttnProcessor(36, 8).to(mesh.device_type))
    inputs["joint_attention_kwargs"] = {"ip_hidden_states": [torch.randn(2, 10, 8, device=mesh.device_type)]}
    assert error_of(model, reference, inputs) < zoo.TOLERANCE


def test_lora_and_ip_adapter_loaded_afterwards():
    pytest.importorskip("peft")
    run_on_ranks(_adapters, 2)


def _compiled(mesh):
    torch.compiler.reset()
    (reference, inputs), (model, _) = (build(wan, mesh.device_type) for _ in range(2))
    ringattn.parallelize(model, mesh)
    model.compile(backend="aot_eager")
    return error_of(model, reference, inputs)


def test_compiled():
    assert max(run_on_ranks(_compiled, 2, timeout=300)) < zoo.TOLERANCE
