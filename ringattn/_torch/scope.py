"""Values set by a context manager that checkpointed recomputation still sees."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, Generic, TypeVar
from weakref import WeakSet

from ringattn._torch.private import next_autograd_number, open_checkpoints, running_autograd_number

T = TypeVar("T")


class Scope(Generic[T]):
    """Recomputation runs after the context has exited, and on a GPU on another thread.

    So a scope remembers which autograd nodes were made inside each context. During a node's
    backward it gives the value that was set when that node was made. Each thread numbers its own
    nodes, so the forward passes must all run on one.
    """

    def __init__(self, remembered: int = 1024) -> None:
        self._current: ContextVar[tuple[T | None, bool] | None] = ContextVar("scope", default=None)
        self._spans: deque[tuple[list[float], T | None]] = deque(maxlen=remembered)
        self._pinned: WeakSet[Any] = WeakSet()

    @contextmanager
    def set(self, value: T | None) -> Iterator[None]:
        # A checkpoint around this context may be recomputed for a node that was made inside it.
        for checkpoint in open_checkpoints():
            if checkpoint not in self._pinned:
                self._pinned.add(checkpoint)
                checkpoint.recompute_fn = partial(self._call_with, self.get(), checkpoint.recompute_fn)
        span = [next_autograd_number(), float("inf")]
        in_backward = running_autograd_number() is not None
        if not in_backward:
            self._spans.append((span, value))
        token = self._current.set((value, in_backward))
        try:
            yield
        finally:
            self._current.reset(token)
            span[1] = next_autograd_number()
            # A context that made no node is of no use later, and would push out those that did.
            if span[0] == span[1] and self._spans and self._spans[-1][0] is span:
                self._spans.pop()

    def get(self) -> T | None:
        current = self._current.get()
        node = running_autograd_number()
        if node is None or (current and current[1]):
            return current[0] if current else None
        return next((value for (start, stop), value in reversed(self._spans) if start <= node < stop), None)

    def _call_with(self, value: T | None, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self.set(value):
            return function(*args, **kwargs)
