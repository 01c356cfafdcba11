"""Choose a strategy and its tuning, the same on every rank, from counts of pairs and of keys."""

from typing import NamedTuple

import numpy as np

from ringattn.comm import Group
from ringattn.plan.heads import ulysses_chunks
from ringattn.plan.steps import BlockPlan
from ringattn.strategies import cost
from ringattn.strategies.job import Heads, Job, Links, Tuning
from ringattn.strategies.passes import BY_NAME, write_passes
from ringattn.strategies.reshard import is_fragmented, on_zigzag_shards

STRATEGIES = ("auto", *BY_NAME)

ALLGATHER_LIMIT = 2 << 30  # Bytes of fetched keys beyond which "auto" keeps to the ring's fixed memory.
# Bytes. Only such queries run on side streams, which keep memory of their own, and a ring step may
# fetch this much even if it is more than a shard.
SMALL = 32 << 20
ALLGATHER_CHUNKS = 4  # More were never faster.


class Estimate(NamedTuple):
    strategy: str
    tuning: Tuning
    price: cost.Price
    fetched: int  # Bytes of other ranks' keys that a rank holds at once.


class Choice(NamedTuple):
    strategy: str
    tuning: Tuning
    reason: str


def check_mesh(name: str, group: Group) -> None:
    if group.axes and name != "auto" and (name == "hybrid") != (len(group.axes) == 2):
        raise ValueError(
            f"strategy={name!r} does not fit a {len(group.axes)}-D mesh: 'hybrid' takes a 2-D mesh of shape "
            "(ring, Ulysses), and 'ring', 'allgather' and 'ulysses' a 1-D one. 'auto' takes either."
        )


def choose(
    name: str, plan: BlockPlan, heads: Heads, links: Links, has_lse: bool = True, is_indexed: bool = False
) -> Choice:
    queries, keys = plan.mask.queries, plan.mask.keys
    if plan.size == 1:
        return Choice("ring", Tuning(), "there is one rank, so nothing moves")
    if is_fragmented(plan, links):
        if name == "auto":  # Ulysses sorts the tokens, and so needs one block a document however they lie.
            reason = "the placement cuts the documents into too many ranges for the other strategies"
            return Choice("ulysses", _tuning("ulysses", plan, heads, links), reason)
        plan = on_zigzag_shards(plan, links)
    if (queries.all_replicated or keys.all_replicated) and (has_lse or not any(queries.replicated)):
        return Choice("ring", Tuning(), "queries or keys are replicated, so no key moves under any strategy")
    if len(links.shape) == 2:
        name, reason = "hybrid", "the mesh is 2-D"
    elif name != "auto":
        reason = "it was asked for"
    elif is_indexed:
        fits = _fetched("allgather", Tuning(), plan, heads) <= ALLGATHER_LIMIT
        name, reason = "allgather" if fits else "ring", "a query's heads share the keys that it has chosen"
    elif not has_lse:
        name, reason = "ulysses", "the kernel gives no log-sum-exp to merge by"
    else:
        return fastest(plan, heads, links)
    return Choice(name, _tuning(name, plan, heads, links), reason)


def fastest(plan: BlockPlan, heads: Heads, links: Links) -> Choice:
    """What "auto" takes on a 1-D mesh. It writes no schedule, and prices only those that could win."""
    names = ["allgather"] if _fetched("allgather", Tuning(), plan, heads) <= ALLGATHER_LIMIT else []
    # Allgather moves the ring's bytes in fewer steps. The ring can win only on memory, or where
    # allgather has too few key heads to cut into chunks.
    if not names or (heads.key_heads < ALLGATHER_CHUNKS and not plan.fetches_a_halo):
        names.append("ring")
    # Ulysses evens out the work, but makes every rank wait for every other. Its own traffic is only
    # worth it if the keys would take a good share of that time.
    uneven = (max(plan.pairs) - plan.total_pairs / plan.size) * heads.flops_per_pair / cost.FLOPS
    if uneven + _kv_seconds(plan, heads, links) > 0.7 * _query_seconds(plan, heads, links):
        names.append("ulysses")
    if len(names) > 1:
        names.sort(key=lambda name: _counted_price(name, plan, heads, links).expected)
    reason = f"it is predicted fastest at {links.speeds[0] / 1e9:g} GB/s"
    return Choice(names[0], _tuning(names[0], plan, heads, links), reason)


