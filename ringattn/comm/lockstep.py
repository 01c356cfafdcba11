"""Keep the ranks in step.

Every call that communicates first sends a *stamp*: a digest of the call, and one of all calls before it.
Stamps have one size, so they meet even where the calls' own messages would not.

- A *comparison* (`agreement`) waits for the stamps. If they differ, the ranks exchange the full story, and
  all raise. A batch's first call makes one.
- Any other call (`Turn`) waits only if that is free, as on the CPU. On a GPU a kernel reads the stamps.
  If they differ it overwrites the results with NaN, and rings an alarm. The next comparison, optimizer
  step or exit reads the alarm, and raises.
"""

import os
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from multiprocessing.util import Finalize
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ringattn._torch.collectives import all_reduce_maximum
from ringattn._torch.private import never_compiled, outside_transforms, unseen_by_modes
from ringattn.comm.group import Group
from ringattn.comm.history import (
    ADVICE,
    LIMIT,
    UNKNOWN,
    History,
    by_value,
    differences,
    digest,
    disagreements,
)
from ringattn.comm.transport import all_to_all, can_point_to_point, point_to_point
from ringattn.tensors import Alarm, is_capturing

_ALARM = "The ranks parted ways: a call met another rank's different one, and its results are NaN."
_ELSEWHERE = "The ranks parted ways: some are at a batch's first call, and others within an earlier batch."
_FREE_TO_READ: tuple[str, ...] = ("cpu",)  # The devices on which waiting for a stamp stalls nothing.
_watched: set[History] = set()  # Those with an alarm, which must outlive a group that is destroyed.


@contextmanager
def agreement(
    group: Group,
    device: torch.device | None = None,
    *,
    compare: bool = True,
    fields: dict[str, str] | None = None,
) -> Iterator[dict[str, str]]:
    """Check a call on this rank, and raise on every rank if any raises or if their fields differ.

        with agreement(group, tensor.device) as fields:
            check(tensor)
            fields["the dtype"] = str(tensor.dtype)

    Without `compare` nothing is sent. An error is then recorded, and the other ranks raise later.
    `device` is that of the call's tensors, which need not be the current one. Nest two of them to reach
    the ranks of two groups.
    """
    fields = fields or {}
    if compare:
        group.meet(device)
    try:
        yield fields
    except Exception as error:  # Of any kind: the other ranks are waiting to hear.
        if compare:
            _compare(group, fields, error, device)
        elif group.size > 1:
            group.history.record_failure()
        raise
    if compare:
        _compare(group, fields, None, device)


def _compare(
    group: Group, fields: dict[str, str], error: Exception | None, device: torch.device | None
) -> None:
    """The comparison that ends an `agreement`. When all is well, it is one all-reduce of 64 bytes."""
    if error and (group.size == 1 or group.history.transfer_failed):
        raise error
    if group.size == 1:
        return
    history, device = group.history, group.control_device(device)
    with history.lock, outside_transforms(), unseen_by_modes():
        history.comparisons += 1
        history.parted, history.transfer_failed, fields = None, False, fields | _thread_field()
        has_news = bool(error) or history.chain == UNKNOWN or history.alarm_has_rung()
        words = _words(digest(repr(fields)), history.chain, history.comparisons, True, has_news)
        stamp, _ = _to_all(group, torch.tensor(words, device=device), blocking=True)
        _settle(group, stamp, fields, error)
        history.restart(in_step=True)


