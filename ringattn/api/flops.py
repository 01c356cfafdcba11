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


def of_job(job: Job, index_heads: int, backward: bool) -> int:
    most = job.mask.shape[3] // index_heads if job.mask and index_heads else None
    return _count(job.plan, job.heads, job.rank, backward, most)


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
    rows, plan = inputs.attn_mask, BlockPlan(mask, queries.placement, keys.placement)
    most = rows.shape[3] // config.index_heads if rows is not None and config.index_heads else None
    return _count(plan, heads, queries.group.rank, backward, most)


def _count(plan: BlockPlan, heads: Heads, rank: int, backward: bool, most_keys: int | None) -> int:
    replicated = sum(block.pairs for block in plan.mask.blocks) - sum(plan.pairs)  # The ranks share these.
    pairs = plan.pairs[rank] + (replicated + rank) // plan.size
    if most_keys is not None:
        pairs = min(pairs, most_keys * plan.query_counts[rank] * plan.mask.samples)
    sizes = 3 * heads.head_size + 2 * heads.value_size if backward else heads.head_size + heads.value_size
    return int(2 * heads.batch * heads.heads * pairs * sizes)
