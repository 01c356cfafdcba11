"""`cp.generate` returns its cache and takes it again, as transformers' own does."""

import copy
import pickle
from functools import partial
from unittest.mock import patch

import pytest
import torch

import ringattn
from ringattn.inference.store import Store
from ringattn.integrations.transformers.generation import prompts as cutting
from ringattn.integrations.transformers.parallelism import parallelism_of
from scripts.census.batches import make_batches, make_images
from tests.cases import ON_GPU, grid, on_ranks
from tests.integrations import zoo
from tests.integrations.transformers.test_generation import (
    WITH_LOGITS,
    assert_same,
    cache_of,
    computed_shapes,
    pair,
    prompts,
    stores,
)

CACHE = (
    "cache" if "cache" in zoo.transformers.modeling_outputs.CausalLMOutputWithPast.__annotations__ else None
)
CACHE = CACHE or "past_key_values"
SHORT = WITH_LOGITS | {"min_new_tokens": 3, "max_new_tokens": 3}


def small_steps():
    return patch.multiple(cutting, CHUNK_TOKENS=40, SHARDED_FROM=25)


def next_turn(inputs, output, tokens, hidden=0):
    """The first sample's turn is shorter, and the last `hidden` tokens of its answer become padding too."""
    ids, mask = output.sequences, inputs["attention_mask"]
    new = torch.randint(32, 40, (len(ids), tokens), generator=torch.Generator().manual_seed(tokens))
    ids = torch.cat([ids, new.to(ids.device)], dim=1)
    mask = torch.nn.functional.pad(mask, (0, ids.shape[1] - mask.shape[1]), value=1)
    mask[0, -tokens - hidden : -tokens + tokens // 4 or None] = 0
    return {"input_ids": ids, "attention_mask": mask}


def converse(reference, cp, inputs, turns=(5, 70, 130), hidden=0, tolerance=1e-4):
    caches = [{}, {}]
    for tokens in (*turns, 0):
        actual, expected = (
            each.generate(**inputs, **own, **SHORT) for each, own in zip((cp, reference), caches, strict=True)
        )
        assert torch.equal(actual.sequences, expected.sequences), type(reference)
        torch.testing.assert_close(actual.logits, expected.logits, rtol=tolerance, atol=tolerance)
        caches = [{CACHE: cache_of(output)} for output in (actual, expected)]
        inputs = next_turn(inputs, actual, tokens, hidden)
    return actual


@on_ranks(2, 3, 4)
def test_turns_give_one_processs_tokens(mesh):
    """The turns are a step, a long whole one, and sharded chunks. Padding lies between them."""
    for name in ("gpt-oss", "deepseek-v3", "Qwen3NextForCausalLM"):
        reference, _, cp = pair(mesh, name)
        with small_steps():
            converse(reference, cp, prompts(mesh, 101), hidden=2 * (name == "gpt-oss"))
    reference, _, cp = pair(mesh, "Qwen2_5_VLForConditionalGeneration")
    batch, _ = make_batches(reference, "plain", make_images(reference))
    with small_steps():
        converse(reference, cp, {name: batch[name] for name in batch.keys() - {"labels"}}, (5, 130))


@on_ranks(2)
@pytest.mark.parametrize(
    "name",
    [
        "llama-dynamic-rope",
        "BambaForCausalLM",
        "GlmMoeDsaForCausalLM",
        "DeepseekV4ForCausalLM",
        "Qwen4MoeForCausalLM",
        "MiniMaxM3VLForCausalLM",
        "Gemma4ForCausalLM",
        "Gemma4ForConditionalGeneration",
    ],
)
def test_turns_of_more_families(mesh, name):
    reference, _, cp = pair(mesh, name)
    with small_steps():
        converse(reference, cp, prompts(mesh, 101), (5, 60))


@pytest.mark.skipif(not ON_GPU, reason="needs a CUDA GPU")
@pytest.mark.parametrize("name", ["llama", "gemma2"])
@on_ranks(2)
def test_a_long_turn_in_bfloat16_takes_the_fused_step(mesh, name):
    """Against float32 on the same tokens, the error is within twice that of one process in bfloat16."""
    reference, model, cp = pair(mesh, name)
    exact, inputs = copy.deepcopy(reference.bfloat16()).float(), prompts(mesh, 300)
    model.bfloat16()
    first = cp.generate(**inputs, **SHORT)
    inputs = next_turn(inputs, first, 100)
    if name == "gemma2":  # Padding within a window needs indices, which the fused step does not take.
        inputs["attention_mask"][:, 300:] = 1
    with patch.object(Store, "attend_whole", side_effect=AssertionError):
        result = cp.generate(**inputs, **{CACHE: cache_of(first)}, **SHORT)
    truth, alone = (own.generate(**inputs, **SHORT).logits[0] for own in (exact, reference))
    assert (result.logits[0] - truth).norm() <= 2 * (alone - truth).norm()


@pytest.mark.slow
@on_ranks(2, 3, 4)
def test_smollm2(mesh):
    reference = zoo.transformers.AutoModelForCausalLM.from_pretrained(zoo.PRETRAINED, dtype=torch.float32)
    tokenizer = zoo.transformers.AutoTokenizer.from_pretrained(zoo.PRETRAINED)
    texts = ["The capital of Italy is Rome. The capital of France is", "Count: one, two,"]
    inputs = tokenizer(texts, return_tensors="pt", padding=True, padding_side="left").to(mesh.device_type)
    cp = ringattn.parallelize(copy.deepcopy(reference.to(mesh.device_type)), mesh)
    converse(reference, cp, dict(inputs), (4, 8), tolerance=1e-3)


@on_ranks(2)
def test_a_later_turn_computes_only_its_own_tokens_and_a_long_one_in_chunks(mesh):
    reference, model, cp = pair(mesh, "llama")
    with small_steps(), computed_shapes(model) as shapes:
        converse(reference, cp, prompts(mesh, 80), (7, 81))
    steps = [(2, 1)] * 2
    assert shapes == [(2, 20), (2, 20), *steps, (2, 8), *steps, (2, 2), (2, 20), (2, 20), *steps]


@on_ranks(2)
def test_a_history_with_padding_between_its_turns_needs_no_cache(mesh):
    for name in ("mistral", "Qwen3NextForCausalLM"):
        (reference, _, cp), inputs = pair(mesh, name), prompts(mesh, 130)
        inputs["attention_mask"][1, 60:63] = inputs["attention_mask"][0, 126:128] = 0
        with small_steps():
            assert_same(reference, cp, inputs)


@on_ranks(2)
def test_samples_of_one_prompt_share_its_prefill_and_its_pages(mesh):
    for name in ("llama", "Qwen3NextForCausalLM"):
        reference, model, cp = pair(mesh, name)
        inputs, outputs = {name: t[1:] for name, t in prompts(mesh, 2040).items()}, []
        for each, samples in ((reference, 8), (cp, 8), (cp, 1)):
            torch.manual_seed(0)
            with computed_shapes(model) as shapes:
                outputs.append(
                    each.generate(**inputs, **SHORT | {"do_sample": True}, num_return_sequences=samples)
                )
            assert each is reference or shapes[0] == (1, 1020)
        assert torch.equal(outputs[0].sequences, outputs[1].sequences)
        assert len(outputs[1].sequences.unique(dim=0)) > 4
        eight, one = (stores(output)[0].pages.stored[0].numbers.shape[1] for output in outputs[1:])
        assert eight <= one + 7 * 2 * 64  # Each sample has its last two pages to itself.


@on_ranks(2)
def test_equal_prompts_stay_apart_if_a_hook_or_dropout_tells_them_apart(mesh):
    reference, model, cp = pair(mesh, "llama")
    inputs = {name: tensor[[1, 1]] for name, tensor in prompts(mesh).items()}

    def steer_the_last(_, __, out):
        return torch.cat([out[:-1], out[-1:] + 1])

    for each in (reference, model):
        each.model.layers[0].mlp.register_forward_hook(steer_the_last)
    assert_same(reference, cp, inputs)
    model = zoo.build("gpt2", mesh.device_type, resid_pdrop=0.5).train()
    torch.manual_seed(0)
    assert not torch.equal(*ringattn.parallelize(model, mesh).generate(**inputs, **SHORT).logits[0])


@on_ranks(2)
def test_the_history_is_checked_after_a_turn_of_only_its_new_tokens(mesh):
    (reference, _, cp), first = pair(mesh, "llama"), prompts(mesh)
    output = cp.generate(**first, **SHORT)
    second, cache = next_turn(first, output, 4), {CACHE: cache_of(output)}
    cp.generate(**second | {"input_ids": second["input_ids"][:, 43:]}, **SHORT, **cache)
    third = next_turn(second, reference.generate(**second, **SHORT), 3)
    changed = third["input_ids"].clone()
    changed[1, 20] += 1
    with pytest.raises(ValueError, match="must begin with"):
        cp.generate(**third | {"input_ids": changed}, **SHORT, **cache)
    actual, expected = cp.generate(**third, **SHORT, **cache), reference.generate(**third, **SHORT)
    torch.testing.assert_close(actual.logits, expected.logits, rtol=1e-4, atol=1e-4)


@on_ranks(2)
def test_samples_of_a_later_turn_with_the_cache_repeated_or_not(mesh):
    (reference, _, cp), first = pair(mesh, "llama"), prompts(mesh)
    output = cp.generate(**first, **SHORT)
    options = next_turn(first, output, 4) | SHORT | {"do_sample": True, "num_return_sequences": 2}
    (repeated := copy.deepcopy(cache_of(output))).batch_repeat_interleave(2)
    results = []
    for each, cache in ((reference, None), (cp, cache_of(output)), (cp, repeated)):
        torch.manual_seed(0)
        results.append(each.generate(**options, **{CACHE: cache}).sequences)
    assert all(torch.equal(result, results[0]) for result in results)


@on_ranks(2)
@pytest.mark.parametrize("name", ["Gemma3ForConditionalGeneration", "Qwen2_5_VLForConditionalGeneration"])
def test_text_after_images_with_the_whole_historys_token_types(mesh, name):
    reference, _, cp = pair(mesh, name)
    batch, _ = make_batches(reference, "plain", make_images(reference))
    first = {key: batch[key] for key in batch.keys() - {"labels"}}
    for tokens in (4, 70):
        outputs = [each.generate(**first, **SHORT) for each in (cp, reference)]
        inputs = next_turn(first, outputs[0], tokens)
        for key in {"token_type_ids", "mm_token_type_ids"} & first.keys():
            inputs[key] = torch.nn.functional.pad(first[key], (0, 3 + tokens))
        with small_steps():
            actual, expected = (
                each.generate(**inputs, **SHORT, **{CACHE: cache_of(output)})
                for each, output in zip((cp, reference), outputs, strict=True)
            )
        torch.testing.assert_close(actual.logits, expected.logits, rtol=1e-4, atol=1e-4)


@on_ranks(2)
def test_a_logits_processor_calls_the_model_unsharded(mesh):
    (reference, model, cp), inputs = pair(mesh, "llama"), prompts(mesh)

    def guide(own, ids, scores):
        return scores - own(ids[:, -4:]).logits[:, -1]

    with pytest.raises(ValueError, match=r"inside cp.disabled\(\)"):
        cp.generate(**inputs, **SHORT, logits_processor=[partial(guide, model)])
    actual = cp.generate(**inputs, **SHORT, logits_processor=[cp.disabled()(partial(guide, model))])
    expected = reference.generate(**inputs, **SHORT, logits_processor=[partial(guide, reference)])
    torch.testing.assert_close(actual.logits, expected.logits, rtol=1e-4, atol=1e-4)


@on_ranks(2)
def test_a_cache_can_be_copied_and_its_samples_chosen(mesh):
    (reference, _, cp), inputs = pair(mesh, "Qwen3NextForCausalLM"), prompts(mesh)
    output = cp.generate(**inputs, **SHORT)
    inputs = next_turn(inputs, output, 3)
    for samples in ([0, 1], [1], [1, 1, 0]):
        cache, own = copy.deepcopy(cache_of(output)), {name: t[samples] for name, t in inputs.items()}
        cache.batch_select_indices(torch.tensor(samples))
        own["input_ids"][-1, -1] += 1
        actual, expected = cp.generate(**own, **SHORT, **{CACHE: cache}), reference.generate(**own, **SHORT)
        torch.testing.assert_close(actual.logits, expected.logits, rtol=1e-4, atol=1e-4)


@on_ranks(2)
def test_a_vision_language_models_positions_stay_with_their_cache(mesh):
    reference, model, cp = pair(mesh, "Qwen2_5_VLForConditionalGeneration")
    batch, _ = make_batches(reference, "plain", make_images(reference))
    first = {name: batch[name] for name in batch.keys() - {"labels"}}
    output, expected = (each.generate(**first, **SHORT) for each in (cp, reference))
    inputs = next_turn(first, output, 70)
    expected = reference.generate(**inputs, **SHORT, **{CACHE: cache_of(expected)})
    shapes = []
    model.model.language_model.layers[0].register_forward_pre_hook(lambda _, x: shapes.append(x[0].shape[1]))
    with small_steps():
        cp.generate(**prompts(mesh, 80) | {"input_ids": prompts(mesh, 80)["input_ids"] + 32}, **SHORT)
        assert shapes[:2] == [20, 20]  # Text alone runs in chunks.
        cache_of(output).batch_select_indices(torch.tensor([2, 0]))
        inputs = {name: tensor[[2, 0]] for name, tensor in inputs.items()}
        actual = cp.generate(**inputs, **SHORT, **{CACHE: cache_of(output)})
    torch.testing.assert_close(actual.logits, [t[[2, 0]] for t in expected.logits], rtol=1e-4, atol=1e-4)


@on_ranks(2)
def test_other_calls_cannot_change_a_caches_states(mesh):
    for name in ("Mamba2ForCausalLM", "Qwen3NextForCausalLM"):
        (reference, model, cp), first = pair(mesh, name), prompts(mesh)
        output = cp.generate(**first, **SHORT)
        inputs = next_turn(first, output, 3)
        cache = {key: output[key] for key in output if output[key] is cache_of(output)}
        with cp.disabled(), pytest.raises(ValueError, match="serves only its model's"):
            model(inputs["input_ids"][:, -1:], **cache)
        with pytest.raises(ValueError, match="use_cache is False"):
            cp.generate(**inputs, **SHORT, **cache, use_cache=False)
        output.sequences[1, 20] += 1
        with pytest.raises(ValueError, match="must begin with"):
            cp.generate(**next_turn(first, output, 3), **SHORT, **cache)
        actual, expected = cp.generate(**inputs, **SHORT, **cache), reference.generate(**inputs, **SHORT)
        torch.testing.assert_close(actual.logits, expected.logits, rtol=1e-4, atol=1e-4)


@on_ranks(2)
def test_an_output_that_holds_only_the_kept_tokens(mesh):
    reference, _, cp = pair(mesh, "MoshiForCausalLM")
    # transformers' cached generation of Moshi differs from its uncached one.
    expected = reference.generate(**prompts(mesh), **SHORT, use_cache=False)
    torch.testing.assert_close(
        cp.generate(**prompts(mesh), **SHORT).logits, expected.logits, rtol=1e-4, atol=1e-4
    )


@on_ranks(2)
def test_what_each_kind_of_layer_keeps(mesh):
    def numbers(name, **options):
        output = pair(mesh, name)[2].generate(**prompts(mesh, 500), **SHORT, **options)
        return output, [[rows.numbers for rows in store.pages.stored] for store in stores(output)]

    output, ((windowed, _), (full, _)) = numbers("gemma2")
    assert windowed.shape[1] <= 2 * 2 * 16 + 1 and full.shape[1] > 400
    rounded, ((_, _), (codes, _)) = numbers("gemma2", cache_dtype=torch.float8_e4m3fn)
    assert codes.element_size() == 1
    assert 0 < (rounded.logits[1] - output.logits[1]).norm() < 0.1 * output.logits[1].norm()
    config = pair(mesh, "deepseek-v3")[1].config
    ((latent,), *_) = numbers("deepseek-v3")[1]
    assert (len(latent), latent.shape[2]) == (1, config.kv_lora_rank + config.qk_rope_head_dim)


@on_ranks(4)
def test_a_wrong_cache_raises_on_every_rank_and_changes_nothing(mesh):
    (reference, model, cp), first = pair(mesh, "llama"), prompts(mesh)
    output = cp.generate(**first, **SHORT)
    inputs, cache = next_turn(first, output, 4), cache_of(output)
    changed, holed = inputs["input_ids"].clone(), inputs["attention_mask"].clone()
    changed[1, 20] += 1
    holed[1, 20] = 0
    for changes, message in [
        ({"input_ids": changed}, "must begin with the cache's 2 x 43 tokens"),
        (first, "must begin with"),
        ({"attention_mask": holed}, "must leave the others"),
        ({CACHE: cache if mesh.get_rank() else None}, "disagree on the cache"),
        ({CACHE: cache_of(reference.generate(**first, **SHORT))}, "empty DynamicCache"),
        ({CACHE: cache_of(pair(mesh, "llama")[2].generate(**first, **SHORT))}, "from another model"),
        ({"cache_dtype": torch.float8_e4m3fn}, "cache_dtype differs"),
    ]:
        with pytest.raises(ValueError, match=message):
            cp.generate(**inputs | SHORT | {CACHE: cache} | changes)
    with pytest.raises(ValueError, match="serves only its model's"):
        reference.generate(**inputs, **SHORT, **{CACHE: cache})
    with torch.autocast(mesh.device_type, torch.bfloat16), pytest.raises(ValueError, match="was filled in"):
        cp.generate(**inputs, **SHORT, **{CACHE: cache})
    other = cache_of(cp.generate(**first | {"input_ids": first["input_ids"].flip(0)}, **SHORT))
    with pytest.raises(ValueError, match="disagree on the cache"):
        new = {"input_ids": inputs["input_ids"][:, 43:], CACHE: other if mesh.get_rank() else cache}
        cp.generate(**inputs | SHORT | new)
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(cache)
    kept = copy.deepcopy(cache)
    assert torch.equal(
        cp.generate(**inputs, **SHORT, **{CACHE: cache}).sequences,
        reference.generate(**inputs, **SHORT).sequences,
    )
    parallelism_of(model).cp = None  # So that it can be parallelized again.
    with pytest.raises(ValueError, match="from another mesh"):
        ringattn.parallelize(model, grid(mesh.device_type, names=("dp", "cp"))["cp"]).generate(
            **inputs, **{CACHE: kept}
        )
