"""`ringattn fit`, and the benchmark of whole steps that it is held to."""

import re
import weakref
from unittest.mock import patch

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ringattn import Memory
from ringattn._torch.trees import flatten
from ringattn.cli import main

pytest.importorskip("transformers")

import transformers

from ringattn.integrations.transformers.context import NAME
from ringattn.integrations.transformers.memory.profile import measure
from ringattn.integrations.transformers.own_batches.cost import cost_of
from ringattn.integrations.transformers.refusals import HAS_TESTED_CACHES
from ringattn.memory.prediction import Batch, predict
from scripts.steps import contenders
from scripts.steps.__main__ import main as steps
from scripts.steps.models import SHAPES, config_of, profile_of


def fit(capsys, folder, *options):
    code = main(["fit", str(folder), *options])
    return code, dict(re.split(r"  +", line, maxsplit=1) for line in capsys.readouterr().out.splitlines())


@pytest.mark.parametrize("name", SHAPES)
def test_the_longest_sequence_fits_and_a_longer_one_does_not(name, tmp_path, capsys):
    config_of(name, layers=4).save_pretrained(tmp_path)
    code, short = fit(capsys, tmp_path, "--tokens", "8K")
    assert (code, short["recipe"], short["host memory"]) == (0, "Memory()", "0.0 GiB for each GPU")
    longest = int(re.sub(r"\D", "", short["longest sequence"]))
    code, full = fit(capsys, tmp_path, "--tokens", str(longest))
    assert code == 0 and "tile=True" in full["recipe"] and 70 < float(full["GPU memory"].split()[0]) < 78
    code, over = fit(capsys, tmp_path, "--tokens", str(longest + 8192))
    assert (code, over["recipe"]) == (1, "none fits; 16 ranks would do")


def test_more_ranks_also_hold_less_of_the_weights(tmp_path, capsys):
    transformers.LlamaConfig(hidden_size=8192, intermediate_size=28672, num_hidden_layers=8).save_pretrained(
        tmp_path
    )
    _, rows = fit(capsys, tmp_path, "--tokens", "8K", "--ranks", "1")
    assert rows["recipe"] == "none fits; 2 ranks would do"


def test_a_model_that_cannot_be_sharded_is_refused(tmp_path, capsys):
    transformers.BloomConfig().save_pretrained(tmp_path)
    with pytest.raises(SystemExit):
        main(["fit", str(tmp_path), "--tokens", "8K"])
    assert "cannot be made context-parallel" in capsys.readouterr().err


@pytest.mark.parametrize("options", [["--tokens", "many"], ["--tokens", "0"], ["--tokens", "1M"]])
def test_bad_input(options, tmp_path, capsys):
    with pytest.raises(SystemExit):  # The folder holds no config.
        main(["fit", str(tmp_path), *options])
    assert "error:" in capsys.readouterr().err


def test_a_vision_language_model_and_dynamic_rope(tmp_path, capsys):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    for config in (
        transformers.Qwen3VLConfig(text_config={"num_hidden_layers": 2}),
        transformers.LlamaConfig(num_hidden_layers=2, rope_parameters=rope),
    ):
        config.save_pretrained(tmp_path)
        assert fit(capsys, tmp_path, "--tokens", "8K")[1]["recipe"] == "Memory()"


def test_experts_are_not_taken_for_tokens():
    def widest(experts):
        config = transformers.Qwen3MoeConfig(num_experts=experts, num_hidden_layers=1)
        return profile_of(config)[0].layers[0].widest

    assert widest(128) == widest(256) == widest(512)  # The profile runs 256 and 512 tokens.


