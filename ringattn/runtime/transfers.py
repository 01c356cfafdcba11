"""The operations that move tensors between ranks, each prepared into an action."""

from collections.abc import Callable, Iterable
from functools import cache

import numpy as np
import torch
from torch import Tensor

from ringattn.comm import Group
from ringattn.comm.transport import Axis, all_to_all, can_point_to_point, point_to_point
from ringattn.plan.ranges import Range
from ringattn.plan.traffic import Counts
from ringattn.runtime.schedule import AllReduce, Buffer, Exchange, Pack, Quantize, Transfer, Unpack
from ringattn.runtime.state import Action, State, allocator
from ringattn.tensors import TokenIndex, eight_bit, merge_stacked
from ringattn.tensors.layout import Field
from ringattn.tensors.message import Message


def pack(op: Pack, device: torch.device) -> Action:
    message, first, names, tokens = _message(op.sources, op.heads_by_rank), op.sources[0], op.reads, op.tokens
    elements, dtype = tokens.count * first.batch * message.width, first.dtype
    copy = message.copier(first.batch, tokens, dtype, device, packs=True)
    # A lone tensor that is already laid out as a message needs no copy.
    is_whole = (
        len(names) == 1
        and not op.heads_by_rank
        and first.heads == first.all_heads
        and tokens.covers(first.tokens)
    )

    def action(state: State) -> None:
        buffers = state.buffers
        if is_whole and (by_token := buffers[names[0]].movedim(2, 0)).is_contiguous():
            buffers[op.message] = by_token.view(elements)
        else:
            packed = buffers[op.message] = torch.empty(elements, dtype=dtype, device=device)
            copy(packed, [buffers[name] for name in names])

    return action


def quantize(op: Quantize) -> Action:
    convert = eight_bit.codec(op.group, op.back_to)

    def action(state: State) -> None:
        state.buffers[op.target] = convert(state.buffers[op.source])

    return action


def exchange(op: Exchange, device: torch.device) -> Action:
    if op.transfers[0].relayed:
        return _relay(*op.transfers)
    name, blocking = op.writes[0], not op.in_background
    arrivals = [(t.received, t.receive_counts.total * t.row_size, t.dtype) for t in op.transfers]
    sends = [_splitter(t.sent, t.send_counts, t.row_size) for t in op.transfers if op.point_to_point]
    receives = [
        _splitter(t.received, t.receive_counts, t.row_size) for t in op.transfers if op.point_to_point
    ]

    @cache  # Made late, since a ring of many ranks seldom needs these long lists.
    def counts(i: int) -> list[list[int]]:
        transfer = op.transfers[i]
        return [
            [n * transfer.row_size for n in own] for own in (transfer.send_counts, transfer.receive_counts)
        ]

    def action(state: State) -> None:
        axis, buffers, works = state.group.axes[op.axis], state.buffers, []
        for received, elements, dtype in arrivals:
            buffers[received] = torch.empty(elements, dtype=dtype, device=device)
        if op.point_to_point and can_point_to_point(axis, device):
            outgoing = [part for split in sends for part in split(buffers)]
            works = point_to_point(axis, outgoing, [part for split in receives for part in split(buffers)])
        else:
            for i, transfer in enumerate(op.transfers):
                sent, arriving = buffers[transfer.sent], buffers[transfer.received]
                works += all_to_all(axis, sent, arriving, *counts(i), blocking=blocking)
        state.pending[name] = works
        if blocking:
            state.wait(name)

    return action


