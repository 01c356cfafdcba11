"""Choose a strategy and its tuning, the same on every rank, by pricing the busiest rank's schedules."""

from typing import NamedTuple

import numpy as np

from ringattn.comm import Group
from ringattn.plan.steps import Plan
from ringattn.strategies import cost
from ringattn.strategies.job import Heads, Job, Links, Tuning
from ringattn.strategies.passes import BY_NAME, write_passes

STRATEGIES = ("auto", *BY_NAME)

ALLGATHER_LIMIT = 2 << 30  # Bytes of fetched keys beyond which "auto" keeps to the ring's fixed memory.
# Bytes. Only such queries run on side streams, which keep memory of their own, and a ring step may
# fetch this much even if it is more than a shard.
SMALL = 32 << 20
ALLGATHER_CHUNKS = 4  # More were never faster.
# Pairs of ranges. Ulysses sorts the tokens, and so needs one block a document however they are placed.
# It takes over a fragmented placement with about this many or more, even if another strategy was asked
# for. The ranges of a single sample are the user's own choice, so there the request holds for longer.
AFFORDABLE, AFFORDABLE_IF_ASKED = 1 << 12, 1 << 20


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
    if name != "ulysses" and _needs_ulysses(name, plan, links):
        reason = "the placement cuts the documents into too many ranges for the other strategies"
        return Choice("ulysses", _tuning("ulysses", plan, heads, links), reason)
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
    uneven = (max(plan.pairs) - plan.total_pairs / plan.size) * heads.flops_per_pair / cost.FLOPS
    if not plan.fetches_a_halo or uneven > 4 * _query_bytes(plan, heads) / links.speeds[0]:
        names.append("ulysses")
    best = (
        min(names, key=lambda name: estimate(name, plan, heads, links).price.expected)
        if names[1:]
        else names[0]
    )
    reason = f"it is predicted fastest at {links.speeds[0] / 1e9:g} GB/s"
    return Choice(best, _tuning(best, plan, heads, links), reason)


def estimates(plan: Plan, heads: Heads, links: Links) -> list[Estimate]:
    """Every strategy that fits the mesh and the placement."""
    if _needs_ulysses("ring", plan, links):
        return [estimate("ulysses", plan, heads, links)]
    names = ("hybrid",) if len(links.shape) == 2 else ("ring", "allgather", "ulysses")
    return [estimate(name, plan, heads, links) for name in names]


def estimate(strategy: str, plan: Plan, heads: Heads, links: Links) -> Estimate:
    tuning = _tuning(strategy, plan, heads, links)
    job = Job(plan, heads, links, _busiest_rank(strategy, plan, heads, links), tuning)
    operations = [op for builder in write_passes(strategy, job) for op in builder.operations]
    return Estimate(strategy, tuning, cost.price(operations, job), _fetched(strategy, tuning, plan, heads))


def _needs_ulysses(name: str, plan: Plan, links: Links) -> bool:
    plan = plan.pooled(links.shape[1]) if len(links.shape) == 2 else plan  # As hybrid's ring sees it.
    return plan.is_fragmented(AFFORDABLE if name == "auto" or plan.mask.samples > 1 else AFFORDABLE_IF_ASKED)


def _tuning(strategy: str, plan: Plan, heads: Heads, links: Links) -> Tuning:
    query_bytes, key_bytes = _query_bytes(plan, heads), heads.key_heads * heads.head_bytes
    arithmetic = plan.total_pairs / plan.size * heads.flops_per_pair / cost.FLOPS
    if strategy in ("ulysses", "hybrid"):
        ranks, speed = links.shape[-1], links.speeds[-1]
        ranks = plan.size if strategy == "ulysses" else ranks
        most = -(-(heads.heads if strategy == "ulysses" else heads.key_heads) // ranks)
        link = 4 * query_bytes * (ranks - 1) / ranks / speed  # Queries and outputs, and their gradients.
        chunks = cost.head_chunks(most, arithmetic, link, link * heads.key_heads / heads.heads)
        return Tuning(chunks, overlap=chunks > 1 and query_bytes <= chunks * SMALL and strategy == "ulysses")
    link = 0 if plan.fetches_a_halo else 3 * plan.transfers.most_fetched * key_bytes / links.speeds[0]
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


def _query_bytes(plan: Plan, heads: Heads) -> int:
    """Of the largest shard's queries, or its output."""
    return max(plan.query_counts) * plan.mask.samples * heads.heads * heads.head_bytes // 2


def _busiest_rank(strategy: str, plan: Plan, heads: Heads, links: Links) -> int:
    if strategy in ("ulysses", "hybrid"):
        return 0  # It has the most heads.
    keys = np.maximum(plan.transfers.served, plan.transfers.fetched)
    link = 3 * keys * heads.key_heads * heads.head_bytes / links.speeds[0]
    return int(np.argmax(np.array(plan.pairs, dtype=float) * heads.flops_per_pair / cost.FLOPS + link))


def _fetched(strategy: str, tuning: Tuning, plan: Plan, heads: Heads) -> int:
    if strategy not in ("ring", "allgather"):
        return 0
    keys = plan.transfers.most_fetched
    if strategy == "ring":  # One step's, and the next one's.
        keys = min(keys, 2 * tuning.ranks_per_step * plan.transfers.largest // tuning.head_chunks)
    return keys * heads.key_heads * heads.head_bytes
