"""Predicted seconds of a forward and backward pass under each strategy, on the slowest rank.

It uses nothing that could differ between ranks, not even which kernels they have. The constants
are fitted to the benchmark on an H100; only their ratios matter for the choice.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from ringattn.plan.heads import ulysses_rounds
from ringattn.plan.ranges import length
from ringattn.plan.ring import Piece, RingPlan

FLOPS, RAGGED_FLOPS = 560e12, 470e12  # Of cuDNN, and with documents or a window of ringattn's own kernel.
MEMORY = 2.4e12  # Bytes a second that copies and merges read or write.
LATENCY = 10e-6  # Of one transfer.
WAIT = 75e-6  # Until a ring step's transfer, which starts beside a kernel, gets its multiprocessors.
CALL = 120e-6  # What the GPU loses to one more kernel call, forward and backward.
# A call's last tiles run alone, unless calls overlap. That loses this much a call, and this much for
# each token of one more round of heads.
TAIL, ROUND = 65e-6, 6e-9
# Passes over memory: of fetched keys, of a rank's output at each ring step, and of what Ulysses moves.
KEY_PASSES, STEP_PASSES, SHUFFLE_PASSES = 14, 8, 6
# Python's time for a call of one step, for each further step, and for each further group of heads.
HOST_CALL, HOST_STEP, HOST_GROUP = 1600e-6, 550e-6, 600e-6
HOST_OVERLAP = 1.1  # How much dearer changing streams makes it.
RAGGED = 1.9  # How much dearer calls and copies are with documents or a window.
FORWARD = 2 / 7  # The forward pass's share of the arithmetic.
ALLGATHER_LIMIT = 2 << 30  # Bytes of fetched keys beyond which "auto" keeps to the ring's fixed memory.
# Bytes. Only such queries run on side streams, which keep memory of their own, and a ring step may
# fetch this much even if it is more than a shard.
SMALL = 32 << 20
HEAD_GROUPS = (1, 2, 4, 8)


class Heads(NamedTuple):
    batch: int  # One, where the plan lays the batch's rows end to end.
    heads: int
    key_heads: int
    head_size: int
    value_size: int
    itemsize: int

    @property
    def flops_per_pair(self) -> float:
        return 7.0 * self.batch * self.heads * (self.head_size + self.value_size)

    @property
    def head_bytes(self) -> int:
        """Of one token's key and value, or query and output, for one head."""
        return self.batch * (self.head_size + self.value_size) * self.itemsize


class Schedule(NamedTuple):
    """How a strategy cuts its work into steps."""

    head_groups: int = 1
    ranks_a_step: int = 1  # That a ring fetches from.
    overlap: bool = False  # Whether successive steps' kernels run side by side.


class Estimate(NamedTuple):
    strategy: str
    seconds: float
    schedule: Schedule = Schedule()
    sent: int = 0  # Bytes, by the rank that sends most.
    fetched: int = 0  # Bytes of remote keys that one rank holds at once.
    stages: int = 1  # That a rank's arithmetic is cut into.


def ring(plan: RingPlan, heads: Heads, speed: float) -> Estimate:
    """Fetching from two ranks a step halves the merges. It takes half the heads, unless shards are small."""
    cuts = [(1, 1)]
    if len(plan.distances) >= 4:
        shard = int(plan.traffic.max()) * heads.key_heads * heads.head_bytes
        cuts += [(1, 2)] if 2 * shard <= SMALL else [(2, 2)] * (heads.key_heads % 2 == 0)
    small = _query_bytes(plan, heads) <= SMALL
    schedules = [Schedule(*cut, overlap) for cut in cuts for overlap in _overlaps(small)]
    return _best_fetching("ring", plan, heads, speed, schedules)


def allgather(plan: RingPlan, heads: Heads, speed: float) -> Estimate:
    most = min(heads.key_heads, 4)  # More were never faster.
    schedules = _by_head_groups(most, _query_bytes(plan, heads), ranks_a_step=plan.size)
    return _best_fetching("allgather", plan, heads, speed, schedules)


