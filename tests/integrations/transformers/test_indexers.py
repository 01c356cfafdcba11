"""Models with a sparse indexer. The census runs every type; these are the paths that it does not take."""

import copy
from collections import Counter
from functools import partial
from unittest.mock import patch

import pytest
import torch
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils._python_dispatch import TorchDispatchMode

import ringattn
from ringattn._torch.trees import flatten
from ringattn.integrations.transformers import attention
from ringattn.integrations.transformers.indexed import compressed
from ringattn.integrations.transformers.refusals import HAS_TESTED_CACHES
from ringattn.layers import scoring
from scripts.census.batches import make_batches
from scripts.census.compare import (
    EVERYTHING,
    TOLERANCE,
    eager_splits,
    mean_over_ranks,
    small_pieces,
    step,
    worst_error,
)
from scripts.census.tiny import tiny_model
from tests.cases import DEVICE, ON_GPU, grid, on_ranks, summed
from tests.integrations.transformers.test_generation import LENGTH, assert_same, pair, prompts

pytestmark = pytest.mark.skipif(not HAS_TESTED_CACHES, reason="needs the package transformers 5.27")
FAMILIES = ["GlmMoeDsaForCausalLM", "DeepseekV4ForCausalLM", "Qwen4MoeForCausalLM", "MiniMaxM3VLForCausalLM"]


def assert_exact(reference, model, cp, kind):
    batch, alone = make_batches(reference, kind, None, 41)
    error, name = worst_error(mean_over_ranks(step(model, cp.shard_batch(batch))), step(reference, alone))
    assert error < TOLERANCE, (name, error)


@on_ranks(4)
@pytest.mark.parametrize("name", FAMILIES)
def test_on_a_2d_mesh_in_tiles_and_with_own_batches(mesh, name):
    reference = tiny_model(name, DEVICE)
    model, pooled = copy.deepcopy(reference), copy.deepcopy(reference)
    cp = ringattn.parallelize(model, grid(mesh.device_type), memory=EVERYTHING)
    with small_pieces(), patch.object(scoring, "SCORES_AT_ONCE", 300):
        assert_exact(reference, model, cp, "packed")
    ringattn.parallelize(pooled, mesh, own_batches=True, memory="auto")
    batch, alone = make_batches(reference, "padded", None, 12 if mesh.get_rank() else 50)
    with eager_splits():
        error, name = worst_error(
            mean_over_ranks(step(pooled, batch)), mean_over_ranks(step(reference, alone))
        )
    assert error < TOLERANCE, (name, error)


@on_ranks(2)
def test_the_latent_travels_unless_its_expansion_is_not_linear(mesh):
    peft, seen = pytest.importorskip("peft"), []

    def record(query, key, value, **options):
        seen.append((key.shape[2], type(value)))
        return ringattn.attention(query, key, value, **options)

    config = peft.LoraConfig(target_modules=["kv_b_proj", "wq_b"], init_lora_weights=False)
    reference = peft.get_peft_model(tiny_model(FAMILIES[0], DEVICE), config).base_model.model
    cp = ringattn.parallelize(model := copy.deepcopy(reference), mesh)
    with patch.object(attention, "attention", record):
        assert_exact(reference, model, cp, "padded")
        assert set(seen) == {(1, int)}
        for each in (reference, model):
            each.model.layers[3].self_attn.kv_b_proj.register_forward_hook(lambda _, __, out: out.tanh())
        assert_exact(reference, model, cp, "padded")
    assert seen[-1] == (4, torch.Tensor)
    assert all(p.grad is None for name, p in model.named_parameters() if "indexer" in name)


@pytest.mark.filterwarnings("ignore:Already found a `peft_config`")
@pytest.mark.parametrize("kind", ["activation", "fixed scale", "routed LoRA"])
def test_stock_code_that_is_not_linear_is_not_folded(kind):
    reference = tiny_model(FAMILIES[0], DEVICE)
    layer = reference.model.layers[0].self_attn
    if kind == "activation":
        layer.kv_b_proj = torch.nn.Sequential(layer.kv_b_proj, torch.nn.Tanh())
    elif kind == "fixed scale":
        layer.kv_b_proj.activation_scale = torch.nn.Parameter(torch.ones((), device=DEVICE))
    else:
        peft = pytest.importorskip("peft")
        (routing := peft.ArrowConfig(top_k=1)).task_adapter_names = ["task_0"]
        for name, options in (("task_0", {}), ("arrow_router", {"arrow_config": routing})):
            peft.inject_adapter_in_model(
                peft.LoraConfig(target_modules=["kv_b_proj"], **options), layer, name
            )
    cp, (batch, _) = ringattn.parallelize(reference, None), make_batches(reference, "plain", None)
    with patch.object(attention, "attention", side_effect=ringattn.attention) as calls:
        reference(**cp.shard_batch(batch))
    assert [type(call.kwargs["value"]) for call in calls.call_args_list] == [torch.Tensor, int, int, int]


