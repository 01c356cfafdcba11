"""Hybrid and vision-language models: loss and gradients equal one process's. Run with -s for the errors."""

import copy
import os
import pickle
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import pytest
import torch
from torch.distributed.fsdp import fully_shard

import ringattn

pytest.importorskip("transformers")
pytest.importorskip("accelerate")

from accelerate.hooks import ModelHook, add_hook_to_module
from transformers import KernelConfig

from ringattn.testing import run_on_ranks
from scripts.census.batches import KINDS, make_batches, make_images, make_video_and_images
from scripts.census.compare import TOLERANCE, mean_over_ranks, step, worst_error
from scripts.census.tiny import tiny_model
from tests.cases import grid
from tests.integrations.transformers.families import Pair

TEXT = [
    f"{family}ForCausalLM"
    for family in (
        *("Qwen3Next", "Qwen3_5", "KimiLinear", "NemotronH", "Bamba", "FalconH1", "GraniteMoeHybrid"),
        *("Jamba", "Lfm2", "Llama4", "Gemma4"),
    )
]
WITH_VIDEO = [
    f"{family}ForConditionalGeneration" for family in ("Qwen2_5_VL", "Qwen3VL", "Qwen3_5", "Gemma4")
]
WITH_IMAGES = [f"{family}ForConditionalGeneration" for family in ("Gemma3", "Mistral3", "Llava")]


def media_for(model):
    name = type(model).__name__
    return None if name in TEXT else (make_video_and_images if name in WITH_VIDEO else make_images)(model)


def _family(mesh, name):
    pair = Pair(mesh, name)
    assert pair.model.state_dict().keys() == pair.reference.state_dict().keys()
    media = media_for(pair.reference)
    errors = [pair.check(*make_batches(pair.reference, kind, media), (None, False)) for kind in KINDS]
    if media:
        batch, _ = make_batches(pair.reference, "plain", media)
        shard = pair.cp.shard_batch(batch)
        holders = pair.cp.unshard(torch.full_like(shard["labels"], mesh.get_local_rank()), shard)
        is_image = batch["input_ids"] == pair.model.config.image_token_id
        assert any(len(holders[i, is_image[i]].unique()) > 1 for i in range(3))  # An image crosses ranks.
    if mesh.size() == 4:  # Text alone, in shards of two tokens. That is less than a convolution's width.
        errors.append(pair.check(*make_batches(pair.reference, "plain", None, length=5)))
    return max(errors)


@pytest.mark.slow
@pytest.mark.parametrize("name", TEXT + WITH_VIDEO + WITH_IMAGES)
@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_family(ranks, name):
    error = max(run_on_ranks(_family, ranks, name))
    print(f"{name} at CP = {ranks}: {error:.1e}")
    assert 0 < error < TOLERANCE


def _fsdp(mesh, name):
    axes = grid(mesh.device_type, names=("dp", "cp"))
    reference = tiny_model(name, mesh.device_type, output_router_logits=False)
    model = copy.deepcopy(reference)
    model.gradient_checkpointing_enable()
    cp = ringattn.parallelize(model, axes["cp"], dp_mesh=axes["dp"])
    blocks = [m for m in model.modules() if type(m).__name__.endswith(("DecoderLayer", "VisionBlock"))]
    for module in (*blocks, model):
        fully_shard(module, mesh=mesh)

    batches = [make_batches(reference, kind, media_for(reference)) for kind in ("padded", "packed")]
    labels = sum((alone["labels"][:, 1:] != -100).sum() for _, alone in batches)
    loss = sum(reference(**alone, use_cache=False, num_items_in_batch=labels).loss for _, alone in batches)
    loss.backward()
    expected = {"loss": loss.detach()} | {name: p.grad for name, p in reference.named_parameters()}

    own = batches[axes["dp"].get_local_rank()][0]
    actual = step(model, cp.shard_batch(own))
    actual = {name: cp.global_loss(t) if name == "loss" else t.full_tensor() for name, t in actual.items()}
    return worst_error(actual, expected)[0]


@pytest.mark.parametrize("name", ["Qwen3NextForCausalLM", "Qwen3VLForConditionalGeneration"])
def test_fsdp2_on_dp2_cp2(name):
    error = max(run_on_ranks(_fsdp, 4, name))
    print(f"{name} under FSDP2 on dp 2 x cp 2: {error:.1e}")
    assert 0 < error < TOLERANCE


