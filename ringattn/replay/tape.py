"""A list of calls over numbered slots, and playing it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

Slots = list[Any]
Getter = Callable[[Slots], Any]
Layout = tuple[torch.dtype, torch.Size, tuple[int, ...], int]


def layout(tensor: Tensor) -> Layout:
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()  # type: ignore[return-value]


class Result(NamedTuple):
    place: int | None  # In what the function returns, if that is a sequence.
    slot: int
    expected: Layout | None  # Checked where the function is not torch's own.


class Step(NamedTuple):
    function: Callable[..., Any]
    arguments: list[Any]
    getters: list[tuple[int, Getter]]  # For the arguments that differ from call to call.
    results: list[Result]
    freed: list[int]  # Slots that no later step reads.


class Tape:
    def __init__(self, steps: list[Step], slots: int, outputs: Getter) -> None:
        self.steps, self._slots, self._outputs = steps, slots, outputs
        self.outdated = False

    def play(self, inputs: Sequence[Tensor | None]) -> Any:
        slots: Slots = [*inputs, *[None] * (self._slots - len(inputs))]
        for function, arguments, getters, results, freed in self.steps:
            arguments = arguments.copy()
            for position, get in getters:
                arguments[position] = get(slots)
            returned = function(*arguments)
            for place, slot, expected in results:
                slots[slot] = returned if place is None else returned[place]
                if expected and layout(slots[slot]) != expected:
                    slots[slot], self.outdated = _laid_out(slots[slot], expected), True
            for slot in freed:
                slots[slot] = None
            del returned
        return self._outputs(slots)


def _laid_out(tensor: Tensor, expected: Layout) -> Tensor:
    """A copy that later steps can read. It is too late to start again: transfers are under way."""
    dtype, shape, strides, offset = expected
    end = offset + 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return tensor.new_empty(end, dtype=dtype).as_strided(shape, strides, offset).copy_(tensor)
