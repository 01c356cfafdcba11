"""The cost model: how long a schedule takes, by playing its operations on a timeline.

It uses nothing that could differ between ranks, not even which kernels they have. The constants
are fitted to the benchmark on an H100; only their ratios matter for the choice.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ringattn.runtime.schedule import Attend, Exchange, Merge, Operation, Pack, Quantize, Unpack, Wait
from ringattn.strategies.job import Job
from ringattn.tensors.eight_bit import CODE

FLOPS = 575e12  # Of cuDNN.
RAGGED_FLOPS = 550e12  # With documents or a window: between ringattn's own kernel and flash-attn-4.
FRAGMENTED_SLOWDOWN = 0.17  # Where those documents are cut between ranks.
RAGGED_STEP = 0.03  # What each further ring step adds to that.
FORWARD_SHARE = 2 / 7  # Of the arithmetic.
KERNEL_CALL = 60e-6  # What the GPU loses to one more attention kernel, forward and backward.
# A kernel's last tiles run alone, unless another stream fills the GPU. Causal tiles differ in length,
# so the loss grows with the number of keys.
TAIL, TAIL_PER_KEY = 75e-6, 1e-9
# From about this many queries, one head's backward no longer fits in the L2 cache.
CACHED_QUERIES, UNCACHED_SLOWDOWN = 64 * 1024, 0.06
CHUNK = 100e-6  # What the GPU loses to one more chunk of heads.
MEMORY = 2.2e12  # Bytes a second that copies and merges read or write.
COPY_CALL = 4e-6
CODEC_BYTES = 3  # Read and written to quantize or restore one element. Counted from the code, not fitted.
LATENCY = 10e-6  # Of one transfer.
BACKGROUND_LATENCY = 20e-6  # Until a transfer that starts beside a kernel gets its multiprocessors.
EMPTY_PART = 12e-6  # Of an all-to-all, for each rank with which nothing is exchanged.
TRANSFER_SHARE = 0.2  # Of the GPU, which a transfer takes from the attention beside it.

# CPU overhead on a fast machine: of a whole call, and of each operation.
CPU_CALL = 350e-6
CPU_OPERATION = {Pack: 25e-6, Unpack: 25e-6, Exchange: 45e-6, Wait: 8e-6, Merge: 20e-6, Attend: 30e-6}
CPU_OPERATION[Quantize] = CPU_OPERATION[Pack]
CPU_KERNEL_CALL = 200e-6  # Forward and backward.
CPU_SIDE_STREAM = 20e-6
CPU_CHUNK = 750e-6  # All the operations of one chunk of heads.
CPU_PEER = 5e-6  # Of each point-to-point send or receive.
# The ranks must choose alike, whatever their CPUs. So a price is the mean over a fast and a slow one.
CPU_SLOWDOWNS = (1, 2)


class Price(NamedTuple):
    """Seconds, for forward and backward together."""

    gpu: float  # From the first operation to the last, if the CPU keeps ahead.
    cpu: float
    sent_bytes: int

    @property
    def seconds(self) -> float:
        """With a fast CPU."""
        return max(self.gpu, self.cpu)

    @property
    def expected(self) -> float:
        return sum(max(self.gpu, self.cpu * slowdown) for slowdown in CPU_SLOWDOWNS) / len(CPU_SLOWDOWNS)


def price(operations: Sequence[Operation], job: Job) -> Price:
    """`operations` are one rank's forward and then its backward. Other ranks are taken to keep pace."""
    is_ragged = job.plan.mask.is_ragged
    is_fragmented = any(isinstance(op, Attend) and op.step.receive_counts for op in operations)
    flops = RAGGED_FLOPS / (1 + FRAGMENTED_SLOWDOWN * is_fragmented) if is_ragged else FLOPS
    now = side_streams = 0.0  # When the main stream, and the side streams, are next idle.
    links = [0.0] * len(job.links.speeds)
    cpu, sent = CPU_CALL, 0
    ready: dict[str, float] = {}
    for op in operations:
        cpu += CPU_OPERATION.get(type(op), 0)
        if isinstance(op, Attend):
            share = FORWARD_SHARE if op.grad is None else 1 - FORWARD_SHARE
            step = op.step
            calls = bool(step.full_blocks) + bool(step.partial_blocks) if is_ragged else len(step.blocks)
            seconds = share * _arithmetic(op, flops)
            cpu += share * calls * CPU_KERNEL_CALL + CPU_SIDE_STREAM * (op.stream > 0)
            seconds += share * calls * KERNEL_CALL + TRANSFER_SHARE * min(seconds, max(max(links) - now, 0))
            if op.stream:
                side_streams = ready[op.writes[0]] = max(now, side_streams) + seconds
            else:
                now = max(now, side_streams) + seconds + share * _tail(op, calls)
        elif isinstance(op, Exchange):
            if codec := _codec_bytes(op) / MEMORY:
                side_streams += codec * (side_streams > now)
                now += codec
            seconds, bytes_out, peers = _transfer(op, job)
            sent, cpu = sent + bytes_out, cpu + peers * CPU_PEER
            seconds += LATENCY + BACKGROUND_LATENCY * op.in_background
            links[op.axis] = ready[op.writes[0]] = max(now, links[op.axis]) + seconds
            if not op.in_background:
                now = links[op.axis]
        elif isinstance(op, Wait):
            now = max(now, ready[op.writes[0]])
        elif copied := _copied_bytes(op):
            seconds = COPY_CALL + copied / MEMORY
            side_streams += seconds * (side_streams > now)
            now += seconds
    return Price(now, cpu, sent)


