"""Leave out the padding that nothing depends on, in a call that returns only losses.

A padded token stays if it has a target, since it is then a query. So does padding inside a document, which a
window counts.
"""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ringattn.integrations.transformers.anatomy import language_model_of, recurrent_layers
from ringattn.integrations.transformers.batch import IGNORE, WholeBatch
from ringattn.integrations.transformers.known_models import role_of
from ringattn.plan.ranges import expand

_WORTH_DROPPING = 1 / 8  # Of a whole batch. It then runs as a pack, on kernels that are a little slower.


def asks_for(name: str, model: Any, keywords: Mapping[str, Any]) -> bool:
    """Whether a call returns an optional output, such as "hidden_states", which would show the padding."""
    return bool(
        keywords.get(f"output_{name}") or getattr(model.config.get_text_config(), f"output_{name}", 0)
    )


def needed_tokens(batch: WholeBatch, model: Any, drops_padding: bool = True) -> tuple[np.ndarray, np.ndarray]:
    """The length of what is left of each document, and those tokens' places in the flattened batch."""
    is_needed = batch.tokens["attention_mask"].bool() | (not drops_padding)
    if "labels" in batch.tokens:
        is_needed = is_needed | (batch.tokens["labels"] != IGNORE).to(is_needed.device)
    needed = np.flatnonzero(is_needed.numpy(force=True))
    samples = enumerate(batch.documents or [[0, batch.seq_len]] * batch.shape[0])
    starts = np.concatenate([sample * batch.seq_len + np.array(edges[:-1]) for sample, edges in samples])
    firsts = needed.searchsorted(starts)
    lasts = np.append(firsts[1:], len(needed)) - 1
    starts, firsts, lasts = (own[firsts <= lasts] for own in (starts, firsts, lasts))
    spans = np.stack([starts if _reads_leading_padding(model) else needed[firsts], needed[lasts] + 1], axis=1)
    return spans[:, 1] - spans[:, 0], expand(spans)


def without_padding(batch: WholeBatch, model: Any) -> WholeBatch:
    """The batch as one pack, if that saves enough. `Shard.unshard` then gives zeros for what was dropped."""
    lengths, places = needed_tokens(batch, model)
    if batch.is_multimodal or batch.block_mask is not None or not len(places):
        return batch
    if len(places) > (1 - _WORTH_DROPPING) * batch.shape.numel():
        return batch
    packed, index = copy.copy(batch), torch.from_numpy(places)
    packed.tokens = {name: t.flatten(0, 1)[index.to(t.device)][None] for name, t in batch.tokens.items()}
    packed.seq_len, packed.shape = len(places), torch.Size((1, len(places)))
    packed.documents, packed.padded = [[0, *lengths.cumsum().tolist()]], (batch, index)
    return packed


def _reads_leading_padding(model: Any) -> bool:
    """A scan's state may gather biases there. Llama 4 counts it, and so do MiniMax's blocks."""
    inner = language_model_of(model)
    return bool(recurrent_layers(inner)) or any(
        getattr(m, "attn_temperature_tuning", 0) or role_of(m) == "block indexer" for m in inner.modules()
    )
