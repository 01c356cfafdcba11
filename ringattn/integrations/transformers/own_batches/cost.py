"""What a model's tokens and its attention cost. It only guides the placement, so it may be rough."""

from collections import Counter
from typing import Any

from ringattn._torch.data_parallel import full_size
from ringattn.integrations.transformers.anatomy import active_share, attention_layers, decoder_of
from ringattn.memory.layers import layers_of
from ringattn.plan.pool import AttentionLayer, Cost


def cost_of(model: Any) -> Cost:
    decoder, head = decoder_of(model), model.get_output_embeddings()
    weights = sum(
        full_size(p) * active_share(model, p)
        for module in (*layers_of(decoder), *([] if head is None else [head]))
        for p in module.parameters()
    )
    kinds = Counter(_kind(layer, decoder.config) for layer in attention_layers(decoder))
    return Cost(int(weights), tuple(kinds.items()))


def _kind(layer: Any, config: Any) -> AttentionLayer:
    heads = getattr(layer, "num_heads", None) or config.num_attention_heads
    size = getattr(layer, "qk_head_dim", None) or getattr(layer, "head_dim", config.hidden_size // heads)
    # Where the layers differ, each knows its own window.
    window = getattr(layer if getattr(config, "layer_types", None) else config, "sliding_window", None)
    if getattr(layer, "indexer", None) or getattr(layer, "compressor", None):
        # Only the indexer's scoring meets every pair. It is priced as attention with an eighth of the heads.
        return AttentionLayer(-(-heads // 8), 1, size, None, True)
    key_heads = heads // getattr(layer, "num_key_value_groups", 1)
    return AttentionLayer(heads, key_heads, size, window, bool(layer.is_causal))
