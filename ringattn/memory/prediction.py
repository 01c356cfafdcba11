"""Predict each recipe's peak memory and time, from what a model's layers saved in a short run."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from ringattn.kernels.adapters.indexed import SCRATCH_BYTES
from ringattn.memory import tiles
from ringattn.memory.recipe import Memory
from ringattn.strategies.choice import ALLGATHER_LIMIT
from ringattn.strategies.cost import FLOPS, FORWARD_SHARE, MEMORY

GROUP_BYTES = 256 << 20  # Of the queries that attention takes at a time, under `tile`.
HOST_LINK = 25e9  # Bytes a second to pinned memory.
_MATMUL_FLOPS = 650e12
_SCORING_FLOPS = 350e12  # Of an indexer, with its top-k.
_ATTENTION_COPIES = 6  # What a call holds at its peak besides its inputs and output, in sizes of its queries.
# On many ranks the gathered keys dominate instead, and it holds this many copies of them and the queries.
_GATHERED_COPIES = 3
_SCAN_SHARE = 0.5  # What a scan's backward holds besides what its forward saved, as a share of that.
# Backward holds three tensors as large as `Layer.routed`, and at worst a fourth in half the precision.
_ROUTED_COPIES = 3.5
_LOGIT_BYTES = 12  # Of the copies that cross-entropy and its backward make of each logit.
_PASSES = 5  # How often a forward moves each byte that it saves.
_AS_FAST = 1.02  # Within this of the fastest, the smallest recipe wins.

RECIPES = [
    Memory(checkpoint=checkpoint, keep_attention=keep, tile=tile, offload=offload)
    for checkpoint, keep, tile, offload in itertools.product((False, True), repeat=4)
    if checkpoint or not (keep or tile or offload)
]


class Layer(NamedTuple):
    """Bytes for each token, unless it says otherwise."""

    hidden: float  # Its input.
    saved: float  # All that backward needs.
    widest: float  # The largest of those tensors.
    routed: float  # Its experts' outputs times the routing weights, or 0 if it never builds that product.
    mixing: float  # What attention and the scans take, give and save. Tiles cannot shrink that.
    mixed: float  # What they give.
    queries: float
    gathered: float  # The keys and values, unless a window needs only a few of other ranks'.
    kept: float  # Attention's output and LSE.
    key_heads: int
    constant: float  # Bytes that it saves whatever the tokens, such as autocast's copies of its weights.
    weights: int  # The number of its weights.
    trained_bytes: int  # Of those that get a gradient.
    active_weights: int  # The number that a token meets.
    flops_per_pair: float  # Of attention, forward and backward.
    window: float  # The most keys that a query sees.
    scoring_flops: float  # Of its indexer, for each pair whatever the window.
    is_indexed: bool
    can_tile: bool

    @property
    def temporaries(self) -> float:
        """What its MLP's backward holds at once, besides what was saved."""
        return max(2 * self.widest, _ROUTED_COPIES * self.routed)


class Model(NamedTuple):
    layers: Sequence[Layer]
    vocabulary: int  # 0 if it has no head.
    head_weights: int
    trains_head: bool


class Batch(NamedTuple):
    tokens: int  # On the rank with most.
    keys: float  # How many a query sees on average, without a window.
    others: int  # The most tokens of other ranks whose keys it needs.
    logits: int = 0  # For how many tokens all logits are built at once.


class Prediction(NamedTuple):
    recipe: Memory
    device: float  # Bytes at the peak, without weights, their gradients and the optimizer's state.
    host: float
    seconds: float  # On an H100.


def head_groups(query_bytes: float, key_heads: int) -> int:
    """Into how many calls `tile` cuts attention."""
    counts = (count for count in range(1, key_heads) if key_heads % count == 0)
    return next((count for count in counts if query_bytes <= count * GROUP_BYTES), key_heads)


def predict(model: Model, batch: Batch, recipe: Memory) -> Prediction:
    stored = [_stored(layer, batch.tokens, recipe) for layer in model.layers]
    # What is on the device while each layer's backward runs, and at last while the head's does.
    resident = list(itertools.accumulate(stored))
    if recipe.offload:
        resident = [*map(sum, itertools.pairwise([0, *stored])), stored[-1]]
    working = [_working(layer, batch, recipe) for layer in model.layers]
    head = _head(model, batch.tokens, recipe) + _LOGIT_BYTES * batch.logits * model.vocabulary
    peak = max(*map(sum, zip(resident, working, strict=False)), resident[-1] + head)
    host = sum(stored) if recipe.offload else 0
    seconds = sum(
        _seconds(layer, batch, recipe, own) for layer, own in zip(model.layers, stored, strict=True)
    )
    return Prediction(recipe, peak, host, seconds + 8 * model.head_weights * batch.tokens / _MATMUL_FLOPS)


