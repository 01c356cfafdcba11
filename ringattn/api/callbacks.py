"""What a call runs of its user's code: the tensors that it captures, and running it again in backward."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import ref

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ringattn._torch.private import outside_operator, version
from ringattn.api.snapshot import Snapshot
from ringattn.kernels.contract import FLOATS
from ringattn.kernels.modifiers import Modifiers
from ringattn.tensors import accum_dtype

Mod = Callable[..., Tensor]


class Captures:
    """The tensors that `score_mod` captures and that need a gradient. Both callbacks are tried once."""

    def __init__(self, mask_mod: Mod | None, score_mod: Mod | None, device: torch.device) -> None:
        self.tensors: list[Tensor] = []
        self.grads: list[Tensor] = []  # From the attention's backward, until `_PassGradients` takes them.
        self.error: Exception | None = None  # Raised where the other ranks hear of it.
        try:
            if mask_mod is not None:
                _try("mask_mod", mask_mod, device)
            if score_mod is not None:
                self._find(score_mod, device)
        except (TypeError, ValueError) as error:
            self.error = error

    def attached(self, query: Tensor) -> Tensor:
        """The query, with a node that hands autograd the captured tensors' gradients along with its own."""
        return _PassGradients.apply(self, query, *self.tensors)

    def for_backward(self, modifiers: Modifiers) -> Modifiers:
        """Kernels differentiate new leaves, so that no hook of the user's sees a part of a gradient."""
        assert modifiers.score_mod is not None
        leaves = [tensor.detach().to(accum_dtype(tensor.dtype)).requires_grad_() for tensor in self.tensors]
        self.grads = [torch.zeros_like(leaf) for leaf in leaves]
        score_mod = _Replacing(self.tensors, leaves).around(modifiers.score_mod)
        return modifiers._replace(score_mod=score_mod, captured=leaves, captured_grads=self.grads)

    def _find(self, score_mod: Mod, device: torch.device) -> None:
        trace = _Trace()
        if not _try("score_mod", trace.around(score_mod), device).requires_grad:
            return
        self.tensors = [tensor for tensor in trace.captured() if tensor.requires_grad]
        detached = _Replacing(self.tensors, [tensor.detach() for tensor in self.tensors])
        if _try("score_mod", detached.around(score_mod), device).requires_grad:
            raise ValueError(
                "score_mod uses a tensor that requires grad outside torch's own operations, where it gets "
                "none. Compute with it before the call, and let score_mod index the result."
            )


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
    """Made just before a forward, to make its backward call the same functions or find that it cannot.

    Python variables are set back. A tensor that was overwritten cannot be, and neither can state that
    the snapshot does not reach, which shows in the operations that `mask_mod` and `score_mod` run.
    """

    def __init__(
        self, kernel: Any, function: Any, mask_mod: Mod | None, score_mod: Mod | None, device: torch.device
    ) -> None:
        self._kernel = kernel  # Caches refer to a user's kernel only weakly.
        self._mods = {name: mod for name, mod in (("mask_mod", mask_mod), ("score_mod", score_mod)) if mod}
        self._snapshot = Snapshot([function, *self._mods.values()])
        self._device = device
        self._versions = [] if function is None else [(t, version(t)) for t in self._snapshot.tensors]

    def after_forward(self) -> None:
        self._snapshot.forget_changed()
        self._versions = [(tensor, then) for tensor, then in self._versions if version(tensor) == then]
        self._traces = {name: self._trace(name) for name in self._mods}

    @contextmanager
    def as_in_forward(self) -> Iterator[str | None]:
        """Yields the name of the argument that still differs, if one does."""
        with self._snapshot.restored():
            if any(version(tensor) != then for tensor, then in self._versions):
                yield "kernel"
            else:
                yield next(
                    (name for name in self._mods if self._trace(name)[0] != self._traces[name][0]), None
                )

    def _trace(self, name: str) -> tuple[object, list[Tensor]]:
        """A description to compare, and the tensors in it, whose addresses must not be reused."""
        trace = _Trace()
        try:
            with torch.no_grad():
                _try(name, trace.around(self._mods[name]), self._device)
        except (TypeError, ValueError) as error:
            return repr(error), []
        tensors = trace.captured()
        return (trace.operations, [(id(tensor), version(tensor)) for tensor in tensors]), tensors


