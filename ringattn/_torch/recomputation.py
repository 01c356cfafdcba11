"""Carry a context from a checkpointed forward into its recomputation.

Recomputation runs in backward: after the context has exited, and on a GPU on another thread. So
code that depends on a context hooks the checkpoints that are running around it, and they enter the
context again. The hook lives on the checkpoint, so it lasts exactly as long as the autograd graph.

A non-reentrant checkpoint is found on the stack of saved-tensor hooks, and its `recompute_fn` is
wrapped. A reentrant one is an autograd function, found on the call stack, and its node gets hooks.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from threading import get_ident
from types import CodeType
from typing import Any, Generic, TypeVar
from weakref import WeakSet

from torch.autograd.function import Function, FunctionCtx

from ringattn._torch.private import backward_id, open_checkpoints, unfinished_nodes

T = TypeVar("T")
ContextFactory = Callable[[], AbstractContextManager[Any]]


class Carrier:
    """Hooks each checkpoint once, so the first context that it is given for a checkpoint holds."""

    def __init__(self) -> None:
        self._seen: WeakSet[Any] = WeakSet()

    def carry(self, context: ContextFactory | None) -> list[Any]:
        """Make new running checkpoints recompute inside `context()`, and return them. None skips them."""
        new = [c for c in (*open_checkpoints(), *_running_nodes()) if c not in self._seen]
        for checkpoint in new:
            self._seen.add(checkpoint)
            if context is None:
                continue
            if isinstance(checkpoint, FunctionCtx):
                _hook_backward(checkpoint, context)
            else:
                checkpoint.recompute_fn = partial(_call_inside, context, checkpoint.recompute_fn)
        return new


class Scope(Generic[T]):
    """A context variable whose value in a recomputation is the one that the forward read."""

    def __init__(self) -> None:
        self._in_forward: ContextVar[T | None] = ContextVar("scope", default=None)
        # By backward call and thread, so that a backward sees no context that is merely open around it.
        # A context variable would not do: a compiled backward runs in a copy of its caller's variables.
        self._in_backward: dict[tuple[int, int], T | None] = {}
        self._carrier = Carrier()

    @contextmanager
    def set(self, value: T | None) -> Iterator[None]:
        # Checkpoints that are already running began with the outer value, and will call `set` again.
        self._carrier.carry(partial(self._holding, self._value()))
        with self._holding(value):
            yield

    def get(self) -> T | None:
        """Call it in every forward that depends on the value: reading is what hooks the checkpoints."""
        if (value := self._value()) is not None:
            self._carrier.carry(partial(self._holding, value))
        return value

    def _value(self) -> T | None:
        backward = backward_id()
        return self._in_forward.get() if backward < 0 else self._in_backward.get((backward, get_ident()))

    @contextmanager
    def _holding(self, value: T | None) -> Iterator[None]:
        if (backward := backward_id()) < 0:
            token = self._in_forward.set(value)
            try:
                yield
            finally:
                self._in_forward.reset(token)
        else:
            key, outer = (backward, get_ident()), self._value()
            self._in_backward[key] = value
            try:
                yield
            finally:
                self._in_backward.pop(key, None)
                if outer is not None:
                    self._in_backward[key] = outer


def _call_inside(context: ContextFactory, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    with context():
        return function(*args, **kwargs)


def _hook_backward(node: Any, context: ContextFactory) -> None:
    stack = ExitStack()

    def enter(*_: Any) -> None:
        stack.pop_all()  # If an earlier backward raised, autograd has already left its mode.
        stack.enter_context(context())

    node.register_prehook(enter)
    node.register_hook(lambda *_: stack.close())


# By id, since hashing code is slow. Each entry holds its code, so that the id is not reused.
_is_forward: dict[int, tuple[CodeType, bool]] = {}
_MAX_CODES = 4096


def _running_nodes() -> list[Any]:
    """The `ctx` of each autograd function whose forward is running."""
    nodes, hidden, frame = [], [], inspect.currentframe()
    while frame is not None:
        code = frame.f_code
        if (entry := _is_forward.get(id(code))) is None:
            if len(_is_forward) >= _MAX_CODES:
                _is_forward.clear()
            entry = _is_forward[id(code)] = code, bool(_functions_with_forward(code))
        if entry[1]:
            values = (v[0] if isinstance(v, tuple) and v else v for v in frame.f_locals.values())
            if node := next((value for value in values if isinstance(value, FunctionCtx)), None):
                nodes.append(node)
            else:  # With `setup_context`, the forward is not given its ctx.
                hidden.append(_functions_with_forward(code))
        frame = frame.f_back
    return nodes + unfinished_nodes(hidden) if hidden else nodes


def _functions_with_forward(code: CodeType) -> list[type[Function]]:
    """Functions are recognized by their forward, because in torch 2.16 `apply` leaves no frame."""
    classes = Function.__subclasses__()
    for cls in classes:
        classes += cls.__subclasses__()
    return [cls for cls in classes if getattr(inspect.unwrap(cls.forward), "__code__", None) is code]
