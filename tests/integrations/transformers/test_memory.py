"""Every recipe of `memory=` gives one process's loss, token losses and gradients."""

import copy
import gc
import itertools
import logging
import pickle
import weakref
from collections import Counter
from contextlib import ExitStack
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

import ringattn
from ringattn import Memory
from ringattn.api.call import Call
from ringattn.integrations.transformers.memory import choice
from ringattn.memory import budget
from scripts.census.batches import make_batches, make_video_and_images
from scripts.census.compare import EVERYTHING, small_pieces
from tests.cases import grid, on_ranks, summed
from tests.integrations import zoo
from tests.integrations.transformers.families import Pair
from tests.integrations.transformers.test_whole_batches import assert_same, batch_for

NAMES = ("checkpoint", "keep_attention", "tile", "offload")
RECIPES = [Memory(**dict(zip(NAMES, on, strict=True))) for on in itertools.product((False, True), repeat=4)]


def pair(mesh, name, memory=EVERYTHING, whole_batches=False, **changes):
    reference, model = (zoo.build(name, mesh.device_type, **changes) for _ in range(2))
    return reference, model, ringattn.parallelize(model, mesh, memory=memory, whole_batches=whole_batches)


def token_losses(model, batch):
    targets = F.pad(batch["labels"][:, 1:], (0, 1), value=-100)
    return F.cross_entropy(model(**batch, use_cache=False).logits.mT, targets, reduction="none")


def assert_global_match(cp, actual, expected):
    """For a step whose gradients DDP or FSDP has already reduced."""
    actual = {name: t.full_tensor() if hasattr(t, "full_tensor") else t for name, t in actual.items()}
    assert zoo.worst_error(actual | {"loss": cp.global_loss(actual["loss"])}, expected)[0] < zoo.TOLERANCE


def counting_attention():
    return patch.object(Call, "forward", autospec=True, side_effect=Call.forward)


@on_ranks(1, 2, 3, 4)
def test_every_recipe(mesh):
    for recipe, name in zip(RECIPES, itertools.cycle(["gemma2", "gpt-oss", "llama"])):
        reference, model, cp = pair(mesh, name, recipe, final_logit_softcapping=2.0)
        with small_pieces(), cp.no_sync():
            zoo.assert_matches(model, cp, reference, zoo.make_batch("packed", mesh.device_type, 41))
            batch = batch_for(mesh)
            output = model(**(shard := cp.shard_batch(batch)))
        assert output.logits is None
        torch.testing.assert_close(cp.unshard(output.token_losses, shard), token_losses(reference, batch))


@on_ranks(2)
@pytest.mark.parametrize("name", ["Qwen3NextForCausalLM", "FalconH1ForCausalLM", "Gemma4ForCausalLM"])
def test_hybrids_and_shared_keys(mesh, name):
    for recipe in (EVERYTHING, Memory(tile=True, offload=True), "auto"):
        models = Pair(mesh, name, {"memory": recipe})
        with small_pieces():
            models.check(*make_batches(models.reference, "packed", None))


@on_ranks(2)
def test_a_top_k_for_each_layer(mesh):
    models = Pair(mesh, "HunYuanMoEV1ForCausalLM", {"memory": "auto"}, num_hidden_layers=2, moe_topk=[1, 3])
    models.check(*make_batches(models.reference, "packed", None))


@on_ranks(2)
@pytest.mark.parametrize("name", ["mistral", "phi3-longrope"])
def test_padding_is_not_computed_if_only_losses_are_returned(mesh, name):
    reference, model, _ = pair(mesh, name, Memory(), whole_batches=True)
    batch = zoo.make_batch("padded", mesh.device_type)
    batch["attention_mask"][:, -5:], batch["labels"][:, -5:] = 0, -100  # LongRoPE still counts them.
    with counting_attention() as attention:
        output = model(**batch)
    assert summed(mesh, attention.call_args.args[1].query.shape[:2].numel()) == 15 + 11 + 18
    torch.testing.assert_close(output.token_losses, token_losses(reference, batch))
    expected = zoo.step(reference, zoo.one_process(reference, batch).loss)
    assert zoo.worst_error(zoo.step(model, output.loss), expected)[0] < zoo.TOLERANCE


