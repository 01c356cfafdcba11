"""Models that cannot be made exact are refused, or found out by `verify`."""

import inspect
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn

import ringattn
from ringattn.testing import run_on_ranks
from tests.integrations import zoo

GROUPED = {"num_key_value_heads": 3}


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("MiniMaxForCausalLM", GROUPED, "layer 1 is of type linear_attention, by a recurrence"),
        ("DogeForCausalLM", {}, "dynamic mask attention"),
        ("BambaForCausalLM", GROUPED | {"mamba_n_heads": 4, "z_loss_coefficient": 0.1}, "z-loss"),
        ("FalconForCausalLM", {"alibi": True}, "ALiBi bias"),
        ("CLIPModel", {}, "vision or audio tower"),
        ("Blip2ForConditionalGeneration", {}, "its language model has a head of its own"),
        ("Kosmos2Model", {}, "outside its language model"),
        ("LlamaForCausalLM", {"layer_types": ["full_attention", "conv"]}, "layer 1 is of type conv, by a"),
        ("LlamaForCausalLM", {"layer_types": ["heavily_compressed_attention"] * 2}, "by an indexer that"),
        ("MobileBertForMaskedLM", {"embedding_size": 16}, "trigram_input"),
        ("GPT2LMHeadModel", {"add_cross_attention": True}, "second sequence"),
        ("BertForSequenceClassification", {}, "its head is not known"),
    ],
)
def test_refused_by_its_config_and_left_unchanged(name, changes, message):
    with torch.device("meta"):
        model = zoo.build(name, "meta", **changes)
    with pytest.raises(ValueError, match=message):
        ringattn.parallelize(model, None)
    assert model.config._attn_implementation == "eager"
    assert "forward" not in vars(model)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("RwkvForCausalLM", "mixes tokens outside the attention"),
        ("FNetForMaskedLM", "mixes tokens outside the attention"),
        ("BloomForCausalLM", "computes attention without transformers' attention registry"),
    ],
)
def test_refused_by_its_trial_and_left_unchanged(name, message):
    model = zoo.build(name, "cpu")
    with pytest.raises(ValueError, match=message):
        ringattn.parallelize(model, None)
    assert model.config._attn_implementation == "eager"
    assert "forward" not in vars(model)


@pytest.mark.parametrize("name", ["Mamba2ForCausalLM", "Llama4ForCausalLM", "LlavaForConditionalGeneration"])
def test_a_family_that_needs_a_later_transformers_says_so(name):
    kind = getattr(zoo.transformers, name)
    with torch.device("meta"):
        model = kind(kind.config_class())
    with (
        mock.patch("ringattn.integrations.transformers.refusals._IS_RECENT", False),
        pytest.raises(ValueError, match=r"too old for it\. .* need transformers 5\.17"),
    ):
        ringattn.parallelize(model, None)


def _bad_arguments(mesh):
    model = zoo.build("llama", mesh.device_type)
    for options, message in [
        ({"strategy": "rings"}, "strategy"),
        ({"strategy": "hybrid"}, "2-D"),
        ({"kernel": "fast"}, "kernel"),
        ({"sharder": ringattn.ZigzagSharder(mesh, 8)}, "each batch gets its own"),
        ({"dp_mesh": mesh}, "share ranks"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            ringattn.parallelize(model, mesh, **options if mesh.get_local_rank() else {})
    with pytest.raises(TypeError, match="context_parallel"):
        ringattn.parallelize(nn.Linear(2, 2), mesh)
    cp = ringattn.parallelize(model, mesh)
    with pytest.raises(ValueError, match="already"):
        ringattn.parallelize(model, mesh)

    llama = inspect.getmodule(model)
    with_prefix = partial(llama.create_causal_mask, or_mask_function=lambda b, h, i, j: j < 3)
    with (
        mock.patch.object(llama, "create_causal_mask", with_prefix),
        pytest.raises(ValueError, match=r"LlamaAttention of layer 0 .* mask is not plain"),
    ):
        model(**cp.shard_batch(zoo.make_batch("plain", mesh.device_type)))


def test_bad_arguments_raise_on_every_rank():
    run_on_ranks(_bad_arguments, 2)


def _verify(mesh):
    for name, kind in [("gpt2", "padded"), ("mixtral", "packed"), ("gemma2", "padded"), ("bert", "padded")]:
        model = zoo.build(name, mesh.device_type, attention_dropout=0.5)
        cp, batch = ringattn.parallelize(model, mesh), zoo.make_batch(kind, mesh.device_type)
        first = next(model.parameters())
        first.grad = kept = torch.ones_like(first)
        with mock.patch.object(model, "train") as train:  # A pretrained model would pick its kernels anew.
            assert max(cp.verify(batch).values()) < zoo.TOLERANCE
        train.assert_not_called()
        assert model.training and first.grad is kept and (kept == 1).all()

    model = zoo.build("llama", mesh.device_type)
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, out: out + out.roll(1, dims=1))
    with pytest.raises(ValueError, match=r"differs from the unsharded one: .* gradient of model\."):
        ringattn.parallelize(model, mesh).verify(zoo.make_batch("plain", mesh.device_type))


def test_verify_passes_exact_models_and_finds_a_token_shift():
    run_on_ranks(_verify, 2)


def _verify_packed(mesh):
    # Unsharded, this model carries its state from one document into the next.
    model = zoo.build("Lfm2ForCausalLM", mesh.device_type, **GROUPED, layer_types=["conv", "full_attention"])
    batch = zoo.make_batch("packed", mesh.device_type)
    leaky, alone = (zoo.one_process(model, each).loss for each in (batch, zoo.unpacked(batch, True)))
    assert abs(leaky - alone) > 1e-3
    assert max(ringattn.parallelize(model, mesh).verify(batch).values()) < zoo.TOLERANCE


def test_verify_holds_a_packed_batch_to_each_document_alone():
    run_on_ranks(_verify_packed, 2)


def _verify_without_reference(mesh):
    # Eager attention takes its softmax in float32, where a float64 mask's hidden row is all -inf.
    cp = ringattn.parallelize(zoo.build("mistral", mesh.device_type).double(), mesh)
    with pytest.raises(ValueError, match=r"the unsharded model fails by itself.* not finite"):
        cp.verify(zoo.make_batch("padded", mesh.device_type))


def test_verify_says_when_its_reference_fails():
    run_on_ranks(_verify_without_reference, 2)
