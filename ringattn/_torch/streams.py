"""What side streams need and torch does not offer. `tests/_torch/test_torch_private.py` watches both."""

import ctypes
import weakref
from collections.abc import Callable

import torch

_NON_BLOCKING = 1  # It does not wait for the default stream.


def private_stream(device_index: int) -> torch.Stream:
    """A new stream, which lasts as long as the process.

    `torch.Stream()` hands out the same 32 over and over, so one of those may be in somebody's graph capture
    just when it has to wait for a stream outside it.
    """
    runtime, handle = ctypes.CDLL(torch._C.__file__), ctypes.c_void_p()  # It finds the one that torch links.
    create = runtime.hipStreamCreateWithFlags if torch.version.hip else runtime.cudaStreamCreateWithFlags
    with torch.cuda.device(device_index):
        torch.cuda.check_error(create(ctypes.byref(handle), _NON_BLOCKING))
    stream = torch.cuda.ExternalStream(handle.value, device_index)
    return torch.Stream(stream.stream_id, device_index, stream.device_type)


def before_free(tensor: torch.Tensor, function: Callable[..., object], *arguments: object) -> None:
    """Call it once the last view of the tensor is gone, and before the allocator has the memory back."""
    weakref.finalize(tensor.untyped_storage(), function, *arguments).atexit = False
