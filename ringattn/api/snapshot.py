"""The Python variables that a user's function can read, so that backward can run it as forward did.

    for slope in (1.0, 0.01):
        x = attention(x, k, v, score_mod=lambda s, b, h, i, j: s - slope * (i - j))

Both lambdas share one variable, `slope`. Backward sets it back to 1.0 while it calls the first.
"""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache, partial
from operator import is_
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

from torch import Tensor, nn

_UNSET: Any = object()
_ATOMS = frozenset({bool, int, float, str, bytes, type(None), object})
_LIBRARIES = sys.stdlib_module_names | {"torch", "numpy", "einops", "triton", "ringattn"}
_MODULE_CONTAINERS = nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict


class _Item(NamedTuple):
    """A global, or an attribute that an object keeps in a dictionary."""

    namespace: dict[str, Any]
    name: str

    def read(self) -> list[Any]:
        return [self.namespace.get(self.name, _UNSET)]

    def write(self, values: list[Any]) -> None:
        if values[0] is _UNSET:
            self.namespace.pop(self.name, None)
        else:
            self.namespace[self.name] = values[0]


class _Attribute(NamedTuple):
    """A closure's variable, a slot, or a class's attribute."""

    owner: Any
    name: str

    def read(self) -> list[Any]:
        if isinstance(self.owner, type):
            return [vars(self.owner).get(self.name, _UNSET)]
        with suppress(AttributeError, ValueError):
            return [getattr(self.owner, self.name)]
        return [_UNSET]

    def write(self, values: list[Any]) -> None:
        if values[0] is _UNSET:
            delattr(self.owner, self.name)
        else:
            setattr(self.owner, self.name, values[0])


class _Contents(NamedTuple):
    container: list[Any] | set[Any] | dict[Any, Any]

    def read(self) -> list[Any]:
        own = self.container
        return [*own, *own.values()] if isinstance(own, dict) else list(own)

    def write(self, values: list[Any]) -> None:
        own, half = self.container, len(values) // 2
        own.clear()
        if isinstance(own, list):
            own.extend(values)
        elif isinstance(own, set):
            own.update(values)
        else:
            own.update(zip(values[:half], values[half:], strict=True))


_Variable = _Item | _Attribute | _Contents


class Snapshot:
    """Follows closures, globals, containers, and those attributes that the functions' code names."""

    def __init__(self, functions: Iterable[Callable[..., Any]]) -> None:
        self.tensors: list[Tensor] = []
        self._values: list[tuple[_Variable, list[Any]]] = []
        self._seen: dict[tuple[int, bool], Any] = {}
        self._names: set[str] = set()
        self._objects: list[tuple[Any, set[str]]] = []  # Each with the names that were looked up in it.
        self._pending: list[tuple[Any, bool]] = [(function, True) for function in functions]
        while self._pending:
            while self._pending:
                self._visit(*self._pending.pop())
            for owner, done in self._objects:
                self._look_up(owner, self._names - done)
                done |= self._names

    def forget_changed(self) -> None:
        """Call it after forward. What the functions change themselves, such as a counter, is left to them."""
        self._values = [(variable, values) for variable, values in self._values if _holds(variable, values)]

    @contextmanager
    def restored(self) -> Iterator[None]:
        with ExitStack() as stack:
            for variable, values in self._values:
                if not _holds(variable, values):
                    stack.callback(variable.write, variable.read())
                    variable.write(values)
            yield

    def _visit(self, value: Any, may_be_called: bool) -> None:
        if type(value) in _ATOMS or (id(value), may_be_called) in self._seen:
            return
        self._seen[id(value), may_be_called] = value
        if isinstance(value, Tensor):
            self.tensors.append(value)
        elif isinstance(value, FunctionType):
            self._visit_function(value)
        elif isinstance(value, MethodType):
            self._pending += (value.__func__, True), (value.__self__, False)
        elif isinstance(value, partial):
            self._follow([value.func, value.args, value.keywords])
        elif isinstance(value, property):
            self._follow([value.fget])
        elif isinstance(value, staticmethod | classmethod):
            self._follow([value.__func__])
        else:
            if isinstance(value, list | set | dict):
                self._record(_Contents(value))
            elif isinstance(value, tuple):
                self._follow(value)
            elif isinstance(value, _MODULE_CONTAINERS):
                self._follow([*value.children(), *value.parameters(recurse=False)])
            if not _is_library(value):
                self._objects.append((value, set()))
                if may_be_called and callable(value):
                    self._look_up(value, {"forward" if isinstance(value, nn.Module) else "__call__"})

    def _visit_function(self, function: FunctionType) -> None:
        code = function.__code__
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            # Through `self`, a callback reads a few attributes. Its `forward` would lead to the whole model.
            self._record(_Attribute(cell, "cell_contents"), may_be_called=name != "self")
        self._follow([function.__defaults__, function.__kwdefaults__])
        if not _in_library(function.__globals__.get("__name__")):
            self._names |= _names(code)
            for name in function.__globals__.keys() & _names(code):
                self._record(_Item(function.__globals__, name))
        elif code.co_name == "forward":  # Of one of torch's modules.
            self._names |= _names(code)

    def _look_up(self, owner: Any, names: set[str]) -> None:
        own = {} if isinstance(owner, type) else getattr(owner, "__dict__", {})
        namespaces = [own]
        if isinstance(owner, nn.Module):
            namespaces += own["_parameters"], own["_buffers"], own["_modules"]
        for namespace in namespaces:
            for name in names.intersection(namespace.keys()):
                self._record(_Item(namespace, name))
        for cls in (owner if isinstance(owner, type) else type(owner)).__mro__[:-1]:
            for name in vars(cls).keys() & names:
                if isinstance(vars(cls)[name], MemberDescriptorType):
                    self._record(_Attribute(owner, name))
                    continue
                self._record(_Attribute(cls, name))
                if name not in own and isinstance(own, dict):  # The object may get its own later.
                    self._record(_Item(own, name))

    def _record(self, variable: _Variable, may_be_called: bool = True) -> None:
        self._values.append((variable, values := variable.read()))
        self._follow(values, may_be_called)

    def _follow(self, values: Any, may_be_called: bool = True) -> None:
        if not _ATOMS.issuperset(map(type, values)):
            self._pending += [(value, may_be_called) for value in values]


def _holds(variable: _Variable, values: list[Any]) -> bool:
    now = variable.read()
    return len(now) == len(values) and all(map(is_, now, values))


@lru_cache(maxsize=1024)
def _names(code: CodeType) -> frozenset[str]:
    """Of the globals and attributes that the code may read, also by `getattr`."""
    strings = [constant for constant in code.co_consts if isinstance(constant, str)]
    nested = [_names(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    return frozenset(code.co_names).union(strings, *nested)


def _in_library(module: object) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


def _is_library(value: Any) -> bool:
    """Whether its attributes are a library's own, as a logger's are, which no one else may set back."""
    if isinstance(value, ModuleType):
        return _in_library(value.__name__)
    cls = value if isinstance(value, type) else type(value)
    is_namespace = cls.__name__ in ("Namespace", "SimpleNamespace")
    return _in_library(cls.__module__) and not (is_namespace or isinstance(value, nn.Module))
