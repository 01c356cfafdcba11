"""Choose a strategy and its tuning, the same on every rank, by pricing the busiest rank's schedules."""

from typing import NamedTuple

import numpy as np

from ringattn.comm import Group
from ringattn.plan.ranges import length
from ringattn.plan.steps import Plan
from ringattn.strategies import cost
from ringattn.strategies.job import Heads, Job, Links, Tuning
from ringattn.strategies.passes import BY_NAME, write_passes

STRATEGIES = ("auto", *BY_NAME)

ALLGATHER_LIMIT = 2 << 30  # Bytes of fetched keys beyond which "auto" keeps to the ring's fixed memory.
# Bytes. Only such queries run on side streams, which keep memory of their own, and a ring step may
# fetch this much even if it is more than a shard.
SMALL = 32 << 20
NEARLY_EVEN = 1.2  # The busiest rank's work over the mean.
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


def choose(name: str, plan: Plan, heads: Heads, links: Links, has_lse: bool = True) -> Choice:
    queries, keys = plan.mask.queries, plan.mask.keys
    if plan.size == 1:
        return Choice("ring", Tuning(), "there is one rank, so nothing moves")
    if (queries.all_replicated or keys.all_replicated) and (has_lse or not any(queries.replicated)):
        return Choice("ring", Tuning(), "queries or keys are replicated, so no key moves under any strategy")
    if len(links.shape) == 2:
        name, reason = "hybrid", "the mesh is 2-D"
    elif name != "auto":
        reason = "it was asked for"
    elif not has_lse:
        name, reason = "ulysses", "the kernel gives no log-sum-exp to merge by"
    else:
        return fastest(plan, heads, links)
    return Choice(name, _tuning(name, plan, heads, links), reason)


def fastest(plan: Plan, heads: Heads, links: Links) -> Choice:
    """What "auto" takes on a 1-D mesh. To save planning time, it prices only those that could win."""
    names = ["allgather"] if _fetched("allgather", Tuning(), plan, heads) <= ALLGATHER_LIMIT else []
    # Allgather moves the ring's bytes in fewer steps. The ring can win only on memory, or where
    # allgather has too few key heads to cut into chunks.
    if not names or (heads.key_heads < ALLGATHER_CHUNKS and not plan.fetches_a_halo):
        names.append("ring")
    # Beside a halo, Ulysses moves far more and makes every rank wait. It can only even out the work.
    if not plan.fetches_a_halo or max(plan.pairs) * plan.size > NEARLY_EVEN * sum(plan.pairs):
        names.append("ulysses")
    best = (
        min(names, key=lambda name: estimate(name, plan, heads, links).price.expected)
        if names[1:]
        else names[0]
    )
    reason = f"it is predicted fastest at {links.speeds[0] / 1e9:g} GB/s"
    return Choice(best, _tuning(best, plan, heads, links), reason)


def estimates(plan: Plan, heads: Heads, links: Links) -> list[Estimate]:
    """Every strategy that fits the mesh."""
    names = ("hybrid",) if len(links.shape) == 2 else ("ring", "allgather", "ulysses")
    return [estimate(name, plan, heads, links) for name in names]


def estimate(strategy: str, plan: Plan, heads: Heads, links: Links) -> Estimate:
    tuning = _tuning(strategy, plan, heads, links)
    job = Job(plan, heads, links, _busiest_rank(strategy, plan, heads, links), tuning)
    operations = [op for builder in write_passes(strategy, job) for op in builder.operations]
    return Estimate(strategy, tuning, cost.price(operations, job), _fetched(strategy, tuning, plan, heads))


def _tuning(strategy: str, plan: Plan, heads: Heads, links: Links) -> Tuning:
    tokens = max(length(piece.span for piece in pieces) for pieces in plan.queries)
    query_bytes, key_bytes = tokens * heads.heads * heads.head_bytes // 2, heads.key_heads * heads.head_bytes
    if strategy == "ring":
        overlap = query_bytes <= SMALL and bool(plan.distances)
        # Two ranks a step halve the merges. Large shards then go in two chunks, to hold no more than before.
        chunks = 1 if 2 * int(plan.traffic.max()) * key_bytes <= SMALL else 2
        in_pairs = len(plan.distances) >= 4 and heads.key_heads % chunks == 0
        return Tuning(chunks, 2, overlap) if in_pairs else Tuning(1, 1, overlap)
    if strategy == "allgather":
        most = min(heads.key_heads, ALLGATHER_CHUNKS)
        moved = 0 if plan.fetches_a_halo else 3 * int(plan.traffic.sum(1).max()) * key_bytes
    else:
        most = -(-(heads.heads if strategy == "ulysses" else heads.key_heads) // links.shape[-1])
        moved = 4 * query_bytes * (links.shape[-1] - 1) // links.shape[-1]
    arithmetic = sum(plan.pairs) / plan.size * heads.flops_per_pair / cost.FLOPS
    chunks = cost.head_chunks(moved / links.speeds[-1], arithmetic, most)
    return Tuning(chunks, overlap=chunks > 1 and query_bytes <= chunks * SMALL and strategy != "hybrid")


def _busiest_rank(strategy: str, plan: Plan, heads: Heads, links: Links) -> int:
    if strategy in ("ulysses", "hybrid"):
        return 0  # It has the most heads.
    keys = np.maximum(plan.traffic.sum(0), plan.traffic.sum(1))
    link = 3 * keys * heads.key_heads * heads.head_bytes / links.speeds[0]
    return int(np.argmax(np.array(plan.pairs, dtype=float) * heads.flops_per_pair / cost.FLOPS + link))


def _fetched(strategy: str, tuning: Tuning, plan: Plan, heads: Heads) -> int:
    if strategy not in ("ring", "allgather"):
        return 0
    keys = int(plan.traffic.sum(1).max())
    if strategy == "ring":  # One step's, and the next one's.
        keys = min(keys, 2 * tuning.ranks_per_step * int(plan.traffic.max()) // tuning.head_chunks)
    return keys * heads.key_heads * heads.head_bytes
