"""A CUDA stream from outside torch's pool. `tests/_torch/test_torch_private.py` watches it."""

import ctypes

import torch

_NON_BLOCKING = 1  # cudaStreamNonBlocking: no implicit synchronization with the default stream.


def private_stream(device_index: int) -> torch.Stream:
    """A new stream, which lasts as long as the process.

    `torch.Stream()` cycles through a pool of 32, so other code may be capturing a CUDA graph on the same
    stream. Making it wait for a stream outside that capture would then fail.
    """
    runtime = ctypes.CDLL(torch._C.__file__)  # Its symbols include those of the CUDA runtime that it links.
    handle = ctypes.c_void_p()
    create = runtime.hipStreamCreateWithFlags if torch.version.hip else runtime.cudaStreamCreateWithFlags
    with torch.cuda.device(device_index):
        torch.cuda.check_error(create(ctypes.byref(handle), _NON_BLOCKING))
    stream = torch.cuda.ExternalStream(handle.value, device_index)
    return torch.Stream(stream.stream_id, device_index, stream.device_type)