def _try(name: str, callback: Mod, device: torch.device) -> Tensor:
    """Under vmap, because indexing by a plain scalar tensor would wait for the GPU."""
    arguments = [torch.zeros(1, dtype=torch.int64, device=device)] * 4
    if name == "score_mod":
        arguments.insert(0, torch.zeros(1, device=device))
    returned: list[Any] = []

    def checked(*scalars: Tensor) -> Tensor:
        result = callback(*scalars)
        if isinstance(result, Tensor) and not result.dim() and result.dtype in expected:
            return result
        returned.append(
            f"{result.dtype} of shape {list(result.shape)}" if torch.is_tensor(result) else result
        )
        return scalars[0]

    expected = (torch.bool,) if name == "mask_mod" else FLOATS
    try:
        with outside_operator():
            result = torch.vmap(checked)(*arguments)
    except Exception as error:
        raise ValueError(
            f"{name} raised {error!r} on {len(arguments)} scalar tensors, as FlexAttention passes."
        ) from error
    if returned:
        raise TypeError(f"{name} returned {returned[0]}; expected a scalar tensor of {expected[-1]}.")
    return result


def _map(function: Callable[[Any], Any], value: Any) -> Any:
    """Over the leaves of an operation's arguments."""
    if isinstance(value, dict):
        return {name: _map(function, item) for name, item in value.items()}
    if isinstance(value, list | tuple) and not isinstance(value, torch.Size):
        return (list if isinstance(value, list) else tuple)(_map(function, item) for item in value)
    return function(value)


class _Trace(TorchFunctionMode):
    """The operations that a callback runs, with each tensor numbered in order of appearance."""

    def __init__(self) -> None:
        super().__init__()
        self.operations: list[Any] = []
        self._tensors: dict[int, tuple[int, Tensor]] = {}
        self._captured: list[ref[Tensor]] = []

    def around(self, callback: Mod) -> Mod:
        def traced(*scalars: Tensor) -> Tensor:
            _map(self._describe, scalars)
            with self:
                result = callback(*scalars)
            self.operations.append(_map(self._describe_input, result))
            self._tensors.clear()
            return result

        return traced

    def captured(self) -> list[Tensor]:
        """The tensors that came from outside. One that `torch.from_numpy` made inside is gone by now."""
        return [tensor for weak in self._captured if (tensor := weak()) is not None]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", None)
        self.operations.append((name, _map(self._describe_input, (args, kwargs))))
        result = func(*args, **kwargs or {})
        _map(self._describe, result)
        return result

    def _describe_input(self, value: Any) -> Any:
        if isinstance(value, Tensor) and id(value) not in self._tensors:
            self._captured.append(ref(value))
        return self._describe(value)

    def _describe(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self._tensors.setdefault(id(value), (len(self._tensors), value))[0]
        return type(value) if callable(value) else repr(value)


class _Replacing(TorchFunctionMode):
    """Gives operations other tensors with the same values, which may be of a wider dtype."""

    def __init__(self, old: Sequence[Tensor], new: Sequence[Tensor]) -> None:
        super().__init__()
        self._new = dict(zip(map(id, old), new, strict=True))

    def around(self, callback: Mod) -> Mod:
        def replacing(*scalars: Tensor) -> Tensor:
            with self:
                return self._replace(callback(*scalars))

        return replacing

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__getitem__ and id(args[0]) in self._new:
            # Many scores share an entry, and their gradients must not be added up in 16 bits.
            return self._new[id(args[0])][args[1]].to(args[0].dtype)
        return func(*_map(self._replace, args), **_map(self._replace, kwargs or {}))

    def _replace(self, value: Any) -> Any:
        return self._new[id(value)].to(value.dtype) if id(value) in self._new else value
