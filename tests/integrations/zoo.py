"""Tiny random transformers models, batches for them, and the comparison with one process."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence

from scripts.census.compare import TOLERANCE, mean_over_ranks, worst_error

transformers = pytest.importorskip("transformers")

PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB = 61
SMALL = {
    "vocab_size": VOCAB,
    "hidden_size": 48,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "max_position_embeddings": 64,
    "initializer_range": 0.15,  # Large enough that attention is far from uniform.
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
DECODER = SMALL | {"num_key_value_heads": 3, "head_dim": 8}
ALTERNATING = DECODER | {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "output_router_logits": True,
    "router_aux_loss_coef": 0.5,
}
ENCODER = SMALL | {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
DYNAMIC = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
LONG = {"rope_type": "longrope", "rope_theta": 100.0, "short_factor": [1.0] * 4, "long_factor": [3.0] * 4}
MODELS = {
    "llama": ("LlamaForCausalLM", DECODER),
    "llama-dynamic-rope": (
        "LlamaForCausalLM",
        DECODER | {"max_position_embeddings": 8, "rope_parameters": DYNAMIC},
    ),
    "phi3-longrope": (
        "Phi3ForCausalLM",
        DECODER | {"original_max_position_embeddings": 20, "rope_parameters": LONG},
    ),
    "qwen3": ("Qwen3ForCausalLM", DECODER),
    "mistral": ("MistralForCausalLM", DECODER | {"sliding_window": 5}),
    "gemma2": (
        "Gemma2ForCausalLM",
        ALTERNATING | {"attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 4},
    ),
    "gemma3": ("Gemma3ForCausalLM", ALTERNATING),
    "gpt-oss": ("GptOssForCausalLM", ALTERNATING | EXPERTS),
    "deepseek-v3": (
        "DeepseekV3ForCausalLM",
        SMALL
        | {"num_key_value_heads": 6, "q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 8}
        | {"qk_nope_head_dim": 16, "v_head_dim": 8, "first_k_dense_replace": 1, "moe_intermediate_size": 16}
        | {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1},
    ),
    "mixtral": ("MixtralForCausalLM", DECODER | EXPERTS),
    "qwen2-moe": (  # Its window reaches only the mask function.
        "Qwen2MoeForCausalLM",
        ALTERNATING
        | {"use_sliding_window": True, "num_experts": 4, "num_experts_per_tok": 2}
        | {"moe_intermediate_size": 16, "shared_expert_intermediate_size": 16},
    ),
    "gpt2": ("GPT2LMHeadModel", SMALL | {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}),
    "opt": (
        "OPTForCausalLM",
        SMALL | {"ffn_dim": 32, "word_embed_proj_dim": 48, "dropout": 0.0, "init_std": 0.15},
    ),
    "bert": ("BertForMaskedLM", ENCODER),
    "roberta-tagger": ("RobertaForTokenClassification", ENCODER | {"num_labels": VOCAB}),
}


def build(name, device, architecture=None, **changes):
    default, options = MODELS.get(name, (name, SMALL))
    kind = getattr(transformers, architecture or default)
    torch.manual_seed(0)
    config = kind.config_class(**copy.deepcopy(options | changes), attn_implementation="eager")
    return kind(config).to(device).train()


def make_batch(kind, device, seq_len=23, seed=1, vocab=VOCAB):
    ids = torch.randint(3, vocab, (3, seq_len), generator=torch.Generator().manual_seed(seed))
    batch = {"input_ids": ids, "labels": ids.clone()}
    if kind == "padded":  # On the right, on the left, and a hole.
        mask = torch.ones_like(ids)
        mask[0, -9:] = mask[1, :7] = mask[2, 10:12] = 0
        batch["attention_mask"] = mask
        batch["labels"][mask == 0] = -100
        batch["labels"][1, 7] = -100  # A query that sees no key predicts it.
        batch["labels"][0, -8] = 5  # A padded query still attends to real keys.
    if kind == "packed":
        rows = [(3, 1, seq_len - 4), (seq_len,), (11, seq_len - 11)]
        batch["position_ids"] = torch.stack([torch.cat([torch.arange(n) for n in row]) for row in rows])
    return {name: tensor.to(device) for name, tensor in batch.items()}


def one_process(model, batch):
    return model(**batch, use_cache=False)


def unpacked(batch, causal):
    """One document a row, since some releases let BERT's, GPT-OSS's and OPT's documents see each other."""
    if "position_ids" not in batch or "attention_mask" in batch:
        return batch
    batch = batch | {"attention_mask": torch.ones_like(batch["labels"])}
    if causal:
        batch["shift_labels"] = F.pad(batch["labels"][:, 1:], (0, 1), value=-100)
    starts = (batch["position_ids"].flatten() == 0).nonzero().flatten().tolist()
    return {
        name: pad_sequence(tensor.flatten().tensor_split(starts[1:]), True, -100 if "labels" in name else 0)
        for name, tensor in batch.items()
    }


def gradients(model):
    """Takes the gradients out of a model."""
    found = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    model.zero_grad()
    return found


def step(model, loss):
    loss.backward()
    return {"loss": loss.detach(), **gradients(model)}


def assert_matches(model, cp, reference, batch):
    expected = step(reference, one_process(reference, unpacked(batch, reference.can_generate())).loss)
    error, name = worst_error(mean_over_ranks(step(model, model(**cp.shard_batch(batch)).loss)), expected)
    assert error < TOLERANCE, (name, error)
    return error
