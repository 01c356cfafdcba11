"""The published shapes of four unlike models, in transformers' own classes with random weights."""

import tempfile
from typing import Any

import transformers

from ringattn.integrations.transformers.memory.profile import measure_config
from ringattn.memory.prediction import Model


def config_of(name: str, layers: int | None = None, shrink: int = 1) -> Any:
    """`shrink` divides the widths, to try things out on the CPU."""
    kind, depth, (hidden, heads, key_heads, head_size, vocabulary), rest = SHAPES[name]
    widths = {"hidden_size": hidden, "head_dim": head_size, "vocab_size": vocabulary}
    widths |= {key: value for key, value in rest.items() if key.endswith(("size", "dim"))}
    return getattr(transformers, kind)(
        **rest | {key: max(value // shrink, 8) for key, value in widths.items()},
        num_hidden_layers=layers or depth,
        num_attention_heads=heads,
        num_key_value_heads=key_heads,
        tie_word_embeddings=False,
    )


def profile_of(config: Any) -> tuple[Model, int]:
    """What its layers save, and its number of weights."""
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        return measure_config(folder)


SHAPES: dict[str, tuple[str, int, tuple[int, ...], dict[str, int]]] = {
    "Llama-3-8B": ("LlamaConfig", 32, (4096, 32, 8, 128, 128256), {"intermediate_size": 14336}),
    "Qwen3-8B": ("Qwen3Config", 36, (4096, 32, 8, 128, 151936), {"intermediate_size": 12288}),
    "Qwen3-30B-A3B": (
        "Qwen3MoeConfig",
        48,
        (2048, 32, 4, 128, 151936),
        {"moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8},
    ),
    "Qwen3.5-9B": (
        "Qwen3_5TextConfig",
        32,
        (4096, 16, 4, 256, 248320),
        {"intermediate_size": 12288, "linear_key_head_dim": 128, "linear_value_head_dim": 128},
    ),
}
