"""Where a checkpoint steps in to keep attention's results, and to give them back in its recomputation."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from ringattn._torch.private import open_checkpoints

# It is given a function that runs the call, and returns what that would: the output, the LSE, an empty list
# and the record for backward. Such a call's backward starts from the shards, under every strategy.
Keeper = Callable[[Callable[[], Any]], Any]
_keeper: ContextVar[tuple[Keeper | None, int]] = ContextVar("keeper", default=(None, 0))


@contextmanager
def keeping(keep: Keeper | None) -> Iterator[None]:
    token = _keeper.set((keep, len(open_checkpoints())))
    try:
        yield
    finally:
        _keeper.reset(token)


def keeper() -> Keeper | None:
    """None inside a nested `torch.utils.checkpoint`, whose recomputation would run without the keeper."""
    keep, depth = _keeper.get()
    return keep if keep and len(open_checkpoints()) == depth else None
