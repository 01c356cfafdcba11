"""What is known of each kernel, for as long as it lives. The table keeps no kernel alive."""

import weakref
from collections.abc import Callable, Hashable
from inspect import ismethod
from typing import Any, TypeVar

T = TypeVar("T")

# By id, since a user's kernel may be a dataclass that has no hash, or that equals another.
_table: dict[Hashable, dict[Hashable, Any]] = {}


def verdicts(kernel: Any) -> dict[Hashable, Any]:
    """The answers so far, by question. None of them may refer to the kernel."""
    # A method is a new object each time that it is looked up.
    key = (id(kernel.__self__), id(kernel.__func__)) if ismethod(kernel) else id(kernel)
    if key not in _table:
        forget = _table.pop
        try:
            reference = (weakref.WeakMethod if ismethod(kernel) else weakref.ref)(
                kernel, lambda _: forget(key)
            )
            _table[key] = {"reference": reference}
        except TypeError:  # The few objects that take no weak reference are held.
            _table[key] = {"reference": lambda: kernel}
    return _table[key]


def remembered(kernel: Any, question: Hashable, answer: Callable[[], T]) -> T:
    known = verdicts(kernel)
    if question not in known:
        known[question] = answer()
    return known[question]