@on_ranks(2)
def test_shards_that_are_multiples(mesh):
    reference = tiny_model(FAMILIES[2], DEVICE)
    model, sharder = copy.deepcopy(reference), partial(ringattn.ZigzagSharder, multiple_of=16)
    cp = ringattn.parallelize(model, mesh, sharder=sharder)
    assert cp.shard_batch(make_batches(model, "plain", None, 41)[0])["input_ids"].shape[1] == 32
    assert_exact(reference, model, cp, "padded")


WITHOUT_INDEXER = {
    "num_hidden_layers": 1,
    "layer_types": ["heavily_compressed_attention"],
    "mlp_layer_types": ["moe"],
    "compress_rates": {"compressed_sparse_attention": 3, "heavily_compressed_attention": 2},
}


class LargestIndices(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.size = max([self.size, *(t.numel() for t in flatten(result)[0] if not t.is_floating_point())])
        return result


def test_indices_of_all_pooled_keys_grow_linearly():
    model = tiny_model(FAMILIES[1], DEVICE, **WITHOUT_INDEXER)
    cp = ringattn.parallelize(model, None)

    def largest_and_saved(length):
        ids, saved = torch.randint(3, 40, (1, length), device=DEVICE), []
        saving = torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t)
        with patch.object(compressed, "INDICES_AT_ONCE", 2000), LargestIndices() as largest:
            with saving:
                loss = model(**cp.shard_batch({"input_ids": ids, "labels": ids})).loss
            loss.backward()
        return torch.tensor([largest.size, sum(t.numel() for t in saved if not t.is_floating_point())])

    assert (largest_and_saved(192) <= 2 * largest_and_saved(96)).all()


@on_ranks(2)
def test_all_pooled_keys_in_tiles_of_queries(mesh):
    reference = tiny_model(FAMILIES[1], DEVICE, **WITHOUT_INDEXER)
    reference.config.output_router_logits = False
    # Ranks may differ in whether they have tiles.
    with patch.object(compressed, "INDICES_AT_ONCE", 1 << 20 if mesh.get_rank() else 100):
        for memory in (EVERYTHING, None):
            cp = ringattn.parallelize(model := copy.deepcopy(reference), mesh, memory=memory)
            for kind in ("plain", "padded", "packed"):
                with small_pieces():
                    assert_exact(reference, model, cp, kind)
        model.eval()
        assert_same(reference.eval(), cp, prompts(mesh))
        samples = []
        for each in (reference, cp):
            torch.manual_seed(0)
            samples.append(each.generate(**prompts(mesh), **LENGTH, do_sample=True))
    assert torch.equal(*samples)


@on_ranks(2)
def test_generation_breaks_ties_as_a_stable_sort_does(mesh):
    """The padding token's embedding is zeros, so as a query it gives every key the same score."""
    from transformers.models.hy_v4 import modeling_hy_v4 as modeling

    (reference, _, cp), inputs = pair(mesh, "HYV4ForCausalLM"), prompts(mesh)
    inputs["input_ids"][1, 21] = reference.config.pad_token_id
    assert not reference.get_input_embeddings()(inputs["input_ids"][1, 21]).any()
    # By default transformers leaves ties to `topk`, whose choice is unspecified.
    stable = partial(modeling.select_topk_indices, deterministic=True)
    with patch.object(modeling, "select_topk_indices", stable):
        assert_same(reference, cp, inputs)


@on_ranks(2)
def test_pooled_attentions_dropout_differs_between_ranks_and_leaves_their_generators_alike(mesh):
    model, draws = tiny_model(FAMILIES[1], DEVICE, **WITHOUT_INDEXER, attention_dropout=0.3).train(), []
    cp, ids = ringattn.parallelize(model, mesh), torch.full((1, 33), 5)

    def attend(*args, **options):
        draws.append(torch.rand((), device=DEVICE))
        return ringattn.attention(*args, **options)

    torch.manual_seed(0)
    with (
        patch.object(compressed, "INDICES_AT_ONCE", 1 << 20 if mesh.get_rank() else 100),
        patch.object(attention, "attention", attend),
    ):
        model(**cp.shard_batch({"input_ids": ids, "labels": ids}))
    own = torch.stack([draws[0], torch.rand((), device=DEVICE)])
    assert (summed(mesh, own) == 2 * own).tolist() == [False, True]


