"""Write a tape while a function runs.

Torch's operators are seen by themselves. Views leave no step: a tensor is noted as a place in the
storage of an input or of an earlier result. Any other tensor is taken for a constant.
"""

import threading
import weakref
from collections.abc import Callable, Sequence
from functools import partial, wraps
from operator import itemgetter
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from ringattn._torch.private import OperatorWatcher, changes_an_argument
from ringattn.replay.tape import Getter, Layout, Result, Step, Tape, layout

P = ParamSpec("P")
T = TypeVar("T")

_aten = torch.ops.aten
_ALLOCATIONS = {_aten.empty, _aten.empty_like, _aten.empty_strided, _aten.new_empty, _aten.new_empty_strided}
# The same operators, at half the price of a call.
_METHODS: dict[Any, Any] = {
    _aten.clone.default: Tensor.clone,
    _aten.copy_.default: Tensor.copy_,
    _aten.index_select.default: Tensor.index_select,
    _aten.view.dtype: Tensor.view,
}
_UNREPEATABLE = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape, torch.Tag.inplace_view}
_PLAIN = {int, float, bool, str, type(None), torch.Size}


class _Current(threading.local):
    recorder: "Recorder | None" = None


_current = _Current()


def opaque(function: Callable[P, T]) -> Callable[P, T]:
    """One step of a tape, which calls it again: for work that torch's operators do not show.

    Its arguments may hold tensors in tuples, lists and dicts, and objects that such a step returned.
    """

    @wraps(function, updated=())
    def step(*args: P.args, **kwargs: P.kwargs) -> T:
        recorder = _current.recorder
        if recorder is None:
            return function(*args, **kwargs)
        result = recorder.unwatched(function, args, kwargs)
        recorder.add(function, args, kwargs, result, checked=True)
        return result

    return step


def constant(function: Callable[P, T]) -> Callable[P, T]:
    """No step of a tape, which keeps the result: for tables that depend on no tensor's values."""

    @wraps(function)
    def make(*args: P.args, **kwargs: P.kwargs) -> T:
        recorder = _current.recorder
        return function(*args, **kwargs) if recorder is None else recorder.unwatched(function, args, kwargs)

    return make


def launched(launch: Callable[..., None], *args: Any) -> None:
    """Note a launch that has been made. A tape gives it each tensor's address, which spares it a view."""
    if _current.recorder is not None:
        _current.recorder.add(launch, args, {}, None, addresses=True)


class _Placeholder:
    pass


def later(function: Callable[..., Any], *args: Any) -> Any:
    """A step that only a tape makes, given addresses. What this returns stands for its result in others."""
    if _current.recorder is None:
        return None
    result = _Placeholder()
    _current.recorder.add(function, args, {}, result, addresses=True)
    return result


