"""Record the torch operations of a user's function as a graph that reads no Python variable.

    lambda s, b, h, i, j: s - slope * table[h] * (i - j)

becomes this, with the value that `slope` has now, and with `table` as `captured[0]`:

    def graph(captured, v0, v1, v2, v3, v4):
        v5 = captured[0][v2]
        v6 = v5.mul(0.01)
        v7 = v3.sub(v4)
        v8 = v6.mul(v7)
        v9 = v0.sub(v8)
        return v9

The graph is Python code so that FlexAttention can compile it, once for all equal graphs.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, is_tensor_method_or_property


class Graph(NamedTuple):
    code: str
    captured: tuple[Any, ...]  # The tensors from outside, and whatever else has no literal.

    def function(self) -> Callable[..., Tensor]:
        run, captured = _defined(self.code), self.captured
        return lambda *inputs: run(captured, *inputs)


def trace(function: Callable[..., Any], inputs: Sequence[Tensor]) -> tuple[Any, Graph]:
    """The function's result, and its graph. Whatever it computes outside torch's operations is captured."""
    recorder = _Recorder(inputs)
    with recorder:
        result = function(*inputs)
    return result, recorder.graph(result)


@lru_cache(maxsize=256)
def _defined(code: str) -> Callable[..., Tensor]:
    namespace: dict[str, Any] = {}
    exec(code, namespace)
    return namespace["graph"]


class _Recorder(TorchFunctionMode):
    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self._has_gradients = torch.is_grad_enabled()
        self._names = {id(tensor): f"v{i}" for i, tensor in enumerate(inputs)}
        self._lines = [f"def graph(captured, {', '.join(self._names.values())}):"]
        self._values = list(inputs)  # Held, so that no other tensor gets their ids.
        self._captured: list[Any] = []

    def graph(self, result: Any) -> Graph:
        return Graph("\n    ".join([*self._lines, f"return {self._written(result)}"]), tuple(self._captured))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        results = result if isinstance(result, tuple | list) else [result]
        # Any other result, such as a shape, becomes a constant of the operations that use it.
        if func is Tensor.__setitem__ or any(isinstance(item, Tensor) for item in results):
            name = f"v{len(self._values)}"
            self._lines.append(f"{name} = {self._call(func, args, kwargs or {})}")
            self._values.append(result)
            if results is result:
                self._names |= {id(t): f"{name}[{i}]" for i, t in enumerate(result) if isinstance(t, Tensor)}
            elif result is not None:
                self._names[id(result)] = name
                if self._has_gradients and not torch.is_grad_enabled():
                    self._lines[-1] += ".detach()"
        return result

    def _call(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> str:
        if func is Tensor.__getitem__ and self._is_learned_in_16_bits(table := args[0]):
            # Many scores share an entry, and their gradients must not be added up in 16 bits.
            return f"{self._capture(table)}[{self._written(args[1])}].to({self._capture(table.dtype)})"
        arguments = [*map(self._written, args), *(f"{key}={self._written(v)}" for key, v in kwargs.items())]
        name = getattr(func, "__name__", "")
        if func is Tensor.__getitem__:
            return f"{arguments[0]}[{arguments[1]}]"
        if name == "__get__":
            return f"{arguments[0]}.{func.__self__.__name__}"
        if name == "custom_function_call":  # How an autograd function appears under vmap.
            name = "apply"
        elif not is_tensor_method_or_property(func):
            return f"{self._capture(func)}({', '.join(arguments)})"
        return f"{arguments[0]}.{name}({', '.join(arguments[1:])})"

    def _written(self, value: Any) -> str:
        """The code for an argument."""
        if id(value) in self._names:
            return self._names[id(value)]
        if isinstance(value, np.generic):
            return self._written(value.item())
        if isinstance(value, list | tuple):
            items = "".join(f"{self._written(item)}, " for item in value)
            return f"[{items}]" if isinstance(value, list) else f"({items})"
        if isinstance(value, slice):
            return f"slice{self._written((value.start, value.stop, value.step))}"
        if type(value) is float and not math.isfinite(value):
            return f"float('{value}')"
        if value is None or value is ... or type(value) in (bool, int, float, str):
            return repr(value)
        if self._is_learned_in_16_bits(value):  # Backward puts a float32 copy in its place.
            return f"{self._capture(value)}.to({self._capture(value.dtype)})"
        return self._capture(value.copy() if isinstance(value, np.ndarray) else value)

    def _is_learned_in_16_bits(self, value: Any) -> bool:
        is_captured = isinstance(value, Tensor) and id(value) not in self._names
        return is_captured and value.requires_grad and value.element_size() == 2

    def _capture(self, value: Any) -> str:
        index = next((i for i, known in enumerate(self._captured) if known is value), len(self._captured))
        if index == len(self._captured):
            self._captured.append(value)
        return f"captured[{index}]"
