"""Make backward compute the function that forward did, whatever the user's code has changed since.

    for slope in (1.0, 0.01):
        x = attention(x, k, v, score_mod=lambda s, b, h, i, j: s - slope * (i - j))

Both lambdas share one variable. So each call traces its `mask_mod` and `score_mod`, and kernels run the
graphs. A function that is given as `kernel` has no one graph for all shapes, so backward checks it instead.
"""

import zlib
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from ringattn._torch.private import outside_operator, unseen_by_modes, version
from ringattn.api.tracing import Graph, trace
from ringattn.kernels.contract import FLOATS, Problem
from ringattn.kernels.modifiers import Modifiers
from ringattn.tensors import accum_dtype, is_capturing

Mod = Callable[..., Tensor]


class Captures:
    """One call's `mask_mod` and `score_mod` as graphs, and the tensors in those that need a gradient."""

    def __init__(self, mask_mod: Mod | None, score_mod: Mod | None, query: Tensor) -> None:
        self.tensors: list[Tensor] = []
        self.grads: list[Tensor] = []  # From the attention's backward, until `_PassGradients` takes them.
        self.error: Exception | None = None  # Raised where the other ranks hear of it.
        self._graphs: dict[str, Graph] = {}
        self.mask_mod, self.score_mod = mask_mod, score_mod
        try:
            self.mask_mod = None if mask_mod is None else self._traced("mask_mod", mask_mod, query)
            self.score_mod = None if score_mod is None else self._traced("score_mod", score_mod, query)
        except (TypeError, ValueError) as error:
            self.error = error
        self._versions = {name: _versions(graph) for name, graph in self._graphs.items()}

    def attached(self, query: Tensor) -> Tensor:
        """The query, with a node that hands autograd the captured tensors' gradients along with its own."""
        return _PassGradients.apply(self, query, *self.tensors)

    def for_backward(self, modifiers: Modifiers) -> Modifiers:
        """Kernels differentiate new leaves, so that no hook of the user's sees a part of a gradient."""
        leaves = {id(t): t.detach().to(accum_dtype(t.dtype)).requires_grad_() for t in self.tensors}
        self.grads = [torch.zeros_like(leaf) for leaf in leaves.values()]
        code, captured = self._graphs["score_mod"]
        score_mod = Graph(code, tuple(leaves.get(id(value), value) for value in captured)).function()
        return modifiers._replace(score_mod=score_mod, captured=[*leaves.values()], captured_grads=self.grads)

    def overwritten(self) -> str | None:
        """The name of a callback that reads a tensor which has since been changed in place."""
        return next((name for name, g in self._graphs.items() if _versions(g) != self._versions[name]), None)

    def _traced(self, name: str, callback: Mod, query: Tensor) -> Mod:
        result, graph = _trace_on_scalars(name, callback, query)
        if result.requires_grad:
            self.tensors = [tensor for tensor in _tensors(graph) if tensor.requires_grad]
        graph = self._graphs[name] = graph._replace(captured=tuple(map(_safe_from_writes, graph.captured)))
        # The ranks compare callbacks by name, so this makes them compare the operations and constants too.
        function, own_name = graph.function(), getattr(callback, "__qualname__", type(callback).__qualname__)
        function.__qualname__ = f"{own_name} #{zlib.crc32(graph.code.encode()):08x}"
        return function


class _PassGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, captures: Captures, query: Tensor, *tensors: Tensor) -> Tensor:
        ctx.captures = captures
        return query.view_as(query)

    @staticmethod
    def backward(ctx: Any, grad_query: Tensor) -> tuple[Tensor | None, ...]:
        grads, ctx.captures.grads = ctx.captures.grads, []
        return None, grad_query, *grads


