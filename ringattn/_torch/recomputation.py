"""Carry a context into the recomputation of the checkpoints that are running now.

torch recomputes a checkpoint during backward, where no `TorchFunctionMode` is active, even if
backward was called inside one.
"""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

from torch.autograd.function import Function, FunctionCtx

from ringattn._torch.private import open_checkpoints


def running_checkpoints() -> list[Any]:
    """Everything around this call that may run it again in backward.

    Reentrant checkpoints, torch's or another library's, are autograd functions. Each is given as
    its node, or as its frame if it keeps the node out of its forward.
    """
    found = open_checkpoints()
    frame, forwards = inspect.currentframe(), _autograd_forwards()
    while frame is not None:
        if id(frame.f_code) in forwards:
            values = (v[0] if isinstance(v, tuple) and v else v for v in frame.f_locals.values())
            found.append(next((value for value in values if isinstance(value, FunctionCtx)), frame))
        frame = frame.f_back
    return found


def _autograd_forwards() -> set[int]:
    """The ids of every autograd function's forward code. In torch 2.16 `apply` leaves no frame."""
    classes = Function.__subclasses__()
    for cls in classes:
        classes += cls.__subclasses__()
    return {id(_code(cls.forward)) for cls in classes}


@lru_cache(maxsize=4096)
def _code(function: Callable[..., Any]) -> CodeType | None:
    return getattr(inspect.unwrap(function), "__code__", None)


def recompute_inside(checkpoint: Any, context: Callable[[], AbstractContextManager]) -> None:
    if isinstance(checkpoint, FrameType):
        raise RuntimeError(
            f"Attention ran inside the autograd function {checkpoint.f_code.co_qualname}, whose backward "
            "ringattn cannot reach. Enter ringattn.context_parallel inside the function that it recomputes."
        )
    if isinstance(checkpoint, FunctionCtx):
        node: Any = checkpoint
        stack = ExitStack()

        def enter(*_: Any) -> None:
            stack.pop_all()  # If an earlier backward raised, autograd has already left its mode.
            stack.enter_context(context())

        node.register_prehook(enter)
        node.register_hook(lambda *_: stack.close())
        return
    recompute = checkpoint.recompute_fn

    def inside(*args: Any, **kwargs: Any) -> Any:
        with context():
            return recompute(*args, **kwargs)

    checkpoint.recompute_fn = inside