@on_ranks(3)
def test_no_rank_embeds_a_whole_video(mesh):
    models, lengths = Pair(mesh, "Qwen3VLForConditionalGeneration", {"memory": EVERYTHING}), []
    models.model.get_input_embeddings().register_forward_hook(
        lambda _, ids, __: lengths.append(ids[0].shape[1])
    )
    batch, alone = make_batches(models.reference, "padded", make_video_and_images(models.reference))
    with small_pieces():
        models.check(batch, alone, (None, False))
    assert lengths[-1] <= batch["input_ids"].shape[1] // 3 + 1


@on_ranks(2)
def test_whole_batches_give_token_losses_and_only_the_logits_asked_for(mesh):
    (reference, model, _), batch = pair(mesh, "gemma2", whole_batches=True), batch_for(mesh)
    weights = torch.rand(batch["labels"].shape, generator=torch.Generator().manual_seed(0)).to(
        mesh.device_type
    )

    def loss_of(each):
        if each is reference:
            return (token_losses(each, batch) * weights).sum() + each(**batch).logits[1:, -3:].sin().sum()
        output = each(**batch, logits_to_keep=3)
        return (output.token_losses * weights).sum() + output.logits[1:].sin().sum()

    with small_pieces():
        assert_same(model, reference, loss_of)
        with torch.inference_mode():
            torch.testing.assert_close(model(**batch).loss, reference(**batch).loss)
            assert model(batch["input_ids"]).logits.shape[1] == 23


@pytest.mark.parametrize("batches", [{}, {"whole_batches": True}, {"own_batches": True}], ids=str)
@pytest.mark.parametrize(("casts", "tolerance"), [(False, zoo.TOLERANCE), (True, 0.1)])  # As in `verify`.
@on_ranks(2)
def test_a_forward_that_is_wrapped_later_as_for_mixed_precision(mesh, batches, casts, tolerance):
    """As accelerate's does, the wrapper uses one `autocast` object, which is not reentrant."""
    reference, model = (zoo.build("gemma2", device := mesh.device_type) for _ in range(2))
    cp, batch = ringattn.parallelize(model, mesh, memory=EVERYTHING, **batches), batch_for(mesh)
    for each in (reference, model):
        each.forward = torch.autocast(device, torch.bfloat16, enabled=casts)(each.forward)
    expected = zoo.step(reference, reference(**batch).loss)
    with small_pieces():
        for _ in range(2):  # The first call may come round the wrapper.
            actual = zoo.step(model, model(**batch if batches else cp.shard_batch(batch)).loss)
            assert not torch.is_autocast_enabled(device)
            assert zoo.worst_error(zoo.mean_over_ranks(actual), expected)[0] < tolerance


@on_ranks(2)
def test_a_loss_of_ones_own_is_kept(mesh):
    def smoothed(logits, labels, vocab_size, shift_labels=None, num_items_in_batch=None, **_):
        targets = F.pad(labels[:, 1:], (0, 1), value=-100) if shift_labels is None else shift_labels
        total = F.cross_entropy(logits.mT, targets, reduction="sum", label_smoothing=0.1)
        return total / ((targets != -100).sum() if num_items_in_batch is None else num_items_in_batch)

    reference, model, cp = pair(mesh, "llama")
    reference.loss_function = model.loss_function = smoothed
    with small_pieces():
        zoo.assert_matches(model, cp, reference, batch_for(mesh))


@on_ranks(2)
def test_lora_on_the_layers_and_on_a_tied_head(mesh):
    peft = pytest.importorskip("peft")
    targets = ["q_proj", "down_proj", "lm_head"]
    reference = peft.get_peft_model(
        zoo.build("llama", mesh.device_type, tie_word_embeddings=True),
        peft.LoraConfig(target_modules=targets, init_lora_weights=False),
    )
    cp = ringattn.parallelize(model := copy.deepcopy(reference), mesh, memory=EVERYTHING)
    with small_pieces():
        zoo.assert_matches(model, cp, reference, batch_for(mesh))


