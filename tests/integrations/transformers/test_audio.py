"""Audio-language models give one process's loss and gradients."""

import copy

import pytest
import torch

import ringattn
from scripts.census.compare import TOLERANCE, mean_over_ranks, step, worst_error
from tests.cases import on_ranks
from tests.integrations import zoo

AUDIO_TOKEN, MELS, FRAMES = 60, 8, 32


def build(name, device):
    kind = getattr(zoo.transformers, name)
    if name.startswith("Voxtral"):  # It joins four frames into a token.
        tower = {"hidden_size": 16, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    else:
        tower = {"d_model": 16, "encoder_ffn_dim": 32, "encoder_layers": 1, "encoder_attention_heads": 2}
    config = kind.config_class(
        audio_config=tower | {"num_mel_bins": MELS, "max_source_positions": FRAMES // 2},
        text_config=dict(zoo.DECODER),
        attn_implementation="eager",
    )
    config.audio_token_id = AUDIO_TOKEN
    torch.manual_seed(0)
    return kind(config).to(device).train()


def make_batch(device, audio_tokens):
    """Two samples with a sound each. The second is padded on the left."""
    torch.manual_seed(1)
    ids, mask = torch.randint(3, AUDIO_TOKEN, (2, 21)), torch.ones(2, 21, dtype=torch.long)
    ids[:, 4 : 4 + audio_tokens], mask[1, :2] = AUDIO_TOKEN, 0
    labels = ids.masked_fill(ids == AUDIO_TOKEN, -100)
    labels[1, :3] = -100
    batch = {"input_ids": ids, "attention_mask": mask, "labels": labels}
    return {
        name: t.to(device) for name, t in (batch | {"input_features": torch.randn(2, MELS, FRAMES)}).items()
    }


def assert_same_step(model, inputs, reference, batch):
    tokens = []
    model.model.language_model.layers[0].register_forward_pre_hook(lambda _, x: tokens.append(x[0].shape[1]))
    error, name = worst_error(mean_over_ranks(step(model, inputs)), step(reference, batch))
    assert error < TOLERANCE, (name, error)
    assert tokens[-1] in (10, 11)  # Any others are of its trial run.


@on_ranks(2)
def test_voxtral(mesh):
    reference, batch = (
        build("VoxtralForConditionalGeneration", mesh.device_type),
        make_batch(mesh.device_type, 4),
    )
    ringattn.parallelize(model := copy.deepcopy(reference), mesh, whole_batches=True)
    assert_same_step(model, batch, reference, batch)
    cp = ringattn.parallelize(model := copy.deepcopy(reference), mesh)
    assert_same_step(model, cp.shard_batch(batch), reference, batch)
    cp.verify(batch)
    del batch["labels"]
    assert torch.equal(*(each.generate(**batch, max_new_tokens=5) for each in (cp, reference)))


@on_ranks(2)
def test_qwen2_audio_as_its_error_advises(mesh):
    reference = build("Qwen2AudioForConditionalGeneration", mesh.device_type)
    batch = make_batch(mesh.device_type, 8)
    batch["feature_attention_mask"] = torch.ones(2, FRAMES, dtype=torch.long, device=mesh.device_type)
    with pytest.raises(ValueError, match="Pass whole_batches=True"):
        ringattn.parallelize(model := copy.deepcopy(reference), mesh)
    cp = ringattn.parallelize(model, mesh, whole_batches=True)
    assert_same_step(model, batch, reference, batch)
    cp.verify(batch)


def test_a_model_that_whole_batches_would_not_help_is_not_told_to_use_them():
    with pytest.raises(ValueError, match="computes attention without"):
        ringattn.parallelize(zoo.build("BloomForSequenceClassification", "cpu"), None)
