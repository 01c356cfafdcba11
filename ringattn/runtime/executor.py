"""The executor, which runs any schedule.

Each operation is prepared once, into a function that does only what depends on the tensors at hand.
Running a schedule is then one loop over those functions.
"""

from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor

from ringattn._torch.private import is_profiling
from ringattn.comm import Group
from ringattn.kernels.contract import Kernel
from ringattn.kernels.launches import Launch, launches
from ringattn.kernels.modifiers import Modifiers
from ringattn.plan.steps import Step
from ringattn.plan.tokens import token_tables
from ringattn.runtime import compute, transfers
from ringattn.runtime import schedule as ops
from ringattn.runtime.state import Action, State
from ringattn.tensors import protect_tables

Program = Callable[[dict[str, Tensor | None], Group, Modifiers], dict[str, Tensor]]


class Executor:
    """Prepares the schedules of one call, for one kernel on one device."""

    def __init__(self, kernel: Kernel, device: torch.device) -> None:
        self.kernel, self.device = kernel, device
        self._launches: dict[Step, list[Launch]] = {}

    def prepare(self, schedule: ops.Schedule) -> Program:
        """A function from the schedule's inputs to its outputs, both by name."""
        return partial(self._run, schedule, [self._prepare(op) for op in schedule.operations])

    def launches(self, op: ops.Attend) -> list[Launch]:
        """A step's kernel calls, which all head chunks and both passes share."""
        if op.step not in self._launches:
            tables = cache(partial(token_tables, op.step, op.x.mask.rows if op.x.mask else None))
            self._launches[op.step] = launches(self.kernel, op.step.blocks, tables)
        return self._launches[op.step]

    def _prepare(self, op: ops.Operation) -> Action:
        match op:
            case ops.Pack():
                return transfers.pack(op)
            case ops.Exchange():
                return transfers.exchange(op)
            case ops.Unpack():
                return transfers.unpack(op)
            case ops.AllReduce():
                return transfers.all_reduce(op)
            case ops.Attend():
                return compute.attend(op, self.kernel, self.launches(op))
            case ops.Sinks():
                return compute.sinks(op)
            case ops.Merge():
                return compute.merge(op, self.kernel.supports.lse)
            case ops.Zero():
                return compute.zero(op)
            case ops.Wait():
                return partial(State.wait, name=op.writes[0])
            case ops.Free():
                return partial(State.free, names=op.buffers)

    def _run(
        self,
        schedule: ops.Schedule,
        actions: list[Action],
        inputs: dict[str, Tensor | None],
        group: Group,
        modifiers: Modifiers,
    ) -> dict[str, Tensor]:
        with State(inputs, group, modifiers, self.device) as state:
            try:
                if is_profiling():
                    for op, action in zip(schedule.operations, actions, strict=True):
                        with torch.profiler.record_function(f"ringattn::{type(op).__name__}", str(op)):
                            action(state)
                else:
                    for action in actions:
                        action(state)
            finally:
                protect_tables(self.device)
        return state.buffers
