"""Let the other ranks finish a schedule that has failed on this one, so that they can then be told."""

from collections.abc import Iterable, Iterator
from contextvars import ContextVar

import torch

from ringattn.comm import Group
from ringattn.kernels.modifiers import Modifiers
from ringattn.runtime import schedule as ops
from ringattn.runtime import transfers
from ringattn.runtime.state import Action, State, allocator

_current: ContextVar["Progress | None"] = ContextVar("progress", default=None)


class Progress:
    """While it is entered, it follows how far the executor gets in this schedule."""

    def __init__(self, schedule: ops.Schedule, group: Group, device: torch.device) -> None:
        self.operations, self.done = schedule.operations, 0
        self._state, self._is_running = State({}, group, Modifiers(1.0), device), False

    def __enter__(self) -> None:
        self._token = _current.set(self)

    def __exit__(self, *_: object) -> None:
        _current.reset(self._token)

    def follow(self, actions: list[Action], state: State) -> Iterator[Action]:
        self._state, self._is_running = state, True
        for action in actions:
            yield action
            self.done += 1
        self._is_running = False

    @property
    def failed_in_transfer(self) -> bool:
        """If so, nothing more can be sent: a rank has died, or it is unknown what the others received."""
        transfer = ops.Exchange | ops.Wait | ops.AllReduce
        return self._is_running and isinstance(self.operations[self.done], transfer)

    def drain(self) -> None:
        """Make the remaining transfers, with whatever is in memory in place of results."""
        with self._state as state:
            for op in self.operations[self.done :]:
                match op:
                    case ops.Exchange():
                        for transfer in op.transfers:
                            size = sum(transfer.send_counts) * transfer.row_size
                            sent = torch.empty(size, dtype=transfer.dtype, device=state.device)
                            state.buffers[transfer.sent] = sent
                        transfers.exchange(op, state.device)(state)
                    case ops.AllReduce():
                        for buffer in filter(None, (op.buffer, op.lse)):
                            allocator(buffer, state.device, fresh=True)(state)
                        transfers.all_reduce(op)(state)
                    case ops.Wait():
                        state.wait(op.writes[0])
                    case ops.Free():
                        state.free(op.buffers)


def followed(operations: list[ops.Operation], actions: list[Action], state: State) -> Iterable[Action]:
    """The actions, counted as they finish if a `Progress` is following these operations."""
    progress = _current.get()
    return progress.follow(actions, state) if progress and progress.operations is operations else actions
