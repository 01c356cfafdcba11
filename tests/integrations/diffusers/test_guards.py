"""A diffusers model stays exact, or raises, whatever is done to it after `parallelize`."""

import copy
import pickle
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import ringattn
from tests.cases import on_ranks
from tests.integrations import zoo
from tests.integrations.diffusers import diffusion_zoo as families
from tests.integrations.diffusers.diffusion_zoo import TEXT, build, diffusers, error_of, flux, wan
from tests.integrations.diffusers.test_caches import sample


def rows_seen(module):
    seen = []
    module.register_forward_hook(lambda _, __, out: seen.append(out.shape[1]))
    return seen


@on_ranks(2)
def test_a_pipeline_with_cpu_offload_is_sharded_on_every_call(mesh):
    model, inputs = build(flux, "cpu")
    unused = dict.fromkeys(["vae", "text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2"])
    pipeline = diffusers.FluxPipeline(
        diffusers.FlowMatchEulerDiscreteScheduler(), transformer=model, **unused
    )
    pipeline.set_progress_bar_config(disable=True)
    pipeline.enable_model_cpu_offload(device=mesh.device_type)

    def image():
        return pipeline(
            prompt_embeds=inputs["encoder_hidden_states"],
            pooled_prompt_embeds=inputs["pooled_projections"],
            height=64,
            width=64,
            num_inference_steps=1,
            generator=torch.Generator().manual_seed(0),
            output_type="latent",
        ).images

    expected, seen = image(), rows_seen(model.x_embedder)
    ringattn.parallelize(model, mesh)
    for _ in range(3):
        torch.testing.assert_close(image(), expected)
    assert seen == [8, 8, 8]


@on_ranks(2)
def test_forwards_and_modules_may_be_replaced(mesh):
    from accelerate.hooks import ModelHook, add_hook_to_module, remove_hook_from_module

    (reference, inputs), (model, _) = (build(wan, mesh.device_type) for _ in range(2))
    for module in model.modules():  # As sequential offloading does.
        add_hook_to_module(module, ModelHook())
    ringattn.parallelize(model, mesh)
    seen = rows_seen(model.blocks[1].ffn)
    assert error_of(model, reference, inputs) < zoo.TOLERANCE
    remove_hook_from_module(model, recurse=True)
    assert error_of(model, reference, inputs) < zoo.TOLERANCE
    assert error_of(copy.deepcopy(model), reference, inputs) < zoo.TOLERANCE

    for module in (model, model.blocks[0].attn1):  # This hides the wrappers, and keeps them.
        module.forward = lambda *args, inner=module.forward, **kwargs: inner(*args, **kwargs)
    assert error_of(model, reference, inputs) < zoo.TOLERANCE

    for each in (reference, model):
        each.blocks.append(build(wan, mesh.device_type)[0].blocks[0])
    assert error_of(model, reference, inputs) < zoo.TOLERANCE
    assert seen[:4] == [10 - mesh.get_rank()] * 4


@on_ranks(2)
def test_all_inputs_are_compared_and_late_misuse_raises(mesh):
    model, inputs = build(flux, mesh.device_type, variant=1)
    ringattn.parallelize(model, mesh)
    samples = [inputs["controlnet_block_samples"][0] + mesh.get_rank()]
    with pytest.raises(ValueError, match="disagree on the batch's controlnet_block_samples"):
        model(**inputs | {"controlnet_block_samples": samples})
    with pytest.raises(ValueError, match="disagree on the model's other arguments"):
        model(**inputs, controlnet_blocks_repeat=mesh.get_rank() == 1)
    with pytest.raises(TypeError, match="save_pretrained"):
        pickle.dumps(model)
    if mesh.get_rank():
        model._parallel_config = SimpleNamespace(context_parallel_config=object())
    with pytest.raises(ValueError, match="diffusers' own context parallelism"):
        model(**inputs)


def with_lora_dropout(mesh, family, tokens):
    """The model, its inputs, and for each dropout layer what it last kept."""
    peft = pytest.importorskip("peft")
    model, inputs = build(family, mesh.device_type, tokens)
    ringattn.parallelize(model, mesh)
    linear = [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]
    model.add_adapter(peft.LoraConfig(r=2, target_modules=linear, lora_dropout=0.5, init_lora_weights=False))
    kept = {}
    for name, module in model.named_modules():
        if name.endswith("lora_dropout.default"):
            layer = name.removesuffix(".lora_dropout.default")
            module.register_forward_hook(lambda _, __, out, layer=layer: kept.update({layer: out != 0}))
    return model, inputs, kept


