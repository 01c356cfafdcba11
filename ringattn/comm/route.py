"""Move rows between the ranks, and their gradients back."""

from collections.abc import Callable
from typing import Any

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

    def __call__(self, rows: Tensor) -> Tensor:
        return _Moved.apply(rows, self)

    def reversed(self) -> "Route":
        return Route(self._group, f"{self._name}, back", self._back, self._there)

    def _run(self, rows: Tensor) -> Tensor:
        call = signature({"the call": self._name, "a row": list(rows.shape[1:]), "dtype": rows.dtype})
        with Turn(self._group, call, rows.device, waits=not rows.is_floating_point()) as turn:
            moved = self._there(rows)
            turn.seal([moved])
        protect_tables(rows.device)
        return moved


class _Moved(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, route: Route) -> Tensor:
        ctx.route = route
        return route._run(rows)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.route.reversed()._run(grad), None
