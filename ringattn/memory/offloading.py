"""Hold what backward needs in pinned host memory. The copies run on a side stream.

    forward    | layer 1 | layer 2 | layer 3 |     backward   | layer 3 | layer 2 | layer 1 |
    to host    | 1       | 2       | 3       |     to device  | 2       | 1       |
    resident   | 1       | 1, 2    | 2, 3    |                | 2, 3    | 1, 2    | 1       |

A tensor is freed only after the main stream has been made to wait for its copy. `record_stream` would instead
hold it back until the GPU had caught up with the CPU, which runs many layers ahead.
"""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from functools import cache
from operator import methodcaller

import torch
from torch import Tensor, nn

from ringattn._torch.private import base_of, version

SMALLEST = 1 << 20  # Bytes. Anything less stays on the device.
# torch rounds a pinned allocation up to a power of two. Pieces waste nothing, and serve any later length.
_PIECE = 64 << 20


@contextmanager
def offload() -> Iterator[None]:
    """Move the activations that are saved inside it to the host, until backward needs them.

    Enter it once for each layer, usually around `checkpoint`. A layer's tensors leave while the next layer
    runs, and come back one layer ahead of their use. Parameters stay.

    Returns:
        A context manager.

    Raises:
        RuntimeError: In backward, if a saved tensor was changed in place.

    Example:
        x = torch.randn(1, 1000, 512, device=device, requires_grad=True)
        for layer in (torch.nn.Linear(512, 512, device=device) for _ in range(3)):
            with ringattn.memory.offload():
                x = ringattn.memory.checkpoint(layer, x)
        x.sum().backward()
    """
    last = _last.get()
    layer = _Layer(last)
    token = _open.set(layer)
    try:
        with torch.autograd.graph.saved_tensors_hooks(layer.save, methodcaller("load")):
            yield
    finally:
        _open.reset(token)
        if layer.saved:
            _last.set(weakref.ref(layer))
            for saved in layer.earlier():
                saved.leave_device()


def save(tensor: Tensor) -> "Saved":
    """For backward: on the host if `offload` is open, and otherwise where it is."""
    return Saved(tensor) if (layer := _open.get()) is None else layer.save(tensor)


class Saved:
    def __init__(self, tensor: Tensor) -> None:
        self._tensor: Tensor | None = tensor.detach()
        self._version = version(self._tensor)

    def load(self) -> Tensor:
        if self._tensor is None or version(self._tensor) != self._version:
            raise RuntimeError("A tensor that backward needs was changed in place after it had been saved.")
        return self._tensor.detach()


class _Offloaded(Saved):
    def __init__(self, tensor: Tensor, layer: "_Layer") -> None:
        self._copying: torch.cuda.Event | None = None
        self._main = _current_stream(tensor)  # Backward reads it there too, whichever layer fetches it.
        super().__init__(tensor)
        self._layer, self._is_on_host = layer, False
        self._layout = tensor.shape, tensor.stride(), tensor.dtype, tensor.device
        pieces = _pieces(tensor)
        self._host = [torch.empty_like(piece, device="cpu", pin_memory=tensor.is_cuda) for piece in pieces]
        self._copy(self._host, pieces)

    def is_of(self, tensor: Tensor) -> bool:
        own = self._tensor
        return (
            own is not None
            and (own.data_ptr(), version(own)) == (tensor.data_ptr(), self._version)
            and self._layout == (tensor.shape, tensor.stride(), tensor.dtype, tensor.device)
            and self._main == _current_stream(tensor)
        )

    def leave_device(self) -> None:
        if self._tensor is not None and version(self._tensor) == self._version:  # Or `load` must raise.
            self._wait()
            self._tensor, self._is_on_host = None, True

    def fetch(self) -> None:
        if self._is_on_host:
            shape, strides, dtype, device = self._layout
            with torch.cuda.stream(self._main) if self._main else nullcontext():
                self._tensor = torch.empty_strided(shape, strides, dtype=dtype, device=device)
            self._copy(_pieces(self._tensor), self._host)
            self._version, self._is_on_host = version(self._tensor), False

    def load(self) -> Tensor:
        for saved in (self, *reversed(self._layer.alive()), *reversed(self._layer.earlier())):
            saved.fetch()
        self._wait()
        tensor = super().load()
        if self._main and (reader := torch.cuda.current_stream(tensor.device)) != self._main:
            reader.wait_stream(self._main)
            tensor.record_stream(reader)
        return tensor

    def _copy(self, targets: Iterable[Tensor], sources: Iterable[Tensor]) -> None:
        with ExitStack() as stack:
            if self._main:
                side = _side_stream(self._main.device)
                side.wait_stream(self._main)
                stack.enter_context(torch.cuda.stream(side))
                self._copying = torch.cuda.Event()
                stack.callback(self._copying.record, side)
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source, non_blocking=True)

    def _wait(self) -> None:
        if self._copying and self._main:
            self._main.wait_event(self._copying)
            self._copying = None

    __del__ = _wait


class _Layer:
    """The tensors of one `offload`. They keep it alive, and autograd keeps them."""

    def __init__(self, earlier: "weakref.ref[_Layer] | None") -> None:
        self._earlier = earlier
        self.saved: list[weakref.ref[_Offloaded]] = []

    def save(self, tensor: Tensor) -> Saved:
        if not _is_worth_moving(tensor):
            return Saved(tensor)
        if (saved := next((each for each in self.alive() if each.is_of(tensor)), None)) is None:
            self.saved.append(weakref.ref(saved := _Offloaded(tensor, self)))
        return saved

    def alive(self) -> list[_Offloaded]:
        return [saved for reference in self.saved if (saved := reference()) is not None]

    def earlier(self) -> list[_Offloaded]:
        return layer.alive() if self._earlier and (layer := self._earlier()) else []


_open: ContextVar[_Layer | None] = ContextVar("offloading layer", default=None)
_last: ContextVar["weakref.ref[_Layer] | None"] = ContextVar("last offloaded layer", default=None)


def _is_worth_moving(tensor: Tensor) -> bool:
    """A slice with gaps stays too, since its base may, and a kernel may rely on its strides."""
    if type(tensor) is not Tensor or tensor.layout != torch.strided or tensor.is_meta:
        return False
    by_stride = tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
    is_weight = isinstance(base_of(tensor), nn.Parameter)
    return tensor.dim() > 0 and tensor.nbytes >= SMALLEST and by_stride.is_contiguous() and not is_weight


def _pieces(tensor: Tensor) -> tuple[Tensor, ...]:
    return tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8).split(_PIECE)


def _current_stream(tensor: Tensor) -> torch.cuda.Stream | None:
    return torch.cuda.current_stream(tensor.device) if tensor.is_cuda else None


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