class Turn:
    """One pass of a call, in step with the other ranks. Give its results to `seal`, within the `with`.

    Args:
        forward, layer: As for `History.record`.
        peers: If this rank only sends and receives, with which ranks of the mesh's first dimension. Only
            they get the stamp, so that it makes the call no barrier. By default all ranks get it.
        sends: False if no rank sends anything. The call is then only recorded.
        waits: Whether to wait for the stamps even on a GPU, since the results have no NaN.
        is_barrier: Whether the call begins by waiting for all ranks anyway. The stamp then goes on the
            current stream, which costs the CPU less.
    """

    def __init__(
        self,
        group: Group,
        signature: str,
        device: torch.device,
        forward: int | None = None,
        layer: int = UNKNOWN,
        peers: Sequence[int] | None = None,
        sends: bool = True,
        waits: bool = False,
        is_barrier: bool = False,
    ) -> None:
        self.number = UNKNOWN  # For its backward.
        self._history = history = group.history if group.size > 1 else None
        self._stamp: Tensor | None = None
        if history is None:
            return
        history.lock.acquire()
        try:
            if history.parted:
                raise ValueError(history.parted)
            capturing = is_capturing(device)
            digests = history.record(signature, capturing, forward, layer)
            self.number = history.last_forward
            if sends:
                if device not in history.alarms:
                    history.alarms[device] = Alarm(device, LIMIT)
                    _watch(history)
                with unseen_by_modes():
                    self._send(group, digests, device, peers, waits, is_barrier, capturing)
        except BaseException:
            history.lock.release()
            raise

    def __enter__(self) -> "Turn":
        return self

    def seal(self, results: Sequence[Tensor | None]) -> None:
        """Overwrite the results with NaN if any stamp has differed."""
        stamp, history = self._stamp, self._history
        if stamp is not None and history is not None:
            self._stamp, history.has_unread_stamps = None, True
            with unseen_by_modes():
                for work in self._works:
                    work.wait()
                history.alarms[stamp.device].check(stamp if stamp.dim() == 1 else stamp.amax(0), results)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self._history is not None:
            try:
                if kind is not None:
                    self._history.record_failure()
                    if not self._history.transfer_failed:
                        self.seal(())
            finally:
                self._history.lock.release()

    def _send(
        self,
        group: Group,
        digests: tuple[int, int, int],
        device: torch.device,
        peers: Sequence[int] | None,
        waits: bool,
        is_barrier: bool,
        capturing: bool,
    ) -> None:
        alarm = group.history.alarms[device]
        if peers is not None and can_point_to_point(group.axes[0], device):
            if peers:
                self._stamp = alarm.stamp(_words(*digests), 1 + len(peers)).view(-1, 8)
                own, *theirs = self._stamp.unbind()
                sends = [(own, peer) for peer in peers]
                self._works = point_to_point(group.axes[0], sends, [*zip(theirs, peers, strict=True)])
            return
        waits = device.type in _FREE_TO_READ or (waits and not capturing)
        in_stream = waits or (is_barrier and not capturing)  # A graph's replay costs the CPU nothing.
        stamp, self._works = _to_all(group, alarm.stamp(_words(*digests, waits)), in_stream)
        if not waits:
            self._stamp = stamp
            return
        try:
            _settle(group, stamp, {}, None)
        except ValueError as error:
            # A rank that caught this and went on could meet the others' next call, and take it for its own.
            group.history.parted = f"{error}\nTo go on, build a new sharder on every rank."
            raise


def seal_again(group: Group, results: Sequence[Tensor]) -> None:
    """For a transfer that ends a pass whose `Turn` is over: NaN, if that one's stamps differed."""
    with unseen_by_modes():
        group.history.alarms[results[0].device].check(None, results)


def _words(call: int, chain: int, number: int, waits: bool = False, has_news: bool = False) -> list[int]:
    """A stamp. In the maximum over ranks, a pair adds up to more than LIMIT if two ranks' values differ."""
    words: list[int] = []
    for value in (call, chain, number):
        words += (0, 0) if value == UNKNOWN else (value, LIMIT - value)
    return [*words, int(not waits), int(has_news)]


