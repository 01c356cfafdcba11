"""A model is judged by what it does, and a stock one by the census's table."""

from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

import ringattn
from ringattn.integrations.transformers.known_models import TABLE
from ringattn.testing import run_on_ranks
from scripts.census import trial as census
from scripts.census.tiny import tiny_model
from tests.cases import on_ranks
from tests.integrations import zoo
from tests.integrations.transformers.test_whole_batches import assert_same, batch_for


def shifts(self, x):
    return x + x.roll(1, dims=1)


def with_a_layer(mesh, class_name, forward):
    model = zoo.build("llama", mesh.device_type)
    layer = model.model.layers[1]
    layer.mlp = nn.Sequential(layer.mlp, type(class_name, (nn.Module,), {"forward": forward})())
    return model


@pytest.mark.parametrize("class_name", ["TokenShift", "ChannelMixer", "CrossAttention", "LlamaMLP"])
@on_ranks(2)
def test_a_layer_s_name_changes_no_verdict(mesh, class_name):
    model = with_a_layer(mesh, class_name, shifts)
    with pytest.raises(ValueError, match=rf"layer layers\.1\.mlp\.1 \({class_name}\) mixes tokens"):
        ringattn.parallelize(model, mesh)
    assert model.config._attn_implementation == "eager"
    assert not any("forward" in vars(module) for module in model.modules())

    reference, model = (with_a_layer(mesh, class_name, lambda _, x: x + x.roll(1, dims=2)) for _ in range(2))
    zoo.assert_matches(model, ringattn.parallelize(model, mesh), reference, batch_for(mesh))


@on_ranks(2)
def test_what_a_trial_finds(mesh):
    def by_place(_, x):
        return x * torch.arange(1, x.shape[1] + 1, device=x.device)[:, None]

    for forward, dtype, message in [
        (lambda _, x: x + 0 * x.roll(1, dims=1), torch.bfloat16, "mixes tokens"),  # As a new adapter would.
        (lambda _, x: x * x.shape[1], torch.float32, "depend on the length of its input"),
        (by_place, torch.float32, "on a token's place"),
    ]:
        with pytest.raises(ValueError, match=message):
            ringattn.parallelize(with_a_layer(mesh, "Layer", forward).to(dtype), mesh)


@pytest.mark.parametrize("whole_batches", [False, True])
@on_ranks(2)
def test_a_layer_that_is_replaced_later_or_under_fsdp2(mesh, whole_batches):
    def run(model, cp):
        return model(**batch_for(mesh) if whole_batches else cp.shard_batch(batch_for(mesh)))

    cp = ringattn.parallelize(
        model := zoo.build("llama", mesh.device_type), mesh, whole_batches=whole_batches
    )
    run(model, cp)
    model.model.layers[0].mlp.forward = lambda x: x.cumsum(1)
    with pytest.raises(ValueError, match="mixes tokens"):
        run(model, cp)

    model = fully_shard(with_a_layer(mesh, "Layer", shifts), mesh=mesh)
    cp = ringattn.parallelize(model, mesh, whole_batches=whole_batches)
    with pytest.raises(ValueError, match="mixes tokens"):
        run(model, cp)


@on_ranks(2)
def test_a_known_model_gets_no_trial_and_any_other_gets_one(mesh):
    def forwards(model):
        calls = []
        model.model.norm.register_forward_hook(lambda *_: calls.append(None))
        cp = ringattn.parallelize(model, mesh)
        state = torch.get_rng_state()
        for _ in range(3):
            yield model(**cp.shard_batch(batch_for(mesh))) and len(calls)
        assert torch.equal(state, torch.get_rng_state())

    with mock.patch.dict(TABLE, transformers=[zoo.transformers.__version__]):
        model = zoo.build("llama", mesh.device_type)
        assert list(forwards(model)) == [1, 2, 3]
        model = zoo.build("llama", mesh.device_type)
        assert list(forwards(fully_shard(model, mesh=mesh))) == [1, 2, 3]
        first, *later = forwards(with_a_layer(mesh, "Layer", lambda _, x: x))
        assert first > 1 and later == [first + 1, first + 2]


