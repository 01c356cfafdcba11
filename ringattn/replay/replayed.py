"""Which tape fits a call."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor

from ringattn._torch.private import is_watched
from ringattn.replay.recorder import Recorder
from ringattn.replay.tape import Tape, layout

T = TypeVar("T")

DEVICES = ("cuda",)  # Elsewhere the arithmetic is the host's too, and dwarfs the rest.
_RECORDINGS = 16  # If layouts keep changing, calls run as they are, which costs less than recording.


class Replayed:
    """Runs one function of tensors, which must depend on nothing else that changes."""

    def __init__(self, device: torch.device, wanted: bool = True) -> None:
        self._gpu = device.index if device.type == "cuda" else None
        self._wanted = wanted and device.type in DEVICES
        self._tapes: dict[Any, Tape | None] = {}
        self._recordings_left = _RECORDINGS

    def __call__(self, function: Callable[..., T], *inputs: Tensor | None) -> T:
        if not self._wanted or is_watched(inputs):
            return function(*inputs)
        key = _arrangement(inputs)
        tape = self._tapes.get(key)
        if tape is not None and not tape.outdated:
            # It selects the device, and restores the stream if a step raises on another.
            with nullcontext() if self._gpu is None else torch.accelerator.current_stream(self._gpu):
                return tape.play(inputs)
        if not self._recordings_left or (tape is None and key in self._tapes):
            return function(*inputs)
        self._recordings_left -= 1
        result, self._tapes[key] = Recorder(inputs).record(function, inputs)
        return result


def _arrangement(inputs: Sequence[Tensor | None]) -> tuple[Any, ...]:
    """All that a function can know of its tensors but their values: layouts, alignment and shared memory."""
    storages = [None if tensor is None else tensor.untyped_storage() for tensor in inputs]
    return tuple(
        [
            None if tensor is None else (layout(tensor), tensor.data_ptr() % 16, storages.index(storage))
            for tensor, storage in zip(inputs, storages, strict=True)
        ]
    )
