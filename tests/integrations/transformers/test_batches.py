"""What `shard_batch` and the other methods of `ContextParallelModel` take, give and refuse."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import ringattn
from ringattn.testing import run_on_ranks
from tests.cases import grid
from tests.integrations import zoo


def _setup(mesh, name="llama", **options):
    reference, model = (zoo.build(name, mesh.device_type) for _ in range(2))
    return model, ringattn.parallelize(model, mesh, **options), reference


def _targets(mesh):
    _, cp, _ = _setup(mesh, sharder=ringattn.ZigzagSharder)
    ids = torch.arange(8)[None]
    shard = cp.shard_batch({"input_ids": ids, "labels": ids})
    return shard["shift_labels"][0].tolist()


def test_labels_are_shifted_before_sharding():
    assert run_on_ranks(_targets, 2) == [[1, 2, 7, -100], [3, 4, 5, 6]]


def _rank_without_labels(mesh):
    model, cp, _ = _setup(mesh, "bert", sharder=ringattn.EquipartitionSharder)
    # Logits for which labels 1 and 2 cost 3 and 4.
    logits = torch.full((zoo.VOCAB,), -torch.inf, device=mesh.device_type)
    logits[1:3] = torch.tensor([-3.0, -4.0])
    logits[0] = (1 - logits.exp().sum()).log()
    model.cls.register_forward_hook(lambda _, __, out: out * 0 + logits)
    loss = model(
        **cp.shard_batch({"input_ids": torch.ones(1, 4).long(), "labels": torch.tensor([[-100, -100, 1, 2]])})
    ).loss
    assert all(tensor.isfinite().all() for tensor in zoo.step(model, loss).values())
    return cp.global_loss(loss).item()


def test_a_rank_without_labels():
    assert run_on_ranks(_rank_without_labels, 2) == pytest.approx([3.5, 3.5])


def _sparse(mesh, name):
    model, cp, reference = _setup(mesh, name)
    for seq_len in (3, 4, 5):
        zoo.assert_matches(model, cp, reference, zoo.make_batch("plain", mesh.device_type, seq_len))
    batch = zoo.make_batch("plain", mesh.device_type)  # Most ranks hold nothing but padding.
    batch["attention_mask"] = (torch.arange(23, device=mesh.device_type) < 3).expand(3, -1)
    batch["labels"][:, 3:] = -100
    zoo.assert_matches(model, cp, reference, batch)
    single = {"input_ids": batch["input_ids"][:, :1]}
    shard = cp.shard_batch(single)
    output = model(**shard)
    assert output.loss is None
    torch.testing.assert_close(cp.unshard(output.logits, shard), reference(**single).logits)
    # With two tokens, Llama's loss comes from a query with one key: dq is zero, and in float32 only rounding.
    if name == "llama":
        model, reference = model.double(), reference.double()
    zoo.assert_matches(model, cp, reference, zoo.make_batch("plain", mesh.device_type, seq_len=2))


@pytest.mark.parametrize("name", ["llama", "mixtral", "bert"])
def test_fewer_tokens_than_ranks(name):
    run_on_ranks(_sparse, 4, name)


def test_one_device_needs_no_process_group():
    reference, model = (zoo.build("mixtral", "cpu") for _ in range(2))
    cp, batch = ringattn.parallelize(model, None), zoo.make_batch("padded", "cpu")
    actual = zoo.step(model, model(**cp.shard_batch(batch)).loss)
    assert zoo.worst_error(actual, zoo.step(reference, reference(**batch).loss))[0] < zoo.TOLERANCE


def _choices(mesh):
    square = grid(mesh.device_type)
    per_document = partial(ringattn.ZigzagSharder, per_document=True)
    for where, options in [
        (mesh, {"strategy": "ring", "kernel": "math", "sharder": ringattn.EquipartitionSharder}),
        (mesh, {"strategy": "allgather", "sharder": per_document}),
        (mesh, {"strategy": "ulysses"}),
        (square, {"strategy": "hybrid"}),
    ]:
        reference, model = (zoo.build("gemma2", mesh.device_type) for _ in range(2))
        cp = ringattn.parallelize(model, where, **options)
        for kind in ("padded", "packed"):
            zoo.assert_matches(model, cp, reference, zoo.make_batch(kind, mesh.device_type))


def test_strategies_and_sharders():
    run_on_ranks(_choices, 4)


def _collated(mesh):
    model, cp, reference = _setup(mesh)
    samples = [{"input_ids": list(range(3, 3 + n))} for n in (5, 1, 9)]
    collate = partial(zoo.transformers.DataCollatorWithFlattening, return_tensors="pt")
    by_position = {name: tensor.to(mesh.device_type) for name, tensor in collate()(samples).items()}
    expected = zoo.step(reference, zoo.one_process(reference, by_position).loss)
    for positions in (True, False):
        batch = collate(return_position_ids=positions, return_flash_attn_kwargs=True, return_seq_idx=True)(
            samples
        )
        actual = zoo.mean_over_ranks(zoo.step(model, model(**cp.shard_batch(batch)).loss))
        assert zoo.worst_error(actual, expected)[0] < zoo.TOLERANCE

    # With a mask, positions that restart are only positions.
    zoo.assert_matches(
        model, cp, reference, by_position | {"attention_mask": torch.ones_like(by_position["labels"])}
    )

    batch = zoo.make_batch("padded", mesh.device_type)
    ids = batch.pop("input_ids")
    expected = zoo.step(reference, reference(**batch, inputs_embeds=reference.model.embed_tokens(ids)).loss)
    loss = model(
        **cp.shard_batch(batch | {"inputs_embeds": model.model.embed_tokens(ids)}), return_dict=False
    )[0]
    assert zoo.worst_error(zoo.mean_over_ranks(zoo.step(model, loss)), expected)[0] < zoo.TOLERANCE


def test_what_collators_give():
    run_on_ranks(_collated, 2)


def _log_probabilities(mesh):
    model, cp, reference = _setup(mesh)
    batch = zoo.make_batch("packed", mesh.device_type)
    advantages = torch.linspace(-1, 2, 23, device=mesh.device_type)
    targets = F.pad(batch["labels"][:, 1:], (0, 1), value=-100)
    whole = -F.cross_entropy(zoo.one_process(reference, batch).logits.mT, targets, reduction="none")
    shard = cp.shard_batch(batch)
    gathered = cp.unshard(
        -F.cross_entropy(model(**shard).logits.mT, shard["labels"], reduction="none"), shard
    )
    torch.testing.assert_close(gathered, whole)
    actual = zoo.mean_over_ranks(zoo.step(model, (gathered * advantages).mean()))
    assert zoo.worst_error(actual, zoo.step(reference, (whole * advantages).mean()))[0] < zoo.TOLERANCE


def test_log_probabilities_return_in_order():
    run_on_ranks(_log_probabilities, 4)


def _interleaved(mesh):
    model, cp, reference = _setup(mesh, "llama-dynamic-rope")
    model.gradient_checkpointing_enable()
    batches = [zoo.make_batch("packed", mesh.device_type), zoo.make_batch("padded", mesh.device_type, 30)]
    shards = [cp.shard_batch(batch) for batch in batches]
    actual = zoo.mean_over_ranks(zoo.step(model, sum(model(**shard).loss for shard in shards)))
    expected = zoo.step(reference, sum(zoo.one_process(reference, batch).loss for batch in batches))
    assert zoo.worst_error(actual, expected)[0] < zoo.TOLERANCE


def test_each_batch_carries_its_own_state():
    run_on_ranks(_interleaved, 2)


def _switching(mesh):
    reference = zoo.build("llama", mesh.device_type)
    model = copy.deepcopy(reference)
    for module in model.modules():
        if hasattr(module, "config"):
            module.config = reference.config
    cp = ringattn.parallelize(model, mesh)
    batch = zoo.make_batch("plain", mesh.device_type)
    prompt, shard = batch["input_ids"][:1, : 4 + mesh.get_local_rank()], cp.shard_batch(batch)
    with cp.disabled():
        assert torch.equal(
            model.generate(prompt, max_new_tokens=4), reference.generate(prompt, max_new_tokens=4)
        )
        with pytest.raises(ValueError, match="context parallelism is off"):
            model(**shard)
    with pytest.raises(ValueError, match=r"cp\.disabled"):
        model.generate(prompt, max_new_tokens=4)
    zoo.assert_matches(model, cp, reference, batch)
    zoo.assert_matches(copy.deepcopy(model), cp, reference, batch)


def test_generate_copies_and_shared_configs():
    run_on_ranks(_switching, 2)


def _backbone(mesh):
    reference, model = (zoo.build("bert", mesh.device_type, "BertModel") for _ in range(2))
    cp = ringattn.parallelize(model, mesh)
    batch = {"input_ids": zoo.make_batch("plain", mesh.device_type)["input_ids"]}
    batch["token_type_ids"] = batch["input_ids"] % 2
    shard = cp.shard_batch(batch)
    output = model(**shard)
    torch.testing.assert_close(
        cp.unshard(output.last_hidden_state, shard), reference(**batch).last_hidden_state
    )
    assert output.pooler_output is None
    assert cp.verify(batch)["gradients"] < zoo.TOLERANCE


def test_a_backbone_without_a_head():
    run_on_ranks(_backbone, 2)


def _bad_batches(mesh):
    axes = grid(mesh.device_type, names=("dp", "cp"))
    model = zoo.build("llama", mesh.device_type)
    cp = ringattn.parallelize(model, axes["cp"], dp_mesh=axes["dp"])
    good = zoo.make_batch("plain", mesh.device_type)
    ids, embeds = good["input_ids"], torch.ones(3, 23, 48)
    for usual, odd, message in [
        (good, good | {"input_ids": ids.flip(1)}, "disagree on the batch's input_ids"),
        (good, zoo.make_batch("plain", mesh.device_type, 9), "disagree on the batch's input_ids"),
        (good, {"input_ids": ids}, "disagree on the batch's tensors"),
        ({"inputs_embeds": embeds}, {"inputs_embeds": -embeds}, "disagree on the batch's inputs_embeds"),
        (good, good | {"labels": ids[:, 1:]}, r"labels has shape \[3, 22\]"),
        (good, good | {"labels": ids.tolist()}, "labels must be a tensor"),
        (good, good | {"attention_mask": torch.ones(3, 1, 23, 23)}, "attention_mask has shape"),
        (good, good | {"attention_mask": ids}, "other than 0 and 1"),
        (good, good | {"cu_seq_lens_q": torch.tensor([0, 5, 69])}, "end of each row"),
        (good, good | {"logits_to_keep": 1}, "disagree on logits_to_keep"),
        (good, good | {"num_items_in_batch": -1}, "num_items_in_batch is -1"),
        (good, {"labels": ids}, "input_ids or inputs_embeds"),
        (good, cp.shard_batch(good), "already sharded"),
        (good, ids, "must be a mapping"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            cp.shard_batch(odd if mesh.get_local_rank() == 3 else usual)
    assert model(**cp.shard_batch(good)).loss.isfinite()
    return list(cp.sampler(range(6), shuffle=False))


def test_one_bad_batch_raises_on_every_rank_and_the_sampler_gives_good_ones():
    assert run_on_ranks(_bad_batches, 4) == [[0, 2, 4], [0, 2, 4], [1, 3, 5], [1, 3, 5]]
