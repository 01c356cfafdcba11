"""Keep code out of `torch.compile`, without loading the compiler when ringattn is imported."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any, ParamSpec, TypeVar

import torch

from ringattn._torch.private import never_compiled, only_inlined

P = ParamSpec("P")
T = TypeVar("T")


def uncompiled(function: Callable[P, T]) -> Callable[P, T]:
    """A graph breaks at the function. Outside a trace it costs nothing, unlike `never_compiled`."""

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> T:
        run = torch.compiler.disable(function) if torch.compiler.is_compiling() else function
        return run(*args, **kwargs)

    return call


def outside_graph(function: Callable[..., T]) -> Callable[..., T]:
    """As `uncompiled`, but the function first gets `as_compiled`, to leave parts of its work to the compiler.

    `as_compiled(f)` is compiled if the caller was, and in the same way, even when it runs later, in backward.
    """

    def call(*args: Any, **kwargs: Any) -> T:
        callback = torch._C._dynamo.eval_frame.get_eval_frame_callback()
        return never_compiled(function)(partial(_as_compiled, callback), *args, **kwargs)

    return torch._disable_dynamo(call, recursive=False)


def _as_compiled(callback: Any, function: Callable[..., T]) -> Callable[..., T]:
    @only_inlined
    def call(*args: Any, **kwargs: Any) -> T:
        prior = torch._C._dynamo.eval_frame.set_eval_frame(callback)
        try:
            return function(*args, **kwargs)
        finally:
            torch._C._dynamo.eval_frame.set_eval_frame(prior)

    return function if callback is None else call