@on_ranks(2)
def test_a_layer_s_is_causal_counts_as_it_does_for_sdpa(mesh):
    reference, model = (zoo.build("llama", mesh.device_type) for _ in range(2))
    for each in (reference, model):
        each.set_attn_implementation("sdpa")
        for layer in each.model.layers:
            layer.self_attn.is_causal = False
    cp = ringattn.parallelize(model, mesh)
    for kind in ("plain", "padded"):  # Given padding, transformers builds SDPA a causal mask.
        zoo.assert_matches(model, cp, reference, zoo.make_batch(kind, mesh.device_type))


@on_ranks(2)
def test_a_shard_raises_in_any_model_that_was_not_parallelized(mesh):
    cp = ringattn.parallelize(zoo.build("llama", mesh.device_type), mesh)
    shard = cp.shard_batch(batch_for(mesh))
    for name in ("MambaForCausalLM", "FalconForCausalLM", "Mamba2Model"):
        with pytest.raises(ValueError, match="reached a model that is not context-parallel"):
            tiny_model(name, mesh.device_type)(**shard)


@on_ranks(2)
def test_inputs_are_compared_in_full(mesh):
    model = zoo.build("llama", mesh.device_type)
    cp, embeddings = ringattn.parallelize(model, mesh), torch.ones(1, 23, 48)
    cp.shard_batch({"inputs_embeds": embeddings + 1e-6 * mesh.get_rank()})  # That much is rounding.
    embeddings[0, 11, 30] += mesh.get_rank()
    with pytest.raises(ValueError, match="disagree on the batch's inputs_embeds"):
        cp.shard_batch({"inputs_embeds": embeddings})


@on_ranks(2)
def test_a_model_that_is_compiled_whole_draws_each_shard_s_dropout_masks(mesh):
    torch.compiler.reset()
    model = zoo.build("gpt2", mesh.device_type, "GPT2Model", embd_pdrop=0.5, num_hidden_layers=1)
    cp = ringattn.parallelize(model, mesh)
    shard = cp.shard_batch({"input_ids": torch.full((1, 16), 5)})
    dropped = torch.compile(model, backend="eager")(**shard, output_hidden_states=True).hidden_states[0]
    assert len(cp.unshard(dropped == 0, shard)[0].unique(dim=0)) == 16


@on_ranks(2)
def test_a_head_of_one_s_own_that_pools(mesh):
    class Pooling(zoo.transformers.LlamaPreTrainedModel):
        def __init__(self):
            backbone = zoo.build("llama", mesh.device_type).model
            super().__init__(backbone.config)
            self.model = backbone

        def forward(self, input_ids, **kwargs):
            hidden = self.model(input_ids, **kwargs).last_hidden_state
            return zoo.transformers.modeling_outputs.SequenceClassifierOutput(logits=hidden.mean(1))

    reference, model, ids = Pooling(), Pooling(), batch_for(mesh)["input_ids"]
    cp = ringattn.parallelize(model, mesh, whole_batches=True)
    assert_same(model, reference, lambda m: m(ids).logits.sin().sum())
    with pytest.raises(ValueError, match="whole_batches=True"):
        model(**cp.shard_batch({"input_ids": ids}))


@pytest.mark.parametrize(
    ("class_name", "with_images"),
    [
        ("Qwen3MoeForCausalLM", False),
        ("Zamba2ForCausalLM", False),
        ("FalconMambaForCausalLM", False),
        ("RobertaForCausalLM", False),
        ("InternVLForConditionalGeneration", True),
    ],
)
def test_a_sample_of_the_census_agrees_with_its_table(class_name, with_images):
    pytest.importorskip("transformers", TABLE["transformers"][0])
    result = run_on_ranks(census.trial, 2, class_name, with_images)[0]
    assert result.verdict == census.EXACT, result
    assert set(result.layers) <= set(TABLE["layers"][result.model_type])
    assert dict(result.recurrent).items() <= TABLE["recurrent"].items()
