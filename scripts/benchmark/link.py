"""An emulated link: a `torch.distributed` back end on which one process plays one rank of many.

A transfer takes bytes / bandwidth + 10 us on a high-priority side stream, one at a time in each
direction of each tier. A collective holds every direction that it uses until its longest part is
over. Floating-point receive buffers are filled with random data, and integer messages are echoed,
as if every peer had sent what this rank did. A rank's own part is a local copy. On the CPU nothing
waits, and the bytes are still counted.

The wait is a kernel, as NCCL's transfers are. Where attention fills every multiprocessor, it
starts when the first block retires, ahead of the blocks still queued, and its time runs from then:
behind a persistent kernel, that is the kernel's end. It fills the buffer from 32 blocks, then
keeps one thread running, which can deny attention one multiprocessor.

The emulation leaves out:

- the other multiprocessors that NCCL holds for a whole transfer, and the reading of what is sent;
- stragglers: every peer is ready the moment this rank is, so no rank waits for a slower one;
- congestion, and the share of the bandwidth that small messages and many peers lose;
- the peers' data, so results are meaningless and only times, bytes and memory count.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .wire import Wire

BACKEND = "emulated"
LATENCY = 10e-6


@dataclass(frozen=True)
class Link:
    """Bandwidths in GB/s each way: `speed`, or within a node `node_speed` if that is given."""

    speed: float
    node_speed: float | None = None
    node_size: int = 8

    def __str__(self) -> str:
        if self.node_speed is None:
            return f"{self.speed:g}"
        return f"{self.node_speed:g}+{self.speed:g}"


@dataclass
class Meter:
    """What a rank has sent to others, control messages apart, and the link time that it took."""

    sent_bytes: int = 0
    seconds: float = 0.0


class _Route(NamedTuple):
    lanes: list[int]
    seconds: float
    sent_bytes: int
    own_source: int  # this rank's own part, in bytes: where it is in the input,
    own_start: int  # where it goes in the output,
    own_size: int  # and how long it is


_wire = cache(Wire)


class _Work(dist.Work):
    """A transfer in flight. It keeps its buffers from the allocator until it is awaited."""

    def __init__(self, event: int | None = None, buffers: Sequence[Tensor] = ()) -> None:
        super().__init__()
        self._event, self._buffers = event, buffers

    def wait(self, timeout: Any = None) -> bool:
        if self._event is not None:
            _wire().wait(self._event)
        self._buffers = ()
        return True


class EmulatedGroup(dist.ProcessGroup):
    """The collectives that context parallelism uses, with no peer behind them."""

    def __init__(self, name: str, ranks: Sequence[int], rank: int, link: Link, meter: Meter):
        super().__init__(rank, len(ranks))  # type: ignore[call-arg, arg-type]
        self._name, self._rank, self._size, self._meter = name, rank, len(ranks), meter
        node = ranks[rank] // link.node_size
        # Tier 0 is within the node and tier 1 beyond it. A rank's own part has none.
        self._tiers: list[int | None] = [
            int(link.node_speed is None or peer // link.node_size != node) for peer in ranks
        ]
        self._tiers[rank] = None
        self._rates = ((link.node_speed or link.speed) * 1e9, link.speed * 1e9)
        self._routes: dict[tuple[int | None, ...], _Route] = {}

    def getBackendName(self) -> str:
        return BACKEND

    def _get_backend(self, device: Any) -> Any:
        return self  # torch 2.16 asks it whether sends can be batched

    @property
    def group_name(self) -> Any:
        return self._name

    def alltoall_base(  # type: ignore[override]
        self,
        output: Tensor,
        input: Tensor,
        output_splits: Sequence[int],
        input_splits: Sequence[int],
        opts: Any = None,
    ) -> dist.Work:
        # A call repeats at every layer, so its arithmetic is done once.
        key = (
            output.nbytes,
            input.nbytes,
            output.size(0),
            input.size(0),
            *output_splits,
            None,
            *input_splits,
        )
        route = self._routes.get(key)
        if route is None:
            received, sent = self._parts(output, output_splits), self._parts(input, input_splits)
            route = self._routes[key] = self._route(received, sent, sum(sent[: self._rank]))
        return self._transfer(output, input, route, opts)

    def _allgather_base(self, output: Tensor, input: Tensor, opts: Any = None) -> dist.Work:
        parts = [input.nbytes] * self._size
        if output.nbytes != sum(parts):
            raise ValueError(f"the output must be {self._size} times the input")
        return self._transfer(output, input, self._route(parts, parts), opts)

    def allgather_into_tensor_coalesced(  # type: ignore[override]
        self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], opts: Any = None
    ) -> dist.Work:
        (output,), (input,) = outputs, inputs
        return self._allgather_base(output, input, opts)

    # Their names from torch 2.13 on.
    all_to_all_single = alltoall_base  # type: ignore[assignment]
    all_gather_single = _allgather_base
    all_gather_single_coalesced = allgather_into_tensor_coalesced  # type: ignore[assignment]

    def send(self, tensors: Sequence[Tensor], peer: int, tag: int = 0) -> dist.Work:
        (tensor,) = tensors
        return self._transfer(None, tensor, self._direct(peer, 0, tensor.nbytes))

    def recv(self, tensors: Sequence[Tensor], peer: int, tag: int = 0) -> dist.Work:
        (tensor,) = tensors
        return self._transfer(tensor, None, self._direct(peer, tensor.nbytes, 0))

    def barrier(self, opts: Any = None) -> dist.Work:  # type: ignore[override]
        return _Work()

    def _direct(self, peer: int, bytes_in: int, bytes_out: int) -> _Route:
        key = (peer, bytes_in, bytes_out)
        if key not in self._routes:
            received, sent = [0] * self._size, [0] * self._size
            received[peer], sent[peer] = bytes_in, bytes_out
            self._routes[key] = self._route(received, sent)
        return self._routes[key]

    def _parts(self, tensor: Tensor, splits: Sequence[int]) -> list[int]:
        """Each rank's bytes. Splits that NCCL would refuse are refused here too."""
        rows = tensor.shape[0]
        splits = list(splits) or [rows // self._size] * self._size
        if len(splits) != self._size or sum(splits) != rows:
            raise ValueError(f"splits {splits} do not divide {rows} rows over {self._size} ranks")
        row_bytes = tensor.nbytes // rows if rows else 0
        return [count * row_bytes for count in splits]

    def _route(self, received: list[int], sent: list[int], own_source: int = 0) -> _Route:
        """Price a transfer from its bytes by rank."""
        if sent[self._rank] != received[self._rank]:
            raise ValueError("a rank must receive from itself as much as it sends to itself")
        loads = [0, 0, 0, 0]  # by lane: in within the node, in beyond it, then the same going out
        for tier, bytes_in, bytes_out in zip(self._tiers, received, sent, strict=True):
            if tier is not None:
                loads[tier] += bytes_in
                loads[tier + 2] += bytes_out
        lanes = [lane for lane, load in enumerate(loads) if load]
        seconds = max((loads[lane] / self._rates[lane % 2] + LATENCY for lane in lanes), default=0.0)
        own_start = sum(received[: self._rank])
        return _Route(lanes, seconds, loads[2] + loads[3], own_source, own_start, sent[self._rank])

    def _transfer(
        self, output: Tensor | None, input: Tensor | None, route: _Route, opts: Any = None
    ) -> dist.Work:
        lanes, seconds, sent_bytes, own_source, own_start, own_size = route
        buffers = [tensor for tensor in (output, input) if tensor is not None]
        if not (buffers[0].is_contiguous() and buffers[-1].is_contiguous()):
            raise ValueError("tensors must be contiguous")
        on_gpu = buffers[0].is_cuda

        fill: tuple[int, ...] = ()
        if buffers[0].is_floating_point():
            self._meter.sent_bytes += sent_bytes
            self._meter.seconds += seconds
            if output is not None and on_gpu:
                fill = (output.data_ptr(), output.nbytes, buffers[-1].data_ptr() + own_source)
                fill += (own_start, own_size)
            elif output is not None:
                output.detach().normal_()
                if own_size:
                    _bytes(output, own_start, own_size).copy_(_bytes(buffers[-1], own_source, own_size))
        elif output is not None and output.numel():
            if input is None:
                raise ValueError("a lone receive of integers has nothing to echo")
            output.view(-1, input.numel()).copy_(input.view(1, -1))

        if not on_gpu or not (lanes or own_size):
            return _Work()
        blocking = opts is not None and not opts.asyncOp
        event = _wire().start(lanes, seconds, blocking, *fill)
        return _Work() if blocking else _Work(event, buffers)


def _bytes(tensor: Tensor, start: int, size: int) -> Tensor:
    return tensor.detach().view(-1).view(torch.uint8)[start : start + size]


@contextmanager
def emulate(rank: int, world: int, link: Link) -> Iterator[Meter]:
    """Be `rank` of `world` on `link`: the default process group, and any made from it."""
    meter = Meter()

    def create(options: Any, _: Any) -> EmulatedGroup:
        ranks = options.global_ranks_in_group or range(world)
        return EmulatedGroup(options.group_id, ranks, options.group_rank, link, meter)

    # One device type, as NCCL has: reading a control message then waits for the GPU, as it really would.
    device = "cuda" if torch.cuda.is_available() else "cpu"
    dist.Backend.register_backend(BACKEND, create, extended_api=True, devices=[device])
    hook = sys.excepthook
    dist.init_process_group(BACKEND, rank=rank, world_size=world, store=dist.HashStore())
    sys.excepthook = hook  # torch wraps it at every start, and there are hundreds
    try:
        yield meter
    finally:
        dist.destroy_process_group()
