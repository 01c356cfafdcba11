"""`cp.generate` gives one process's tokens, from a sharded prefill and a sharded cache."""

import copy
from contextlib import contextmanager

import pytest
import torch

import ringattn
from scripts.census.batches import make_batches, make_images
from scripts.census.tiny import tiny_model
from tests.cases import ON_GPU, grid, on_ranks, summed
from tests.integrations import zoo

LENGTH = {"min_new_tokens": 6, "max_new_tokens": 6}
WITH_LOGITS = LENGTH | {"do_sample": False, "return_dict_in_generate": True, "output_logits": True}
HYBRIDS = [
    "Qwen3NextForCausalLM",
    "BambaForCausalLM",
    "JambaForCausalLM",
    "Lfm2ForCausalLM",
    "FalconH1ForCausalLM",
]


def pair(mesh, name, **options):
    reference = (
        zoo.build(name, mesh.device_type) if name in zoo.MODELS else tiny_model(name, mesh.device_type)
    )
    reference.config.get_text_config().output_router_logits = False  # With it, transformers cannot generate.
    model = copy.deepcopy(reference.eval())
    return reference, model, ringattn.parallelize(model, mesh, **options)


def prompts(mesh, tokens=41):
    ids = torch.randint(3, 40, (2, tokens), generator=torch.Generator().manual_seed(0))
    mask = torch.ones_like(ids)
    mask[0, : tokens // 3] = 0
    return {"input_ids": ids.to(mesh.device_type), "attention_mask": mask.to(mesh.device_type)}


@contextmanager
def computed_shapes(model):
    """By a global hook, since one on the model would keep equal samples from being computed once."""
    shapes = []

    def record(module, args):
        if module is model.model.layers[0]:
            shapes.append(tuple(args[0].shape[:2]))

    with torch.nn.modules.module.register_module_forward_pre_hook(record):
        yield shapes


def cache_of(output):
    return next(output[name] for name in ("cache", "past_key_values", "cache_params") if name in output)


def stores(output):
    return cache_of(output).ringattn_conversation._layers.stores


def assert_same(reference, cp, inputs):
    actual, expected = cp.generate(**inputs, **WITH_LOGITS), reference.generate(**inputs, **WITH_LOGITS)
    assert torch.equal(actual.sequences, expected.sequences), type(reference)
    torch.testing.assert_close(actual.logits, expected.logits, rtol=1e-4, atol=1e-4)


@on_ranks(2, 3, 4)
def test_greedy_tokens(mesh):
    for name in ("mistral", "gemma2", "gpt-oss", "deepseek-v3", HYBRIDS[0]):
        reference, _, cp = pair(mesh, name)
        assert_same(reference, cp, prompts(mesh))
    reference, _, cp = pair(mesh, "Qwen2_5_VLForConditionalGeneration")
    batch, _ = make_batches(reference, "plain", make_images(reference))
    assert_same(reference, cp, {name: tensor for name, tensor in batch.items() if name != "labels"})


@on_ranks(2)
def test_more_families_and_prompts_too_short_to_shard(mesh):
    for name in ("llama-dynamic-rope", "gpt2", "Gemma4ForCausalLM", *HYBRIDS):
        reference, _, cp = pair(mesh, name)
        for tokens in (1, 6, 41):
            assert_same(reference, cp, prompts(mesh, tokens))


@on_ranks(3)
def test_the_prompt_and_the_cache_are_sharded(mesh):
    _, model, cp = pair(mesh, "llama")
    with computed_shapes(model) as shapes:
        output = cp.generate(**prompts(mesh, 600), **WITH_LOGITS)
    assert shapes == [(2, 200), *[(2, 1)] * 5]
    assert stores(output)[0].pages.stored[0].numbers.shape[1] <= (400 + 600) / 3 + 4 * 16


@on_ranks(2)
def test_sampling_streaming_and_stopping(mesh):
    reference, model, _ = pair(mesh, "llama", whole_batches=True)
    streamed = []

    class Streamer:
        put, end = streamed.append, lambda _: streamed.append(None)

    def only_on_one_rank(input_ids, scores):
        return torch.full(
            (len(input_ids),), input_ids.shape[1] >= 45 and mesh.get_rank() == 1, device=input_ids.device
        )

    options = prompts(mesh) | {"do_sample": True, "num_return_sequences": 2, "min_new_tokens": 4}
    torch.manual_seed(0)
    expected = reference.generate(**options, max_new_tokens=4)
    torch.manual_seed(mesh.get_rank())
    tokens = model.generate(
        **options, max_new_tokens=9, streamer=Streamer(), stopping_criteria=[only_on_one_rank]
    )
    assert torch.equal(tokens, expected)
    assert torch.equal(summed(mesh, tokens), 2 * tokens)
    assert torch.equal(torch.stack(streamed[1:-1], 1), tokens[:, 41:].cpu())
    for options in ({"use_cache": False, **LENGTH}, {"max_length": 50}, {}):
        assert torch.equal(*(m.generate(**prompts(mesh), **options) for m in (model, reference)))


@on_ranks(2)
def test_the_cache_lasts_however_the_length_is_set(mesh):
    reference, model, cp = pair(mesh, "llama")
    for own in (reference, model):
        own.generation_config.update(max_new_tokens=2, eos_token_id=None)
    for options in (
        {"stopping_criteria": [zoo.transformers.MaxLengthCriteria(80)]},
        {"max_new_tokens": None, "max_length": 27},
    ):
        expected = reference.generate(**prompts(mesh, 7), **options)
        assert expected.shape[1] in (27, 80)
        assert torch.equal(cp.generate(**prompts(mesh, 7), **options), expected)


@on_ranks(2)
def test_callbacks_cannot_part_the_ranks(mesh):
    reference, model, cp = pair(mesh, "llama")
    rank, inputs = mesh.get_rank(), prompts(mesh) | LENGTH
    for options in (
        {"prefix_allowed_tokens_fn": (lambda *_: [7]) if rank else None},
        {"logits_processor": [lambda _, scores: scores.roll(rank, 1)]},
        {
            "do_sample": True,
            "logits_processor": [lambda _, s: s + 0 * torch.rand(99 * rank, device=s.device).sum()],
        },
    ):
        with pytest.raises(ValueError, match="chose different tokens"):
            cp.generate(**inputs, **options)
    assert "_get_stopping_criteria" not in vars(model)
    shared = {"prefix_allowed_tokens_fn": lambda *_: [7, 8, 9]}
    assert torch.equal(cp.generate(**inputs, **shared), reference.generate(**inputs, **shared))
    stop = [zoo.transformers.MaxLengthCriteria(43 + 2 * rank)]
    assert torch.equal(cp.generate(**inputs, stopping_criteria=stop), reference.generate(**inputs)[:, :43])
    assert cp.generate(**inputs, max_time=1e-9).shape[1] == 42


@on_ranks(1, 2)
def test_recurrent_models_in_a_group_of_any_size(mesh):
    for name in ("Mamba2ForCausalLM", "MambaForCausalLM", "Qwen3NextForCausalLM"):
        reference, _, cp = pair(mesh, name)
        assert_same(reference, cp, prompts(mesh, 70))


@on_ranks(2)
def test_under_autocast(mesh):
    reference, _, cp = pair(mesh, "llama")
    with torch.autocast(mesh.device_type, torch.bfloat16):
        actual, expected = (each.generate(**prompts(mesh), **WITH_LOGITS) for each in (cp, reference))
    torch.testing.assert_close(actual.logits[:2], expected.logits[:2], rtol=0, atol=0.15)


@on_ranks(4)
def test_a_group_that_has_finished_keeps_step_with_the_others(mesh):
    axes = grid(mesh.device_type, names=("dp", "cp"))
    reference, _, cp = pair(axes["cp"], "llama")
    inputs = prompts(mesh, 5 + 35 * axes["dp"].get_local_rank()) | {"min_length": 45, "max_length": 45}
    assert torch.equal(cp.generate(**inputs, synced_gpus=True), reference.generate(**inputs))


@on_ranks(2)
def test_what_is_refused(mesh):
    reference, _, cp = pair(mesh, "llama")
    for options, message in [
        ({"num_beams": 2}, "num_beams does not work"),
        ({"generation_config": zoo.transformers.GenerationConfig(num_beams=2)}, "num_beams"),
        ({"assistant_model": reference}, "assistant_model"),
        ({"cache_implementation": "static"}, "cache_implementation"),
        ({"repetition_penalty": 1.0 + mesh.get_rank()}, "disagree on repetition_penalty"),
        ({"attention_mask": prompts(mesh)["attention_mask"].flip(1)}, "padded on the left only"),
        ({"synced_gpus": bool(mesh.get_rank())}, "disagree on synced_gpus"),
        ({"max_new_tokens": 1 + mesh.get_rank()}, "disagree on max_new_tokens"),
        ({"input_ids": prompts(mesh)["input_ids"] + mesh.get_rank()}, "disagree on the batch's input_ids"),
    ]:
        with pytest.raises(ValueError, match=message):
            cp.generate(**prompts(mesh) | options)
    assert_same(reference, cp, prompts(mesh))
    with pytest.raises(ValueError, match="has dropped its cache"):
        pair(mesh, "phi3-longrope")[2].generate(**prompts(mesh, 18), **LENGTH)
    with pytest.raises(TypeError, match="cannot generate"):
        pair(mesh, "bert")[2].generate(**prompts(mesh))
    with pytest.raises(ValueError, match="Chunked attention"):
        pair(mesh, "Llama4ForCausalLM")[2].generate(**prompts(mesh))


@pytest.mark.skipif(not ON_GPU, reason="needs a CUDA GPU")
@on_ranks(2)
def test_bfloat16_logits_match_to_rounding(mesh):
    """Against float32 on the same tokens, the error is within twice that of one process in bfloat16."""
    for name in ("mistral", "gemma2"):
        reference, model, cp = pair(mesh, name)
        exact = copy.deepcopy(reference.bfloat16()).float()
        model.bfloat16()
        result = cp.generate(prompts(mesh, 300)["input_ids"], **WITH_LOGITS)
        with torch.no_grad():
            truth, alone = (own(result.sequences).logits[:, 299:-1].float() for own in (exact, reference))
        error = (torch.stack(result.logits, 1) - truth).norm()
        assert error <= 2 * (alone - truth).norm(), (name, error, (alone - truth).norm())