@on_ranks(2)
def test_dropout_has_the_same_masks_in_every_pass(mesh):
    """The loss's slope along its gradient is that gradient's squared length."""
    _, model, cp = pair(mesh, "gpt2", resid_pdrop=0.3, attn_pdrop=0.3, embd_pdrop=0.1)
    model, batch = model.double(), batch_for(mesh)

    def loss():
        torch.manual_seed(3)
        return model(**cp.shard_batch(batch)).loss

    with small_pieces():
        (before := loss()).backward()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter += 1e-7 * parameter.grad
        slope = summed(mesh, (loss() - before).detach()) / 2e-7
    torch.testing.assert_close(
        slope, sum(p.grad.square().sum() for p in model.parameters()), rtol=1e-3, atol=0
    )


@on_ranks(2)
@pytest.mark.parametrize("how", ["transformers", "wrapper"])
def test_checkpointing_that_is_on_is_taken_over(mesh, how):
    (reference, model, cp), calls = pair(mesh, "llama", Memory(keep_attention=True)), []
    model.model.layers[0].mlp.register_forward_pre_hook(lambda *_: calls.append(None))
    if how == "transformers":
        model.gradient_checkpointing_enable()
    else:
        for each in (reference, model):
            each.model.layers = torch.nn.ModuleList(map(checkpoint_wrapper, each.model.layers))
    model(**cp.shard_batch(batch_for(mesh)))  # A wrapper is not stock, so this makes a trial run.
    calls.clear()
    with counting_attention() as attention:
        zoo.assert_matches(model, cp, reference, batch_for(mesh))
    assert (attention.call_count, len(calls)) == (2, 2)  # Once for each layer; and forward and recomputation.


@on_ranks(4)
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_data_parallel_ranks_with_other_numbers_of_tiles(mesh, wrapper):
    axes, gathers = grid(mesh.device_type, names=("dp", "cp")), {}
    batches = [zoo.make_batch("plain", mesh.device_type, length) for length in (7, 61)]
    reference = zoo.build("llama", mesh.device_type)
    labels = sum(batch["labels"][:, 1:].numel() for batch in batches)
    expected = zoo.step(reference, sum(reference(**b, num_items_in_batch=labels).loss for b in batches))
    for memory in (None, EVERYTHING, "auto"):
        model = outer = zoo.build("llama", mesh.device_type)
        cp = ringattn.parallelize(model, axes["cp"], dp_mesh=axes["dp"], memory=memory)
        if wrapper == "ddp":
            outer = DistributedDataParallel(model)
        else:
            for unit in (*model.model.layers, [model.model.norm, model.lm_head], model):
                fully_shard(unit, mesh=mesh)
        name = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"
        for _ in range(2):  # The first step also measures the model.
            with small_pieces(), patch.object(dist, name, wraps=getattr(dist, name)) as gather:
                actual = zoo.step(model, outer(**cp.shard_batch(batches[axes["dp"].get_local_rank()])).loss)
            assert_global_match(cp, actual, expected)
        gathers[memory] = gather.call_count
    assert len(set(gathers.values())) == 1 and bool(gathers[None]) == (wrapper == "fsdp"), gathers


@on_ranks(2)
def test_a_head_that_casts_its_output_does_not_round_the_losses(mesh):
    """accelerate 1.15 gives every FSDP unit this policy."""
    (reference, model, cp), batch = pair(mesh, "llama", Memory()), batch_for(mesh)
    policy = MixedPrecisionPolicy(output_dtype=torch.bfloat16)
    fully_shard(model.lm_head, mesh=mesh, mp_policy=policy)
    fully_shard(model, mesh=mesh)
    with small_pieces():
        output = model(**(shard := cp.shard_batch(batch)))
        actual = zoo.step(model, output.loss)
    torch.testing.assert_close(cp.unshard(output.token_losses, shard), token_losses(reference, batch))
    assert_global_match(cp, actual, zoo.step(reference, zoo.one_process(reference, batch).loss))


@on_ranks(2)
@pytest.mark.parametrize("recipe", [EVERYTHING, Memory(checkpoint=True, keep_attention=True)], ids=str)
def test_compiled_layers_stay_compiled_in_every_pass(mesh, recipe):
    (reference, model, cp), runs = pair(mesh, "llama", recipe), Counter()

    def backend(graph, _):
        def run(*inputs):
            runs[torch._C._current_graph_task_id() >= 0] += 1
            return graph(*inputs)

        return run

    torch.compiler.reset()
    for layer in model.model.layers:
        layer.compile(backend=backend)
    with small_pieces():
        for _ in range(2):
            with counting_attention() as attention:
                zoo.assert_matches(model, cp, reference, batch_for(mesh))
    assert runs[False] and runs[True]
    assert recipe.tile or attention.call_count == len(model.model.layers)


