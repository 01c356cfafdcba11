"""What one run of a schedule holds: its buffers, and the work that is under way in the background."""

from collections.abc import Callable
from functools import lru_cache
from threading import get_ident
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ringattn.comm import Group
from ringattn.kernels.modifiers import Modifiers
from ringattn.runtime.schedule import Buffer
from ringattn.tensors.layout import empty

Action: TypeAlias = Callable[["State"], None]


class State:
    """Entering it selects the tensors' device, whose current stream is then the main one."""

    def __init__(
        self, buffers: dict[str, Any], group: Group, modifiers: Modifiers, device: torch.device
    ) -> None:
        self.buffers, self.group, self.modifiers, self.device = buffers, group, modifiers, device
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
        for works in self.pending.values():  # After an error, kernels may still be reading the buffers.
            if works and isinstance(works[0], torch.Event):
                works[0].wait()
        if self._main is not None and self._callers_device != self.device.index:
            torch.accelerator.set_device_index(self._callers_device)

    def read(self, buffer: Buffer) -> Tensor:
        tensor = self.buffers[buffer.name]
        if buffer.heads == buffer.all_heads:
            return tensor
        return tensor.narrow(1, buffer.first_head, buffer.head_count)

    def whole(self, buffer: Buffer) -> Tensor:
        """The tensor with all its heads. The first operation to write some of them allocates it."""
        tensor = self.buffers.get(buffer.name)
        if tensor is None:
            shape = buffer.narrow(buffer.all_heads).shape
            tensor = self.buffers[buffer.name] = empty(shape, buffer.dtype, self.device)
        return tensor

    def on_side_stream(self, action: Action, stream: int, name: str) -> None:
        """Run beside the main stream, so that each kernel fills the GPU as the previous one drains.

        Memory that a side stream has allocated is safe to reuse, because each of its actions first
        waits for the main stream, which is where its results are read.
        """
        if self._main is None:
            return action(self)
        side = _side_stream(self._main, get_ident(), stream)
        side.wait_stream(self._main)
        torch.accelerator.set_stream(side)
        try:
            action(self)
        finally:
            torch.accelerator.set_stream(self._main)
            self.pending[name] = [side.record_event()]

    def wait(self, name: str) -> None:
        for work in self.pending.pop(name, ()):
            work.wait()

    def free(self, names: tuple[str, ...]) -> None:
        for name in names:
            del self.buffers[name]


@lru_cache(maxsize=64)
def _side_stream(main: torch.Stream, thread: int, number: int) -> torch.Stream:
    return torch.Stream(main.device)
