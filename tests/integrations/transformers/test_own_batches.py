"""With own batches, each rank gets what it would alone, and the gradients are DDP's."""

import copy
import gc
import io
import weakref
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import ringattn
from ringattn.comm import Group, lockstep, transport
from ringattn.integrations.transformers.known_models import TABLE
from scripts.census.batches import make_batches, make_images
from scripts.census.compare import (
    EVERYTHING,
    TOLERANCE,
    eager_splits,
    mean_over_ranks,
    small_pieces,
    worst_error,
)
from scripts.census.tiny import tiny_model
from tests.cases import grid, on_ranks
from tests.integrations import zoo

CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def pair(mesh, name, architecture=None, options=None, **changes):
    device = mesh.device_type
    reference = (
        zoo.build(name, device, architecture, **changes) if name in zoo.MODELS else tiny_model(name, device)
    )
    model = copy.deepcopy(reference)
    return reference, model, ringattn.parallelize(model, mesh, own_batches=True, **options or {})


def own_batch(mesh, shift=0):
    """Another kind and shape on every rank. One of four has one long document, and one a single token."""
    number = mesh.get_local_rank() + shift
    kind, length = [("plain", 61), ("padded", 17), ("packed", 14), ("plain", 2)][number % 4]
    batch = zoo.make_batch(kind, mesh.device_type, length, seed=number)
    return {name: tensor[:1] if kind == "plain" else tensor for name, tensor in batch.items()}


def alone(reference, batch, **options):
    return reference(**zoo.unpacked(batch, reference.can_generate()), **options, use_cache=False)


def gradients(model):
    found = {n: torch.zeros_like(p) if p.grad is None else p.grad for n, p in model.named_parameters()}
    model.zero_grad()
    return {name: g.full_tensor() if hasattr(g, "full_tensor") else g for name, g in found.items()}


def assert_like_ddp(model, loss, reference, expected_loss):
    torch.testing.assert_close(loss, expected_loss, **CLOSE)
    loss.backward()
    expected_loss.backward()
    error, name = worst_error(gradients(model), mean_over_ranks(gradients(reference)))
    assert error < TOLERANCE, (name, error)


def subgroup_sizes():
    return patch.object(Group, "part", autospec=True, side_effect=Group.part)


@on_ranks(1, 2, 3, 4, 8)
def test_each_rank_gets_its_own_loss(mesh):
    reference, model, _ = pair(mesh, "gpt-oss")  # It has windows, sinks and an auxiliary loss.
    for shift in (0, 1):
        batch = own_batch(mesh, shift)
        with eager_splits(), subgroup_sizes() as part:
            output = model(**batch)
        if not shift and not mesh.get_local_rank() and mesh.size() > 1:
            assert len(part.call_args.args[1]) > 1, "The long document was not split."
        expected = alone(reference, batch)
        assert output.logits is None and output.token_losses.shape == batch["labels"].shape
        torch.testing.assert_close(output.aux_loss, expected.aux_loss, **CLOSE)
        assert_like_ddp(model, output.loss, reference, expected.loss)


@on_ranks(3)
@pytest.mark.parametrize("name", ["deepseek-v3", "opt", "phi3-longrope", "bert", "roberta-tagger"])
def test_other_models(mesh, name):
    reference, model, _ = pair(mesh, name, max_position_embeddings=80)
    with eager_splits():
        loss = model(**(batch := own_batch(mesh))).loss
    assert_like_ddp(model, loss, reference, alone(reference, batch).loss)


@on_ranks(3)
@pytest.mark.parametrize("strategy", ["ring", "allgather", "ulysses"])
def test_each_strategy_in_a_subgroup(mesh, strategy):
    reference, model, _ = pair(mesh, "llama", options={"strategy": strategy})
    with eager_splits():
        loss = model(**(batch := own_batch(mesh))).loss
    assert_like_ddp(model, loss, reference, alone(reference, batch).loss)


@on_ranks(2)
def test_outputs_for_each_token(mesh):
    reference, model, _ = pair(mesh, "mixtral")
    labels = (batch := own_batch(mesh)).pop("labels")
    valid = batch.get("attention_mask", torch.ones_like(labels)).bool()
    with eager_splits():
        output = model(**batch, output_hidden_states=True)
        last = model(**batch, labels=labels, logits_to_keep=3 * mesh.get_local_rank())
        with torch.no_grad():
            evaluated = model.eval()(**batch, labels=labels)
    expected = alone(reference, batch, output_hidden_states=True)
    for ours, theirs in zip(output.hidden_states, expected.hidden_states, strict=True):
        torch.testing.assert_close(ours[valid], theirs[valid], **CLOSE)
    torch.testing.assert_close(
        *(own.router_logits[1][valid.flatten()] for own in (output, expected)), **CLOSE
    )
    torch.testing.assert_close(evaluated.logits[valid], expected.logits[valid], **CLOSE)
    assert "token_losses" not in evaluated, "The Trainer would take them for predictions."
    targets = F.pad(labels[:, 1:], (0, 1), value=-100)
    torch.testing.assert_close(
        last.token_losses, F.cross_entropy(expected.logits.mT, targets, reduction="none")
    )
    if mesh.get_local_rank():
        torch.testing.assert_close(last.logits[1:], expected.logits[1:, -3:], **CLOSE)
    else:
        assert last.logits is None
    losses = (own.logits[valid].square().mean() + own.aux_loss for own in (output, expected))
    assert_like_ddp(model, next(losses), reference, next(losses))


