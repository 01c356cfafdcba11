"""The GPU side of the emulated link: one kernel that fills buffers and holds its multiprocessors.

It goes through CuPy's thin CUDA bindings, because torch's stream and event objects have more CPU
overhead than NCCL does, and short sequences are bound by CPU time.
"""

from __future__ import annotations

import ctypes
import itertools
import struct
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cache

import torch

MAX_BLOCKS, THREADS = 24, 1024
MAX_FILLS = 64  # A launch's arguments have room for this many receive buffers.

SOURCE = r"""
typedef unsigned long long u64;
struct Fill { u64 target, size; };
struct Transfer {
    u64 nanoseconds, noise, copy_source, copy_target, copy_size, fill_count;
    Fill fills[MAX_FILLS];
};

__device__ u64 now() {
    u64 t;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(t));
    return t;
}

// Each thread repeats one random word, so the fill reads next to nothing. Unaligned ends go by bytes.
__device__ void fill(const Fill f, const uint4 word, const unsigned char* noise, u64 thread, u64 stride) {
    const u64 end = f.target + f.size;
    const u64 body = min((f.target + 15) & ~15ull, end), tail = max(end & ~15ull, body);
    for (u64 at = body + 16 * thread; at < tail; at += 16 * stride) *(uint4*)at = word;
    if (f.target + thread < body) *(unsigned char*)(f.target + thread) = noise[(f.target + thread) % 16];
    if (tail + thread < end) *(unsigned char*)(tail + thread) = noise[thread];
}

// So few blocks need several loads in flight from each thread to hide their latency.
template <typename Word> __device__ void copy(const Transfer& t, u64 thread, u64 stride) {
    const Word* source = (const Word*)t.copy_source;
    Word* target = (Word*)t.copy_target;
    const u64 count = t.copy_size / sizeof(Word);
    u64 i = thread;
    for (; i + 3 * stride < count; i += 4 * stride) {
        Word held[4];
        for (int j = 0; j < 4; ++j) held[j] = source[i + j * stride];
        for (int j = 0; j < 4; ++j) target[i + j * stride] = held[j];
    }
    for (; i < count; i += stride) target[i] = source[i];
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) emulated_transfer(const Transfer t) {
    const u64 deadline = now() + t.nanoseconds;
    const u64 thread = blockIdx.x * blockDim.x + threadIdx.x, stride = gridDim.x * blockDim.x;
    const uint4 word = ((const uint4*)t.noise)[thread];

    const u64 bits = t.copy_source | t.copy_target | t.copy_size;
    if (bits % 16 == 0) copy<uint4>(t, thread, stride);
    else if (bits % 4 == 0) copy<unsigned int>(t, thread, stride);
    else copy<unsigned char>(t, thread, stride);
    for (int i = 0; i < t.fill_count; ++i)
        fill(t.fills[i], word, (const unsigned char*)t.noise, thread, stride);

    // Every block stays until the deadline, which keeps its multiprocessor from other kernels.
    if (threadIdx.x == 0)
        while (now() < deadline) {}
    __syncthreads();
}
""".replace("MAX_FILLS", str(MAX_FILLS)).replace("THREADS", str(THREADS))

NO_COPY = (0, 0, 0)

_LAYOUTS = [struct.Struct(f"{6 + 2 * count}Q") for count in range(MAX_FILLS + 1)]
_NON_BLOCKING, _NO_TIMING = 1, 2
_PRIORITIES = {"high": -100, "normal": 0}  # CUDA clamps the first to its highest.
_MAX_SHARED_MEMORY = 97  # cudaDevAttrMaxSharedMemoryPerBlockOptin
_SPARE_SHARED_MEMORY = 32 * 1024  # This is too little for an attention block, and serves as L1 cache.
_EAGER = 0  # It stands for a capture's id outside any capture.


@dataclass(slots=True)
class Event:
    """A CUDA event, and where it was last recorded."""

    handle: int
    stream: int = 0
    capture: int = _EAGER


