"""A sparse indexer over a whole sequence: each rank scores its own queries against all index keys."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ringattn._torch.compiler import uncompiled
from ringattn.api.attention import autocast
from ringattn.api.kept import keeper
from ringattn.layers.call import Tensors, around_filler, check_call
from ringattn.layers.neighbours import Groups
from ringattn.plan.limits import integer
from ringattn.sharders import Sharder, plan_of
from ringattn.tensors import default_generator


@uncompiled
@around_filler("query", "key", "weights", fill=-1)
def top_keys(
    query: Tensor,
    key: Tensor,
    weights: Tensor,
    sharder: Sharder,
    count: int,
    *,
    group_size: int = 1,
    pool: Callable[[Tensor], Tensor] | None = None,
) -> Tensor:
    """Choose each query's keys as DeepSeek's lightning indexer does, for `attention(..., indices=)`.

    Every rank of the sharder's mesh calls it. A query chooses among the valid tokens of its document, up to
    itself, by the sum over heads of `weight * relu(query . key)`. Of two equal scores, the earlier key wins.

    Args:
        query: This rank's shard, `[batch, tokens, heads, size]`.
        key: `[batch, tokens, size]`. With `pool` it may have any size.
        weights: `[batch, tokens, heads]`.
        sharder: With zigzag or balanced shards, every rank scores as many pairs.
        count: How many keys, or groups, a query keeps.
        group_size: Above 1, a query chooses among whole groups of so many keys. It also gets the keys of
            its own unfinished group.
        pool: From `[groups, group_size, size]` to a key for each group. By default their mean.

    Returns:
        `[batch, tokens, (count + 1) * group_size - 1]` in int32, with -1 for none. It has no gradient.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: The shapes do not fit, the sharder has replicated tokens, or the ranks disagree.

    Example:
        sharder = ringattn.ZigzagSharder(mesh, 100)
        q, k = (torch.randn(1, sharder.local_len, heads, 32, device=device) for heads in (4, 1))
        indices = ringattn.layers.top_keys(q, k[:, :, 0], q[..., 0].abs(), sharder, 16)
        out = ringattn.attention(q, k, k, sharder, indices=indices, is_causal=True, layout="bshd")
    """

    def check(_: dict[str, int]) -> None:
        if integer(count, "count") < 1 or integer(group_size, "group_size") < 1:
            raise ValueError(f"count is {count} and group_size {group_size}; expected at least 1.")
        if pool is not None and not callable(pool):
            raise TypeError(f"pool must be a function or None; got {type(pool).__name__}.")
        if any(plan_of(sharder).sequence.replicated):
            raise ValueError("An indexer takes no replicated tokens, for which the ranks could choose apart.")

    def choose() -> Tensor:
        tensors: Tensors = {
            "query": (query, "batch tokens heads size"),
            "key": (key, f"batch tokens {'size' if pool is None else 'width'}"),
            "weights": (weights, "batch tokens heads"),
        }
        check_call("top_keys", sharder, tensors, {"count": count, "group_size": group_size}, check)
        groups, rows = plan_of(sharder).derive(Groups, len(key), group_size, 0, key.device), autocast(query)
        members = groups.members(key)
        keys = groups.gather((members.mean(1) if pool is None else pool(members)).to(rows.dtype))
        if keys.shape[1:] != query.shape[3:]:  # The fused scorer would read them as if they fitted.
            raise ValueError(
                f"pool gave each group a key of shape {list(keys.shape[1:])}; expected [{query.shape[3]}], "
                "as the queries have."
            )
        best = groups.candidates.best(rows.flatten(0, 1), keys, weights.flatten(0, 1), count)
        return groups.indices(groups.candidates.places(best, True)).unflatten(0, query.shape[:2])

    return once(choose)


@torch.no_grad()
def once(choose: Callable[[], Tensor]) -> Tensor:
    """A checkpoint that keeps attention keeps its indices too, whose scoring may cost far more."""
    if (keep := keeper()) is None:
        return choose()

    def with_no_lse() -> tuple[Any, ...]:
        return (indices := choose()), indices.new_empty(0), default_generator(indices.device).get_state()

    indices, _, random_state = keep(with_no_lse)
    default_generator(indices.device).set_state(random_state)  # An adapter's dropout may have drawn from it.
    return indices