class Replay:
    """Finds whether backward would run another function than forward did.

    `kernel` is only held, since caches refer to a user's kernel weakly. `function` is the user's, if any.
    """

    def __init__(self, kernel: Any, function: Any, captures: Captures | None, problem: Problem) -> None:
        self._kernel, self._function, self._captures, self._problem = kernel, function, captures, problem

    def after_forward(self) -> None:
        if self._function is not None:
            self._outputs, self._graph = _trace_on_sample(self._function, self._problem)
            self._versions = _versions(self._graph)

    def changed(self) -> str | None:
        """The name of an argument that has changed, if one has."""
        if self._function is not None and not self._kernel_is_as_before():
            return "kernel"
        return self._captures.overwritten() if self._captures else None

    def _kernel_is_as_before(self) -> bool:
        """The graph shows a constant that only long inputs feel, and the outputs show code outside torch."""
        try:
            outputs, graph = _trace_on_sample(self._function, self._problem)
        except Exception:  # It ran in forward, so this too is a change.
            return False
        if graph.code != self._graph.code or _versions(self._graph) != self._versions:
            return False
        pairs = zip((*outputs, *graph.captured), (*self._outputs, *self._graph.captured), strict=True)
        return all(_are_alike(now, then) for now, then in pairs)


def _trace_on_scalars(name: str, callback: Mod, query: Tensor) -> tuple[Tensor, Graph]:
    """Under vmap, as kernels call it. That also refuses a callback that branches on its arguments."""
    dtypes = [torch.int64] * 4
    if name == "score_mod":
        dtypes.insert(0, accum_dtype(query.dtype))
    traces: list[tuple[Any, Graph]] = []

    def traced(*scalars: Tensor) -> Tensor:
        traces.append(trace(callback, scalars))
        return traces[0][0] if isinstance(traces[0][0], Tensor) else scalars[0]

    try:
        with outside_operator():
            batched = torch.vmap(traced)(*(torch.zeros(1, dtype=d, device=query.device) for d in dtypes))
    except Exception as error:
        raise ValueError(
            f"{name} raised {error!r} on {len(dtypes)} scalar tensors, as FlexAttention passes."
        ) from error
    ((result, graph),), expected = traces, (torch.bool,) if name == "mask_mod" else FLOATS
    if not isinstance(result, Tensor) or batched.dim() != 1 or batched.dtype not in expected:
        got = f"{batched.dtype} of shape {list(batched.shape[1:])}" if isinstance(result, Tensor) else result
        raise TypeError(f"{name} returned {got}; expected a scalar tensor of {expected[-1]}.")
    if any(torch.func.debug_unwrap(tensor) is not tensor for tensor in _tensors(graph)):
        raise ValueError(
            f"{name} computes with its arguments outside torch's own operations, as in TorchScript, so it "
            "cannot be traced. Call the original Python code."
        )
    return batched, graph


def _trace_on_sample(function: Any, problem: Problem) -> tuple[list[Tensor], Graph]:
    def attend(*qkv: Tensor) -> list[Tensor]:
        masks = (False, True) if "is_causal" in problem.keywords else (False,)
        results = [function(*qkv, is_causal=causal, scale=problem.head_size**-0.5) for causal in masks]
        return [result if isinstance(result, Tensor) else result[0] for result in results]

    with unseen_by_modes(), torch.no_grad(), torch.autocast(problem.device.type, enabled=False):
        qkv = [_sample(size, problem.dtype, problem.device) for size in (problem.head_size, *problem.sizes)]
        attend(*qkv)  # It may fill a cache for these shapes, and would then run other operations.
        return trace(attend, [tensor.clone() for tensor in qkv])


@lru_cache(maxsize=16)
def _sample(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.arange(64 * size, device=device).square().sin().view(1, 2, 32, size).to(dtype)


def _are_alike(now: Any, then: Any) -> bool:
    if now is then or not (isinstance(now, Tensor) and isinstance(then, Tensor)):
        return type(now) is type(then)
    if (now.shape, now.dtype, now.device) != (then.shape, then.dtype, then.device):
        return False
    if is_capturing(now.device):  # A CUDA graph cannot wait for the answer.
        return True
    rounding = 4 * torch.finfo(now.dtype).eps if now.is_floating_point() else 0
    return torch.allclose(now, then, rtol=rounding, atol=rounding, equal_nan=True)


def _tensors(graph: Graph) -> list[Tensor]:
    return [value for value in graph.captured if isinstance(value, Tensor)]


def _versions(graph: Graph) -> list[int]:
    return [version(tensor) for tensor in _tensors(graph)]


def _safe_from_writes(value: Any) -> Any:
    """Autograd counts no writes to an inference tensor or to a NumPy array's memory, so those are copied."""
    if type(value) is not Tensor or value.requires_grad or not torch.is_grad_enabled():
        return value
    return value.clone() if value.is_inference() or not value.untyped_storage().resizable() else value
