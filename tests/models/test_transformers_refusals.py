"""Models that cannot be made exact are refused, or found out by `verify`."""

import inspect
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn

import ringattn
from ringattn.testing import run_on_ranks
from tests.models import zoo

GROUPED = {"num_key_value_heads": 3}


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("MambaForCausalLM", {}, r"backbone\.layers\.0\.mixer \(MambaMixer\) mixes tokens"),
        ("BambaForCausalLM", GROUPED | {"mamba_n_heads": 4}, r"layers\.0\.mamba"),
        (
            "Qwen3NextForCausalLM",
            GROUPED | {"num_experts": 2, "num_experts_per_tok": 1},
            r"layers\.0\.linear_attn",
        ),
        ("Lfm2ForCausalLM", GROUPED | {"layer_types": ["full_attention", "conv"]}, r"layers\.1\.conv"),
        ("BloomForCausalLM", {}, r"h\.0\.self_attention \(BloomAttention\) computes attention without"),
        ("Llama4ForCausalLM", GROUPED | {"num_local_experts": 2}, "layer 0 is of type chunked_attention"),
        ("MobileBertForMaskedLM", {"embedding_size": 16}, "trigram_input"),
        ("FNetForMaskedLM", {}, "none of its layers"),
        ("GPT2LMHeadModel", {"add_cross_attention": True}, "second sequence"),
        ("BertForSequenceClassification", {}, "its head is not known"),
    ],
)
def test_refused_by_name_and_left_unchanged(name, changes, message):
    model = zoo.build(name, "meta", **changes)
    with pytest.raises(ValueError, match=message):
        ringattn.parallelize(model, None)
    assert model.config._attn_implementation == "eager"
    assert "forward" not in vars(model)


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
        assert max(cp.verify(batch).values()) < zoo.TOLERANCE
        assert model.training and first.grad is kept and (kept == 1).all()

    model = zoo.build("llama", mesh.device_type)
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, out: out + out.roll(1, dims=1))
    with pytest.raises(ValueError, match=r"differs from the unsharded one: .* gradient of model\."):
        ringattn.parallelize(model, mesh).verify(zoo.make_batch("plain", mesh.device_type))


def test_verify_passes_exact_models_and_finds_a_token_shift():
    run_on_ranks(_verify, 2)
