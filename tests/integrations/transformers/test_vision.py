"""What is particular to vision-language models."""

import pickle

import pytest
import torch

import ringattn

pytest.importorskip("transformers")

from ringattn.testing import run_on_ranks
from scripts.census.batches import Media, make_batches, make_images, make_video_and_images
from scripts.census.compare import TOLERANCE
from scripts.census.tiny import tiny_model
from tests.integrations.transformers.families import Pair

QWEN = "Qwen3VLForConditionalGeneration"


def _split(mesh):
    pair, patches = Pair(mesh, QWEN), []
    pair.model.model.visual.register_forward_pre_hook(lambda _, args: patches.append(len(args[0])))
    batch, _ = make_batches(pair.reference, "plain", make_video_and_images(pair.reference))
    pair.check(batch, batch)
    return patches


def test_ranks_share_the_images_and_frames():
    # Images of 24, 4 and 32 patches, and then five frames of 8.
    assert run_on_ranks(_split, 2) == [[28, 16], [32, 24]]


def _one_image(mesh):
    for name in (QWEN, "Gemma3ForConditionalGeneration"):
        pair = Pair(mesh, name)
        images = make_images(pair.reference)
        sizes = {"pixel_values": 24 if name == QWEN else 1}
        first = {key: tensor[: sizes.get(key, 1)] for key, tensor in images.inputs.items()}
        pair.check(*make_batches(pair.reference, "packed", Media(first, [images.tokens[0], [], []])))


def test_fewer_images_than_ranks():
    run_on_ranks(_one_image, 3)


def _absolute_positions(mesh):
    pair = Pair(mesh, "HunYuanVLForConditionalGeneration")  # An image's positions count from its corner.
    pair.check(*make_batches(pair.reference, "packed", make_images(pair.reference)))


def test_a_packed_document_gets_the_positions_that_it_would_have_alone():
    run_on_ranks(_absolute_positions, 2)


def _other_uses(mesh):
    pair = Pair(mesh, QWEN)
    batch, _ = make_batches(pair.reference, "packed", make_images(pair.reference))
    assert 0 < pair.cp.verify(batch)["gradients"] < TOLERANCE
    with pytest.raises(ValueError, match="disagree on the batch's pixel_values"):
        pair.cp.shard_batch(batch | {"pixel_values": batch["pixel_values"] + mesh.get_local_rank()})

    batch, _ = make_batches(pair.reference, "plain", make_images(pair.reference))
    prompt = {name: tensor for name, tensor in batch.items() if name != "labels"}
    with pair.cp.disabled():
        tokens = pair.model.generate(**prompt, max_new_tokens=2)
    assert torch.equal(tokens, pair.reference.generate(**prompt, max_new_tokens=2))

    pair.model = pickle.loads(pickle.dumps(pair.model))
    for model in (pair.model, pair.reference):
        model.model.visual.requires_grad_(False)
    pair.check(batch, batch)


def test_verify_generate_pickles_and_a_frozen_tower():
    run_on_ranks(_other_uses, 2)


def _three_axes(mesh):
    pair = Pair(mesh, "Qwen2_5_VLTextModel")
    generator = torch.Generator().manual_seed(0)
    ids, axes = (torch.randint(3, 40, shape, generator=generator) for shape in ((1, 15), (3, 1, 15)))
    ids, axes = ids.to(mesh.device_type), axes.to(mesh.device_type)

    def sharded(positions):
        shard = pair.cp.shard_batch({"input_ids": ids, "position_ids": positions})
        return pair.cp.unshard(pair.model(**shard).last_hidden_state, shard)

    def alone(part):
        return pair.reference(ids[:, part], position_ids=axes[..., part]).last_hidden_state

    torch.testing.assert_close(sharded(axes), alone(slice(None)))
    documents = (torch.arange(15, device=ids.device) % 9)[None, None]  # A fourth axis marks them.
    expected = torch.cat([alone(slice(9)), alone(slice(9, None))], dim=1)
    torch.testing.assert_close(sharded(torch.cat([documents, axes])), expected)


def test_positions_with_three_axes():
    run_on_ranks(_three_axes, 2)


def _only_the_language_model(mesh):
    name = "PaliGemmaForConditionalGeneration"
    pair = Pair(mesh, name)
    batch, _ = make_batches(pair.reference, "plain", make_images(pair.reference))
    batch["token_type_ids"][1, -4:-2] = 0  # The prefix, which sees itself both ways, now has two parts.
    pair.check(batch, batch)

    text, _ = make_batches(pair.reference, "plain", None)
    text["token_type_ids"] = (torch.arange(23, device=mesh.device_type) > 9).long().expand(3, -1)
    for implementation in ("eager", "sdpa"):
        model = tiny_model(name, mesh.device_type)
        model.set_attn_implementation(implementation)
        cp = ringattn.parallelize(model.model.language_model, mesh)
        with pytest.raises(ValueError, match="Parallelize the whole model"):
            model(**cp.shard_batch(text))
        with pytest.raises(ValueError, match="pixel_values does not work"):
            cp.shard_batch(batch)


def test_a_model_around_a_parallelized_language_model_raises():
    run_on_ranks(_only_the_language_model, 2)


def _kept_logits(mesh):
    pair = Pair(mesh, "Gemma4ForConditionalGeneration")
    ids = make_batches(pair.reference, "plain", None)[0]["input_ids"]
    expected = pair.reference(ids, use_cache=False).logits
    for keep in (torch.tensor([7, 2]), torch.arange(ids.shape[1]).flip(0)):
        shard = pair.cp.shard_batch({"input_ids": ids, "logits_to_keep": keep})
        torch.testing.assert_close(pair.model(**shard).logits, expected[:, keep], rtol=1e-4, atol=1e-4)


def test_logits_to_keep_where_the_model_would_pass_it_on():
    run_on_ranks(_kept_logits, 2)
