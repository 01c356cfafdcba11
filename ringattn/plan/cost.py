"""Predicted seconds of a forward and backward pass under each strategy, on the slowest rank.

It uses nothing that could differ between ranks, not even which kernels they have. The constants
are fitted to the benchmark on an H100; only their ratios matter for the choice.
"""

from typing import NamedTuple

import numpy as np

from ringattn.plan.heads import ulysses_rounds
from ringattn.plan.ranges import length
from ringattn.plan.ring import Piece, RingPlan

FLOPS = 570e12
MEMORY = 2.4e12  # Bytes a second that copies and merges read or write.
LATENCY = 10e-6  # Of one transfer.
CALL = 60e-6  # What the GPU loses to one more kernel call, forward and backward.
ROUND = 9e-9  # What it loses for each token to one more round of heads, whose last tiles run alone.
# Python's time for the whole call, for a step of the ring, and for a round of Ulysses.
HOST_CALL, HOST_STEP, HOST_ROUND = 800e-6, 700e-6, 1100e-6
RAGGED = 2.2  # How much dearer calls and copies are with documents or a window.
FORWARD = 2 / 7  # The forward pass's share of the arithmetic.
ALLGATHER_LIMIT = 2 << 30  # Bytes of fetched keys beyond which "auto" keeps to the ring's fixed memory.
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


def ring(plan: RingPlan, heads: Heads, speed: float) -> Estimate:
    ranks, steps = np.arange(plan.size), len(plan.distances)
    key_bytes = heads.key_heads * heads.head_bytes
    largest = [int(plan.traffic[ranks, ranks - distance].max()) * key_bytes for distance in plan.distances]
    link = sum(largest) / speed + steps * LATENCY
    # Ranks wait for each other at every step, so each step lasts as long as its busiest rank's.
    each_step = (2 * CALL + 16 * _query_pass(plan, heads)) * _raggedness(plan)
    work = _work(plan, heads) * _step_imbalance(plan) + steps * each_step
    forward = max(FORWARD * work, link + FORWARD * work / (steps + 1))
    backward = max((1 - FORWARD) * work + 2 * link / max(steps, 1), 2 * link)
    seconds = max(forward + backward, HOST_CALL + steps * HOST_STEP * _raggedness(plan))
    return Estimate("ring", seconds, Schedule(), _sent(plan, key_bytes), 2 * max(largest, default=0))