@on_ranks(2)
def test_auto_takes_the_fastest_recipe_that_fits_on_every_rank(mesh):
    (reference, model, cp), chosen = pair(mesh, "llama", "auto", num_hidden_layers=8), []
    batch, free = zoo.make_batch("plain", mesh.device_type, 200), 1 << 30
    with (
        small_pieces(),
        patch.object(budget, "still_to_come", return_value=(0, 0)),
        patch.object(logging.getLogger("ringattn.memory"), "info") as log,
    ):
        while True:
            own = free if mesh.get_local_rank() else 1 << 40  # Only one rank is short of memory.
            with patch.object(budget, "device_bytes", return_value=own):
                try:
                    model(**(shard := cp.shard_batch(batch)))
                except torch.OutOfMemoryError as error:
                    message = str(error)
                    break
            chosen.append(shard["ringattn_shard"].recipe)
            _, _, recipe, needed, room, _ = next(
                c.args for c in log.call_args_list[::-1] if "free" in c.args[0]
            )
            assert recipe == chosen[-1] and needed <= room
            numbers = torch.tensor([free - (room - 0.99 * needed) * 2**30], device=mesh.device_type)
            dist.broadcast(numbers, 1)
            free = numbers.item()
        zoo.assert_matches(model, cp, reference, batch)
    everyones = [None, None]
    dist.all_gather_object(everyones, chosen)
    assert everyones[0] == everyones[1] and len(set(chosen)) == len(chosen) > 2
    assert not chosen[0].checkpoint and chosen[-1].tile and chosen[-1].offload
    assert "4 ranks for each sequence would do" in message


@on_ranks(2)
def test_a_host_without_the_memory_raises_on_every_rank(mesh):
    _, model, cp = pair(mesh, "llama")
    with (
        patch.object(budget, "host_bytes", return_value=1 << 40 if mesh.get_local_rank() else 100),
        pytest.raises(torch.OutOfMemoryError, match="GiB of host memory"),
    ):
        model(**cp.shard_batch(batch_for(mesh)))


def test_a_step_leaves_no_activation_to_the_garbage_collector():
    model, alive = zoo.build("mixtral", "cpu"), []
    cp = ringattn.parallelize(model, None, memory=EVERYTHING)
    model(**cp.shard_batch(zoo.make_batch("plain", "cpu")))
    for module in (*model.model.layers, model.model.norm):
        module.register_forward_hook(lambda _, __, out: alive.append(weakref.ref(out.untyped_storage())))
    gc.disable()
    try:
        with small_pieces():
            loss = model(**cp.shard_batch(zoo.make_batch("plain", "cpu"))).loss
            assert alive[0]() is not None  # The last layer's input has not left.
            loss.backward()
        assert [storage() for storage in alive] == [None] * 3
    finally:
        gc.enable()


class WithTemperature(zoo.transformers.LlamaForCausalLM):
    def forward(self, input_ids=None, labels=None, temperature=1.0, copy_bias=0.0, **kwargs):
        logits = super().forward(input_ids, **kwargs).logits / temperature
        logits = logits + copy_bias * F.one_hot(input_ids, zoo.VOCAB)
        loss = None if labels is None else self.loss_function(logits, labels, zoo.VOCAB, **kwargs)
        return zoo.transformers.modeling_outputs.CausalLMOutputWithPast(loss=loss, logits=logits)


@on_ranks(2)
@pytest.mark.parametrize("setting", ["temperature", "copy_bias"])
def test_a_head_keeps_its_keywords_and_its_ids(mesh, setting):
    reference, model = (zoo.build("llama", mesh.device_type) for _ in range(2))
    reference.__class__ = model.__class__ = WithTemperature
    cp = ringattn.parallelize(model, mesh, memory=EVERYTHING)
    with small_pieces():
        zoo.assert_matches(model, cp, reference, batch := batch_for(mesh) | {setting: 0.5})
        assert model(**cp.shard_batch(batch)).logits is not None


