"""diffusers' block caches skip what they would in one process, whenever and however they were applied."""

import copy
import io
from contextlib import redirect_stdout
from functools import partial

import pytest
import torch

import ringattn
from ringattn.testing import run_on_ranks
from tests.integrations import zoo
from tests.integrations.diffusers import diffusion_zoo as families
from tests.integrations.diffusers.diffusion_zoo import build, diffusers, error_of

STEPS = 7
ALWAYS = (-1, 1000)
BY_TIMESTEP = {
    "spatial_attention_block_skip_range": 2,
    "spatial_attention_timestep_skip_range": ALWAYS,
    "current_timestep_callback": partial(int, 500),
}
TAYLOR = {"cache_interval": 3, "disable_cache_before_step": 1, "taylor_factors_dtype": torch.float32}
FASTER = {
    "tensor_format": "BFCHW",
    "unconditional_batch_timestep_skip_range": ALWAYS,
    "unconditional_batch_skip_range": 2,
}
# The family, the configuration's class, and its settings.
CACHES = {
    "first block, Flux": ("flux", "FirstBlockCacheConfig", {"threshold": 0.2}),
    "first block, Wan": ("wan", "FirstBlockCacheConfig", {"threshold": 0.1}),
    "first block, HunyuanVideo": ("hunyuan_video", "FirstBlockCacheConfig", {"threshold": 0.2}),
    "magnitude": ("wan", "MagCacheConfig", {"mag_ratios": [1.02] * STEPS, "num_inference_steps": STEPS}),
    "spectral": ("wan", "SeaCacheConfig", {}),
    "Taylor": ("flux", "TaylorSeerCacheConfig", TAYLOR),
    "Taylor, lite": ("flux", "TaylorSeerCacheConfig", TAYLOR | {"use_lite_mode": True}),
    "pyramid": ("cogvideox", "PyramidAttentionBroadcastConfig", BY_TIMESTEP),
    "faster": ("cogvideox", "FasterCacheConfig", BY_TIMESTEP | FASTER),
}


@torch.no_grad()
def sample(model, inputs):
    """Each step's output. Only the first tokens change, so a rank that judged its shard would differ."""
    latents, outputs = inputs["hidden_states"].clone(), []
    first_tokens = latents[:, :6] if latents.dim() == 3 else latents[..., :12]
    generator = torch.Generator().manual_seed(0)
    for step, change in enumerate((0, 0.02, 2, 0.02, 0.3, 2, 0.02)):
        first_tokens += change * torch.randn(first_tokens.shape, generator=generator).to(latents.device)
        progress = {"step_index": step, "sigma": 1 - step / STEPS, "num_inference_steps": STEPS}
        with model.cache_context("cond", **progress if hasattr(diffusers, "SeaCacheConfig") else {}):
            outputs.append(model(**inputs | {"hidden_states": latents.clone()}).sample)
    return torch.stack(outputs)


def _sampling(mesh, name):
    family, kind, settings = CACHES[name]
    plain, inputs = build(getattr(families, family), mesh.device_type)
    reference, before, after = (copy.deepcopy(plain) for _ in range(3))
    ringattn.parallelize(after, mesh)
    for model in (reference, before, after):
        model.enable_cache(getattr(diffusers, kind)(**settings))
    ringattn.parallelize(before, mesh)
    expected = sample(reference, inputs)
    skipped = (expected - sample(plain, inputs)).flatten(1).abs().amax(1) > 1e-4
    assert skipped.any() and not skipped[1:].all(), skipped
    for model in (before, after):
        torch.testing.assert_close(sample(model, inputs), expected)
        model.disable_cache()
        assert error_of(model, plain, inputs) < zoo.TOLERANCE


@pytest.mark.parametrize("name", CACHES)
def test_a_cache_decides_as_in_one_process(name):
    families.need(CACHES[name][1])
    run_on_ranks(_sampling, 2, name)


def _applied_by_function(mesh):
    (reference, inputs), (model, _) = (build(families.flux, mesh.device_type) for _ in range(2))
    cp = ringattn.parallelize(model, mesh)
    for each in (reference, model):
        diffusers.hooks.apply_first_block_cache(each, diffusers.FirstBlockCacheConfig(0.2))
    expected = sample(reference, inputs)
    torch.testing.assert_close(sample(model, inputs), expected)
    with cp.disabled():
        model._reset_stateful_cache()
        torch.testing.assert_close(sample(model, inputs), expected)


def test_a_cache_applied_by_its_function():
    run_on_ranks(_applied_by_function, 2)


def _calibrated(mesh):
    (reference, inputs), (model, _) = (build(families.wan, mesh.device_type) for _ in range(2))
    ringattn.parallelize(model, mesh)
    ratios = []
    for each in (reference, model):
        each.enable_cache(diffusers.MagCacheConfig(calibrate=True, num_inference_steps=STEPS))
        with redirect_stdout(io.StringIO()) as printed:
            sample(each, inputs)
        ratios.append(
            [float(ratio) for ratio in printed.getvalue().rpartition("[")[2].strip("]\n").split(",")]
        )
    assert ratios[1] == pytest.approx(ratios[0], abs=1e-5)


def test_calibration_measures_the_whole_sequence():
    families.need("MagCacheConfig")
    run_on_ranks(_calibrated, 2)


def _other_hooks(mesh):
    hooks = diffusers.hooks
    (reference, inputs), (model, _) = (build(families.qwen_image, mesh.device_type) for _ in range(2))
    ringattn.parallelize(model, mesh)
    for each in (reference, model):
        skip = hooks.LayerSkipConfig(
            [0], "transformer_blocks", False, skip_attention_scores=True, skip_ff=False
        )
        hooks.apply_layer_skip(each, skip)
    assert error_of(model, reference, inputs) < zoo.TOLERANCE

    if mesh.get_rank() == 0:
        model.enable_cache(diffusers.FirstBlockCacheConfig())
    with pytest.raises(ValueError, match="disagree on the model's caches"):
        model(**inputs)

    class TeaCache(hooks.ModelHook):
        _is_stateful = True

    if mesh.get_rank() == 1:
        hooks.HookRegistry.check_if_exists_or_initialize(model.proj_out).register_hook(TeaCache(), "tea")
    with pytest.raises(ValueError, match="The hook TeaCache would see this rank's tokens only"):
        model(**inputs)


def test_other_hooks_are_exact_or_refused():
    run_on_ranks(_other_hooks, 2)