@on_ranks(2)
@pytest.mark.parametrize("how", ["all ignored", "left out", "all padding"])
def test_a_rank_without_labels(mesh, how):
    (reference, model, _), batch = pair(mesh, "llama"), own_batch(mesh) | {"num_items_in_batch": 7}
    if mesh.get_local_rank():
        batch["labels"][:] = -100
        batch["attention_mask"] *= how != "all padding"
        if how == "left out":
            del batch["labels"]
    with eager_splits():
        outputs = model(**batch), alone(reference, batch)
    loss, expected = (own.loss if "labels" in batch else own.logits[2].square().mean() for own in outputs)
    assert_like_ddp(model, loss, reference, expected)


@on_ranks(2)
def test_a_head_or_a_loss_that_reads_padding(mesh):
    batch = zoo.make_batch("padded", mesh.device_type, 17 + 9 * mesh.get_local_rank())
    answers = dict.fromkeys(("start_positions", "end_positions"), batch.pop("labels")[:, 9].abs() % 8)
    reference, model, _ = pair(mesh, "bert", "BertForQuestionAnswering")
    with eager_splits():
        assert_like_ddp(model, model(**batch, **answers).loss, reference, reference(**batch, **answers).loss)
        reference, model, _ = pair(mesh, "llama")
        reference.set_attn_implementation("sdpa")  # Eager attention lets a query without keys see the future.
        losses = [each(**batch).logits.square().mean() for each in (model, reference)]
        assert_like_ddp(model, losses[0], reference, losses[1])


@on_ranks(2)
def test_neftunes_noise_is_scaled_by_the_ranks_own_length(mesh):
    from transformers.integrations.neftune import activate_neftune

    (reference, model, _), batch = pair(mesh, "llama"), own_batch(mesh)
    activate_neftune(model, 50.0)
    with eager_splits():
        noisy = model.train()(**batch, output_hidden_states=True).hidden_states[0]
    clean = reference.get_input_embeddings()(batch["input_ids"])
    noise = (noisy - clean)[batch.get("attention_mask", torch.ones_like(batch["labels"])).bool()]
    assert 0.95 < noise.abs().max() * clean[0].numel() ** 0.5 / 50.0 < 1.001


@on_ranks(2)
def test_prompt_tuning(mesh):
    peft, batch = pytest.importorskip("peft"), own_batch(mesh, 3)
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    reference = peft.get_peft_model(zoo.build("llama", mesh.device_type), config).to(mesh.device_type)
    ringattn.parallelize(model := copy.deepcopy(reference), mesh, own_batches=True)
    with eager_splits():
        assert_like_ddp(model, model(**batch).loss, reference, reference(**batch).loss)


@on_ranks(2)
@pytest.mark.parametrize("is_under_ddp", [False, True])
def test_only_the_projector_is_trained_and_a_rank_has_no_image(mesh, is_under_ddp):
    reference, model, _ = pair(mesh, "LlavaForConditionalGeneration")
    for each in (reference, model):
        for name, parameter in each.named_parameters():
            parameter.requires_grad_("projector" in name)
    batch = make_batches(reference, "plain", None if mesh.get_local_rank() else make_images(reference))[0]
    call = DistributedDataParallel(model, find_unused_parameters=True) if is_under_ddp else model
    assert_like_ddp(model, call(**batch).loss, reference, reference(**batch).loss.requires_grad_())


@on_ranks(2)
def test_what_would_fail_on_another_rank_raises_on_all(mesh):
    ids = torch.ones(1, 70 if mesh.get_local_rank() else 9, dtype=torch.int64, device=mesh.device_type)
    with pytest.raises(ValueError, match="position_ids must be whole numbers from 0 to 63"):
        pair(mesh, "gpt2")[1](input_ids=ids, labels=ids)
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(pair(mesh, "llama")[1], peft.LoraConfig(target_modules=["q_proj"])).eval()
    with pytest.raises(ValueError, match="adapter_names does not work"):
        model(input_ids=ids, adapter_names=["__base__" if mesh.get_local_rank() else "default"])


