"""Check all ranks' schedules together, with no process group and no tensor.

It plays them under the strictest rules that a back end has: a mesh dimension runs a rank's transfers
one after another, a send finishes only with its receive, and an all-to-all needs every rank.
"""

from collections import Counter, deque
from itertools import product

import numpy as np

from ringattn.runtime.schedule import AllReduce, Attend, Exchange, Free, Merge, Pack, Quantize, Unpack, Wait


class UnmatchedTransfer(AssertionError):
    pass


class Deadlock(AssertionError):
    pass


class Hazard(AssertionError):
    pass


def check(schedules, mesh_shape):
    """`schedules` holds one for each rank."""
    for rank, schedule in enumerate(schedules):
        _check_buffers(rank, schedule)
    _check_matching(schedules, mesh_shape)
    _check_progress(schedules, mesh_shape)


def _in_background(op):
    return (isinstance(op, Exchange) and op.in_background) or (isinstance(op, Attend) and op.stream > 0)


def _check_buffers(rank, schedule):
    live, freed, running, elements = set(schedule.inputs), set(), [], {}

    def refuse(op, name, why):
        raise Hazard(f"rank {rank}: `{op}` uses {name}, which {why}")

    for op in schedule.operations:
        if isinstance(op, Wait):
            if not any(other.writes == op.writes for other in running):
                refuse(op, op.writes, "is not under way")
            running = [other for other in running if other.writes != op.writes]
            continue
        dropped = op.buffers if isinstance(op, Free) else ()
        # A merge may overwrite its parts.
        changed = (*op.writes, *dropped, *(op.reads if isinstance(op, Merge) else ()))
        for name in (*op.reads, *dropped):
            if name not in live:
                refuse(op, name, "has been freed" if name in freed else "nothing has written")
        for other in running:
            for name in {*op.reads, *changed} & set(other.writes):
                refuse(op, name, "is not ready")
            for name in set(changed) & set(other.reads):
                refuse(op, name, "is still being read")
        _check_sizes(op, elements, refuse)
        live = (live | set(op.writes)) - set(dropped)
        freed |= set(dropped)
        running += [op] * _in_background(op)
    if running:
        raise Hazard(f"rank {rank} never waits for `{running[0]}`")
    if live != set(schedule.outputs):
        raise Hazard(f"rank {rank} ends with {sorted(live)}; expected {sorted(schedule.outputs)}")


def _check_sizes(op, elements, refuse):
    """A message has as many elements as its transfer's counts say."""

    def size(buffers, tokens):
        heads = op.heads_by_rank or [[buffer.heads] for buffer in buffers]
        widths = (sum(b - a for a, b in own) * (x.size or 1) for x, own in zip(buffers, heads, strict=True))
        return buffers[0].batch * tokens * sum(widths)

    if isinstance(op, Pack):
        elements[op.message] = size(op.sources, op.tokens.count)
    elif isinstance(op, Quantize):
        before, after = (op.group + 1, op.group) if op.back_to else (op.group, op.group + 1)
        if elements[op.source] % before:
            refuse(op, op.source, "ends within a group")
        elements[op.target] = elements[op.source] // before * after
    elif isinstance(op, Exchange):
        for transfer in op.transfers:
            if elements[transfer.sent] != sum(transfer.send_counts) * transfer.row_size:
                refuse(op, transfer.sent, "has another size")
            elements[transfer.received] = sum(transfer.receive_counts) * transfer.row_size
    elif isinstance(op, Unpack):
        # Ulysses drops the other ranks' copies of replicated tokens.
        needed = size(op.targets, op.order.stop if op.order else op.targets[0].tokens)
        if needed > elements[op.message] or (needed < elements[op.message] and not op.order):
            refuse(op, op.message, "has another size")


def _lines(mesh_shape, axis):
    ranks = np.arange(np.prod(mesh_shape)).reshape(mesh_shape)
    return np.moveaxis(ranks, axis, -1).reshape(-1, mesh_shape[axis]).tolist()