@on_ranks(2)
@pytest.mark.parametrize("memory", [EVERYTHING, "auto"], ids=["everything", "auto"])
def test_a_loss_that_is_plain_on_most_batches_is_kept(mesh, memory):
    def stressing_one_token(logits, labels, vocab_size, shift_labels=None, num_items_in_batch=None, **_):
        targets = F.pad(labels[:, 1:], (0, 1), value=-100) if shift_labels is None else shift_labels
        total = (F.cross_entropy(logits.mT, targets, reduction="none") * (1 + 9 * (targets == 2))).sum()
        return total / ((targets != -100).sum() if num_items_in_batch is None else num_items_in_batch)

    (reference, model, cp), batch = pair(mesh, "llama", memory), batch_for(mesh)
    reference.loss_function = model.loss_function = stressing_one_token
    batch["labels"][0, 5] = 2
    with small_pieces():
        zoo.assert_matches(model, cp, reference, batch)


class Penalized(torch.nn.Module):
    """It stores an activation for the loss."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, hidden):
        self.output = self.inner(hidden)
        return self.output


def test_auto_tiles_no_layer_with_code_of_its_users():
    model, batch = zoo.build("llama", "cpu"), zoo.make_batch("plain", "cpu", 60)
    mlp = model.model.layers[0].mlp = Penalized(model.model.layers[0].mlp)
    cp = ringattn.parallelize(model, None, memory="auto")
    with small_pieces(), patch.object(choice, "RECIPES", [EVERYTHING]):
        model(**(shard := cp.shard_batch(batch)))
    assert shard["ringattn_shard"].recipe.tile
    assert mlp.output.requires_grad and mlp.output.shape[:2] == batch["input_ids"].shape


def test_auto_tiles_no_layer_whose_forward_was_replaced():
    model, batch, outputs = zoo.build("llama", "cpu"), zoo.make_batch("plain", "cpu", 60), []
    forward = model.model.layers[0].forward
    model.model.layers[0].forward = lambda *a, **k: outputs.append(forward(*a, **k)) or outputs[-1]
    cp = ringattn.parallelize(model, None, memory="auto")
    with small_pieces(), patch.object(choice, "RECIPES", [EVERYTHING]):
        model(**cp.shard_batch(batch))
    assert outputs[-1].requires_grad and outputs[-1].shape[:2] == batch["input_ids"].shape


@on_ranks(2)
def test_a_users_accelerate_hook_keeps_its_loss(mesh):
    from accelerate.hooks import ModelHook, add_hook_to_module

    class Doubling(ModelHook):
        def post_forward(self, _, output):
            if output.loss is not None:
                output.loss = 2 * output.loss
            return output

    reference, model, cp = pair(mesh, "llama")
    with small_pieces():
        for hook in (ModelHook(), Doubling()):  # The second joins the first in a `SequentialHook`.
            for each in (reference, model):
                add_hook_to_module(each, hook, append=True)
            zoo.assert_matches(model, cp, reference, batch_for(mesh))


def lora_pair(mesh, memory, **options):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(
        target_modules=["q_proj", "v_proj", "lm_head"], init_lora_weights=False, **options
    )
    reference = peft.get_peft_model(zoo.build("llama", mesh.device_type), config)
    reference.add_adapter("other", config)
    model = copy.deepcopy(reference)
    return reference, model, ringattn.parallelize(model, mesh, memory=memory)


@on_ranks(2)
@pytest.mark.parametrize("recipe", [EVERYTHING, Memory(checkpoint=True), Memory(tile=True)], ids=str)
def test_what_changes_between_forward_and_backward_changes_no_gradient(mesh, recipe):
    def rescale(model):
        for module in model.modules():
            if hasattr(module, "set_scale"):
                module.set_scale("default", 3)

    def gradients(change):
        _, model, cp = lora_pair(mesh, recipe, lora_dropout=0.3)
        torch.manual_seed(0)
        with small_pieces():
            loss = model.train()(**cp.shard_batch(batch_for(mesh))).loss
            change(model)
            return zoo.step(model, loss)

    expected = gradients(lambda _: None)
    for change in (torch.nn.Module.eval, rescale):
        torch.testing.assert_close(gradients(change), expected)
    with pytest.raises(RuntimeError, match="changed in place"):
        gradients(lambda model: model.get_decoder().layers[0].mlp.up_proj.weight.mul_(2))


@on_ranks(2)
def test_two_adapters_before_one_backward(mesh):
    (reference, model, cp), batch, results = lora_pair(mesh, EVERYTHING), batch_for(mesh), []
    for each, inputs in ((reference, batch), (model, cp.shard_batch(batch))):
        with small_pieces():
            loss = each(**inputs).loss
            each.set_adapter("other")
            loss = loss + each(**inputs).loss
            results.append(zoo.step(each.requires_grad_(), loss))
    assert zoo.worst_error(zoo.mean_over_ranks(results[1]), results[0])[0] < zoo.TOLERANCE


def pair_that_trains_only_queries(mesh):
    reference, model, cp = pair(mesh, "llama")
    for each in (reference, model):
        for name, parameter in each.named_parameters():
            parameter.requires_grad_("q_proj" in name)
    return reference, model, cp


@on_ranks(2)
def test_a_hook_on_one_rank_with_frozen_keys(mesh):
    reference, model, cp = pair_that_trains_only_queries(mesh)
    if not mesh.get_rank():
        model.model.layers[0].mlp.register_forward_hook(lambda *_: None)
    with small_pieces():
        zoo.assert_matches(model, cp, reference, batch_for(mesh))


@on_ranks(2)
def test_hooks_see_whole_shards_with_gradients_and_must_outlast_a_checkpoint(mesh):
    (reference, model, cp), seen, batch = pair(mesh, "llama"), [], batch_for(mesh)
    model(**cp.shard_batch(batch))
    with small_pieces():
        with model.model.layers[0].mlp.register_forward_hook(lambda *call: seen.append(call[2])):
            loss = model(**(shard := cp.shard_batch(batch))).loss
        assert seen[-1].requires_grad and seen[-1].shape[:2] == shard["input_ids"].shape
        with pytest.raises(RuntimeError, match="Keep the hook until after backward"):
            loss.backward()
        model.zero_grad()
        with ExitStack() as hooks:
            for each in (model, reference):
                hooks.enter_context(each.lm_head.register_forward_hook(lambda *call: 2 * call[2]))
            losses = model(**cp.shard_batch(batch)).loss, zoo.one_process(reference, batch).loss
        actual = zoo.mean_over_ranks(zoo.step(model, losses[0]))
    assert zoo.worst_error(actual, zoo.step(reference, losses[1]))[0] < zoo.TOLERANCE


@on_ranks(2)
def test_frozen_keys_on_ranks_with_one_tile_and_with_two(mesh):
    reference, model, cp = pair_that_trains_only_queries(mesh)
    batch = {name: tensor[:1] for name, tensor in zoo.make_batch("plain", mesh.device_type, 25).items()}
    with small_pieces():
        zoo.assert_matches(model, cp, reference, batch)


@on_ranks(2)
def test_measuring_leaves_dynamic_rope_as_it_was(mesh):
    reference, model, cp = pair(mesh, "llama-dynamic-rope", "auto")
    with torch.no_grad():
        reference(**(long := zoo.make_batch("plain", mesh.device_type, 60)))
        model(**cp.shard_batch(long))
    zoo.assert_matches(model, cp, reference, zoo.make_batch("plain", mesh.device_type))


def test_auto_counts_logits_that_are_built_and_doubts_the_optimizer():
    model, batch = zoo.build("llama", "cpu", vocab_size=50_000), zoo.make_batch("plain", "cpu", 60)
    cp, weights = ringattn.parallelize(model, None, memory="auto"), 4 * model.num_parameters()
    with small_pieces(), patch.object(budget, "device_bytes", return_value=2.5 * weights):
        output = model(**cp.shard_batch(batch))  # Adam's state would not fit, but may be there already.
        with pytest.raises(torch.OutOfMemoryError):
            model(**cp.shard_batch({"input_ids": batch["input_ids"]}))
    assert torch.equal(pickle.loads(pickle.dumps(output)).token_losses, output.token_losses)


def test_bad_recipes():
    with pytest.raises(ValueError, match="expected None"):
        ringattn.parallelize(zoo.build("llama", "cpu"), None, memory="little")
    with pytest.raises(TypeError, match="tile must be True or False"):
        Memory(tile=1024)
