"""Where a checkpoint steps in to keep attention's results, and to give them back in its recomputation."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

# It is given a function that runs the call, and returns what that would: the output, the LSE, an empty list
# and the record for backward. Such a call's backward starts from the shards, under every strategy.
Keeper = Callable[[Callable[[], Any]], Any]
keeper: ContextVar[Keeper | None] = ContextVar("keeper", default=None)