class Recorder(OperatorWatcher):
    def __init__(self, inputs: Sequence[Tensor | None]) -> None:
        super().__init__()
        self._steps: list[Step] = []
        self._repeatable = True
        self._layouts: list[Layout | None] = []  # Of what each slot holds.
        self._last_use: dict[int, int] = {}
        # Weak, so that recording holds no more memory than running does.
        self._known: dict[Any, tuple[int, weakref.ref[Any]]] = {}
        for tensor in inputs:
            self._new_slot(tensor)

    def record(self, function: Callable[..., T], inputs: Sequence[Tensor | None]) -> tuple[T, Tape | None]:
        """The function's result, and its tape unless what it did may depend on its tensors' values."""
        self._start()
        try:
            result = function(*inputs)
        finally:
            self._stop()
        outputs = self._getter(result)
        if not self._repeatable or outputs is None:
            return result, None
        for slot, step in self._last_use.items():
            if step < len(self._steps):
                self._steps[step].freed.append(slot)
        return result, Tape(self._steps, len(self._layouts), outputs)

    def unwatched(self, function: Callable[..., T], args: Sequence[Any], kwargs: dict[str, Any]) -> T:
        self._stop()
        try:
            return function(*args, **kwargs)
        finally:
            self._start()

    def _start(self) -> None:
        self.__enter__()
        _current.recorder = self

    def _stop(self) -> None:
        _current.recorder = None
        self.__exit__(None, None, None)

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = operator(*args, **kwargs)
        if not _UNREPEATABLE.isdisjoint(operator.tags):
            self._repeatable = False
        elif operator.overloadpacket in _ALLOCATIONS:
            allocate = partial(torch.empty_strided, dtype=result.dtype, device=result.device)
            self.add(allocate, (result.shape, result.stride()), {}, result)
        elif changes_an_argument(operator):
            self.add(_METHODS.get(operator, operator), args, kwargs, None)
        elif not self._is_view(result, args[0]):
            self.add(_METHODS.get(operator, operator), args, kwargs, result)
        return result

    def _is_view(self, result: Any, source: Any) -> bool:
        first = result[0] if isinstance(result, (tuple, list)) and result else result
        if not (isinstance(first, Tensor) and isinstance(source, Tensor)):
            return False
        if first.untyped_storage() is not source.untyped_storage():
            return False
        return first.dtype == source.dtype or self._slot(first) is not None

    def add(
        self,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        result: Any,
        *,
        checked: bool = False,
        addresses: bool = False,
    ) -> None:
        if kwargs and self._getter(kwargs):
            function, args = _call, (function, args, kwargs)
        elif kwargs:
            function = partial(function, **kwargs)
        getters = self._getters(args, addresses)
        results = []
        for place, value in enumerate(result) if isinstance(result, (tuple, list)) else [(None, result)]:
            if value is None:
                continue
            # A number would steer Python. A view of an argument, or a broadcast, need not be one next time.
            if type(value) in _PLAIN or self._slot(value) is not None or (checked and _is_broadcast(value)):
                self._repeatable = False
                continue
            slot = self._new_slot(value)
            self._last_use[slot] = len(self._steps)
            results.append(Result(place, slot, self._layouts[slot] if checked else None))
        arguments = [None if get else value for get, value in zip(getters, args, strict=True)]
        self._steps.append(
            Step(function, arguments, [(i, g) for i, g in enumerate(getters) if g], results, [])
        )

    def _new_slot(self, value: Any) -> int:
        slot = len(self._layouts)
        self._layouts.append(layout(value) if isinstance(value, Tensor) else None)
        if value is not None and self._slot(value) is None:
            key, owner = _identity(value)
            self._known[key] = slot, weakref.ref(owner)
        return slot

    def _slot(self, value: Any) -> int | None:
        key, owner = _identity(value)
        slot, reference = self._known.get(key, (None, None))
        return slot if reference is not None and reference() is owner else None

    def _getters(self, values: Sequence[Any], address: bool) -> list[Getter | None]:
        return [None if type(value) in _PLAIN else self._getter(value, address) for value in values]

    def _getter(self, value: Any, address: bool = False) -> Getter | None:
        """What gives this value's counterpart in a later call; None if it is a constant."""
        if isinstance(value, (tuple, list, dict)):
            return self._container_getter(value, address)
        if (slot := self._slot(value)) is None:
            return None
        self._last_use[slot] = len(self._steps)
        if (whole := self._layouts[slot]) is None:
            return itemgetter(slot)
        _, shape, strides, offset = own = layout(value)
        if address:
            shift = offset * value.element_size()
            return lambda slots: slots[slot].untyped_storage().data_ptr() + shift
        if own == whole:
            return itemgetter(slot)
        return lambda slots: slots[slot].as_strided(shape, strides, offset)

    def _container_getter(self, container: Any, address: bool) -> Getter | None:
        keys = list(container) if isinstance(container, dict) else None
        values = list(container.values() if isinstance(container, dict) else container)
        getters = self._getters(values, address)
        if not any(getters):
            return None
        every = [get or partial(_same, value) for get, value in zip(getters, values, strict=True)]
        if keys is not None:
            return lambda slots: {key: get(slots) for key, get in zip(keys, every, strict=True)}
        build = getattr(type(container), "_make", type(container))
        return lambda slots: build([get(slots) for get in every])


def _identity(value: Any) -> tuple[Any, Any]:
    """A key, and the object for whose lifetime it holds. Offsets and strides count in one dtype."""
    if isinstance(value, Tensor):
        storage = value.untyped_storage()
        return (id(storage), value.dtype), storage
    return id(value), value


def _is_broadcast(value: Any) -> bool:
    if not isinstance(value, Tensor) or not value.numel():
        return False
    return any(size > 1 and not stride for size, stride in zip(value.shape, value.stride(), strict=True))


def _call(function: Callable[..., T], args: Sequence[Any], kwargs: dict[str, Any]) -> T:
    return function(*args, **kwargs)


def _same(value: T, _: Any) -> T:
    return value
