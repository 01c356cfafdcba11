"""Move rows between the ranks, and their gradients back."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ringattn._torch.private import unseen_by_modes
from ringattn.comm.group import Group
from ringattn.comm.history import signature
from ringattn.comm.lockstep import Turn
from ringattn.tensors import protect_tables, upload

Move = Callable[[Tensor], Tensor]


class End(NamedTuple):
    """One rank's side of a route."""

    rows: int  # Of its tensor. Those that do not travel arrive as zeros.
    places: np.ndarray  # Of those that do, peer after peer.
    counts: list[int]  # For each peer.


class Route:
    """Every rank of the group calls it, even with no rows. `name` must differ between different routes."""

    def __init__(self, group: Group, name: str, there: Move, back: Move) -> None:
        self._group, self._name, self._there, self._back = group, name, there, back

    @staticmethod
    def between(
        group: Group, name: str, sources: np.ndarray, targets: np.ndarray, device: torch.device
    ) -> "Route":
        """Row i of a table goes from rank `sources[i]` to `targets[i]`. Each rank holds its rows in order."""
        with unseen_by_modes():
            there, back = (
                group.redistribution(*ends, lambda table: upload(table, device))
                for ends in ((sources, targets), (targets, sources))
            )
        return Route(group, name, there, back)

    @staticmethod
    def from_ends(group: Group, name: str, source: End, target: End, device: torch.device) -> "Route":
        """On a 1-D mesh, where no rank need know the whole table."""

        def move(source: tuple[End, Tensor], target: tuple[End, Tensor], rows: Tensor) -> Tensor:
            received = group.exchange(rows.index_select(0, source[1]), source[0].counts, target[0].counts)
            return rows.new_zeros(target[0].rows, *rows.shape[1:]).index_copy_(0, target[1], received)

        with unseen_by_modes():
            here, there = ((end, upload(end.places, device)) for end in (source, target))
        return Route(group, name, partial(move, here, there), partial(move, there, here))

    def __call__(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        """Their gradients travel together too, so the ranks need not use the same ones."""
        return _Moved.apply(self, *tensors)

    def reversed(self) -> "Route":
        return Route(self._group, f"{self._name}, back", self._back, self._there)

    def _run(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        rows, device = [(t.dtype, list(t.shape[1:])) for t in tensors], tensors[0].device
        waits = not any(t.is_floating_point() for t in tensors)  # Only a float can be made NaN.
        moved: list[Any] = [None] * len(tensors)
        call = signature({"the call": self._name, "rows": rows})
        with Turn(self._group, call, device, waits=waits, is_barrier=True) as turn:
            for dtype in dict.fromkeys(t.dtype for t in tensors):  # One message for each.
                alike = {i: t for i, t in enumerate(tensors) if t.dtype == dtype}
                widths = [t.shape[1:].numel() for t in alike.values()]
                flat = [t.reshape(len(t), width) for t, width in zip(alike.values(), widths, strict=True)]
                parts = self._there(torch.cat(flat, dim=1) if flat[1:] else flat[0]).split(widths, dim=1)
                for (i, tensor), part in zip(alike.items(), parts, strict=True):
                    # No view, since autograd would not let the caller change that in place.
                    moved[i] = part.contiguous().view(len(part), *tensor.shape[1:]).detach()
            turn.seal(moved)
        protect_tables(device)
        return moved


class _Moved(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, route: Route, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.route, moved = route, route._run(tensors)
        needs = ctx.needs_input_grad[1:]
        ctx.mark_non_differentiable(*(t for t, need in zip(moved, needs, strict=True) if not need))
        return tuple(moved)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        needs = ctx.needs_input_grad[1:]
        moved = iter(ctx.route.reversed()._run([g for g, need in zip(grads, needs, strict=True) if need]))
        return None, *(next(moved) if need else None for need in needs)
