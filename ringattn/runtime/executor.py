"""The executor, which runs any schedule.

Each operation is prepared once, into an action that does only what depends on the tensors at hand.
Running a schedule is then one loop over those actions.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from operator import methodcaller

import torch

from ringattn._torch.private import is_profiling
from ringattn.comm import Group
from ringattn.runtime import schedule as ops
from ringattn.runtime import transfers
from ringattn.runtime.compute import Compute
from ringattn.runtime.state import Action, State, allocator
from ringattn.tensors import protect_tables, uploading_together

_TRANSFERS = ops.Exchange, ops.Wait, ops.AllReduce
_NAN_CODE = 127  # Of float8.


class Executor:
    def __init__(self, schedule: ops.Schedule, compute: Compute) -> None:
        self._compute, self._operations = compute, schedule.operations
        # Each operation's number and action, and the tensors that are free after it.
        self._steps: list[tuple[int, Action, list[str]]] = []
        with uploading_together():
            for number, op in enumerate(schedule.operations):
                if isinstance(op, ops.Free):
                    self._steps[-1][2].extend(name for own in op.buffers for name in compute.tensors_of(own))
                else:
                    self._steps.append((number, self._prepare(op), []))

    def run(self, state: State) -> None:
        """From the schedule's inputs to its outputs, both in `state.buffers`. Call it within `running`."""
        is_profiled, drop = is_profiling(), state.buffers.pop
        try:
            for state.step, action, dead in self._steps:
                if is_profiled:
                    op = self._operations[state.step]
                    with torch.profiler.record_function(f"ringattn::{type(op).__name__}", str(op)):
                        action(state)
                else:
                    action(state)
                for name in dead:
                    drop(name, None)
            state.step = len(self._operations)
        finally:
            protect_tables(state.device)

    def _prepare(self, op: ops.Operation) -> Action:
        compute, device = self._compute, self._compute.device
        match op:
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
        raise AssertionError(op)


@contextmanager
def running(schedule: ops.Schedule, group: Group, device: torch.device) -> Iterator[State]:
    """The state of one pass. If it fails here, the other ranks get NaN for all that they still expect."""
    with State(group, device) as state:
        try:
            yield state
        except Exception:
            if group.size > 1:
                remaining = schedule.operations[state.step or 0 :]
                # After a transfer has failed, a rank has died, or it is unknown what the others received.
                if state.step is not None and remaining and isinstance(remaining[0], _TRANSFERS):
                    group.history.transfer_failed = True
                else:
                    _send_nan(remaining, state)
            raise


def _send_nan(operations: list[ops.Operation], state: State) -> None:
    for op in operations:
        match op:
            case ops.Exchange():
                for sent, _, counts, _, row_size, dtype, _ in op.transfers:
                    nan = torch.nan if dtype.is_floating_point else _NAN_CODE
                    size = counts.total * row_size
                    state.buffers[sent] = torch.full((size,), nan, dtype=dtype, device=state.device)
                transfers.exchange(op, state.device)(state)
            case ops.AllReduce():
                for buffer in filter(None, (op.buffer, op.lse)):
                    allocator(buffer, state.device, fresh=True)(state).fill_(torch.nan)
                transfers.all_reduce(op)(state)
            case ops.Wait():
                state.wait(op.writes[0])
            case ops.Free():
                state.free(op.buffers)