def of_all_ranks(value):
    values = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(values, value.cpu())
    return values


@pytest.mark.parametrize("tokens", [16, 17, 2 * TEXT])
@on_ranks(2)
def test_shards_draw_their_own_dropout_masks_and_text_the_same(mesh, tokens):
    model, inputs, kept = with_lora_dropout(mesh, wan, tokens)
    constant = [] if tokens == 2 * TEXT else [torch.ones_like(inputs["hidden_states"])]
    for hidden_states in (*constant, inputs["hidden_states"]):
        model(**inputs | {"hidden_states": hidden_states})
        for name in ("blocks.0.attn1.to_q", "blocks.1.attn2.to_q"):
            assert len(torch.cat(of_all_ranks(kept[name][0])).unique(dim=0)) == tokens
        for name in ("blocks.1.attn2.to_k", "condition_embedder.time_proj"):
            assert torch.equal(*of_all_ranks(kept[name]))
        assert torch.equal(*of_all_ranks(torch.rand(3, device=mesh.device_type)))


@pytest.mark.parametrize(
    ("family", "text", "image"),
    [(flux, slice(TEXT), slice(TEXT, None)), (families.hunyuan_video, slice(-TEXT, None), slice(-TEXT))],
)
@on_ranks(2)
def test_dropout_on_text_and_image_together(mesh, family, text, image):
    model, inputs, kept = with_lora_dropout(mesh, family, 16)
    torch.manual_seed(1)
    plain = zoo.step(model, model(**inputs).sample.square().mean())
    masks = of_all_ranks(kept["single_transformer_blocks.0.proj_mlp"][0])
    assert torch.equal(masks[0][text], masks[1][text])
    assert len(torch.cat([mask[image] for mask in masks]).unique(dim=0)) == 16

    model.enable_gradient_checkpointing()
    torch.manual_seed(1)
    torch.testing.assert_close(zoo.step(model, model(**inputs).sample.square().mean()), plain)


class Around(nn.Module):
    def __init__(self, inner, function):
        super().__init__()
        self.inner, self.function = inner, function

    def forward(self, x):
        return self.function(self.inner(x))


NOT_PER_TOKEN = {
    "shift": lambda x: x + x.roll(1, 1),
    "mean": lambda x: x - x.mean(1, keepdim=True),
    "positions": lambda x: x * torch.arange(x.shape[1], device=x.device)[:, None],
    "noise": lambda x: nn.functional.dropout(x, 0.5),
}


@on_ranks(2)
def test_a_layer_that_is_not_stock_is_judged_by_what_it_does(mesh):
    for name, function in NOT_PER_TOKEN.items():
        model, inputs = build(wan, mesh.device_type)
        ringattn.parallelize(model, mesh)
        model.blocks[0].ffn = type(name, (Around,), {})(model.blocks[0].ffn, function)
        for _ in range(2):
            with pytest.raises(ValueError, match="depends on which rank has which token"):
                model(**inputs)

    (reference, inputs), (model, _) = (build(wan, mesh.device_type) for _ in range(2))
    for each in (reference, model):
        each.blocks[0].ffn = type("TokenMixer", (Around,), {})(each.blocks[0].ffn, torch.tanh)
    ringattn.parallelize(model, mesh)
    seen = rows_seen(model.blocks[0].ffn)
    assert max(error_of(model, reference, inputs) for _ in range(2)) < zoo.TOLERANCE
    assert len(seen) == 4, "it is tried out once, in two more runs"


@on_ranks(2)
def test_a_trial_leaves_a_cache_alone_and_a_hooks_name_decides_nothing(mesh):
    (reference, inputs), (model, _) = (build(wan, mesh.device_type) for _ in range(2))
    for each in (reference, model):
        each.blocks[0].ffn = Around(each.blocks[0].ffn, torch.tanh)
        each.enable_cache(diffusers.FirstBlockCacheConfig(0.1))
    ringattn.parallelize(model, mesh)
    (hook,) = model.blocks[0]._diffusers_hook.hooks.values()
    hook.__class__ = type("Renamed", (type(hook),), {})
    torch.testing.assert_close(sample(model, inputs), sample(reference, inputs))

    impostor = type("TaylorSeerCacheHook", (diffusers.hooks.ModelHook,), {"_is_stateful": True})
    model.blocks[1]._diffusers_hook.register_hook(impostor(), "impostor")
    with pytest.raises(ValueError, match="would see this rank's tokens only"):
        model(**inputs)