class Wire:
    """Runs transfers as kernels, eagerly or while a CUDA graph is captured."""

    def __init__(self) -> None:
        import cupy

        self._device = torch.cuda.current_device()
        runtime = self._runtime = cupy.cuda.runtime
        runtime.setDevice(self._device)
        self._record, self._await = runtime.eventRecord, runtime.streamWaitEvent
        self._launch = cupy.cuda.driver.launchKernel

        # A block asks for most of a multiprocessor's shared memory, so that it has to run alone.
        limit = runtime.deviceGetAttribute(_MAX_SHARED_MEMORY, self._device)
        self._shared_memory = limit - _SPARE_SHARED_MEMORY
        self._kernel = cupy.RawKernel(SOURCE, "emulated_transfer")
        self._kernel.max_dynamic_shared_size_bytes = self._shared_memory
        self._function = self._kernel.kernel.ptr
        # CUDA copies the arguments at a launch, also into a graph, so one buffer serves them all.
        self._argument = ctypes.create_string_buffer(_LAYOUTS[-1].size)
        self._arguments = ctypes.c_void_p(ctypes.addressof(self._argument))

        self._noise = noise(MAX_BLOCKS * THREADS * 8, "cuda")
        self._codes = codes(self._noise.nbytes, "cuda")
        self._streams: dict[tuple[int, str], int] = {}
        self._ready = runtime.eventCreateWithFlags(_NO_TIMING)
        # There are far more than are ever in flight, so none is recorded again before it is awaited.
        self._events = itertools.cycle([Event(runtime.eventCreateWithFlags(_NO_TIMING)) for _ in range(1024)])
        self._last: dict[Hashable, Event] = {}  # the end of each resource's last transfer
        torch.cuda.synchronize()

    def stream(self, number: int, priority: str) -> int:
        """The stream of an emulation's `number`-th process group. Later emulations reuse it."""
        if (number, priority) not in self._streams:
            stream = self._runtime.streamCreateWithPriority(_NON_BLOCKING, _PRIORITIES[priority])
            self._streams[number, priority] = stream
        return self._streams[number, priority]

    def start(
        self,
        side_stream: int | None,
        resources: Sequence[Hashable],
        seconds: float,
        blocks: int,
        fills: Sequence[int],
        copy: tuple[int, int, int],
        has_codes: bool = False,
    ) -> Event:
        """Queue a transfer behind the current stream's work, and return the event that marks its end.

        Args:
            side_stream: Where it runs. With None it runs on the current stream.
            resources: What it has to itself. It starts after earlier transfers that used any of them.
            seconds: How long it lasts.
            blocks: How many multiprocessors it holds.
            fills: The address and the size in bytes of each buffer that becomes noise, in one flat list.
            copy: The source, the target and the size of a local copy.
            has_codes: Whether a buffer is for eight-bit transport.
        """
        stream = torch._C._cuda_getCurrentRawStream(self._device)
        capture = _capture_id(stream) if torch._C._cuda_isCurrentStreamCapturing() else _EAGER
        if side_stream is not None:
            self._record(self._ready, stream)
            self._await(side_stream, self._ready)
            stream = side_stream

        done = next(self._events)
        for resource in resources:
            last = self._last.get(resource, done)
            # CUDA forbids a wait across a capture's boundary.
            if last is not done and last.stream != stream and last.capture == capture:
                self._await(stream, last.handle)
            self._last[resource] = done

        source = (self._codes if has_codes else self._noise).data_ptr()
        if len(fills) <= 2 * MAX_FILLS:
            self._run(stream, seconds, blocks, source, fills, copy)
        else:  # Several launches share the time by the bytes that each fills.
            total = sum(fills[1::2]) or 1
            for first in range(0, len(fills), 2 * MAX_FILLS):
                part = fills[first : first + 2 * MAX_FILLS]
                share = sum(part[1::2]) / total
                self._run(stream, seconds * share, blocks, source, part, NO_COPY if first else copy)
        self._record(done.handle, stream)
        done.stream, done.capture = stream, capture
        return done

    def wait(self, event: Event) -> None:
        """Make the current stream wait for a transfer's end, unless a capture's boundary lies between."""
        if event.capture == _EAGER:
            allowed = not torch._C._cuda_isCurrentStreamCapturing()  # A capture begins by synchronising.
        else:  # The current stream may be joining the capture by this very wait, so ask the transfer's.
            allowed = _capture_id(event.stream) == event.capture
        if allowed:
            self._await(torch._C._cuda_getCurrentRawStream(self._device), event.handle)

    def _run(
        self,
        stream: int,
        seconds: float,
        blocks: int,
        source: int,
        fills: Sequence[int],
        copy: tuple[int, int, int],
    ) -> None:
        count = len(fills) // 2
        _LAYOUTS[count].pack_into(self._argument, 0, int(seconds * 1e9), source, *copy, count, *fills)
        arguments = ctypes.addressof(self._arguments)
        self._launch(self._function, blocks, 1, 1, THREADS, 1, 1, self._shared_memory, stream, arguments, 0)


def noise(count: int, device: str) -> torch.Tensor:
    """Nearly normal bfloat16 values, whose bytes are finite in every other floating-point type too."""
    values = torch.randn(count, dtype=torch.bfloat16, device=device)
    values.view(torch.int16).bitwise_and_(~4)  # Every float8 infinity and NaN but fnuz's has this bit set.
    return values


def codes(count: int, device: str) -> torch.Tensor:
    """Bytes that are small both as float8 values and as their scales' exponents, so nothing overflows."""
    return torch.randint(8, (count,), dtype=torch.int8, device=device)


def _capture_id(stream: int) -> int:
    """What tells the capture that a stream is in from all others."""
    status, capture = ctypes.c_int(), ctypes.c_uint64()
    error = _driver().cuStreamGetCaptureInfo_v2(
        ctypes.c_void_p(stream), ctypes.byref(status), ctypes.byref(capture), None, None, None
    )
    if error:
        raise RuntimeError(f"cuStreamGetCaptureInfo failed with CUDA error {error}")
    return capture.value + 1 if status.value else _EAGER


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")  # CuPy says whether a stream is captured, but not by which capture.