def _hop(transfer, axis):
    """The counts that leave and arrive. A relayed transfer goes along the row, and then the column."""
    if not transfer.relayed:
        return transfer.send_counts, transfer.receive_counts
    relayed = np.array(transfer.relayed)
    if axis:
        return np.reshape([*transfer.send_counts], relayed.T.shape).sum(0), relayed.sum(1)
    return relayed.sum(0), np.reshape([*transfer.receive_counts], relayed.T.shape).sum(1)


def _calls(op, axis, line, rank):
    """What an operation asks of the ranks in `line`: by peer, what it sends and what it expects."""
    if isinstance(op, AllReduce):
        kind = "all-reduce", op.tokens.count * op.buffer.head_count, op.lse is None
        return [(peer, kind, kind) for peer in line if peer != rank]
    calls = []
    for transfer in op.transfers:
        for peer, *counts in zip(line, *_hop(transfer, axis), strict=True):
            sizes = [count * transfer.row_size for count in counts]
            described = [(op.point_to_point, size, transfer.dtype) for size in sizes]
            if op.point_to_point:
                described = [each if size else None for each, size in zip(described, sizes, strict=True)]
            calls.append((peer, *described))
    return calls


def _axes(op):
    if isinstance(op, Exchange) and op.transfers[0].relayed:
        return [1, 0]
    return [op.axis] if isinstance(op, Exchange) else range(op.axes) if isinstance(op, AllReduce) else []


def _check_matching(schedules, mesh_shape):
    for axis in range(len(mesh_shape)):
        for line in _lines(mesh_shape, axis):
            sent, expected = ({pair: [] for pair in product(line, line)} for _ in range(2))
            for rank in line:
                for op in schedules[rank].operations:
                    for peer, out, back in _calls(op, axis, line, rank) if axis in _axes(op) else ():
                        sent[rank, peer] += [out] * (out is not None)
                        expected[peer, rank] += [back] * (back is not None)
            for source, target in sent:
                if sent[source, target] != expected[source, target]:
                    raise UnmatchedTransfer(
                        f"rank {source} sends {sent[source, target]} to rank {target}, "
                        f"which expects {expected[source, target]}"
                    )


def _check_progress(schedules, mesh_shape):
    lines = {
        (axis, rank): line
        for axis in range(len(mesh_shape))
        for line in _lines(mesh_shape, axis)
        for rank in line
    }
    queues = {
        key: deque() for key in lines
    }  # Of (operation, its messages that have not yet met their peer's)
    numbers = Counter()
    remaining = [deque(schedule.operations) for schedule in schedules]
    awaited = [None] * len(schedules)

    def start(rank, op):
        for axis in _axes(op):
            messages = set()
            for peer, out, back in _calls(op, axis, lines[axis, rank], rank):
                for role, pair, call in (("send", (rank, peer), out), ("receive", (peer, rank), back)):
                    if call is not None and peer != rank:
                        numbers[role, axis, pair] += 1
                        messages.add((role, pair, numbers[role, axis, pair]))
            queues[axis, rank].append((op, messages))

    def is_blocked(rank):
        queued = (op for axis in range(len(mesh_shape)) for op, _ in queues[axis, rank])
        return awaited[rank] is not None and any(op.writes == awaited[rank] for op in queued)

    moved = True
    while moved:
        moved = False
        for rank, operations in enumerate(remaining):
            while operations and not is_blocked(rank):
                op, moved = operations.popleft(), True
                start(rank, op)
                blocks = isinstance(op, Wait) or (_axes(op) and not _in_background(op))
                awaited[rank] = op.writes if blocks else None
        for (axis, _), queue in queues.items():
            for message in [m for m in queue[0][1] if m[0] == "send"] if queue else ():
                _, pair, number = message
                if (theirs := queues[axis, pair[1]]) and ("receive", pair, number) in theirs[0][1]:
                    queue[0][1].remove(message)
                    theirs[0][1].remove(("receive", pair, number))
                    moved = True
            if queue and not queue[0][1]:
                queue.popleft()
                moved = True
    if stuck := [(rank, queue[0][0]) for (_, rank), queue in queues.items() if queue]:
        raise Deadlock("; ".join(f"rank {rank} is stuck in `{op}`" for rank, op in stuck[:4]))