@on_ranks(2)
@pytest.mark.parametrize("name", ["bert", "llama"])
def test_a_head_that_pools(mesh, name):
    kind = f"{name.capitalize()}ForSequenceClassification"
    (reference, model, _), batch = pair(mesh, name, kind), own_batch(mesh)
    batch["labels"] = batch["labels"][:, 0].abs() % 2
    if name == "bert" and "attention_mask" in batch:  # A padded first token would see no key.
        batch["attention_mask"][:, 0] = 1
    if "attention_mask" in batch:
        batch["input_ids"] *= batch["attention_mask"]
    with eager_splits():
        assert_like_ddp(model, model(**batch).loss, reference, reference(**batch).loss)


@on_ranks(2)
@pytest.mark.parametrize("is_known", [True, False])
def test_saving_memory_in_a_model_that_does_not_pass_keywords_on(mesh, is_known):
    batch = own_batch(mesh)
    with patch.dict(TABLE, {} if is_known else {"layers": {}}), eager_splits(), small_pieces():
        reference, model, _ = pair(mesh, "StableLmForCausalLM", options={"memory": EVERYTHING})
        assert_like_ddp(model, model(**batch).loss, reference, alone(reference, batch).loss)


@on_ranks(2)
def test_a_layer_that_is_replaced_later_is_tried_under_a_recipe_too(mesh):
    _, model, _ = pair(mesh, "llama", options={"memory": ringattn.Memory(checkpoint=True)})
    layer, batch = model.model.layers[0], own_batch(mesh)
    forward = layer.forward
    layer.forward = lambda *args, **kwargs: forward(*args, **kwargs)
    model(**batch)
    layer.forward = lambda *args, **kwargs: forward(*args, **kwargs).cumsum(1)
    with pytest.raises(ValueError, match="mixes tokens"):
        model(**batch)


@on_ranks(3)
@pytest.mark.parametrize(
    "name", ["Qwen3NextForCausalLM", "Qwen3VLMoeForConditionalGeneration", "Gemma3ForConditionalGeneration"]
)
def test_hybrids_and_images_with_all_that_saves_memory(mesh, name):
    """Only the first rank has images, and only it runs the encoder."""
    (reference, model, _), rank, encoded = (
        pair(mesh, name, options={"memory": EVERYTHING}),
        mesh.get_local_rank(),
        [],
    )
    images = None
    if "Conditional" in name:
        images = None if rank else make_images(reference)
        encoder = next(m for n, m in model.model.named_children() if n.startswith(("visual", "vision_tower")))
        encoder.register_forward_pre_hook(lambda *_: encoded.append(None))
    batch, unpacked = make_batches(reference, ["packed", "padded", "plain"][rank], images, [70, 23, 22][rank])
    with eager_splits(), small_pieces():
        assert_like_ddp(model, model(**batch).loss, reference, reference(**unpacked, use_cache=False).loss)
    assert bool(encoded) == bool(images)


@on_ranks(4)
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp", "compiled layers", "compiled whole"])
def test_wrapped(mesh, wrapper):
    reference, model, _ = pair(mesh, "llama", options={"memory": "auto" if wrapper == "fsdp" else None})
    model.gradient_checkpointing_enable()
    call = DistributedDataParallel(model) if wrapper == "ddp" else model
    for module in (*model.model.layers, model.model, model) if wrapper == "fsdp" else ():
        fully_shard(module, mesh=mesh)
    for layer in model.model.layers if wrapper == "compiled layers" else ():
        layer.compile(backend="aot_eager")
    if wrapper == "compiled whole":
        model.gradient_checkpointing_disable()
        call = torch.compile(model, backend="aot_eager")
    for shift in (0, 1):
        with eager_splits():
            loss = call(**(batch := own_batch(mesh, shift))).loss
        assert_like_ddp(model, loss, reference, alone(reference, batch).loss)


@on_ranks(4)
def test_ranks_that_share_no_document_exchange_nothing_in_the_layers(mesh):
    _, model, _ = pair(mesh, "llama")
    ids = torch.full((1, 40) if mesh.get_local_rank() == 0 else (6, 4), 5, device=mesh.device_type)
    with (
        eager_splits(),
        subgroup_sizes() as part,
        patch.object(transport, "send_and_receive", side_effect=transport.send_and_receive) as sent,
        patch.object(lockstep, "all_reduce_maximum", side_effect=lockstep.all_reduce_maximum) as reduced,
        patch.object(dist, "all_to_all_single", side_effect=dist.all_to_all_single) as exchanged,
    ):
        made = []
        for hook in (model.model.layers[0].register_forward_pre_hook, model.model.norm.register_forward_hook):
            hook(lambda *_: made.append(reduced.call_count + exchanged.call_count))
        model(input_ids=ids, labels=ids).loss.backward()
    members = part.call_args.args[1]
    assert made[0] == made[1], "A layer made a collective."
    assert {peer for call in sent.call_args_list for _, peer in call.args[1]} == set(members) - {
        mesh.get_rank()
    }
    sizes = Group.of(mesh).all_gather_json(len(members), ids.device)
    assert min(sizes) == 1 < max(sizes)


