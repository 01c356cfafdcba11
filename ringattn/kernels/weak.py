"""Refer to a user's function or object without keeping it, or the model behind it, alive."""

import weakref
from collections.abc import Callable
from inspect import ismethod
from typing import Any


def weak(value: Any, on_death: Callable[[Any], object] | None = None) -> Callable[[], Any]:
    """A function that gives `value` back. The few objects that take no weak reference are held."""
    try:
        return (weakref.WeakMethod if ismethod(value) else weakref.ref)(value, on_death)
    except TypeError:
        return lambda: value