def ranked(model: Model, batch: Batch, recipes: Sequence[Memory]) -> list[Prediction]:
    """The fastest first. Of those that are about as fast as one another, the smallest comes first."""
    predictions = sorted((predict(model, batch, recipe) for recipe in recipes), key=lambda p: p.seconds)
    order: list[Prediction] = []
    while predictions:
        peers = [p for p in predictions if p.seconds <= _AS_FAST * predictions[0].seconds]
        order += sorted(peers, key=lambda p: p.device)
        predictions = predictions[len(peers) :]
    return order


def larger_groups(ranks: int) -> list[int]:
    """The numbers of ranks that may be suggested when nothing fits."""
    return [ranks * 2**power for power in range(1, 11)]


def ranks_that_would_fit(
    model: Model, batch: Batch, ranks: int, recipes: Sequence[Memory], device: float, host: float
) -> int | None:
    """With as much free memory on each as now."""
    for more in larger_groups(ranks):
        tokens = math.ceil(batch.tokens * ranks / more)
        others = batch.others + batch.tokens - tokens
        shard = Batch(tokens, batch.keys, others, batch.logits * ranks // more)
        if any(p.device <= device and p.host <= host for p in (predict(model, shard, r) for r in recipes)):
            return more
    return None


def _is_tiled(layer: Layer, tokens: int, recipe: Memory) -> bool:
    return recipe.tile and layer.can_tile and tokens > tiles.TILE_TOKENS


def _stored(layer: Layer, tokens: int, recipe: Memory) -> float:
    """From its forward until its backward."""
    if recipe.checkpoint:
        return tokens * (layer.hidden + recipe.keep_attention * layer.kept)
    if _is_tiled(layer, tokens, recipe):
        return tokens * (layer.hidden + layer.mixing)
    return tokens * layer.saved + layer.constant


def _working(layer: Layer, batch: Batch, recipe: Memory) -> float:
    """What its backward holds besides that."""
    tokens, hidden = batch.tokens, batch.tokens * layer.hidden
    mixing = _attention(layer, batch, recipe) if layer.queries else _SCAN_SHARE * tokens * layer.mixing
    again = tokens * recipe.keep_attention * layer.kept  # Kept attention is stored already.
    if not _is_tiled(layer, tokens, recipe):
        recomputed = tokens * layer.saved + layer.constant - again if recipe.checkpoint else 0
        # By the time that attention's backward runs, the MLP's activations are gone.
        left = tokens * (layer.saved - layer.mixing - 3 * layer.hidden)
        return recomputed + hidden + max(tokens * layer.temporaries, hidden + mixing - left)
    recomputed = tokens * layer.mixing - again if recipe.checkpoint else 0
    tile = tiles.TILE_TOKENS * (layer.saved + layer.temporaries) + layer.constant + 2 * layer.trained_bytes
    return recomputed + hidden + tokens * layer.mixed + max(hidden + tile, mixing)


def _attention(layer: Layer, batch: Batch, recipe: Memory) -> float:
    """What one call holds at its peak, besides its inputs and output."""
    queries = batch.tokens * layer.queries
    groups = head_groups(queries, layer.key_heads) if recipe.tile else 1
    gathered = min(batch.others * layer.gathered / groups, ALLGATHER_LIMIT)
    copies = max(_ATTENTION_COPIES * queries / groups, _GATHERED_COPIES * (queries / groups + gathered))
    return copies + SCRATCH_BYTES * layer.is_indexed


def _head(model: Model, tokens: int, recipe: Memory) -> float:
    """With the last norm, which saves its input in float32 unless it is tiled."""
    hidden = tokens * model.layers[-1].hidden
    logits = _LOGIT_BYTES * min(tiles.TILE_LOGITS, tokens * model.vocabulary)
    is_tiled = tokens * model.vocabulary > tiles.TILE_LOGITS
    sums = 6 * model.head_weights * (model.trains_head and is_tiled)
    if recipe.tile and tokens > tiles.TILE_TOKENS:
        return 3 * hidden + logits + sums
    return max(5 * hidden + logits + sums, 11 * hidden)


def _seconds(layer: Layer, batch: Batch, recipe: Memory, stored: float) -> float:
    attention = batch.tokens * min(batch.keys, layer.window) * layer.flops_per_pair / FLOPS
    rest = batch.tokens * (2 * layer.active_weights / _MATMUL_FLOPS + _PASSES * layer.saved / MEMORY)
    if _is_tiled(layer, batch.tokens, recipe):  # Tiles recompute, and run the projections again.
        forwards = 4.5 + 0.25 * recipe.checkpoint
    else:
        forwards = 3 + recipe.checkpoint
    attends_twice = recipe.checkpoint and not recipe.keep_attention
    seconds = forwards * rest + attention * (1 + FORWARD_SHARE * attends_twice)
    seconds += (1 + attends_twice) * batch.tokens * batch.keys * layer.scoring_flops / _SCORING_FLOPS
    if recipe.offload:  # It hides behind the forward, as far as that lasts.
        seconds += max(stored / HOST_LINK - rest - FORWARD_SHARE * attention, 0) + 0.1 * stored / HOST_LINK
    return seconds
