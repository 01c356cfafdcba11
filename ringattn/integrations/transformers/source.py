"""What a layer does, as far as its `forward` shows it. A class's name says much less."""

import ast
import inspect
import textwrap
from types import FunctionType

from torch import nn


def forwards_of(kind: type[nn.Module]) -> list[FunctionType]:
    """The `forward` of a class and of those it extends, without their decorators."""
    forwards = (inspect.unwrap(vars(base)["forward"]) for base in kind.__mro__ if "forward" in vars(base))
    return [forward for forward in forwards if isinstance(forward, FunctionType)]


def names_used_by(module: nn.Module) -> set[str]:
    """The globals and attributes that a module's `forward` mentions."""
    return {name for forward in forwards_of(type(module)) for name in forward.__code__.co_names}


def calls_in(module: nn.Module, callee: str) -> list[ast.Call]:
    """The calls of `self.<callee>` in a module's `forward`, where its source can be read."""
    calls = []
    for forward in forwards_of(type(module)):
        if callee in forward.__code__.co_names:
            try:
                tree = ast.parse(textwrap.dedent(inspect.getsource(forward)))
            except (OSError, SyntaxError):
                continue
            calls += [
                n
                for n in ast.walk(tree)
                if isinstance(n, ast.Call) and ast.unparse(n.func) == f"self.{callee}"
            ]
    return calls
