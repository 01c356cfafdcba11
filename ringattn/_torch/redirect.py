"""Redirect a Python function of torch's that no torch function mode sees, however it was imported.

Every name for a function shares its code object, so that is what is replaced, and only for a while.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from threading import Lock
from types import FunctionType
from typing import Any

from ringattn._torch.private import never_compiled, only_inlined

_lock = Lock()


@cache
def original(function: Any) -> Callable[..., Any]:
    """A copy of the function that is never redirected."""
    copy = FunctionType(
        function.__code__,
        function.__globals__,
        function.__name__,
        function.__defaults__,
        function.__closure__,
    )
    copy.__kwdefaults__ = dict(function.__kwdefaults__ or {})
    return copy


class Redirect:
    """While `active`, each call goes to what `target()` returns. With None, the function itself runs."""

    def __init__(self, function: Any, target: Callable[[], Callable[..., Any] | None]) -> None:
        self._function, self._original, self._users = function, original(function), 0
        self._target = never_compiled(lambda: target() or self._original)

    @contextmanager
    def active(self) -> Iterator[None]:
        function = self._function
        with _lock:
            self._users += 1
            function.__kwdefaults__ = (function.__kwdefaults__ or {}) | {"_target": self._target}
            function.__code__ = _redirected.__code__
        try:
            yield
        finally:
            with _lock:
                self._users -= 1
                if not self._users:
                    function.__code__ = self._original.__code__


@only_inlined
def _redirected(*args: Any, _target: Any, **kwargs: Any) -> Any:
    return _target()(*args, **kwargs)
