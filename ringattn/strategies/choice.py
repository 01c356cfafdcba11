"""Choose a strategy and its tuning, the same on every rank, by pricing the busiest rank's schedules."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ringattn.comm import Group
from ringattn.plan.ranges import length
from ringattn.plan.steps import Plan
from ringattn.strategies import cost
from ringattn.strategies.job import Job, Tuning
from ringattn.strategies.passes import Heads, Passes

STRATEGIES = ("auto", "ring", "allgather", "ulysses", "hybrid")

ALLGATHER_LIMIT = 2 << 30  # Bytes of fetched keys beyond which "auto" keeps to the ring's fixed memory.
# Bytes. Only such queries run on side streams, which keep memory of their own, and a ring step may
# fetch this much even if it is more than a shard.
SMALL = 32 << 20
HEAD_CHUNKS = (1, 2, 4, 8)
ALLGATHER_CHUNKS = 4  # More were never faster.


class Links(NamedTuple):
    """A mesh, as the cost model sees it."""

    shape: tuple[int, ...]
    speeds: tuple[float, ...]  # Bytes a second, along each dimension.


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
        best = fastest(plan, heads, links)
        return Choice(
            best.strategy, best.tuning, f"it is predicted fastest at {links.speeds[0] / 1e9:g} GB/s"
        )
    return Choice(name, estimate(name, plan, heads, links).tuning, reason)


def fastest(plan: Plan, heads: Heads, links: Links) -> Estimate:
    """What "auto" takes on a 1-D mesh."""
    # Allgather moves the ring's bytes in fewer steps. The ring can win only on memory, or where
    # allgather has too few key heads to cut into chunks.
    names = ["allgather"] if _fetched("allgather", Tuning(), plan, heads) <= ALLGATHER_LIMIT else []
    if not names or (heads.key_heads < ALLGATHER_CHUNKS and plan.distances):
        names.append("ring")
    best = min((estimate(name, plan, heads, links) for name in names), key=_expected)
    return min(best, estimate("ulysses", plan, heads, links, to_beat=_expected(best)), key=_expected)


def estimates(plan: Plan, heads: Heads, links: Links) -> list[Estimate]:
    """Every strategy that fits the mesh."""
    names = ("hybrid",) if len(links.shape) == 2 else ("ring", "allgather", "ulysses")
    return [estimate(name, plan, heads, links) for name in names]


def estimate(strategy: str, plan: Plan, heads: Heads, links: Links, to_beat: float = math.inf) -> Estimate:
    """The strategy with its best tuning. The search gives up once none could take less than `to_beat`."""
    job = Job(plan, _busiest_rank(strategy, plan, heads, links), *links)
    best = None
    for tuning in _tunings(strategy, plan, heads, links):
        passes = Passes(strategy, job._replace(tuning=tuning), heads)
        price = cost.price(passes.forward.operations + passes.backward.operations, job)
        if best is not None and price.expected >= best.price.expected:
            break
        best = Estimate(strategy, tuning, price, _fetched(strategy, tuning, plan, heads))
        if price.busiest >= to_beat or price.cpu * max(cost.CPU_SLOWDOWNS) > 1.5 * price.gpu:
            break
    assert best is not None
    return best


def _expected(estimate: Estimate) -> float:
    return estimate.price.expected


def _tunings(strategy: str, plan: Plan, heads: Heads, links: Links) -> Iterator[Tuning]:
    """From the fewest operations to the most."""
    tokens = max(length(piece.span for piece in pieces) for pieces in plan.queries)
    query_bytes = tokens * heads.heads * heads.head_bytes // 2
    if strategy == "ring":
        overlap = query_bytes <= SMALL and bool(plan.distances)
        if len(plan.distances) >= 4:  # Two ranks a step halve the merges.
            if 2 * int(plan.traffic.max()) * heads.key_heads * heads.head_bytes <= SMALL:
                yield Tuning(1, 2, overlap)
            elif heads.key_heads % 2 == 0:
                yield Tuning(2, 2, overlap)  # Half the heads, to hold no more than with one rank a step.
        yield Tuning(1, 1, overlap)
        return
    most = {
        "allgather": min(heads.key_heads, ALLGATHER_CHUNKS) if plan.distances else 1,
        "ulysses": -(-heads.heads // plan.size),
        "hybrid": -(-heads.key_heads // links.shape[-1]) if links.shape[-1] > 1 else 1,
    }[strategy]
    for count in HEAD_CHUNKS:
        if count <= most:
            yield Tuning(count, overlap=count > 1 and query_bytes <= count * SMALL and strategy != "hybrid")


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
