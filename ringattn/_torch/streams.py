"""A CUDA stream that nobody else has. `tests/_torch/test_torch_private.py` watches it."""

import ctypes

import torch

_NON_BLOCKING = 1  # It does not wait for the default stream.


def private_stream(device_index: int) -> torch.Stream:
    """A new stream, which lasts as long as the process.

    `torch.Stream()` hands out the same 32 over and over. Freed memory goes straight to the next user of its
    stream, who would overwrite a result that another stream has yet to read.
    """
    runtime, handle = ctypes.CDLL(torch._C.__file__), ctypes.c_void_p()  # It finds the one that torch links.
    create = runtime.hipStreamCreateWithFlags if torch.version.hip else runtime.cudaStreamCreateWithFlags
    with torch.cuda.device(device_index):
        torch.cuda.check_error(create(ctypes.byref(handle), _NON_BLOCKING))
    stream = torch.cuda.ExternalStream(handle.value, device_index)
    return torch.Stream(stream.stream_id, device_index, stream.device_type)
