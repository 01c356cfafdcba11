"""Choose a strategy, the same on every rank, and put it together."""

from typing import NamedTuple

import numpy as np

from ringattn.comm import Group
from ringattn.kernels.contract import Kernel
from ringattn.plan import cost
from ringattn.plan.heads import ulysses_rounds
from ringattn.plan.ring import RingPlan
from ringattn.plan.sequence import Mask
from ringattn.sharders.sharding import Sharding
from ringattn.strategies.ring import Ring
from ringattn.strategies.shuffle import Shuffle
from ringattn.strategies.ulysses import Ulysses

STRATEGIES = ("auto", "ring", "allgather", "ulysses", "hybrid")


class Choice(NamedTuple):
    name: str
    schedule: cost.Schedule
    reason: str
    estimates: list[cost.Estimate]

    @property
    def stages(self) -> int:
        return next((e.stages for e in self.estimates if e.strategy == self.name), 1)


def plan_of(queries: Sharding, keys: Sharding, window: tuple[int, int], bottom_right: bool) -> RingPlan:
    key = "plan", window, bottom_right, None if keys is queries else keys
    if key not in queries.cache:
        mask = Mask(queries.sequence, keys.sequence, window, bottom_right)
        queries.cache[key] = RingPlan(mask, queries.placement, keys.placement)
    return queries.cache[key]


def check_mesh(name: str, group: Group) -> None:
    if group.axes and name != "auto" and (name == "hybrid") != (len(group.axes) == 2):
        raise ValueError(
            f"strategy={name!r} does not fit a {len(group.axes)}-D mesh: 'hybrid' takes a 2-D mesh of shape "
            "(ring, Ulysses), and 'ring', 'allgather' and 'ulysses' a 1-D one. 'auto' takes either."
        )


def choose(name: str, sharding: Sharding, plan: RingPlan, heads: cost.Heads, has_lse: bool) -> Choice:
    group = sharding.group
    check_mesh(name, group)
    if group.size == 1:
        return Choice("ring", cost.Schedule(), "there is one rank, so nothing moves", [])
    whole_queries, whole_keys = plan.mask.queries.all_replicated, plan.mask.keys.all_replicated
    if (whole_queries or whole_keys) and (has_lse or not any(plan.mask.queries.replicated)):
        return Choice(
            "ring", cost.Schedule(), "queries or keys are replicated, so no key moves under any strategy", []
        )
    speed = sharding.link_speed[-1] * 1e9
    if len(group.axes) == 2:
        estimate = cost.hybrid(plan, heads, sharding.link_speed[0] * 1e9, speed, group.shape[1])
        return Choice("hybrid", estimate.schedule, "the mesh is 2-D", [estimate])
    estimates = cost.estimates(plan, heads, speed)
    reason = "it was asked for"
    if name == "auto" and not has_lse:
        name, reason = "ulysses", "the kernel gives no log-sum-exp to merge by"
    elif name == "auto":
        name, reason = cost.fastest(estimates).strategy, f"it is predicted fastest at {speed / 1e9:g} GB/s"
    return Choice(name, next(e.schedule for e in estimates if e.strategy == name), reason, estimates)


def build(
    choice: Choice,
    queries: Sharding,
    keys: Sharding,
    plan: RingPlan,
    heads: cost.Heads,
    kernel: Kernel,
    *,
    with_lse: bool,
    one_mask_row: bool,
    keep: bool,
) -> Ring | Ulysses:
    group = queries.group
    if choice.name in ("ring", "allgather"):
        return Ring(group, plan, kernel, choice.schedule, keeps=keep and plan.fetches_a_halo)

    inner, outer = group.along(-1), group.along(0) if choice.name == "hybrid" else Group()
    if inner.size == 1:
        return Ring(outer, plan, kernel, cost.Schedule())
    own = slice(outer.rank * inner.size, (outer.rank + 1) * inner.size)
    q_shuffle, k_shuffle = (
        Shuffle.of_sequence(inner, s.placement[own], s.sequence.replicated) for s in (queries, keys)
    )
    mask_shuffle, mask_rows = q_shuffle, None
    if one_mask_row:
        mask_shuffle = Shuffle.of_one_row_each(inner)
        mask_rows = np.repeat(np.arange(inner.size), q_shuffle.counts)[q_shuffle.inward.positions]
    ring = Ring(outer, plan.pooled(inner.size), kernel, cost.Schedule(), mask_rows=mask_rows)
    rounds = ulysses_rounds(
        heads.heads, heads.key_heads, inner.size, choice.schedule.head_groups, share_keys=outer.size == 1
    )
    return Ulysses(ring, rounds, q_shuffle, k_shuffle, mask_shuffle, with_lse, choice.schedule.overlap)
