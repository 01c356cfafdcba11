"""A few tokens of text in place of a call's batch, to run a model before its real forward."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ringattn.integrations.transformers.batch import KEY, LOSS_KEYS, MEDIA, default_positions
from ringattn.integrations.transformers.context import RUNNING

# Keywords that choose outputs, that describe the real batch's layout, or that must hold its labels.
LEFT_OUT = {
    KEY,
    RUNNING,
    *LOSS_KEYS,
    "logits_to_keep",
    "return_dict",
    "use_cache",
    "support_ids",
    "score_ids",
}
LEFT_OUT |= {"cache", "past_key_values", "cache_params", "cache_position", "block_mask", "seq_idx"}
LEFT_OUT |= {"cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "position_ids"}


def short_batch(
    module: Any, keywords: Mapping[str, Any], length: int, samples: int | None = None
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """A call's keywords for a few tokens of text: those with a value for each token, and the rest."""
    given = {name: value for name, value in keywords.items() if value is not None and name not in LEFT_OUT}
    first = given.get("input_ids", given.get("inputs_embeds"))
    device = module.device if first is None else first.device
    batch = 1 if first is None else len(first)
    shape = samples or batch, length
    lengths = {t.shape[1] for t in (first, keywords.get("labels")) if isinstance(t, Tensor) and t.dim() > 1}
    tokens, rest = {}, {}
    for name, value in given.items():
        if name.startswith((*MEDIA, "mm_encoder_outputs")):
            continue
        if not isinstance(value, Tensor):
            rest[name] = value
        elif value.dim() > 1 and len(value) == batch and value.shape[1] in lengths:
            fill = torch.ones if value.is_floating_point() else torch.zeros  # Weights, or types of token.
            tokens[name] = fill(*shape, *value.shape[2:], dtype=value.dtype, device=device)
        else:
            rest[name] = value
    if "inputs_embeds" in tokens:
        tokens["inputs_embeds"].normal_()
    else:
        tokens["input_ids"] = (
            torch.tensor(plain_ids(module, length), device=device).expand(shape).contiguous()
        )
    tokens["attention_mask"] = torch.ones(shape, dtype=torch.int64, device=device)
    inputs = tokens["input_ids" if "input_ids" in tokens else "inputs_embeds"]
    tokens["position_ids"] = default_positions(module, inputs, None).expand(shape).contiguous()
    return tokens, rest


def plain_ids(module: Any, length: int) -> list[int]:
    """From the middle of the vocabulary, since special tokens lie at its ends."""
    third = max(module.config.get_text_config().vocab_size // 3, 1)
    return [third + (third // 2 + i) % third for i in range(length)]