def _reentrant(mesh):
    # StableLM and Nemotron pass no keywords on to their attention, and Jamba none to its mixers.
    for family in ("StableLm", "Nemotron", "Jamba"):
        pair = Pair(mesh, f"{family}ForCausalLM", output_router_logits=False)
        pair.check(*make_batches(pair.reference, "packed", None), (None, False, True))

    batches = [make_batches(pair.reference, kind, None) for kind in ("padded", "packed")]
    pair.model.zero_grad()  # Both forwards come before one backward, and each recomputes with its own shard.
    sum(pair.model(**pair.cp.shard_batch(batch)).loss for batch, _ in batches).backward()
    together = {name: p.grad for name, p in pair.model.named_parameters()}
    first, second = (step(pair.model, pair.cp.shard_batch(batch)) for batch, _ in batches)
    assert worst_error(together, {name: first[name] + second[name] for name in together})[0] < TOLERANCE


def test_models_that_do_not_pass_keywords_on():
    run_on_ranks(_reentrant, 2)


def _bystanders(mesh):
    pair = Pair(mesh, "Qwen3_5ForCausalLM")
    batch, _ = make_batches(pair.reference, "plain", None)
    ids = batch["input_ids"]
    expected = pair.reference(ids).logits

    # Another model of the same class runs after a sharded layer, and on another thread inside its mixer.
    def run_other(*_):
        seen.append(pair.reference(ids).logits)

    seen, layer = [], pair.model.model.layers[0]
    with (
        ThreadPoolExecutor() as threads,
        layer.register_forward_hook(run_other),
        layer.linear_attn.in_proj_qkv.register_forward_hook(lambda *_: threads.submit(run_other).result()),
    ):
        pair.check(batch, batch)
    assert [torch.equal(logits, expected) for logits in seen] == [True, True]

    assert torch.equal(pickle.loads(pickle.dumps(pair.reference))(ids).logits, expected)
    twin = copy.deepcopy(pair.model)
    twin.set_attn_implementation("eager")
    assert torch.equal(twin(ids).logits, expected)
    with pair.cp.disabled():
        tokens = pair.model.generate(ids[:1], max_new_tokens=2)
    assert torch.equal(tokens, pair.reference.generate(ids[:1], max_new_tokens=2))
    with pytest.raises(ValueError, match="got no sharded batch"):
        pair.model(ids)

    mixer = pair.model.model.layers[0].linear_attn
    add_hook_to_module(mixer, ModelHook())  # It wraps ringattn's forward.
    pair.check(batch, batch)
    mixer.forward = type(mixer).forward.__get__(mixer)
    pair.check(batch, batch)


def test_other_models_and_copies_are_not_disturbed():
    run_on_ranks(_bystanders, 2)


def _kernelized_again(mesh):
    reference = tiny_model("Qwen3_5ForCausalLM", mesh.device_type)
    model = copy.deepcopy(reference)
    model.gradient_checkpointing_enable({"use_reentrant": True})
    batch, _ = make_batches(reference, "plain", None)
    shard = ringattn.parallelize(model, mesh).shard_batch(batch)
    with patch.dict(os.environ, USE_HUB_KERNELS="1"):
        model.kernel_config = KernelConfig({}, inherit_mapping=False)  # So nothing is downloaded.
        model.set_use_kernels(True)
        loss = model(**shard).loss
        model.eval().train()
        model.use_kernels = False
        loss.backward()
    actual = {"loss": loss.detach()} | {name: p.grad for name, p in model.named_parameters()}
    return worst_error(mean_over_ranks(actual), step(reference, batch))[0]


def test_a_model_that_picks_its_kernels_anew():
    """A pretrained one does so in `train` and `eval`, which resets the forward of Qwen3.5's mixers."""
    pytest.importorskip("kernels")
    assert max(run_on_ranks(_kernelized_again, 2)) < TOLERANCE


def _fused_mixer(mesh):
    model = tiny_model("Lfm2ForCausalLM", mesh.device_type)
    model.model.layers[0].conv.forward = lambda hidden_states, **_: hidden_states.cumsum(1)
    with pytest.raises(ValueError, match="mixed tokens without calling causal_conv1d_fn"):
        ringattn.parallelize(model, mesh)

    model = tiny_model("Lfm2ForCausalLM", mesh.device_type)
    cp = ringattn.parallelize(model, mesh)
    model.model.layers[0].conv.forward = lambda hidden_states, **_: hidden_states.cumsum(1)
    with pytest.raises(ValueError, match="mixed tokens without calling causal_conv1d_fn"):
        model(**cp.shard_batch(make_batches(model, "plain", None)[0]))


def test_a_kernel_that_replaces_a_whole_mixer_is_refused():
    run_on_ranks(_fused_mixer, 2)
