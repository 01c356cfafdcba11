"""With `whole_batches=True`, code that was written for one device gives one process's results."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F

import ringattn
from scripts.census.batches import make_batches, make_images
from scripts.census.tiny import tiny_model
from tests.cases import grid, on_ranks, summed
from tests.integrations import zoo


def pair(mesh, name, architecture=None, whole_batches=True, **changes):
    reference, model = (zoo.build(name, mesh.device_type, architecture, **changes) for _ in range(2))
    return reference, model, ringattn.parallelize(model, mesh, whole_batches=whole_batches)


def assert_same(model, reference, loss_of):
    """The loss is the same on every rank, and the ranks' mean gradient is one process's."""
    expected, actual = (zoo.step(each, loss_of(each)) for each in (reference, model))
    torch.testing.assert_close(actual["loss"], expected["loss"], rtol=zoo.TOLERANCE, atol=0)
    error, name = zoo.worst_error(zoo.mean_over_ranks(actual), expected)
    assert error < zoo.TOLERANCE, name


def batch_for(mesh, kind="plain"):
    batch = zoo.make_batch(kind, mesh.device_type)
    if kind == "plain":
        batch["attention_mask"] = torch.ones_like(batch["input_ids"])
        batch["attention_mask"][0, -9:] = batch["input_ids"][0, -9:] = 0
        batch["labels"][0, -9:] = -100
    return batch


@on_ranks(3)
def test_a_language_model_keeps_its_head_sharded(mesh):
    for name in ("llama", "mixtral", "bert"):
        (reference, model, _), batch, widths = pair(mesh, name), batch_for(mesh), []
        model(**batch)  # Any trial run comes first.
        model.get_output_embeddings().register_forward_hook(
            lambda _, __, out, seen=widths: seen.append(out.shape[:2].numel())
        )
        assert_same(model, reference, lambda m, batch=batch: m(**batch).loss * 3)
        assert model(**batch).logits is None
        assert max(widths) <= 8 * len(batch["labels"])

        def from_outputs(m, batch=batch):
            output = m(batch["input_ids"], batch["attention_mask"], output_hidden_states=True)
            return output.logits.sin().mean() + output.hidden_states[1].cos().mean()

        assert_same(model, reference, from_outputs)
    assert len(model(batch["input_ids"], return_dict=False)) == 1


@on_ranks(2)
def test_heads_that_pool_and_embedding_models(mesh):
    labels = torch.tensor([1, 0, 1], device=mesh.device_type)
    for name, architecture, targets in [
        ("llama", "LlamaForSequenceClassification", {"labels": labels}),
        ("bert", "BertForSequenceClassification", {"labels": labels}),
        ("bert", "BertForQuestionAnswering", {"start_positions": labels * 3, "end_positions": labels + 9}),
        ("roberta-tagger", None, {"labels": batch_for(mesh)["labels"]}),
    ]:
        reference, model, cp = pair(mesh, name, architecture)
        batch = {key: tensor for key, tensor in batch_for(mesh).items() if key != "labels"} | targets
        assert_same(model, reference, lambda m, batch=batch: m(**batch).loss)
        assert_same(model, reference, lambda m, batch=batch: m(**batch)[1].sin().mean())
        assert 0 < cp.verify(batch)["gradients"] < zoo.TOLERANCE
    reference, model, _ = pair(mesh, "bert", "BertModel")
    assert_same(model, reference, lambda m: sum(out.sin().mean() for out in m(batch["input_ids"]).values()))


@on_ranks(2)
def test_a_vision_language_model(mesh):
    reference = tiny_model("Qwen2_5_VLForConditionalGeneration", mesh.device_type)
    ringattn.parallelize(model := copy.deepcopy(reference), mesh, whole_batches=True)
    batch, _ = make_batches(reference, "plain", make_images(reference))
    assert_same(model, reference, lambda m: m(**batch).loss)


@pytest.mark.parametrize("whole_batches", [False, True])
@on_ranks(3)
def test_logits_to_keep(mesh, whole_batches):
    reference, model, cp = pair(mesh, "llama", whole_batches=whole_batches)
    ids = batch_for(mesh)["input_ids"]

    def run(m, **batch):
        return m(**batch) if whole_batches or m is reference else m(**cp.shard_batch(batch))

    for keep in (1, 9, 99, torch.tensor([20, 0, -1, 7, 7])):
        weights = (
            torch.arange(reference(ids, logits_to_keep=keep).logits.shape[1], device=ids.device)[:, None] + 1
        )
        assert_same(
            model,
            reference,
            lambda m, k=keep, w=weights: (run(m, input_ids=ids, logits_to_keep=k).logits * w).sin().mean(),
        )
    with_labels = run(model, input_ids=ids, labels=ids, logits_to_keep=2)
    torch.testing.assert_close(with_labels.logits, reference(ids).logits[:, -2:])
    torch.testing.assert_close(cp.global_loss(with_labels.loss), reference(ids, labels=ids).loss)
    for keep, message in ((-1, "expected a count"), (torch.tensor([23]), "does not fit 23 tokens")):
        with pytest.raises(ValueError, match=message):
            run(model, input_ids=ids, logits_to_keep=keep)


@on_ranks(2)
def test_labels_with_one_entry_a_sample(mesh):
    batch = batch_for(mesh) | {"labels": torch.tensor([1, 0, 1])}
    assert pair(mesh, "llama", "LlamaModel", False)[2].shard_batch(batch)["labels"].tolist() == [1, 0, 1]
    with pytest.raises(ValueError, match="needs one a token"):
        pair(mesh, "llama", whole_batches=False)[2].shard_batch(batch)


@on_ranks(2)
def test_a_shard_in_the_wrong_hands_raises(mesh):
    for name in ("llama", "gpt2", "bert"):
        reference, _, cp = pair(mesh, name, whole_batches=False)
        with pytest.raises(ValueError, match="reached a model that is not context-parallel"):
            reference(**cp.shard_batch(batch_for(mesh)))

    inputs = {"input_ids": batch_for(mesh)["input_ids"]}
    for name, architecture in (("llama", "LlamaForSequenceClassification"), ("mixtral", None)):
        model = zoo.build(name, mesh.device_type, architecture)
        cp = ringattn.parallelize(model.model, mesh)
        with pytest.raises(ValueError, match="only its backbone is context-parallel"):
            model(**cp.shard_batch(inputs))

    reference, model = (zoo.build("llama", mesh.device_type) for _ in range(2))
    zoo.assert_matches(model, ringattn.parallelize(model.model, mesh), reference, batch_for(mesh))


@on_ranks(2)
def test_a_backbone_that_is_called_directly(mesh):
    reference, model, cp = pair(mesh, "mixtral")
    ids = batch_for(mesh)["input_ids"]
    assert_same(model, reference, lambda m: m.model(ids).last_hidden_state.sin().mean())
    assert_same(
        model, reference, lambda m: m.model(ids, output_router_logits=True).router_logits[1][:30].sin().mean()
    )
    shard = cp.shard_batch({"input_ids": ids})
    hidden = cp.unshard(model.model(**shard).last_hidden_state, shard)
    torch.testing.assert_close(hidden, reference.model(ids).last_hidden_state)


@pytest.mark.parametrize("whole_batches", [False, True])
@on_ranks(2)
def test_forward_may_be_replaced_or_wrapped_before_or_after(mesh, whole_batches):
    from accelerate.hooks import ModelHook, add_hook_to_module
    from trl.trainer.utils import add_fused_lm_head

    batch, reference = batch_for(mesh), zoo.build("mixtral", mesh.device_type)
    add_fused_lm_head(reference)
    expected = zoo.step(reference, reference(**batch, fused_lm_head=True).loss)
    for order in (
        "fused, ours",
        "ours, fused",
        "ours, hook, fused",
        "hook, fused, ours",
        "fused, ours, hook",
    ):
        model = zoo.build("mixtral", mesh.device_type)
        for change in order.split(", "):
            if change == "ours":
                cp = ringattn.parallelize(model, mesh, whole_batches=whole_batches)
            elif change == "fused":
                add_fused_lm_head(model)
            else:
                add_hook_to_module(model, ModelHook())
        for fused in (True, True, False):  # The first call may come round the wrapper.
            loss = model(**batch if whole_batches else cp.shard_batch(batch), fused_lm_head=fused).loss
            error, name = zoo.worst_error(zoo.mean_over_ranks(zoo.step(model, loss)), expected)
            assert error < zoo.TOLERANCE, (order, name)
        if whole_batches:
            support = torch.stack([batch["input_ids"], batch["input_ids"].roll(1) // 2], dim=2)
            assert_same(
                model,
                reference,
                lambda m, s=support: (
                    m(**batch, fused_lm_head=True, support_ids=s).log_probs[:, 3:].sin().sum()
                ),
            )


@on_ranks(2)
def test_shards_draw_their_own_dropout_masks_and_the_generators_stay_in_step(mesh):
    _, model, cp = pair(mesh, "gpt2", whole_batches=False, embd_pdrop=0.5, resid_pdrop=0.5)
    kept = []
    model.transformer.drop.register_forward_hook(lambda _, __, out: kept.append(out != 0))
    for tokens in (16, 17):
        torch.manual_seed(0)
        ids = torch.full((1, tokens), 5, device=mesh.device_type)
        shard = cp.shard_batch({"input_ids": ids, "labels": ids})
        plain = zoo.step(model, model(**shard).loss)
        assert len(cp.unshard(kept[-1], shard)[0].unique(dim=0)) == tokens
        draw = torch.rand(3, device=mesh.device_type)
        assert torch.equal(summed(mesh, draw), 2 * draw)
    model(**shard)
    assert not torch.equal(kept[-1], kept[-2])

    model.gradient_checkpointing_enable()
    torch.manual_seed(0)
    torch.testing.assert_close(zoo.step(model, model(**shard).loss), plain)


@on_ranks(2)
def test_a_copy_is_a_model_of_its_own(mesh):
    reference, model, cp = pair(mesh, "llama", whole_batches=False)
    batch = batch_for(mesh)
    prompt = batch["input_ids"][1:, :5]
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        if mesh.get_rank() == 0:  # Alone, so it must not communicate.
            assert torch.equal(*(m.generate(prompt, max_new_tokens=3) for m in (twin, reference)))
        zoo.assert_matches(twin, cp, reference, batch)
        twins = ringattn.parallelize(twin, mesh, whole_batches=True)
        with cp.disabled():
            assert_same(twin, reference, lambda m: m(**batch).loss)
        with twins.disabled():
            assert twin(**batch).logits is not None
            zoo.assert_matches(model, cp, reference, batch)
        with pytest.raises(ValueError, match="already"):
            ringattn.parallelize(twin, mesh)

    again = copy.deepcopy(twin)
    twin.lm_head.weight.detach().zero_()
    assert again(**batch).logits is None  # It is still sharded.
    assert_same(again, reference, lambda m: m(**batch).loss)
    with pytest.raises(ValueError, match="lost its mesh"):
        pickle.loads(pickle.dumps(again))(**batch)
    assert again.state_dict().keys() == reference.state_dict().keys()


@on_ranks(2)
def test_compiling(mesh):
    from tests.api.test_compile import compiled

    (reference, model, _), batch = pair(mesh, "llama"), batch_for(mesh)
    fast, counter = compiled(model, "eager", fullgraph=False)
    assert_same(model, reference, lambda m: (fast if m is model else m)(**batch).loss)
    assert counter.op_count > 50

    _, model, cp = pair(mesh, "llama", whole_batches=False, attention_dropout=0.1)
    assert compiled(model, "eager")[0](**cp.shard_batch(batch)).loss.isfinite()


@on_ranks(2)
def test_what_is_refused(mesh):
    peft = pytest.importorskip("peft")
    (_, model, _), batch = pair(mesh, "llama"), batch_for(mesh)
    for options in ({"ignore_index": 0}, {"use_cache": True}):
        with pytest.raises(ValueError, match=f"{next(iter(options))} does not work"):
            model(**batch, **options)
    activated = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"], alora_invocation_tokens=[5])
    with pytest.raises(ValueError, match="Activated LoRA"):
        peft.get_peft_model(model, activated)(**batch)


@on_ranks(2)
def test_averaging_the_gradients_of_a_module_around_the_model(mesh):
    reference, model, cp = pair(mesh, "llama")
    ids, found = batch_for(mesh)["input_ids"], []
    for each in (reference, model):
        torch.manual_seed(0)
        outer = torch.nn.ModuleList([torch.nn.Embedding(zoo.VOCAB, 48, device=ids.device), each])
        each(inputs_embeds=outer[0](ids), labels=ids).loss.backward()
        cp.average_gradients(outer)
        found.append(outer[0].weight.grad)
    torch.testing.assert_close(*found)


@on_ranks(4)
def test_average_gradients(mesh):
    axes = grid(mesh.device_type, names=("dp", "cp"))
    reference, model = (zoo.build("llama", mesh.device_type) for _ in range(2))
    for each in (reference, model):
        each.rare, each.unused = (
            torch.nn.Parameter(torch.ones(2, device=mesh.device_type)) for _ in range(2)
        )
    cp = ringattn.parallelize(model, axes["cp"], dp_mesh=axes["dp"])
    ids = batch_for(mesh)["input_ids"][1:]
    own = ids[axes["dp"].get_local_rank(), None]
    loss = model(**cp.shard_batch({"input_ids": own, "labels": own})).loss
    (loss + (4 * model.rare.sum() if mesh.get_rank() == 1 else 0)).backward()
    cp.average_gradients()
    (F.cross_entropy(reference(ids).logits[:, :-1].mT, ids[:, 1:]) + reference.rare.sum()).backward()
    torch.testing.assert_close(zoo.gradients(model), zoo.gradients(reference))
