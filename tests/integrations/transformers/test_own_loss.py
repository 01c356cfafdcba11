"""A loss or a head of someone's own gives one process's result, or raises."""

import functools

import pytest
import torch
import torch.nn.functional as F

import ringattn
from ringattn.testing import run_on_ranks
from tests.cases import on_ranks
from tests.integrations import zoo
from tests.integrations.trainer import stacks
from tests.integrations.transformers.test_whole_batches import assert_same, batch_for

Llama = zoo.transformers.LlamaForCausalLM
REFUSED = "its loss is not a sum over the targets in shift_labels.*whole_batches=True"


class OwnLoss(Llama):
    def forward(self, input_ids=None, position_ids=None, labels=None, **kwargs):
        hidden = self.model(input_ids, position_ids=position_ids, **kwargs).last_hidden_state
        logits = self.lm_head(hidden)
        loss = None if labels is None else self.own_loss(logits, labels, **kwargs)
        return zoo.transformers.modeling_outputs.CausalLMOutput(loss=loss, logits=logits)


class UnderTheStockName(OwnLoss):
    @functools.wraps(Llama.forward)
    def forward(self, *args, **kwargs):
        return OwnLoss.forward(self, *args, **kwargs)


def one_device(logits, labels, *_, **__):
    return F.cross_entropy(logits[:, :-1].mT, labels[:, 1:])


def shifts_again(logits, labels, num_items_in_batch=40, **_):
    return F.cross_entropy(logits[:, :-1].mT, labels[:, 1:], reduction="sum") / num_items_in_batch


def does_not_shift(logits, labels, num_items_in_batch=40, **_):
    return F.cross_entropy(logits.mT, labels, reduction="sum") / num_items_in_batch


def with_a_z_loss(logits, labels, **keywords):
    stock = zoo.transformers.loss.loss_utils.ForCausalLMLoss(logits, labels, zoo.VOCAB, **keywords)
    return stock + 1e-4 * logits.logsumexp(2).square().mean()


def skips_empty_shards(logits, labels, shift_labels, num_items_in_batch, **_):
    if (shift_labels == -100).all():
        return logits.sum() * 0
    return F.cross_entropy(logits.mT, shift_labels, reduction="sum") / num_items_in_batch


def build(mesh, own_loss, kind=OwnLoss):
    model = zoo.build("llama", mesh.device_type, num_hidden_layers=1)
    model.__class__, model.own_loss = kind, own_loss
    return model


def with_loss_function(mesh):
    model = zoo.build("llama", mesh.device_type, num_hidden_layers=1)
    model.loss_function = one_device
    return model


def inexact_on_a_shard(mesh):
    for own_loss in (one_device, shifts_again, does_not_shift, with_a_z_loss):
        yield functools.partial(build, mesh, own_loss)
    yield functools.partial(build, mesh, one_device, UnderTheStockName)
    yield functools.partial(with_loss_function, mesh)


@on_ranks(2)
def test_a_loss_that_needs_the_whole_sequence_gets_it_or_raises(mesh):
    batch = batch_for(mesh)
    for make in inexact_on_a_shard(mesh):
        reference, model = make(), make()
        cp = ringattn.parallelize(model, mesh, whole_batches=True)
        assert_same(model, reference, lambda m: m(**batch).loss)
        with pytest.raises(ValueError, match=REFUSED):
            model(**cp.shard_batch(batch))
        shard = cp.shard_batch({"input_ids": batch["input_ids"]})  # Without labels it is exact.
        torch.testing.assert_close(
            cp.unshard(model(**shard).logits, shard), reference(batch["input_ids"]).logits
        )


@on_ranks(2)
def test_a_small_mean_is_found_in_bfloat16(mesh):
    cp = ringattn.parallelize(model := build(mesh, with_a_z_loss).bfloat16(), mesh)
    with pytest.raises(ValueError, match=REFUSED):
        model(**cp.shard_batch(batch_for(mesh)))


@on_ranks(2)
def test_a_loss_that_is_replaced_later_and_compiled(mesh):
    torch.compiler.reset()
    reference, batch = with_loss_function(mesh), batch_for(mesh)
    model = zoo.build("llama", mesh.device_type, num_hidden_layers=1)
    cp = ringattn.parallelize(model, mesh, whole_batches=True)
    model(**cp.shard_batch(batch))
    model.loss_function = one_device
    model.compile(backend="eager")
    with pytest.raises(ValueError, match=REFUSED):
        model(**cp.shard_batch(batch))
    assert_same(model, reference, lambda m: m(**batch).loss)


@on_ranks(2)
def test_a_loss_that_is_right_only_in_training(mesh):
    def own_loss(logits, labels, **keywords):
        return (skips_empty_shards if model.training else one_device)(logits, labels, **keywords)

    model, reference, batch = build(mesh, own_loss), build(mesh, one_device), batch_for(mesh)
    ringattn.parallelize(model, mesh, whole_batches=True)
    for is_training in (True, False):
        assert_same(model.train(is_training), reference, lambda m: m(**batch).loss)
        assert (model(**batch).logits is None) == is_training  # Only a sharded head hides them.


@on_ranks(2)
def test_any_loss_is_right_above_a_parallel_backbone(mesh):
    reference, model = build(mesh, one_device), build(mesh, one_device)
    ringattn.parallelize(model.model, mesh, whole_batches=True)
    assert_same(model, reference, lambda m: m(**batch_for(mesh)).loss)


@on_ranks(2)
def test_a_loss_that_is_right_on_a_shard_stays_sharded(mesh):
    reference, model = build(mesh, one_device), build(mesh, skips_empty_shards)
    cp = ringattn.parallelize(model, mesh, whole_batches=True)
    on_one_rank = batch_for(mesh)
    on_one_rank["labels"][:, 4:] = -100
    for batch in batch_for(mesh), on_one_rank:
        assert_same(model, reference, lambda m, batch=batch: m(**batch).loss)
        assert model(**batch).logits is None
        zoo.assert_matches(model, cp, reference, batch)


@on_ranks(2)
def test_labels_that_shard_batch_has_not_seen_raise(mesh):
    for name in ("llama", "bert"):
        cp = ringattn.parallelize(model := zoo.build(name, mesh.device_type), mesh)
        shard = cp.shard_batch({"input_ids": batch_for(mesh)["input_ids"]})
        with pytest.raises(ValueError, match="Put the labels in the batch"):
            model(**shard, labels=shard["input_ids"])


def _trainer_losses(mesh, folder):
    from ringattn.integrations.trainer import ContextParallelTrainer

    with stacks.launched(mesh):
        config = stacks.accelerate.ParallelismConfig(cp_size=mesh.size())
        args = stacks.arguments(
            "ddp", folder, 1, mesh.device_type, parallelism_config=config, save_strategy="no"
        )
        kind = ContextParallelTrainer if mesh.size() > 1 else zoo.transformers.Trainer
        trainer = kind(with_loss_function(mesh), args, train_dataset=stacks.samples())
        trainer.train()
    return [entry[name] for entry in trainer.state.log_history[:-1] for name in ("loss", "grad_norm")]


def test_the_trainer_with_a_loss_function(tmp_path):
    (expected,) = run_on_ranks(_trainer_losses, 1, str(tmp_path))
    assert run_on_ranks(_trainer_losses, 2, str(tmp_path)) == [pytest.approx(expected, rel=1e-4)] * 2
