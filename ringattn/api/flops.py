"""What `FlopCounterMode` counts for a call: the pairs that this rank's queries see.

A pair costs what torch counts for `scaled_dot_product_attention`. Pairs that only `attn_mask`,
a `mask_mod` or padding inside a document hides are counted, since they are computed.
"""

from ringattn.api.arguments import Config, Inputs
from ringattn.api.planning import alone
from ringattn.plan.pattern import Pattern
from ringattn.plan.sequence import Visibility
from ringattn.plan.steps import BlockPlan
from ringattn.sharders.batch_plan import BatchPlan
from ringattn.strategies.job import Heads, Job


def of_job(job: Job, backward: bool) -> int:
    return _count(job.plan, job.heads, job.rank, backward)


def of_arguments(
    inputs: Inputs,
    queries: BatchPlan | None,
    keys: BatchPlan | None,
    config: Config,
    pattern: Pattern | None,
    backward: bool,
) -> int:
    """It makes no `Call`, since fake and meta tensors have no kernel."""
    if queries is None:
        queries, keys = alone("query", inputs.query, config.layout), alone("key", inputs.key, config.layout)
    keys = keys or queries
    q, k, v = inputs.in_bhsd(config.layout)[:3]
    mask = Visibility(queries.sequence, keys.sequence, config.window, config.align == "bottom_right", pattern)
    heads = Heads(len(q) // mask.samples, q.shape[1], k.shape[1], q.shape[3], v.shape[3], q.dtype)
    return _count(BlockPlan(mask, queries.placement, keys.placement), heads, queries.group.rank, backward)


def _count(plan: BlockPlan, heads: Heads, rank: int, backward: bool) -> int:
    replicated = sum(block.pairs for block in plan.mask.blocks) - sum(plan.pairs)  # The ranks share these.
    pairs = plan.pairs[rank] + (replicated + rank) // plan.size
    sizes = 3 * heads.head_size + 2 * heads.value_size if backward else heads.head_size + heads.value_size
    return int(2 * heads.batch * heads.heads * pairs * sizes)
