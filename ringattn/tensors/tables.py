"""Small constant tensors, such as token indices, that are safe on every CUDA stream.

A table is made once and then read by many calls, on whichever streams those run. So it must be
complete before `upload` returns, and its memory must not be reused while a stream still reads it.
"""

import threading
import weakref
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from ringattn._torch.private import unseen_by_modes

_live: dict[int, weakref.ref[Tensor]] = {}
_protected_up_to: dict[torch.Stream, int] = {}
_captured: dict[int, Tensor | None] = {}
_lock = threading.Lock()
_newest = 0

# Set in compiled code. While `torch.compile` warms a CUDA graph up, all that the thread allocates
# comes from the graph's memory pool, so tables are then made on another thread.
compiled: ContextVar[bool] = ContextVar("compiled", default=False)
_waiting: ContextVar[list[tuple[np.ndarray, Tensor]] | None] = ContextVar("waiting", default=None)
_ALIGNMENT = 128
_uploader = ThreadPoolExecutor(1, "ringattn-tables")


def upload(array: np.ndarray, device: torch.device | str) -> Tensor:
    """Copy a table to the device, without waiting for the current stream."""
    array, device = np.ascontiguousarray(array), torch.device(device)
    if device.type != "cuda":
        with torch.inference_mode(False):  # Tables are cached, and may later be saved for backward.
            return torch.from_numpy(array).to(device)
    if is_capturing(device):
        raise RuntimeError(
            "ringattn cannot plan while a CUDA graph is being captured. Build the sharder, and run the same "
            "forward and backward once, before the capture."
        )
    index = torch.cuda.current_device() if device.index is None else device.index
    table = _uploader.submit(_copy, array, index).result() if compiled.get() else _copy(array, index)
    protect_tables(table.device)  # The caller may drop it while work on its own stream is yet to read it.
    return table


def upload_soon(array: np.ndarray, device: torch.device) -> Tensor:
    """As `upload`. But inside `uploading_together` the table is empty until that ends."""
    if device.type != "cuda" or (waiting := _waiting.get()) is None:
        return upload(array, device)
    array = np.ascontiguousarray(array)
    with torch.inference_mode(False):
        waiting.append((array, table := torch.empty(0, dtype=torch.from_numpy(array).dtype, device=device)))
    return table


@contextmanager
def uploading_together() -> Iterator[None]:
    """The tables of `upload_soon`, which are all for one device, travel in one copy."""
    waiting: list[tuple[np.ndarray, Tensor]] = []
    token = _waiting.set(waiting)
    try:
        yield
    finally:
        _waiting.reset(token)
        if waiting:
            _fill(waiting)


def _fill(waiting: list[tuple[np.ndarray, Tensor]]) -> None:
    *starts, size = accumulate((array.nbytes + -array.nbytes % _ALIGNMENT for array, _ in waiting), initial=0)
    joined = np.empty(size, dtype=np.uint8)
    for (array, _), start in zip(waiting, starts, strict=True):
        joined[start : start + array.nbytes] = array.ravel().view(np.uint8)
    with unseen_by_modes(), torch.inference_mode(False):
        whole = upload(joined, waiting[0][1].device)
        for (array, table), start in zip(waiting, starts, strict=True):
            strides = [stride // array.itemsize for stride in array.strides]
            table.set_(whole.untyped_storage(), start // array.itemsize, array.shape, strides)
            vars(table)["part_of"] = whole  # `protect_tables` knows only that one.


def protect_tables(device: torch.device) -> None:
    """Keep every table intact for the work on the current stream. Call it after using any that was cached."""
    if device.type != "cuda":
        return
    stream = torch.accelerator.current_stream(device.index)
    if (done := _protected_up_to.get(stream, 0)) < _newest:
        with _lock, unseen_by_modes():
            for reference in filter(None, map(_live.get, range(done + 1, _newest + 1))):
                if (table := reference()) is not None and table.device == stream.device:
                    table.record_stream(stream)
            _protected_up_to[stream] = _newest
    if torch.cuda.is_current_stream_capturing():  # A graph reads its tables' addresses at every replay.
        _captured.update((number, table()) for number, table in _live.copy().items())


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _copy(array: np.ndarray, device_index: int) -> Tensor:
    global _newest
    with _lock, _upload_stream(device_index), torch.inference_mode(False):
        table = torch.from_numpy(array).to(torch.device("cuda", device_index))
        _newest += 1
        _live[_newest] = weakref.ref(table, partial(_live.pop, _newest))
    return table


@cache
def _upload_stream(device_index: int) -> torch.Stream:
    return torch.Stream(torch.device("cuda", device_index))
