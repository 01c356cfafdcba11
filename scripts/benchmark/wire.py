"""The GPU side of the emulated link: one kernel that fills a buffer and lets time pass.

It goes through CuPy's thin CUDA bindings, because torch's stream and event objects cost the host
more than NCCL does, and short sequences are bound by the host.
"""

from __future__ import annotations

import ctypes
import itertools
import struct
from collections.abc import Sequence

import torch

LANES = 4  # two tiers, two directions
BLOCKS, THREADS = 32, 512

SOURCE = r"""
typedef unsigned long long u64;
struct Transfer { u64 nanoseconds, noise, target, size, own, own_start, own_size; };

__device__ u64 now() {
    u64 t;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(t));
    return t;
}

template <typename Word> __device__ void deliver(const Transfer& t) {
    const u64 first = blockIdx.x * blockDim.x + threadIdx.x, stride = gridDim.x * blockDim.x;
    const u64 start = t.own_start / sizeof(Word), count = t.own_size / sizeof(Word);
    const u64 words = t.size / sizeof(Word);
    Word* target = (Word*)t.target;
    const Word* own = (const Word*)t.own;

    // Each thread repeats one random word, so the fill reads next to nothing.
    const Word noise = ((const Word*)t.noise)[first];
    for (u64 i = first; i < words; i += stride)
        if (i < start || i >= start + count) target[i] = noise;

    u64 i = first;
    for (; i + 3 * stride < count; i += 4 * stride) {  // four loads in flight hide their latency
        Word held[4];
        for (int j = 0; j < 4; ++j) held[j] = own[i + j * stride];
        for (int j = 0; j < 4; ++j) target[start + i + j * stride] = held[j];
    }
    for (; i < count; i += stride) target[start + i] = own[i];
}

extern "C" __global__ void emulated_transfer(const Transfer t) {
    const u64 deadline = now() + t.nanoseconds;
    const u64 own_bits = t.own_size ? t.own | t.own_start | t.own_size : 0;
    if ((t.target | t.size | own_bits) % 16 == 0) deliver<uint4>(t);
    else deliver<unsigned char>(t);
    if (blockIdx.x == 0 && threadIdx.x == 0)
        while (now() < deadline) {}
}
"""
_TRANSFER = struct.Struct("7Q")
_NON_BLOCKING, _NO_TIMING = 1, 2
_HIGHEST_PRIORITY = -100  # CUDA clamps it


class Wire:
    """Runs transfers on high-priority streams, one at a time in each lane."""

    def __init__(self) -> None:
        import cupy

        self._device = torch.cuda.current_device()
        runtime = cupy.cuda.runtime
        runtime.setDevice(self._device)
        self._record, self._await = runtime.eventRecord, runtime.streamWaitEvent
        self._launch = cupy.cuda.driver.launchKernel
        self._kernel = cupy.RawKernel(SOURCE, "emulated_transfer").kernel
        self._argument = ctypes.create_string_buffer(_TRANSFER.size)
        self._arguments = ctypes.c_void_p(ctypes.addressof(self._argument))
        # Normal bfloat16 values are also finite and of order one as float16 or float32.
        self._noise = torch.randn(BLOCKS * THREADS * 8, dtype=torch.bfloat16, device="cuda")
        self._streams = [
            runtime.streamCreateWithPriority(_NON_BLOCKING, _HIGHEST_PRIORITY) for _ in range(LANES)
        ]
        self._ready = runtime.eventCreateWithFlags(_NO_TIMING)
        # Far more than are ever in flight, so none is recorded again before it is awaited.
        self._events = itertools.cycle([runtime.eventCreateWithFlags(_NO_TIMING) for _ in range(1024)])
        self._last: dict[int, tuple[int, int]] = {}  # by lane: its last stream and event
        torch.cuda.synchronize()

    def start(
        self,
        lanes: Sequence[int],
        seconds: float,
        blocking: bool,
        target: int = 0,
        size: int = 0,
        own: int = 0,
        own_start: int = 0,
        own_size: int = 0,
    ) -> int:
        """Hold `lanes` for `seconds`, and return the event that marks the end.

        Meanwhile `size` bytes at the address `target` become noise, but for `own_size` bytes from
        offset `own_start`, which are copied from the address `own`.
        """
        stream = torch._C._cuda_getCurrentRawStream(self._device)
        if lanes and not blocking:  # like NCCL, a blocking call stays on the caller's stream
            self._record(self._ready, stream)
            stream = self._streams[lanes[0]]
            self._await(stream, self._ready)
        done = next(self._events)
        for lane in lanes:
            last = self._last.get(lane)
            if last is not None and last[0] != stream:
                self._await(stream, last[1])
            self._last[lane] = (stream, done)
        noise = self._noise.data_ptr()
        _TRANSFER.pack_into(
            self._argument, 0, int(seconds * 1e9), noise, target, size, own, own_start, own_size
        )
        blocks, threads = (BLOCKS, THREADS) if size else (1, 1)
        arguments = ctypes.addressof(self._arguments)
        self._launch(self._kernel.ptr, blocks, 1, 1, threads, 1, 1, 0, stream, arguments, 0)
        self._record(done, stream)
        return done

    def wait(self, event: int) -> None:
        """Make the current stream wait for a transfer's end."""
        self._await(torch._C._cuda_getCurrentRawStream(self._device), event)
