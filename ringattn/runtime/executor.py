"""The executor, which runs any schedule.

Each operation is prepared once, into an action that does only what depends on the tensors at hand.
Running a schedule is then one loop over those actions.
"""

from operator import methodcaller
from typing import Any

import torch
from torch import Tensor

from ringattn._torch.private import is_profiling
from ringattn.comm import Group
from ringattn.kernels.modifiers import Modifiers
from ringattn.runtime import schedule as ops
from ringattn.runtime import transfers
from ringattn.runtime.compute import Compute
from ringattn.runtime.drain import followed
from ringattn.runtime.state import Action, State
from ringattn.tensors import protect_tables


class Executor:
    def __init__(self, schedule: ops.Schedule, compute: Compute) -> None:
        self._compute, self._operations = compute, schedule.operations
        self._actions = [self._prepare(op) for op in schedule.operations]

    def run(self, inputs: dict[str, Any], group: Group, modifiers: Modifiers) -> dict[str, Tensor]:
        """From the schedule's inputs to its outputs, both by name."""
        with State(inputs, group, modifiers, self._compute.device) as state:
            actions = followed(self._operations, self._actions, state)
            try:
                if is_profiling():
                    for op, action in zip(self._operations, actions, strict=True):
                        with torch.profiler.record_function(f"ringattn::{type(op).__name__}", str(op)):
                            action(state)
                else:
                    for action in actions:
                        action(state)
            finally:
                protect_tables(state.device)
        return state.buffers

    def _prepare(self, op: ops.Operation) -> Action:
        compute, device = self._compute, self._compute.device
        match op:
            case ops.Free():
                return methodcaller("free", [name for own in op.buffers for name in compute.tensors_of(own)])
            case ops.Pack():
                return transfers.pack(op, device)
            case ops.Quantize():
                return transfers.quantize(op)
            case ops.Exchange():
                return transfers.exchange(op, device)
            case ops.Wait():
                return methodcaller("wait", op.writes[0])
            case ops.Unpack():
                return transfers.unpack(op, device)
            case ops.AllReduce():
                return transfers.all_reduce(op)
            case ops.Attend():
                return compute.attend(op)
            case ops.Merge():
                return compute.merge(op)
            case ops.Sinks():
                return compute.sinks(op)
            case ops.Zero():
                return compute.zero(op)