def estimates(plan: BlockPlan, heads: Heads, links: Links) -> list[Estimate]:
    """Every strategy that fits the mesh, or on a fragmented placement only Ulysses."""
    if is_fragmented(plan, links):
        return [estimate("ulysses", plan, heads, links)]
    names = ("hybrid",) if len(links.shape) == 2 else ("ring", "allgather", "ulysses")
    return [estimate(name, plan, heads, links) for name in names]


def estimate(strategy: str, plan: BlockPlan, heads: Heads, links: Links) -> Estimate:
    """From the busiest rank's schedules. It is finer than what `fastest` goes by, and takes milliseconds."""
    tuning = _tuning(strategy, plan, heads, links)
    job = Job(plan, heads, links, _busiest_rank(strategy, plan, heads, links), tuning)
    operations = [op for builder in write_passes(strategy, job) for op in builder.operations]
    return Estimate(strategy, tuning, cost.price(operations, job), _fetched(strategy, tuning, plan, heads))


def _counted_price(strategy: str, plan: BlockPlan, heads: Heads, links: Links) -> cost.Price:
    """On a 1-D mesh, the arithmetic, the copies, and the part of the transfers that nothing hides."""
    chunks, ranks_per_step, _ = _tuning(strategy, plan, heads, links)
    is_ragged, speed = plan.mask.is_ragged, links.speeds[0]
    per_pair = heads.flops_per_pair / (cost.RAGGED_FLOPS if is_ragged else cost.FLOPS)
    narrowed = 0.5 if heads.eight_bit else 1  # What is left of the forward's bytes.
    query_bytes, key_bytes = _query_bytes(plan, heads), heads.key_heads * heads.head_bytes
    if strategy == "ulysses":
        # A rank whose heads begin or end inside a key head's has more chunks than were asked for.
        chunks = len(ulysses_chunks(heads.heads, heads.key_heads, plan.size, chunks, True))
        own_heads = -(-heads.heads // plan.size) / heads.heads
        longest = max((min(b.queries, b.high - b.low + 1) for b in plan.mask.blocks), default=0)
        arithmetic = plan.total_pairs * own_heads * per_pair
        arithmetic *= 1 + cost.UNCACHED_SLOWDOWN * (longest > cost.CACHED_QUERIES)
        queries = 2 * (1 + narrowed) * query_bytes * own_heads * plan.size
        keys = (1 + narrowed) * max(plan.key_counts) * plan.mask.samples * key_bytes
        keys *= max(1, plan.size / heads.key_heads)
        link = (queries + keys) * (1 - 1 / plan.size) / speed
        # The keys' share that goes with the first and last chunks is larger if chunks share a key head.
        key_chunks = min(chunks, -(-heads.key_heads // plan.size))
        exposed = link * (queries / chunks + keys / key_chunks) / (queries + keys)
        gpu = cost.overlapped(arithmetic, link, exposed, 4 * (queries + keys), chunks)
        return cost.Price(gpu, cost.cpu_seconds(chunks), 0)
    rank = _busiest_rank(strategy, plan, heads, links)
    fetched, served = int(plan.transfers.fetched[rank]), int(plan.transfers.served[rank])
    steps = -(-len(plan.distances) // ranks_per_step) if strategy == "ring" else int(bool(plan.distances))
    arithmetic = plan.pairs[rank] * per_pair * (1 + cost.FRAGMENTED_SLOWDOWN * (is_ragged and steps > 0))
    passes = 1 + narrowed * (1 if plan.fetches_a_halo else 2)
    link = passes * max(fetched, served) * key_bytes / speed
    # The local blocks hide the first fetch and the last return, as far as they last.
    local = arithmetic * plan.query_counts[rank] / max(plan.query_counts[rank] + 2 * fetched, 1)
    exposed = max(link / max(chunks * steps, 1) - local, 0)
    copied = 2 * passes * served * key_bytes + 3 * (1 + steps) * query_bytes * (not plan.fetches_a_halo)
    # A step's keys meet the queries in two blocks or more. In a pack, each step cuts the documents again.
    gpu = cost.overlapped(arithmetic, link, exposed, copied, 1 + 2 * chunks * steps)
    gpu *= 1 + cost.RAGGED_STEP * is_ragged * max(steps - 1, 0)
    return cost.Price(gpu, cost.cpu_seconds(0.5 + chunks * steps), 0)


def _tuning(strategy: str, plan: BlockPlan, heads: Heads, links: Links) -> Tuning:
    query_bytes, key_bytes = _query_bytes(plan, heads), heads.key_heads * heads.head_bytes
    arithmetic = plan.total_pairs / plan.size * heads.flops_per_pair / cost.FLOPS
    if strategy in ("ulysses", "hybrid"):
        most = -(-(heads.heads if strategy == "ulysses" else heads.key_heads) // links.shape[-1])
        link = _query_seconds(plan, heads, links)
        chunks = cost.head_chunks(most, arithmetic, link, link * heads.key_heads / heads.heads)
        return Tuning(chunks, overlap=chunks > 1 and query_bytes <= chunks * SMALL and strategy == "ulysses")
    link = 0 if plan.fetches_a_halo else _kv_seconds(plan, heads, links)
    if strategy == "allgather":
        chunks = cost.head_chunks(min(heads.key_heads, ALLGATHER_CHUNKS), arithmetic, link)
        return Tuning(chunks, overlap=chunks > 1 and query_bytes <= chunks * SMALL)
    steps, shard = len(plan.distances), plan.transfers.largest * key_bytes
    overlap = query_bytes <= SMALL and steps > 0
    if steps >= 6 and 4 * shard <= SMALL and cost.cpu_seconds(steps // 2) > max(arithmetic, link):
        return Tuning(1, 4, overlap)  # The CPU could not keep up with more steps.
    # Two ranks a step halve the merges. Large shards then go in two chunks, to hold no more than before.
    chunks = 1 if 2 * shard <= SMALL else 2
    return (
        Tuning(chunks, 2, overlap) if steps >= 4 and heads.key_heads % chunks == 0 else Tuning(1, 1, overlap)
    )


def _kv_seconds(plan: BlockPlan, heads: Heads, links: Links) -> float:
    """On the link under ring and allgather, for the rank that moves most."""
    fetches = 1 if plan.fetches_a_halo else 2
    return (fetches + 1) * plan.transfers.most_fetched * heads.key_heads * heads.head_bytes / links.speeds[0]


def _query_seconds(plan: BlockPlan, heads: Heads, links: Links) -> float:
    """On the link under Ulysses, for queries and outputs and their gradients."""
    return 4 * _query_bytes(plan, heads) * (1 - 1 / links.shape[-1]) / links.speeds[-1]


def _query_bytes(plan: BlockPlan, heads: Heads) -> int:
    """Of the largest shard's queries, or its output."""
    return max(plan.query_counts) * plan.mask.samples * heads.heads * heads.head_bytes // 2


def _busiest_rank(strategy: str, plan: BlockPlan, heads: Heads, links: Links) -> int:
    if strategy in ("ulysses", "hybrid"):
        return 0  # It has the most heads.
    keys = np.maximum(plan.transfers.served, plan.transfers.fetched)
    link = 3 * keys * heads.key_heads * heads.head_bytes / links.speeds[0]
    return int(np.argmax(np.array(plan.pairs, dtype=float) * heads.flops_per_pair / cost.FLOPS + link))


def _fetched(strategy: str, tuning: Tuning, plan: BlockPlan, heads: Heads) -> int:
    if strategy not in ("ring", "allgather"):
        return 0
    keys = plan.transfers.most_fetched
    if strategy == "ring":  # One step's, and the next one's.
        keys = min(keys, 2 * tuning.ranks_per_step * plan.transfers.largest // tuning.head_chunks)
    return keys * heads.key_heads * heads.head_bytes
