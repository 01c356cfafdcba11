"""Give each micro-batch of a `torch.distributed.pipelining` schedule its own sharder.

A schedule cuts the tensors inside its arguments, and then puts each piece's arguments together again. So it
is shown a tensor of the micro-batches' numbers, and each piece of that is put together as one micro-batch.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from ringattn._torch.trees import register_container
from ringattn.sharders import Sharder, plan_of
from ringattn.sharders.sharder import multiple_in


def microbatches(items: Iterable[Any]) -> Any:
    """An argument for a pipeline schedule's `step`, of which each micro-batch gets one item.

    Args:
        items: One for each micro-batch: sharders, tensors or anything else; or dicts with the same keys,
            such as those of `shard_batch`.

    Returns:
        What to pass to `step`. For dicts it is a dict, to pass with `**`.

    Raises:
        ValueError: There is no item, the dicts' keys differ, or sharders of one length give a rank unequal
            shares. `step` raises if its schedule has another number of micro-batches.

    Example:
        from torch.distributed.pipelining.microbatch import split_args_kwargs_into_chunks

        sharders = [ringattn.BalancedSharder(mesh, 100, cu_seqlens=[0, cut, 100]) for cut in (30, 80)]
        keywords = {"sharder": ringattn.microbatches(sharders)}  # As for schedule.step(x, **keywords).
        _, parts = split_args_kwargs_into_chunks((), keywords, 2)
        assert parts[1]["sharder"] is sharders[1]
    """
    if not (items := list(items)):
        raise ValueError("microbatches got no item; expected one for each micro-batch.")
    if not all(isinstance(item, Mapping) for item in items):
        _check_shares([getattr(item, "sharder", item) for item in items])
        return _Microbatches(items, torch.arange(len(items), device="cpu"))
    if any(item.keys() != items[0].keys() for item in items):
        raise ValueError(f"The micro-batches' keys differ: {[sorted(item) for item in items]}.")
    return {key: microbatches([item[key] for item in items]) for key in items[0]}


def _check_shares(items: list[Any]) -> None:
    """A stage needs one shape for all micro-batches. torch would raise only on the ranks where it differs."""
    sharders = [item for item in items if isinstance(item, Sharder)]
    shares = {tuple(count + -count % multiple_in(s) for count in plan_of(s).counts) for s in sharders}
    if len(shares) > 1 and len({sharder.seq_len for sharder in sharders}) == 1:
        raise ValueError(
            f"The micro-batches give the ranks different numbers of tokens: {sorted(shares)}. Use one kind "
            "of sharder for all, as with parallelize(..., sharder=ringattn.BalancedSharder)."
        )


class _Microbatches:
    def __init__(self, items: list[Any], numbers: Any) -> None:
        self.items, self.numbers = items, numbers


def _put_together(leaves: Iterable[Any], whole: _Microbatches) -> Any:
    (numbers,) = leaves
    if not isinstance(numbers, Tensor) or len(numbers) == len(whole.items) > 1:
        return _Microbatches(whole.items, numbers)
    if len(numbers) > 1:
        raise ValueError(
            f"microbatches got {len(whole.items)} items, but the schedule has fewer micro-batches."
        )
    return whole.items[int(numbers)]


register_container(_Microbatches, lambda own: ([own.numbers], own), _put_together)