def _best_fetching(
    strategy: str, plan: RingPlan, heads: Heads, speed: float, schedules: list[Schedule]
) -> Estimate:
    arithmetic = max(plan.pairs) * heads.flops_per_pair / _flops(plan)
    if not plan.distances:
        return Estimate(strategy, max(arithmetic, HOST_CALL))
    key_bytes, local_share = heads.key_heads * heads.head_bytes, _local_share(plan)
    ragged = RAGGED if _is_ragged(plan) else 1
    total = int(plan.by_distance.sum(1).max())
    fetches = 1 if plan.fetches_a_halo else 2
    sent = int(plan.sent.max()) * key_bytes
    query_bytes = _query_bytes(plan, heads)

    @cache
    def loads(ranks_a_step: int) -> list[int]:
        """Each step lasts as long as its busiest rank's."""
        starts = range(0, len(plan.distances), ranks_a_step)
        return np.add.reduceat(plan.by_distance, starts, axis=1).max((0, 2)).tolist()

    def estimate(schedule: Schedule) -> Estimate:
        groups, ranks_a_step, overlap = schedule
        keys = loads(ranks_a_step)
        count = groups * len(keys)
        link = sum(keys) * key_bytes / speed + count * (LATENCY + WAIT * (len(keys) > 1))
        first, last = (keys[i] * key_bytes / groups / speed + LATENCY for i in (0, -1))
        losses = _losses(count, groups * total / 2, overlap) * ragged
        copies = (KEY_PASSES * total * key_bytes * ragged + STEP_PASSES * len(keys) * query_bytes) / MEMORY
        # With documents, the ranks that move more in a step also compute more, and the others wait.
        imbalance = (sum(keys) / total) ** 0.5 if _is_packed(plan) else 1
        work = arithmetic * imbalance + losses + copies
        local, remote = work * local_share, work * (1 - local_share)
        forward = max(max(FORWARD * local, first) + FORWARD * remote, link + FORWARD * remote / count)
        # Local blocks run beside the last return, and with several groups beside the first fetch too.
        local, remote, waited = (1 - FORWARD) * local, (1 - FORWARD) * remote, first * (fetches - 1)
        last *= 1 + overlap * 2 / count  # With overlap, a return may wait for the next call's last tiles.
        ends = max(waited + last, local) if groups > 1 else waited + max(last, local)
        backward = max(remote + ends, fetches * link + remote / count / (2 if len(keys) == 1 < groups else 1))
        host = _host(count, groups, overlap)
        held = total if len(keys) == 1 else 2 * max(keys) // groups
        return Estimate(
            strategy, _slower(forward + backward, host), schedule, sent, held * key_bytes, count + 1
        )

    return min(map(estimate, schedules), key=_seconds)


def ulysses(plan: RingPlan, heads: Heads, speed: float) -> Estimate:
    own = _own_heads(heads, plan.size)
    work = sum(block.pairs for block in plan.mask.blocks) * own.flops_per_pair / _flops(plan)
    schedules = _by_head_groups(own.heads, _query_bytes(plan, own) * plan.size)
    return min((_exchange(plan, own, speed, plan.size, s, work) for s in schedules), key=_seconds)