def _to_all(group: Group, stamp: Tensor, blocking: bool) -> tuple[Tensor, list[Any]]:
    """The maximum over ranks, or a row for each that `seal` takes it of; and what to wait for."""
    if group.axes[0].is_part:
        copies, ones = stamp.repeat(group.size, 1), [1] * group.size
        stamps = copies.clone()
        works = all_to_all(group.axes[0], copies, stamps, ones, ones, blocking=blocking)
        return stamps.amax(0) if blocking else stamps, works
    *first, last = (axis.group for axis in group.axes if len(axis.members) > 1)
    for process_group in first:
        all_reduce_maximum(process_group, stamp, blocking=True)
    return stamp, all_reduce_maximum(last, stamp, blocking)


def _settle(group: Group, stamp: Tensor, fields: dict[str, str], error: Exception | None) -> None:
    """Read the maximum of all ranks' stamps. If anything is amiss, find out what, and raise."""
    *words, someone_goes_on, has_news = stamp.tolist()
    if not has_news and all(a + b <= LIMIT for a, b in zip(words[::2], words[1::2], strict=True)):
        return
    if someone_goes_on:
        raise ValueError(f"{_ELSEWHERE}\n{ADVICE}") from error
    history = group.history
    problem = error and {"is_type_error": isinstance(error, TypeError), "text": _text(error)}
    own: dict[str, Any] = {"fields": fields, "problem": problem, "history": history.report()}
    own |= {"comparisons": history.comparisons, "alarm": history.alarm_has_rung()}
    reports = group.all_gather_json(own | {"captured": sorted(history.captured)}, stamp.device)
    history.captured.update(*(report["captured"] for report in reports))
    history.restart(in_step=False)

    problems = [report["problem"] for report in reports]
    lines = [f"{line} Pass the same on every rank." for line in disagreements(r["fields"] for r in reports)]
    earlier = differences([report["history"] for report in reports])
    if len({report["comparisons"] for report in reports}) > 1:  # Nothing tells where they could meet again.
        earlier.insert(0, f"{_ELSEWHERE} This group is of no further use.")
    elif any(other != problem for other in problems):
        earlier = []  # The errors are the news, and they have parted the ranks' histories too.
    if not earlier and any(report["alarm"] for report in reports):
        earlier = [_ALARM]
    if earlier or lines or any(other != problem for other in problems):
        errors = [
            f"On {ranks}: {text}" for text, ranks in by_value(p and p["text"] for p in problems) if text
        ]
        kind = TypeError if any(p and p["is_type_error"] for p in problems) else ValueError
        raise kind("\n".join(errors + lines + earlier + ([ADVICE] if earlier else []))) from error
    if error:
        raise error


def _text(error: Exception) -> str:
    is_ours = isinstance(error, TypeError | ValueError) and str(error)
    return str(error) if is_ours else f"{type(error).__name__}: {error}"


def _thread_field() -> dict[str, str]:
    """Only where worker threads could overtake each other: one worker may have any name on each rank."""
    own, main = threading.current_thread(), threading.main_thread()
    if own is main or all(thread.daemon or thread in (own, main) for thread in threading.enumerate()):
        return {}
    return {"the thread": own.name}


def _watch(history: History) -> None:
    _install_hooks(os.getpid())
    _watched.add(history)


@cache
def _install_hooks(process: int) -> None:
    register_optimizer_step_pre_hook(never_compiled(_before_step))
    Finalize(None, _at_exit, exitpriority=0)  # Unlike `atexit`, it also runs in a forked worker.


def _before_step(*_: object) -> None:
    """It does not communicate: every backward stamps all ranks, so each knows by itself."""
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        return
    if any(history.alarm_has_rung() for history in list(_watched)):
        raise ValueError(f"{_ALARM}\n{ADVICE}")


def _at_exit() -> None:
    """Python ignores an exception here, so only ending the process can fail it."""
    if hasattr(sys, "last_value"):  # It is failing already, and its GPU may never finish.
        return
    try:
        _before_step()
    except ValueError as error:
        sys.stdout.flush()
        print(f"ValueError: {error}", file=sys.stderr, flush=True)
        os._exit(1)
