"""Keep code out of `torch.compile`, without loading the compiler when ringattn is imported."""

from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch

P = ParamSpec("P")
T = TypeVar("T")


def uncompiled(function: Callable[P, T]) -> Callable[P, T]:
    """A graph breaks at the function. Outside a trace it costs nothing, unlike `never_compiled`."""

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> T:
        run = torch.compiler.disable(function) if torch.compiler.is_compiling() else function
        return run(*args, **kwargs)

    return call
