"""A `forward` of someone's own gives one process's loss, or does not pass in silence."""

import warnings

import pytest
import torch.nn.functional as F

import ringattn
from tests.cases import on_ranks
from tests.models import zoo
from tests.models.test_whole_batches import assert_same, batch_for


class OwnLoss(zoo.transformers.LlamaForCausalLM):
    def forward(self, input_ids=None, position_ids=None, labels=None, **kwargs):
        hidden = self.model(input_ids, position_ids=position_ids, **kwargs).last_hidden_state
        loss = self.own_loss(self.lm_head(hidden), labels, **kwargs)
        return zoo.transformers.modeling_outputs.CausalLMOutput(loss=loss)


def one_device(logits, labels, **_):
    return F.cross_entropy(logits[:, :-1].mT, labels[:, 1:])


def shifts_again(logits, labels, num_items_in_batch, **_):
    return F.cross_entropy(logits[:, :-1].mT, labels[:, 1:], reduction="sum") / num_items_in_batch


def takes_a_mean(logits, labels, shift_labels, **_):
    return F.cross_entropy(logits.mT, shift_labels)


def skips_empty_shards(logits, labels, shift_labels, num_items_in_batch, **_):
    if (shift_labels == -100).all():
        return logits.sum() * 0
    return F.cross_entropy(logits.mT, shift_labels, reduction="sum") / num_items_in_batch


def build(mesh, own_loss):
    model = zoo.build("llama", mesh.device_type)
    model.__class__, model.own_loss = OwnLoss, own_loss
    return model


def labelled_on_one_rank(mesh):
    batch = batch_for(mesh)
    batch["labels"][:, 4:] = -100
    return batch


def reads_every_keyword(_, args, kwargs):
    """As FSDP2 does, to cast them."""
    return args, {name: value.clone() if hasattr(value, "clone") else value for name, value in kwargs.items()}


@on_ranks(2)
def test_a_loss_that_takes_a_shard_for_the_whole(mesh):
    for own_loss, unread, batch in [
        (one_device, "shift_labels or num_items_in_batch", batch_for(mesh)),
        (shifts_again, "shift_labels", batch_for(mesh)),
        (takes_a_mean, "num_items_in_batch", labelled_on_one_rank(mesh)),
    ]:
        model = build(mesh, own_loss)
        model.model.layers[0].register_forward_pre_hook(reads_every_keyword, with_kwargs=True)
        cp = ringattn.parallelize(model, mesh, whole_batches=True)
        with pytest.raises(ValueError, match=f"OwnLoss computed a loss without {unread},"):
            model(**batch)
        with pytest.warns(UserWarning, match=f"OwnLoss computed a loss without {unread},"):
            model(**cp.shard_batch(batch))


@on_ranks(2)
def test_any_loss_is_right_above_a_parallel_backbone(mesh):
    reference, model = build(mesh, one_device), build(mesh, one_device)
    ringattn.parallelize(model.model, mesh, whole_batches=True)
    assert_same(model, reference, lambda m: m(**batch_for(mesh)).loss)


@on_ranks(2)
def test_a_loss_that_is_right_on_a_shard_passes(mesh):
    reference, model = build(mesh, one_device), build(mesh, skips_empty_shards)
    ringattn.parallelize(model, mesh, whole_batches=True)
    with warnings.catch_warnings(action="error"):
        for batch in batch_for(mesh), labelled_on_one_rank(mesh):
            assert_same(model, reference, lambda m, batch=batch: m(**batch).loss)