@on_ranks(2)
def test_kept_indices_leave_later_dropout_its_masks(mesh):
    peft, results = pytest.importorskip("peft"), []
    config = peft.LoraConfig(target_modules=["wq_b", "o_proj"], init_lora_weights=False, lora_dropout=0.3)
    reference = peft.get_peft_model(tiny_model(FAMILIES[0], DEVICE), config).base_model.model.train()
    batch, _ = make_batches(reference, "plain", None, 41)
    for recipe in (ringattn.Memory(), ringattn.Memory(checkpoint=True, keep_attention=True)):
        cp = ringattn.parallelize(model := copy.deepcopy(reference), mesh, memory=recipe)
        model(**cp.shard_batch(batch))  # Its trial run.
        torch.manual_seed(0)
        results.append(step(model, cp.shard_batch(batch)))
    assert worst_error(*results)[0] < TOLERANCE


@on_ranks(4)
def test_the_latents_expansion_under_tensor_parallelism(mesh):
    axes, reference = grid(mesh.device_type, names=("cp", "tp")), tiny_model(FAMILIES[0], DEVICE)
    model = copy.deepcopy(reference)
    for layer in model.model.layers:
        plan = {"q_b_proj": ColwiseParallel(), "kv_b_proj": ColwiseParallel(), "o_proj": RowwiseParallel()}
        parallelize_module(layer.self_attn, axes["tp"], plan)
    cp, (batch, alone) = ringattn.parallelize(model, axes["cp"]), make_batches(reference, "plain", None, 41)
    actual, expected = step(model, cp.shard_batch(batch)), step(reference, alone)
    names = [name for name in expected if "kv_a_layernorm" in name and "layers.3" in name]
    assert names
    torch.testing.assert_close([actual[n] for n in names], [expected[n] for n in names], rtol=1e-3, atol=1e-5)


@on_ranks(2)
def test_a_block_indexers_projections_run_once_whatever_its_chunks(mesh):
    """FSDP and ZeRO-3 gather their weights in each call."""
    reference, calls = tiny_model(FAMILIES[3], DEVICE), []
    cp = ringattn.parallelize(model := copy.deepcopy(reference), mesh)
    indexer = next(module for name, module in model.named_modules() if name.endswith("indexer"))
    for child in (children := list(indexer.children())):
        child.register_forward_pre_hook(lambda module, _: calls.append(module))
    with patch.object(scoring, "SCORES_AT_ONCE", 300):
        assert_exact(reference, model, cp, "packed")
    assert Counter(calls) == Counter(children)


@pytest.mark.parametrize("change", ["forward", "hook"])
def test_another_score_is_refused(change):
    model = tiny_model(FAMILIES[1], DEVICE)
    scorer = model.model.layers[1].self_attn.compressor.indexer.scorer
    if change == "forward":
        scorer.forward = lambda q, keys, _: torch.matmul(q, keys).sum(2)
    else:
        scorer.register_forward_hook(lambda _, __, scores: scores.clamp(max=100))
    with pytest.raises(ValueError, match="not a weighted sum of ReLUs"):
        cp = ringattn.parallelize(model, None)
        model(**cp.shard_batch(make_batches(model, "plain", None)[0]))


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
@on_ranks(2)
@pytest.mark.parametrize("name", FAMILIES)
def test_in_bfloat16(mesh, name):
    """Against float32, the gradients' error is within twice that of one process, whose choices differ too."""
    reference = tiny_model(name, DEVICE).bfloat16()
    exact, model = copy.deepcopy(reference).float(), copy.deepcopy(reference)
    cp, (batch, alone) = ringattn.parallelize(model, mesh), make_batches(reference, "packed", None, 200)
    results = step(exact, alone), step(reference, alone), mean_over_ranks(step(model, cp.shard_batch(batch)))
    truth, theirs, ours = (torch.cat([t.float().flatten() for t in own.values()]) for own in results)
    assert (ours - truth).norm() < 2 * (theirs - truth).norm()
