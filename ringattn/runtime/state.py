"""What one run of a schedule holds: its buffers, and the work that is under way in the background."""

from collections.abc import Callable, Iterable
from functools import cache
from operator import itemgetter
from threading import get_ident
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ringattn._torch.private import before_free
from ringattn._torch.streams import private_stream
from ringattn.comm import Group
from ringattn.kernels.modifiers import Modifiers
from ringattn.runtime.schedule import Buffer
from ringattn.tensors import TokenIndex
from ringattn.tensors.layout import empty

Action: TypeAlias = Callable[["State"], object]
_NO_MODIFIERS = Modifiers(1.0)


class State:
    """Entering it selects the tensors' device, whose current stream is then the main one."""

    def __init__(self, group: Group, device: torch.device) -> None:
        self.group, self.device = group, device
        self.buffers: dict[str, Any] = {}
        self.modifiers = _NO_MODIFIERS
        self.step: int | None = None  # The number of the operation that is running.
        self.pending: dict[str, list[Any]] = {}  # Works and events, by the first buffer that they write.
        self.is_zero: dict[str, bool] = {}  # What has been read back from the GPU about a buffer.
        self._main = torch.accelerator.current_stream(device.index) if device.type == "cuda" else None

    def __enter__(self) -> "State":
        if self._main is not None:
            self._callers_device = torch.accelerator.current_device_index()
            if self._callers_device != self.device.index:
                torch.accelerator.set_device_index(self.device.index)
        return self

    def __exit__(self, *_: object) -> None:
        if self._main is not None:  # After an error, kernels and transfers may still be using the buffers.
            for name in list(self.pending):
                self.wait(name)
        if self._main is not None and self._callers_device != self.device.index:
            torch.accelerator.set_device_index(self._callers_device)

    def on_side_stream(self, action: Action, stream: int, name: str, results: list[str]) -> None:
        """Run beside the main stream, so that each kernel fills the GPU as the previous one drains.

        `results` are allocated on the side stream and read on the main one, so the side stream waits for the
        main one before each is freed. `record_stream` would delay their reuse until the GPU had caught up.
        """
        if self._main is None:
            action(self)
            return
        side = _side_stream(self._main, get_ident(), stream)
        side.wait_stream(self._main)
        torch.accelerator.set_stream(side)
        try:
            action(self)
        finally:
            torch.accelerator.set_stream(self._main)
            self.pending[name] = [side.record_event()]
        for result in map(self.buffers.get, results):
            if result is not None:
                before_free(result, side.wait_stream, self._main)

    def wait(self, name: str) -> None:
        for work in self.pending.pop(name, ()):
            work.wait()

    def free(self, names: Iterable[str]) -> None:
        for name in names:
            self.buffers.pop(name, None)


def reader(buffer: Buffer | None, tokens: TokenIndex | None = None) -> Callable[[dict[str, Any]], Any]:
    """A function that gives, from a run's buffers, the heads that `buffer` names, and `tokens` if a slice."""
    if buffer is None:
        return lambda _: None
    start, count = (tokens.start, tokens.count) if tokens and tokens.is_slice else (0, buffer.tokens)
    if buffer.heads == buffer.all_heads and count == buffer.tokens:
        return itemgetter(buffer.name)
    name, first, shape = buffer.name, buffer.first_head, buffer._replace(tokens=count).shape

    def view(buffers: dict[str, Any]) -> Tensor:
        tensor = buffers[name]
        strides = tensor.stride()
        return tensor.as_strided(
            shape, strides, tensor.storage_offset() + first * strides[1] + start * strides[2]
        )

    return view


def allocator(buffer: Buffer, device: torch.device, fresh: bool = False) -> Callable[[State], Tensor]:
    """A function that gives the tensor with all its heads. The first operation to write some allocates it."""
    name, allocate = buffer.name, empty(buffer.narrow(buffer.all_heads).shape, buffer.dtype, device)

    def get(state: State) -> Tensor:
        if fresh or name not in state.buffers:
            state.buffers[name] = allocate()
        return state.buffers[name]

    return get


def in_turn(actions: list[Action]) -> Action:
    def run_all(state: State) -> None:
        for action in actions:
            action(state)

    return actions[0] if len(actions) == 1 else run_all


@cache
def _side_stream(main: torch.Stream, thread: int, number: int) -> torch.Stream:
    return private_stream(main.device_index)
