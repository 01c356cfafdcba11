"""The operations that move tensors between ranks, each prepared into an action."""

import torch

from ringattn.comm import Group
from ringattn.comm.transport import Parcel, all_to_all, point_to_point
from ringattn.plan.ranges import Range
from ringattn.runtime.schedule import AllReduce, Buffer, Exchange, Pack, Unpack
from ringattn.runtime.state import Action, State
from ringattn.tensors import merge_stacked
from ringattn.tensors.message import Field, Message


def pack(op: Pack) -> Action:
    message, names = _message(op.sources, op.heads_by_rank), op.reads

    def action(state: State) -> None:
        buffers = state.buffers
        buffers[op.message] = message.pack([buffers[name] for name in names], op.tokens)

    return action


def exchange(op: Exchange) -> Action:
    shapes = [
        ((sum(t.send_counts), t.row_size), (sum(t.receive_counts), t.row_size)) for t in op.transfers
    ]  # fmt: skip
    name = op.writes[0]

    def action(state: State) -> None:
        axis, buffers, parcels = state.group.axes[op.axis], state.buffers, []
        for transfer, (sent_shape, received_shape) in zip(op.transfers, shapes, strict=True):
            sent = buffers[transfer.sent].view(sent_shape)
            received = buffers[transfer.received] = sent.new_empty(received_shape)
            parcels.append(Parcel(sent, received, transfer.send_counts, transfer.receive_counts))
        if op.point_to_point:
            state.pending[name] = point_to_point(axis, parcels)
        else:
            state.pending[name] = all_to_all(axis, *parcels, blocking=not op.in_background)
        if not op.in_background:
            state.wait(name)

    return action


def unpack(op: Unpack) -> Action:
    if op.heads_by_rank is not None:
        by_rank = _message(op.targets, op.heads_by_rank, op.adds_to)
        return lambda state: by_rank.unpack_into(
            [state.whole(t) for t in op.targets], state.buffers[op.message]
        )

    message = Message.of(tuple(Field(target.size, ((0, target.head_count),)) for target in op.targets))
    names, batch, tokens = op.writes, op.targets[0].batch, op.targets[0].tokens

    def action(state: State) -> None:
        received = state.buffers[op.message]
        if op.order is not None and message.width:
            received = op.order.select(received.view(-1, batch * message.width))
        state.buffers.update(zip(names, message.unpack(received, batch, tokens), strict=True))

    return action


def all_reduce(op: AllReduce) -> Action:
    def action(state: State) -> None:
        group = Group(state.group.axes[: op.axes])
        tensor, tokens = state.read(op.buffer), op.tokens.on(state.device)
        local = tensor.index_select(2, tokens)
        # Nothing is changed in place: these may be the caller's tensors, or views of them.
        if op.lse is None:
            total = group.all_reduce(local)
        else:
            lse = state.read(op.lse)
            parts = group.all_gather(torch.cat([local.to(lse.dtype), lse[:, :, tokens, None]], dim=3))
            total, total_lse = merge_stacked(parts[..., :-1], parts[..., -1])
            state.buffers[op.lse.name] = lse.index_copy(2, tokens, total_lse)
        state.buffers[op.buffer.name] = tensor.index_copy(2, tokens, total.to(tensor.dtype))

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
        fields.append(Field(buffer.size, positions, buffer.name in adds_to))
    return Message.of(tuple(fields))