@on_ranks(2)
def test_generate_verify_and_the_helpers_count_every_rank(mesh):
    (reference, model, cp), batch, rank = pair(mesh, "llama"), own_batch(mesh), mesh.get_local_rank()
    prompt, options = batch["input_ids"][:1, : 3 + rank], {"max_new_tokens": 2 + 3 * rank, "do_sample": False}
    expected = reference.generate(prompt, **options)
    assert torch.equal(model.generate(prompt, **options), expected)
    assert torch.equal(cp.generate(prompt, **options), expected)
    with eager_splits():
        assert cp.verify(batch)["gradients"] < TOLERANCE
    assert list(cp.sampler(range(4), shuffle=False)) == [rank, rank + 2]
    assert cp.count_labels([{"input_ids": prompt, "labels": prompt}]) == 2 + 3


@on_ranks(2)
def test_copies_and_pickles_keep_taking_own_batches(mesh):
    (reference, model, _), batch, file = pair(mesh, "llama"), own_batch(mesh), io.BytesIO()
    torch.save(model, file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    with pytest.raises(ValueError, match="Call parallelize on it again"):
        loaded(**batch)
    ringattn.parallelize(loaded, mesh, own_batches=True)
    for other in (copy.deepcopy(model), loaded):
        with eager_splits():
            assert_like_ddp(other, other(**batch).loss, reference, alone(reference, batch).loss)


@on_ranks(2)
def test_nothing_outlives_its_step(mesh):
    _, model, _ = pair(mesh, "mixtral", options={"memory": ringattn.Memory(checkpoint=True)})
    states = []
    model.model.norm.register_forward_hook(lambda _, __, out: states.append(weakref.ref(out)))
    gc.disable()
    try:
        with eager_splits():
            model(**own_batch(mesh)).loss.backward()
        assert states[-1]() is None
    finally:
        gc.enable()


@on_ranks(3)
def test_a_malformed_batch_on_one_rank_raises_on_all(mesh):
    reference, model, _ = pair(mesh, "llama-dynamic-rope")
    batch = zoo.make_batch("plain", mesh.device_type, 6, seed=mesh.get_local_rank())
    ids = batch["input_ids"]
    for changes, message in [
        ({"labels": ids[:, :1]}, "labels has shape"),
        ({"input_ids": ids + zoo.VOCAB}, "input_ids must be whole numbers from 0 to 60"),
        ({"labels": -ids}, "labels must be whole numbers"),
        ({"input_ids": ids.tolist()}, "must be a tensor"),
        ({"use_cache": True}, "use_cache does not work"),
        ({"logits_to_keep": -1}, "logits_to_keep is -1"),
        ({"block_mask": ringattn.masks.causal(6)}, "block_mask does not work"),
        ({"output_hidden_states": True}, "disagree on the model's call"),
        ({"is_causal": False}, "disagree on the model's call"),
        ({"token_type_ids": ids}, "disagree on the decoder's inputs"),
        ({"position_ids": torch.arange(4, 10, device=ids.device)[None]}, "dynamic RoPE takes at most 8"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            model(**batch | (changes if mesh.get_local_rank() == 1 else {}))
    assert_like_ddp(model, model(**batch).loss, reference, alone(reference, batch).loss)


@on_ranks(2)
def test_images_that_do_not_match_their_tokens_raise_on_all(mesh):
    reference, model, _ = pair(mesh, "Qwen3VLForConditionalGeneration")
    batch = make_batches(reference, "plain", make_images(reference))[0]
    if mesh.get_local_rank():
        batch["input_ids"][0, 0] = model.config.image_token_id
    with pytest.raises(ValueError, match="On rank 1: Image features and image tokens do not match"):
        model(**batch)


@on_ranks(4)
def test_what_is_refused(mesh):
    axes = grid(mesh.device_type, names=("dp", "cp"))
    for where, options, message in [
        (axes, {}, "1-D mesh"),
        (axes["cp"], {"dp_mesh": axes["dp"]}, "no dp_mesh"),
        (mesh, {"whole_batches": True}, "exclude each other"),
        (mesh, {"sharder": ringattn.ZigzagSharder}, "Leave out sharder="),
    ]:
        with pytest.raises(ValueError, match=message):
            ringattn.parallelize(zoo.build("llama", mesh.device_type), where, own_batches=True, **options)
    with pytest.raises(ValueError, match=r"Call model\(\*\*batch\)"):
        pair(mesh, "llama")[2].shard_batch(own_batch(mesh))