def hybrid(plan: RingPlan, heads: Heads, ring_speed: float, speed: float, ranks: int) -> Estimate:
    """Ulysses among `ranks` ranks at `speed`, around a ring."""
    own, pooled = _own_heads(heads, ranks), plan.pooled(ranks)

    def estimate(groups: int) -> Estimate:
        part = own._replace(heads=-(-own.heads // groups), key_heads=-(-own.key_heads // groups))
        inner = _best_fetching("ring", pooled, part, ring_speed, [Schedule()])
        outer = _exchange(plan, own, speed, ranks, Schedule(groups), groups * inner.seconds)
        sent = outer.sent + groups * inner.sent
        return Estimate("hybrid", outer.seconds, outer.schedule, sent, inner.fetched, groups * inner.stages)

    return min((estimate(n) for n in HEAD_GROUPS if n <= own.key_heads), key=_seconds)


def _own_heads(heads: Heads, ranks: int) -> Heads:
    """The most that one of `ranks` Ulysses ranks has."""
    rounds = ulysses_rounds(heads.heads, heads.key_heads, ranks, 1, share_keys=False)
    key_heads = max(sum(length([group.keys]) for group in own) for own in zip(*rounds, strict=True))
    return heads._replace(heads=-(-heads.heads // ranks), key_heads=key_heads)


def _exchange(
    plan: RingPlan, own: Heads, speed: float, ranks: int, schedule: Schedule, work: float
) -> Estimate:
    """Ulysses' transfers and copies, in rounds around `work` seconds of attention."""
    groups, _, overlap = schedule
    tokens, key_tokens = (ranks * max(map(_tokens, side)) for side in (plan.queries, plan.keys))
    queries, keys = tokens * own.heads * own.head_bytes, key_tokens * own.key_heads * own.head_bytes
    away = (ranks - 1) / ranks
    uneven = _is_packed(plan) or any(block.cut_right for block in plan.mask.blocks)
    losses = _losses(groups, (groups - 1) * tokens * uneven, overlap)
    busy = work + losses + SHUFFLE_PASSES * (queries + keys) / MEMORY
    link = away * (queries + keys) / speed + 3 * groups * LATENCY
    # In each pass the first round's arrival and the last round's return are not hidden, nor with
    # overlap all of the one before.
    ends = queries / groups * (1 + overlap / groups / 2) + keys / min(groups, own.key_heads)
    seconds = sum(
        max(share * busy + away * ends / speed + 3 * LATENCY, link) for share in (FORWARD, 1 - FORWARD)
    )
    host = _host(groups, groups, overlap)
    return Estimate(
        "ulysses", _slower(seconds, host), schedule, round(2 * away * (queries + keys)), stages=groups
    )


def estimates(plan: RingPlan, heads: Heads, speed: float) -> list[Estimate]:
    """Every strategy of a 1-D mesh. `speed` is in bytes a second."""
    return [ring(plan, heads, speed), allgather(plan, heads, speed), ulysses(plan, heads, speed)]


def fastest(options: list[Estimate]) -> Estimate:
    return min(
        (e for e in options if e.strategy != "allgather" or e.fetched <= ALLGATHER_LIMIT), key=_seconds
    )


def _seconds(estimate: Estimate) -> float:
    return estimate.seconds


def _tokens(pieces: list[Piece]) -> int:
    return sum(piece.stop - piece.start for piece in pieces)


def _losses(calls: int, tokens: float, overlap: bool) -> float:
    """To cutting the work up: into calls, and into rounds of heads over so many tokens in all."""
    return calls * CALL + (calls * TAIL + tokens * ROUND) * (not overlap)


def _host(steps: int, groups: int, overlap: bool) -> float:
    more = (steps - 1) * HOST_STEP + (groups - 1) * HOST_GROUP
    return (HOST_CALL + more) * (HOST_OVERLAP if overlap else 1)


def _slower(gpu: float, host: float) -> float:
    """A little above the larger where they are close, since hosts differ."""
    return (gpu**10 + host**10) ** 0.1


def _by_head_groups(most: int, query_bytes: int, ranks_a_step: int = 1) -> list[Schedule]:
    return [
        Schedule(groups, ranks_a_step, overlap)
        for groups in HEAD_GROUPS
        if groups <= most
        for overlap in _overlaps(groups > 1 and query_bytes <= groups * SMALL)
    ]


def _overlaps(allowed: bool) -> tuple[bool, ...]:
    return (False, True) if allowed else (False,)


def _query_bytes(plan: RingPlan, heads: Heads) -> int:
    """Of the largest shard's queries, or its output."""
    return max(map(_tokens, plan.queries)) * heads.heads * heads.head_bytes // 2


def _local_share(plan: RingPlan) -> float:
    """Roughly, the share of the work that needs no fetched key."""
    own = max(map(_tokens, plan.keys)) / 2
    return own / (own + plan.traffic.sum(1).max())


def _is_packed(plan: RingPlan) -> bool:
    return len(plan.mask.blocks) > plan.mask.rows


def _is_ragged(plan: RingPlan) -> bool:
    return _is_packed(plan) or any(block.cut_left for block in plan.mask.blocks)


def _flops(plan: RingPlan) -> float:
    return RAGGED_FLOPS if _is_ragged(plan) else FLOPS