def _relay(transfer: Transfer) -> Action:
    """An all-to-all over a whole 2-D mesh, as one along its rows and then one along its columns."""
    assert transfer.relayed
    relayed = np.array(transfer.relayed) * transfer.row_size
    sends, receives = (
        np.array([*counts]).reshape(relayed.T.shape) * transfer.row_size
        for counts in (transfer.send_counts, transfer.receive_counts)
    )

    def hop(axis: Axis, message: Tensor, sizes: np.ndarray, arriving: np.ndarray) -> Tensor:
        """The message's parts have these sizes, and those of column i go to rank i."""
        parts, peers = message.split(sizes.ravel().tolist()), len(axis.members)
        if peers == 1:
            return message
        sent = torch.cat([part for peer in range(peers) for part in parts[peer::peers]])
        received = message.new_empty(int(arriving.sum()))
        all_to_all(axis, sent, received, sizes.sum(0).tolist(), arriving.sum(1).tolist(), blocking=True)
        return received

    def action(state: State) -> None:
        column, row = state.group.axes
        halfway = hop(row, state.buffers[transfer.sent], sends, relayed)
        state.buffers[transfer.received] = hop(column, halfway, relayed, receives)

    return action


def _splitter(message: str, counts: Counts, row_size: int) -> Callable[..., Iterable[tuple[Tensor, int]]]:
    """A function that gives a message's part for each peer that has one."""
    peers = [*counts.by_rank] if row_size else []
    sizes = [counts.by_rank[peer] * row_size for peer in peers]
    if len(peers) < 2:
        return lambda buffers: [(buffers[message], peer) for peer in peers]
    return lambda buffers: zip(buffers[message].split_with_sizes(sizes), peers, strict=True)


def unpack(op: Unpack, device: torch.device) -> Action:
    first = op.targets[0]
    if op.heads_by_rank is not None:
        message, targets = (
            _message(op.targets, op.heads_by_rank, op.adds_to),
            [allocator(t, device) for t in op.targets],
        )
        copy = message.copier(first.batch, TokenIndex.all(first.tokens), first.dtype, device, packs=False)
        return lambda state: copy(state.buffers[op.message], [target(state) for target in targets])

    message = Message.of(tuple(Field(target.size, ((0, target.head_count),)) for target in op.targets))
    views = list(zip(op.writes, message.views(first.batch, first.tokens), strict=True))
    row_size = first.batch * message.width
    reorders = op.order and row_size and not (op.order.is_slice and op.order.start == 0)
    order = op.order.on(device) if op.order and reorders else None

    def action(state: State) -> None:
        buffers = state.buffers
        received = buffers[op.message]
        if order is not None:
            received = received.view(-1, row_size).index_select(0, order)
        for name, view in views:
            buffers[name] = received.as_strided(*view)

    return action


def all_reduce(op: AllReduce) -> Action:
    tokens = op.tokens

    def put(state: State, name: str, total: Tensor) -> None:
        """Nothing is changed in place: these may be the caller's tensors, or views of them."""
        tensor = state.buffers[name]
        if tokens.covers(op.buffer.tokens):
            state.buffers[name] = torch.empty_like(tensor).copy_(total)
        else:
            state.buffers[name] = tensor.index_copy(2, tokens.on(state.device), total.to(tensor.dtype))

    def action(state: State) -> None:
        group, local = Group(state.group.axes[: op.axes]), tokens.select(state.buffers[op.buffer.name], 2)
        if op.lse is None:
            put(state, op.buffer.name, group.all_reduce(local))
            return
        lse = tokens.select(state.buffers[op.lse.name], 2)
        parts = group.all_gather(torch.cat([local, lse[..., None]], dim=3))
        for buffer, total in zip(
            (op.buffer, op.lse), merge_stacked(parts[..., :-1], parts[..., -1]), strict=True
        ):
            put(state, buffer.name, total)

    return action


def _message(
    buffers: tuple[Buffer, ...],
    heads_by_rank: tuple[tuple[Range, ...], ...] | None,
    adds_to: tuple[str, ...] = (),
) -> Message:
    fields = []
    for buffer, sections in zip(buffers, heads_by_rank or [(b.heads,) for b in buffers], strict=True):
        first = buffer.all_heads[0]
        positions = tuple((a - first, b - first) if a < b else (0, 0) for a, b in sections)
        fields.append(Field(buffer.size, positions, buffer.name in adds_to, "mask" in buffer.name))
    return Message.of(tuple(fields))
