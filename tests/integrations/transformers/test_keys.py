"""No key of a batch is dropped, or left whole where it should be sharded."""

import pytest
import torch

from scripts.census.batches import make_batches, make_images
from tests.cases import on_ranks
from tests.integrations.transformers.families import Pair


@on_ranks(2)
def test_each_way_to_mark_documents_is_enough(mesh):
    for name in ("Mamba2ForCausalLM", "LlamaForCausalLM"):
        pair = Pair(mesh, name)
        packed, alone = make_batches(pair.reference, "packed", None)
        edges = packed.pop("cu_seq_lens_q")
        seq_idx = torch.arange(3).repeat_interleave(edges.diff())[None].int()
        for marks in (
            {"seq_idx": seq_idx},
            {"seq_idx": seq_idx, "attention_mask": torch.ones_like(packed["labels"])},
            {"seq_idx": seq_idx, "cu_seq_lens_q": edges[[0, 1, 3]]},
            {"cu_seq_lens_k": edges},
        ):
            pair.check(packed | marks, alone)
    with pytest.raises(ValueError, match="seq_idx has shape"):
        pair.cp.shard_batch(packed | {"seq_idx": seq_idx[:, 1:]})


@on_ranks(2)
def test_a_vision_language_model_s_extra_keys_are_sharded_like_its_logits(mesh):
    pair = Pair(mesh, "Qwen3VLForConditionalGeneration")
    for kind in ("padded", "packed"):
        batch, alone = make_batches(pair.reference, kind, make_images(pair.reference))
        scores = torch.rand(*batch["labels"].shape, 2).to(mesh.device_type)
        extras = {"teacher_scores": scores[..., 0], "image_weights": scores}
        shard = pair.cp.shard_batch(batch | extras)
        tokens = pair.model(**shard).logits.shape[:2]
        for name, whole in extras.items():
            assert shard[name].shape[:2] == tokens
            assert torch.equal(pair.cp.unshard(shard[name], shard), whole)
        pair.check(batch | extras, alone)
    pair.cp.verify(batch | extras)
