"""Small constant tensors, such as token indices, that are safe on every CUDA stream.

A table is made once and then read by many calls, on whichever streams those run. So it must be
complete before `upload` returns, and its memory must not be reused while a stream still reads it.
"""

import itertools
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import torch
from torch import Tensor

# A thread of their own keeps tables out of the caller's dispatch modes and CUDA graph memory pool.
_uploader = ThreadPoolExecutor(1, "ringattn-tables")
_numbers = itertools.count(1)
_live: dict[int, weakref.ref[Tensor]] = {}
_newest = 0
_protected_up_to: dict[torch.Stream, int] = {}
_captured: dict[int, Tensor | None] = {}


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
    return _uploader.submit(_copy, array, index).result()


def protect_tables(device: torch.device) -> None:
    """Keep every table intact for the work that is queued on the current stream. Call it after using any."""
    if device.type != "cuda":
        return
    stream = torch.accelerator.current_stream(device.index)
    if _protected_up_to.get(stream, 0) < _newest:
        _uploader.submit(_record, stream).result()
    if is_capturing(device):  # A graph reads its tables' addresses at every replay.
        _captured.update((number, table()) for number, table in _live.copy().items())


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _copy(array: np.ndarray, device_index: int) -> Tensor:
    global _newest
    torch.accelerator.set_stream(_upload_stream(device_index))
    table = torch.from_numpy(array).to(torch.device("cuda", device_index))
    _newest = number = next(_numbers)
    _live[number] = weakref.ref(table, lambda _, forget=_live.pop: forget(number))  # type: ignore[misc]
    return table


def _record(stream: torch.Stream) -> None:
    done = _protected_up_to.get(stream, 0)
    for number, reference in _live.copy().items():
        if number > done and (table := reference()) is not None and table.device == stream.device:
            table.record_stream(stream)
    _protected_up_to[stream] = _newest


@cache
def _upload_stream(device_index: int) -> torch.Stream:
    return torch.Stream(torch.device("cuda", device_index))
