"""An emulated link: a `torch.distributed` back end on which one process plays one rank of many.

A transfer is one collective, one `batch_isend_irecv`, or one lone send or receive. It takes 10 us
plus bytes / bandwidth in its busiest direction. As on NCCL:

- an all-to-all takes 12 us more for each peer with which it exchanges nothing;
- an all-gather across nodes runs as rings, over one network card for each of a node's ranks;
- a group's transfers run one after another: on the group's stream, or if they block on the caller's.
  Those of different groups wait for each other only where they use one link in one direction;
- a transfer is a kernel that holds 24 multiprocessors throughout, or 8 if it uses no link faster
  than 100 GB/s. Where attention fills the GPU, each of its blocks starts when a multiprocessor comes
  free, and its time runs from then. Only at high priority does it pass attention's queued blocks.

Receive buffers for floating-point numbers or eight-bit codes are filled with random data. Other messages
are echoed, as if every peer had sent what this rank did. A rank's own part is a local copy. On the CPU
nothing waits, and the bytes are still counted. Transfers can be captured in a CUDA graph after a warm-up.

The emulation leaves out:

- stragglers: every peer is ready the moment this rank is, so an all-to-all is not the barrier that
  it really is, even where its parts are empty;
- congestion, and the share of the bandwidth that small messages and many peers lose;
- the reading of what is sent;
- the peers' data, so results are meaningless and only times, bytes and memory count.
"""

from __future__ import annotations

import itertools
import sys
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.distributed_c10d import _coalescing_manager

from ringattn.tensors.eight_bit import CODE

from .wire import MAX_BLOCKS, NO_COPY, Event, Wire, codes

BACKEND = "emulated"
LATENCY = 10e-6
EMPTY_PART = 12e-6  # what an all-to-all spends on a peer with which it exchanges nothing
SLOW_LINK = 100e9  # bytes a second, at most
FAST_BLOCKS, SLOW_BLOCKS = MAX_BLOCKS, 8
PRIORITIES = ("high", "normal")
WITHIN_NODE, BETWEEN_NODES = 0, 1  # the tiers of a link


@dataclass(frozen=True)
class Link:
    """Bandwidths in GB/s each way: `speed`, or within a node `node_speed` if that is given."""

    speed: float
    node_speed: float | None = None
    node_size: int = 8
    priority: str = "high"  # of the groups' streams. NCCL's is normal unless a communicator asks.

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
    """A transfer's price, and what it holds meanwhile."""

    resources: tuple[Hashable, ...]  # its group, and each direction of each tier that it uses
    seconds: float
    blocks: int
    sent_bytes: int
    own_source: int = 0  # this rank's own part, in bytes: where it is in the input,
    own_start: int = 0  # where it goes in the output,
    own_size: int = 0  # and how long it is


_Message = tuple[Tensor, int, bool]  # a buffer, its peer, and whether it is received

_wire = cache(Wire)


class _Work(dist.Work):
    """A transfer in flight. It keeps its buffers from the allocator until it is awaited."""

    def __init__(self, event: Event | None = None, buffers: object = None) -> None:
        super().__init__()
        self._event, self._buffers = event, buffers

    def wait(self, timeout: Any = None) -> bool:
        if self._event is not None:
            _wire().wait(self._event)
        self._buffers = None
        return True