def allgather(plan: RingPlan, heads: Heads, speed: float) -> Estimate:
    key_bytes = heads.key_heads * heads.head_bytes
    largest = int(max(plan.traffic.sum(0).max(), plan.traffic.sum(1).max())) * key_bytes
    if not largest:
        return ring(plan, heads, speed)._replace(strategy="allgather")

    def estimate(groups: int) -> Estimate:
        link = largest / speed + groups * LATENCY
        calls = groups * (2 * CALL + ROUND * largest / key_bytes / 2)
        copies = 8 * _query_pass(plan, heads) + 10 * largest / MEMORY
        work = _work(plan, heads) + (calls + copies) * _raggedness(plan)
        local = work * _local_share(plan)
        remote = work - local
        forward = max(
            max(FORWARD * local, link / groups) + FORWARD * remote, link + FORWARD * remote / groups
        )
        # Local blocks run beside the last return, and with several groups beside the first fetch too.
        ends = 2 * link / groups if groups > 1 else link + max(link, (1 - FORWARD) * local)
        backward = max(
            (1 - FORWARD) * remote + max(ends, (1 - FORWARD) * local),
            2 * link + (1 - FORWARD) * remote / groups,
        )
        seconds = max(
            forward + backward, HOST_CALL + HOST_ROUND + 2 * (groups - 1) * HOST_STEP * _raggedness(plan)
        )
        return Estimate(
            "allgather",
            seconds,
            Schedule(groups, plan.size),
            _sent(plan, key_bytes),
            min(largest, 2 * largest // groups),
        )

    return min((estimate(n) for n in HEAD_GROUPS if n <= heads.key_heads), key=_seconds)


def ulysses(plan: RingPlan, heads: Heads, speed: float) -> Estimate:
    own = _own_heads(heads, plan.size)
    work = sum(block.pairs for block in plan.mask.blocks) * own.flops_per_pair / FLOPS
    options = (_exchange(plan, own, speed, plan.size, n, work) for n in HEAD_GROUPS if n <= own.heads)
    return min(options, key=_seconds)


def hybrid(plan: RingPlan, heads: Heads, ring_speed: float, speed: float, ranks: int) -> Estimate:
    """Ulysses among `ranks` ranks at `speed`, around a ring."""
    own, pooled = _own_heads(heads, ranks), plan.pooled(ranks)

    def estimate(groups: int) -> Estimate:
        part = own._replace(heads=-(-own.heads // groups), key_heads=-(-own.key_heads // groups))
        inner = ring(pooled, part, ring_speed)
        outer = _exchange(plan, own, speed, ranks, groups, groups * inner.seconds)
        return outer._replace(strategy="hybrid", sent=outer.sent + groups * inner.sent, fetched=inner.fetched)

    return min((estimate(n) for n in HEAD_GROUPS if n <= own.key_heads), key=_seconds)


def _own_heads(heads: Heads, ranks: int) -> Heads:
    """The most that one of `ranks` Ulysses ranks has."""
    rounds = ulysses_rounds(heads.heads, heads.key_heads, ranks, 1, share_keys=False)
    key_heads = max(sum(length([group.keys]) for group in own) for own in zip(*rounds, strict=True))
    return heads._replace(heads=-(-heads.heads // ranks), key_heads=key_heads)


def _exchange(plan: RingPlan, own: Heads, speed: float, ranks: int, groups: int, work: float) -> Estimate:
    """Ulysses' transfers and copies, in `groups` rounds around `work` seconds of attention."""
    tokens, key_tokens = (ranks * max(map(_tokens, side)) for side in (plan.queries, plan.keys))
    queries, keys = tokens * own.heads * own.head_bytes, key_tokens * own.key_heads * own.head_bytes
    away = (ranks - 1) / ranks
    uneven = _is_packed(plan) or any(block.cut_right for block in plan.mask.blocks)
    busy = work + groups * CALL + (groups - 1) * tokens * ROUND * uneven + 13 * (queries + keys) / MEMORY
    link = away * (queries + keys) / speed + 3 * groups * LATENCY
    # In each pass the first round's arrival and the last round's return are not hidden.
    exposed = away * (queries / groups + keys / min(groups, own.key_heads)) / speed + 3 * LATENCY
    seconds = sum(max(share * busy + exposed, link) for share in (FORWARD, 1 - FORWARD))
    seconds = max(seconds, HOST_CALL + groups * HOST_ROUND)
    return Estimate("ulysses", seconds, Schedule(groups), round(2 * away * (queries + keys)))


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


def _work(plan: RingPlan, heads: Heads) -> float:
    return max(plan.pairs) * heads.flops_per_pair / FLOPS


def _query_pass(plan: RingPlan, heads: Heads) -> float:
    """Reading or writing one rank's output once."""
    return max(map(_tokens, plan.queries)) * heads.heads * heads.head_bytes / 2 / MEMORY


def _sent(plan: RingPlan, key_bytes: int) -> int:
    return int(plan.sent.max()) * key_bytes


def _local_share(plan: RingPlan) -> float:
    """Roughly, the share of the work that needs no fetched key."""
    own = max(map(_tokens, plan.keys)) / 2
    return own / (own + plan.traffic.sum(1).max())


def _is_packed(plan: RingPlan) -> bool:
    return len(plan.mask.blocks) > plan.mask.rows


def _raggedness(plan: RingPlan) -> float:
    return RAGGED if _is_packed(plan) or any(block.cut_left for block in plan.mask.blocks) else 1.0


def _step_imbalance(plan: RingPlan) -> float:
    """Roughly, how unevenly the ranks' work falls on the ring's steps. Zigzag on one document gives 1."""
    if not _is_packed(plan) or not plan.distances:
        return 1.0
    ranks = np.arange(plan.size)
    by_step = np.stack([plan.traffic[ranks, ranks - distance] for distance in plan.distances])
    return float((by_step.max(1).sum() / by_step.sum(0).max()) ** 0.5)
