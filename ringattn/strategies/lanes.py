"""Successive kernel calls on alternate streams, so that each fills the multiprocessors that the last leaves.

Only a tape changes streams. A first call stays on the caller's, since it uploads tables for all.
"""

from collections.abc import Callable, Iterable
from functools import lru_cache
from threading import get_ident
from typing import Any

import torch

from ringattn.replay import later


class Lanes:
    """With `overlap`, a task's results are used once the next task has started, and otherwise at once.

    That reorders transfers, so all ranks must agree on it. `streams` is each rank's own affair.
    """

    def __init__(self, overlap: bool, streams: bool) -> None:
        self._overlap, self._streams = overlap, streams
        self._lane = 0
        self._waiting: tuple[Any, ...] | None = None

    def run(self, use: Callable[[Any], None], task: Callable[..., Iterable[Any]], *arguments: Any) -> None:
        """`use(task(*arguments))`. The task may read only its arguments, and write only what it makes."""
        if not self._overlap:
            use(task(*arguments))
            return
        self._lane = 1 - self._lane
        fork = later(_Fork, self._lane) if self._streams else None
        results = list(task(*arguments))
        if fork:
            later(_Fork.leave, fork)
        self.finish()
        self._waiting = use, results, fork, arguments

    def finish(self) -> None:
        if self._waiting:
            (use, results, fork, arguments), self._waiting = self._waiting, None
            if fork:
                later(_Fork.join, fork, *arguments)
            del arguments
            use(results)


class _Fork:
    """A side stream's memory is safe to reuse because each of its tasks first waits for the main one."""

    def __init__(self, lane: int) -> None:
        self._main = torch.accelerator.current_stream()
        self._side = _side_stream(self._main, get_ident(), lane)
        self._side.wait_stream(self._main)
        torch.accelerator.set_stream(self._side)

    def leave(self) -> None:
        torch.accelerator.set_stream(self._main)

    def join(self, *arguments: Any) -> None:
        """Naming the task's arguments keeps the main stream from reusing their memory before now."""
        self._main.wait_stream(self._side)


@lru_cache(maxsize=64)
def _side_stream(main: torch.Stream, thread: int, lane: int) -> torch.Stream:
    return torch.Stream(main.device)