class EmulatedGroup(dist.ProcessGroup):
    """The collectives that context parallelism uses, with no peer behind them."""

    def __init__(self, name: str, number: int, ranks: Sequence[int], rank: int, link: Link, meter: Meter):
        super().__init__(rank, len(ranks))  # type: ignore[call-arg, arg-type]
        self._name, self._number, self._priority = name, number, link.priority
        self._rank, self._size, self._meter = rank, len(ranks), meter
        # On a link of one speed, every rank is a node of its own.
        nodes = [peer if link.node_speed is None else peer // link.node_size for peer in ranks]
        self._tiers = {
            peer: WITHIN_NODE if node == nodes[rank] else BETWEEN_NODES
            for peer, node in enumerate(nodes)
            if peer != rank
        }
        self._cards = min(Counter(nodes).values())  # Each rank brings one network card to its node.
        self._rates = ((link.node_speed or link.speed) * 1e9, link.speed * 1e9)
        # A transfer repeats at every layer, so its arithmetic is done once.
        self._routes: dict[Hashable, _Route] = {}
        self._batch: list[_Message] | None = None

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
        sizes = output.nbytes, input.nbytes, output.size(0), input.size(0)
        key = (*sizes, *output_splits, None, *input_splits)
        route = self._routes.get(key)
        if route is None:
            received, sent = self._parts(output, output_splits), self._parts(input, input_splits)
            route = self._routes[key] = self._all_to_all_route(received, sent)
        return self._collective(output, input, route, opts)

    def alltoall(  # type: ignore[override]
        self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], opts: Any = None
    ) -> dist.Work:
        """Of equal parts. The outputs become views of one buffer, so that no copy is charged."""
        buffer = inputs[0].new_empty(self._size, *inputs[0].shape)
        for peer, output in enumerate(outputs):
            output.set_(inputs[peer] if peer == self._rank else buffer[peer])  # type: ignore[call-overload]
        return self.alltoall_base(buffer, buffer, [], [], opts)

    def _allgather_base(self, output: Tensor, input: Tensor, opts: Any = None) -> dist.Work:
        size = input.nbytes
        if output.nbytes != size * self._size:
            raise ValueError(f"the output must be {self._size} times the input")
        route = self._routes.get(size)
        if route is None:
            route = self._routes[size] = self._all_gather_route(size)
        return self._collective(output, input, route, opts)

    def allgather_into_tensor_coalesced(  # type: ignore[override]
        self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], opts: Any = None
    ) -> dist.Work:
        (output,), (input,) = outputs, inputs
        return self._allgather_base(output, input, opts)

    def _reduce_scatter_base(self, output: Tensor, input: Tensor, opts: Any = None) -> dist.Work:
        """It moves what an all-gather of its output would. The sums are free."""
        route = self._all_gather_route(output.nbytes)
        return self._collective(output, input, route._replace(own_source=route.own_start, own_start=0), opts)

    def reduce_scatter_tensor_coalesced(  # type: ignore[override]
        self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], opts: Any = None
    ) -> dist.Work:
        (output,), (input,) = outputs, inputs
        return self._reduce_scatter_base(output, input, opts)

    def allreduce(self, tensors: Sequence[Tensor], opts: Any = None) -> Any:  # type: ignore[override]
        """Only the maximum of a few integers, which an echo leaves as they are. It takes one latency."""
        (tensor,) = tensors
        if _is_data(tensor):
            raise ValueError("only control messages can be reduced")
        if not tensor.is_cuda:
            return _Work()
        stream = self._stream if opts is None or opts.asyncOp else None
        event = _wire().start(stream, (self._number,), LATENCY, 1, (), NO_COPY, False)
        return None if stream is None else _Work(event, tensor)

    # Their names from torch 2.13 on.
    all_to_all_single = alltoall_base  # type: ignore[assignment]
    all_gather_single = _allgather_base
    reduce_scatter_single = _reduce_scatter_base
    reduce_scatter_single_coalesced = reduce_scatter_tensor_coalesced  # type: ignore[assignment]
    all_gather_single_coalesced = allgather_into_tensor_coalesced  # type: ignore[assignment]

    def send(self, tensors: Sequence[Tensor], peer: int, tag: int = 0) -> Any:
        if self._batch is None:
            return self._point_to_point([(tensors[0], peer, False)])
        return self._batch.append((tensors[0], peer, False))

    def recv(self, tensors: Sequence[Tensor], peer: int, tag: int = 0) -> Any:
        if self._batch is None:
            return self._point_to_point([(tensors[0], peer, True)])
        return self._batch.append((tensors[0], peer, True))

    def _start_coalescing(self, device: Any) -> None:
        self._batch = []

    def _end_coalescing(self, device: Any) -> dist.Work:
        messages, self._batch = self._batch, None
        return self._point_to_point(messages) if messages else _Work()

    def barrier(self, opts: Any = None) -> dist.Work:  # type: ignore[override]
        return _Work()

    def _parts(self, tensor: Tensor, splits: Sequence[int]) -> list[int]:
        """Each rank's bytes. Splits that NCCL would refuse are refused here too."""
        rows = tensor.shape[0]
        splits = list(splits) or [rows // self._size] * self._size
        if len(splits) != self._size or sum(splits) != rows:
            raise ValueError(f"splits {splits} do not divide {rows} rows over {self._size} ranks")
        row_bytes = tensor.nbytes // rows if rows else 0
        return [count * row_bytes for count in splits]

    def _route(self, received: Sequence[int], sent: Sequence[int]) -> _Route:
        """Price direct sends from their bytes by rank."""
        loads: Counter[tuple[int, str]] = Counter()
        for peer, tier in self._tiers.items():
            loads[tier, "in"] += received[peer]
            loads[tier, "out"] += sent[peer]
        used = [(tier, direction) for (tier, direction), load in loads.items() if load]
        seconds = max((loads[tier, way] / self._rates[tier] + LATENCY for tier, way in used), default=0.0)
        tiers = [tier for tier, _ in used] or self._tiers.values()
        fast = any(self._rates[tier] > SLOW_LINK for tier in tiers)
        blocks = FAST_BLOCKS if fast else SLOW_BLOCKS
        return _Route((self._number, *used), seconds, blocks, sum(sent) - sent[self._rank])

    def _all_to_all_route(self, received: list[int], sent: list[int]) -> _Route:
        if sent[self._rank] != received[self._rank]:
            raise ValueError("a rank must receive from itself as much as it sends to itself")
        route = self._route(received, sent)
        empty = sum(not (received[peer] or sent[peer]) for peer in self._tiers)
        return route._replace(
            seconds=route.seconds + empty * EMPTY_PART,
            own_source=sum(sent[: self._rank]),
            own_start=sum(received[: self._rank]),
            own_size=sent[self._rank],
        )

    def _all_gather_route(self, size: int) -> _Route:
        parts = [size] * self._size
        route = self._route(parts, parts)._replace(own_start=self._rank * size, own_size=size)
        if size and set(self._tiers.values()) == {WITHIN_NODE, BETWEEN_NODES}:
            # Every part passes through every rank, but enters a node only once, by any of its cards.
            rate = min(self._rates[WITHIN_NODE], self._cards * self._rates[BETWEEN_NODES])
            route = route._replace(seconds=route.sent_bytes / rate + LATENCY)
        return route

    def _collective(self, output: Tensor, input: Tensor, route: _Route, opts: Any) -> dist.Work:
        if not (output.is_contiguous() and input.is_contiguous()):
            raise ValueError("tensors must be contiguous")
        fills: Sequence[int] = ()
        copy = NO_COPY
        if _is_data(output):
            self._meter.sent_bytes += route.sent_bytes
            self._meter.seconds += route.seconds
            start, size = route.own_start, route.own_size
            if output.is_cuda:
                target, after = output.data_ptr(), start + size
                fills = (target, start, target + after, output.nbytes - after)
                copy = (input.data_ptr() + route.own_source, target + start, size)
            else:
                _fill(output)
                if size:
                    _bytes(output, start, size).copy_(_bytes(input, route.own_source, size))
        elif output.numel():
            _echo(output, input)

        if not output.is_cuda or not (route.seconds or route.own_size):
            return _Work()
        stream = self._stream if opts is None or opts.asyncOp else None
        event = _wire().start(
            stream, route.resources, route.seconds, route.blocks, fills, copy, output.dtype == CODE
        )
        return _Work() if stream is None else _Work(event, (output, input))

    def _point_to_point(self, messages: list[_Message]) -> dist.Work:
        """Run sends and receives as one transfer."""
        on_gpu = messages[0][0].is_cuda
        shape, sent_bytes, control, has_codes = [], 0, True, False
        fills: list[int] = []
        for tensor, peer, incoming in messages:
            if not tensor.is_contiguous():
                raise ValueError("tensors must be contiguous")
            size = tensor.nbytes
            shape.append((peer, incoming, size))
            if _is_data(tensor):
                control, has_codes = False, has_codes or tensor.dtype == CODE
                if not incoming:
                    sent_bytes += size
                elif on_gpu:
                    fills += (tensor.data_ptr(), size)
                else:
                    _fill(tensor)
            elif incoming and size and not _is_stamp(tensor):
                _echo(tensor, _matching_send(tensor, messages))

        key = tuple(shape)
        route = self._routes.get(key)
        if route is None:
            received, sent = [0] * self._size, [0] * self._size
            for peer, incoming, size in shape:
                if peer not in self._tiers:
                    raise ValueError(
                        f"rank {peer} is no peer of rank {self._rank} in a group of {self._size}"
                    )
                (received if incoming else sent)[peer] += size
            route = self._routes[key] = self._route(received, sent)
        if not control:
            self._meter.sent_bytes += sent_bytes
            self._meter.seconds += route.seconds

        if not on_gpu or not route.seconds:
            return _Work()
        event = _wire().start(
            self._stream, route.resources, route.seconds, route.blocks, fills, NO_COPY, has_codes
        )
        return _Work(event, messages)

    @cached_property
    def _stream(self) -> int:
        return _wire().stream(self._number, self._priority)


def _is_data(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.dtype == CODE


def _is_stamp(tensor: Tensor) -> bool:
    """ringattn receives a peer's stamp into a copy of its own, which is an echo already."""
    return tensor.dtype == torch.int64 and tensor.shape in ((8,), (1, 8))


def _fill(tensor: Tensor) -> None:
    values = codes(tensor.numel(), "cpu") if tensor.dtype == CODE else torch.randn(tensor.numel())
    tensor.detach().copy_(values.view(tensor.shape))  # float8 has no `normal_`


def _echo(received: Tensor, sent: Tensor) -> None:
    size = min(received.numel(), sent.numel())  # The source of a broadcast receives one of its copies.
    received.view(-1, size).copy_(sent.view(1, -1)[:, :size])


def _matching_send(received: Tensor, messages: Sequence[_Message]) -> Tensor:
    for tensor, _, incoming in messages:
        if not incoming and (tensor.dtype, tensor.numel()) == (received.dtype, received.numel()):
            return tensor
    raise ValueError("a receive of integers has nothing to echo without a send of its size in the same batch")


def _bytes(tensor: Tensor, start: int, size: int) -> Tensor:
    return tensor.detach().view(-1).view(torch.uint8)[start : start + size]


def _as_one_transfer(
    batch_isend_irecv: Callable[..., object], p2p_op_list: list[dist.P2POp]
) -> list[dist.Work]:
    """torch coalesces a batch only on groups of its own class, so this does it in the same way."""
    group: Any = p2p_op_list[0].group
    try:
        with _coalescing_manager(group, p2p_op_list[0].tensor.device, async_ops=True) as manager:
            batch_isend_irecv(p2p_op_list)
    finally:
        group._batch = None  # A refused batch must not swallow later sends.
    return manager.works


@contextmanager
def emulate(rank: int, world: int, link: Link) -> Iterator[Meter]:
    """Be `rank` of `world` on `link`: the default process group, and any made from it."""
    meter, numbers = Meter(), itertools.count()

    def create(options: Any, _: Any) -> EmulatedGroup:
        ranks = options.global_ranks_in_group or range(world)
        return EmulatedGroup(options.group_id, next(numbers), ranks, options.group_rank, link, meter)

    # One device type, as NCCL has: reading a control message then waits for the GPU, as it really would.
    device = "cuda" if torch.cuda.is_available() else "cpu"
    dist.Backend.register_backend(BACKEND, create, extended_api=True, devices=[device])
    hook = sys.excepthook
    dist.init_process_group(BACKEND, rank=rank, world_size=world, store=dist.HashStore())
    sys.excepthook = hook  # torch wraps it at every start, and there are hundreds
    batch_isend_irecv = dist.batch_isend_irecv
    dist.batch_isend_irecv = partial(_as_one_transfer, batch_isend_irecv)
    try:
        yield meter
    finally:
        dist.batch_isend_irecv = batch_isend_irecv
        dist.destroy_process_group()
