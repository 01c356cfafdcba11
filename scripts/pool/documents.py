"""Steps of documents with the lengths of two public datasets. document-lengths.json credits their source."""

import json
from pathlib import Path

import numpy as np

from ringattn.plan.pool import AttentionLayer, Cost

LLAMA_LAYER = Cost(218_103_808, ((AttentionLayer(32, 8, 128), 1),))  # Of Llama-3-8B.
LONGEST = 128 * 1024
DISTRIBUTIONS = json.loads(Path(__file__).with_name("document-lengths.json").read_text())
del DISTRIBUTIONS["about"]


def draw(name: str, tokens: int, seed: int, longest: int = LONGEST) -> np.ndarray:
    """Documents until they have so many tokens."""
    lengths, counts = (
        np.array(list(own), dtype=np.int64) for own in zip(*DISTRIBUTIONS[name].items(), strict=True)
    )
    drawn = np.random.default_rng(seed).choice(
        lengths.clip(max=longest), tokens // 100, p=counts / counts.sum()
    )
    return drawn[: drawn.cumsum().searchsorted(tokens) + 1]