def test_an_expert_that_only_the_longer_run_reaches_is_not_taken_for_tokens():
    sizes = {"hidden_size": 512, "moe_intermediate_size": 512, "num_experts": 32, "num_experts_per_tok": 2}
    config = transformers.Qwen3MoeConfig(num_hidden_layers=1, vocab_size=100, num_attention_heads=4, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager").train()
    model.config._attn_implementation = NAME

    def spread_wider_when_longer(router, args, routing):
        *rest, chosen = routing
        return *rest, torch.arange(chosen.numel()).view_as(chosen) % (len(chosen) // 16)

    model.model.layers[0].mlp.gate.register_forward_hook(spread_wider_when_longer)
    (layer,) = measure(model, model.forward, {}, {}).layers
    assert layer.widest == 4 * config.hidden_size


class LiveBytes(TorchDispatchMode):
    """Counts the storages that operators make, for as long as they live."""

    now = peak = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        results = operator(*args, **kwargs or {})
        for storage in storages(results) - storages([args, kwargs]):
            self.add(storage.nbytes())
            weakref.finalize(storage, self.add, -storage.nbytes())
        return results

    def add(self, nbytes):
        self.now += nbytes
        self.peak = max(self.peak, self.now)


def storages(tree):
    return {tensor.untyped_storage() for tensor in flatten(tree)[0]}


def gemmas_experts(layer, hidden):
    _, weights, chosen = layer.router(hidden[0])
    return layer.experts(hidden[0], chosen, weights)


GEMMA = {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}
LATENT = {"moe_latent_size": 1024, "n_routed_experts": 512, "num_experts_per_tok": 22}
LATENT["moe_intermediate_size"] = 512  # So narrow that the experts' outputs set the peak.
MLPS = {
    **dict.fromkeys(
        ("qwen3", "qwen3_moe", "mixtral", "deepseek_v3", "gpt_oss"), ({}, lambda layer, x: layer.mlp(x))
    ),
    "llama4_text": ({}, lambda layer, x: layer.feed_forward(x)),
    "gemma4_text": (GEMMA, gemmas_experts),
    "nemotron_h": (LATENT | {"layers_block_type": ["attention", "moe"] * 2}, lambda layer, x: layer.mixer(x)),
}


@pytest.mark.parametrize("kind", MLPS)
def test_the_temporaries_of_an_mlps_backward_are_counted(kind):
    (options, mlp), tokens = MLPS[kind], 1 << 20
    config = transformers.AutoConfig.for_model(kind, num_hidden_layers=4, **options)
    with torch.device("meta"):
        layer = transformers.AutoModel.from_config(config, dtype=torch.bfloat16).layers[-1]
        hidden, grad = torch.empty(2, 1, tokens, config.hidden_size, dtype=torch.bfloat16)
    with LiveBytes() as live:
        out = flatten(mlp(layer, hidden.requires_grad_()))[0][0]
        saved = live.now
        out.backward(grad.view_as(out))
    profile = profile_of(config)[0].layers[-1]
    held = profile.saved + (live.peak - saved) / tokens
    assert 0.97 < (profile.saved + profile.temporaries) / held < 1.2


@pytest.mark.parametrize("kind", ["qwen3_moe", "gemma4_text"])
def test_a_token_costs_only_the_experts_that_it_meets(kind):
    config = transformers.AutoConfig.for_model(kind, num_hidden_layers=4, **MLPS[kind][0])
    unmet = (128 - 8) * 3 * config.hidden_size * config.moe_intermediate_size
    layers = profile_of(config)[0].layers
    assert [layer.weights - layer.active_weights for layer in layers] == [unmet] * 4
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(config)
    assert cost_of(model).weights == sum(layer.active_weights for layer in layers)


def test_a_top_k_for_each_layer_costs_its_mean():
    def costs(top_k):
        config = transformers.HunYuanMoEV1Config(
            num_hidden_layers=2, num_experts=8, moe_topk=top_k, head_dim=128
        )
        with torch.device("meta"):
            model = transformers.AutoModel.from_config(config)
        return cost_of(model), sum(layer.active_weights for layer in profile_of(config)[0].layers)

    assert costs([1, 3]) == costs(2) != costs(3)


@pytest.mark.skipif(not HAS_TESTED_CACHES, reason="needs the package transformers 5.27")
def test_compressed_attention_and_its_indexer_are_counted():
    kinds = ["compressed_sparse_attention", "heavily_compressed_attention"]
    config = transformers.DeepseekV4Config(
        num_hidden_layers=2, layer_types=kinds, mlp_layer_types=["moe"] * 2
    )
    with_indexer, without = profile_of(config)[0].layers
    assert min(with_indexer.kept, without.kept) > 2 * config.num_attention_heads * config.head_dim
    scoring = 2 * config.index_n_heads * config.index_head_dim / config.compress_rates[kinds[0]]
    assert (with_indexer.scoring_flops, without.scoring_flops) == (scoring, 0)


@pytest.mark.parametrize("window", [None, 1024])
def test_the_keys_of_other_ranks_are_counted_unless_a_window_hides_them(window):
    widths = {"hidden_size": 256, "intermediate_size": 256, "vocab_size": 100, "head_dim": 128}
    config = transformers.MistralConfig(num_hidden_layers=1, sliding_window=window, **widths)
    model, tokens, others = profile_of(config)[0], 4096, 63 * 4096
    alone, among_64 = (predict(model, Batch(tokens, 1, n), Memory()).device for n in (0, others))
    keys_and_values = others * 2 * config.num_key_value_heads * config.head_dim * 2
    assert among_64 == alone if window else among_64 > alone + 2 * keys_and_values


def test_the_benchmark_runs():
    rows = steps(
        ["Qwen3-8B", "--layers=2", "--shrink=32", "--tokens=2K", "--contenders", "plain", "checkpoint+tile"]
    )
    assert [row["recipe"] for row in rows] == ["Memory()", "Memory(checkpoint=True, tile=True)"]


def test_a_peer_that_runs_out_of_memory_leaves_sdpa_as_it_was_for_the_next():
    sdpa = torch.nn.functional.scaled_dot_product_attention
    with patch.object(contenders, "_with_chunked_loss", side_effect=[None, torch.OutOfMemoryError("full")]):
        (row,) = steps(["Qwen3-8B", "--layers=1", "--shrink=32", "--tokens=2K", "--contenders=TRL"])
    assert row["out of memory"] == "full"
    assert torch.nn.functional.scaled_dot_product_attention is sdpa


def test_the_picture_is_drawn(tmp_path):
    pytest.importorskip("matplotlib")
    from scripts.steps.plot import NAMES, plot

    rows = [
        {"model": "Qwen3-8B", "contender": name, "tokens": 1 << 20, "all layers": 300.0} for name in NAMES
    ]
    rows.append({"model": "Qwen3-8B", "contender": "TRL", "tokens": 1 << 21, "out of memory": ""})
    plot([row | {"device": "H100"} for row in rows], tmp_path / "steps.png")
    assert (tmp_path / "steps.png").read_bytes().startswith(b"\x89PNG")