def head_chunks(most: int, arithmetic: float, chunked: float, unchunked: float = 0) -> int:
    """Into how many chunks to cut so many seconds of arithmetic and of transfers.

    Of the transfers that go chunk by chunk, one chunk's worth is not hidden. But each chunk costs
    the GPU some time, and the CPU more. Writing a schedule for every count would take too long.
    """

    def expected(count: int) -> float:
        gpu = max(arithmetic + chunked / count + count * CHUNK, chunked) + unchunked
        return Price(gpu, cpu_seconds(count), 0).expected

    counts = (count for count in range(1, min(most, 8) + 1) if count.bit_count() == 1 or most % count == 0)
    return min(counts, key=expected)


def overlapped(arithmetic: float, link: float, exposed: float, copied: float, pieces: int) -> float:
    """Seconds on the GPU, if all but `exposed` of the link's seconds run beside attention."""
    beside = max(arithmetic + TRANSFER_SHARE * min(link - exposed, arithmetic), link - exposed)
    return beside + exposed + copied / MEMORY + pieces * CHUNK


def cpu_seconds(pieces: float) -> float:
    """Roughly, of a call that is cut into so many chunks of heads or ring steps."""
    return CPU_CALL + pieces * CPU_CHUNK


def _arithmetic(op: Attend, flops: float) -> float:
    q, v = op.x.q, op.x.v
    seconds = 7 * op.step.pairs * q.batch * q.head_count * (q.shape[3] + v.shape[3]) / flops
    is_long = op.step.longest_block > CACHED_QUERIES
    return seconds * (1 + UNCACHED_SLOWDOWN * is_long)


def _tail(op: Attend, calls: int) -> float:
    return calls * TAIL + op.step.longest_block * TAIL_PER_KEY


def _transfer(op: Exchange, job: Job) -> tuple[float, int, int]:
    """Its seconds on the link, the bytes that leave, and how many point-to-point operations it takes."""
    rank = int(np.unravel_index(job.rank, job.links.shape)[op.axis]) if job.links.shape[1:] else job.rank
    speed = job.links.speeds[op.axis]
    if op.transfers[0].relayed:
        rank, speed = job.rank, 1 / sum(1 / own for own in job.links.speeds)
    bytes_out = bytes_in = idle = peers = 0
    for _, _, sends, receives, row_size, dtype, _ in op.transfers:
        bytes_out += (sends.total - sends[rank]) * row_size * dtype.itemsize
        bytes_in += (receives.total - receives[rank]) * row_size * dtype.itemsize
        if op.point_to_point:
            peers += len(sends.by_rank) + len(receives.by_rank)
        else:
            idle += len(sends) - len(sends.by_rank | receives.by_rank) - (not sends[rank])
    return max(bytes_out, bytes_in) / speed + idle * EMPTY_PART, bytes_out, peers


def _codec_bytes(op: Exchange) -> int:
    """Of eight-bit transport, at both ends."""
    coded = (own for own in op.transfers if own.dtype == CODE)
    return CODEC_BYTES * sum(
        (own.send_counts.total + own.receive_counts.total) * own.row_size for own in coded
    )


def _copied_bytes(op: Operation) -> float:
    """Read and written. A message is not copied if its tensor is already laid out as one, nor a lone part."""
    if isinstance(op, Pack) and (op.heads_by_rank or len(op.sources) > 1 or not op.tokens.is_slice):
        return 2 * sum(source.nbytes * op.tokens.count / max(source.tokens, 1) for source in op.sources)
    if isinstance(op, Unpack) and op.heads_by_rank:
        heads = (sum(b - a for a, b in by_rank) for by_rank in op.heads_by_rank)
        return 2 * sum(t.nbytes * count / t.head_count for t, count in zip(op.targets, heads, strict=True))
    if isinstance(op, Unpack) and op.order and not op.order.is_slice:
        return 2 * sum(target.nbytes for target in op.targets)
    if isinstance(op, Merge) and len(op.parts) > 1:
        return op.into.nbytes + sum(part.buffer.nbytes for part in op.parts)
    return 0
