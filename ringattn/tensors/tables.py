"""Small constant tensors, such as token indices, that are safe on every CUDA stream.

A table is made once and then read by many calls, on whichever streams those run. So it must be
complete before `upload` returns, and its memory must not be reused while a stream still reads it.
"""

import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from functools import cache, partial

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
_uploader = ThreadPoolExecutor(1, "ringattn-tables")


def upload(array: np.ndarray, device: torch.device | str) -> Tensor:
    """Copy a table to the device, without waiting for the current stream. Keep it, not just a view."""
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
    return _uploader.submit(_copy, array, index).result() if compiled.get() else _copy(array, index)


def protect_tables(device: torch.device) -> None:
    """Keep every table intact for the work that is queued on the current stream. Call it after using any."""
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
