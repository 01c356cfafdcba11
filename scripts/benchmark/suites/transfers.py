"""A suite that checks the link."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist
from torch import Tensor

from scripts.benchmark.cell import random_tensor
from scripts.benchmark.measure import Row, describe
from scripts.benchmark.ranks import clock, play, worst

from .options import K, Options


def link(options: Options) -> Iterator[Row]:
    """The link itself: transfers back to back. On an emulated one, the ideal is the time they should take."""
    calls = 50
    for cell in options.cells(128 * K):
        sent = random_tensor("key", cell.world, cell.seq_len // cell.world, cell.head_dim)
        for name, transfer in {
            "all-to-all": _all_to_all,
            "batched send and receive": _send_and_receive,
        }.items():
            received = torch.full_like(sent, torch.nan)
            with play(cell, cell.world // 2) as (mesh, meter):
                group = mesh.get_group()
                if transfer is _send_and_receive:  # It leaves this rank's own part alone.
                    received[group.rank()] = sent[group.rank()]
                call = transfer(group, received, sent)
                call()
                own = torch.equal(received[group.rank()], sent[group.rank()])
                if not (own and 0.9 < received.float().std() < 1.1):
                    raise RuntimeError("the link did not deliver this rank's own part and normal values")
                row = describe(cell, name)
                if meter is not None:
                    row |= {"ideal_ms": 1e3 * meter.seconds, "sent_bytes": meter.sent_bytes}
                start = clock()
                for _ in range(calls):
                    call()
                row["host_ms"] = 1e3 * (time.perf_counter() - start) / calls
                row["ms"] = 1e3 * worst(clock() - start) / calls
            yield row


def _all_to_all(group: dist.ProcessGroup, received: Tensor, sent: Tensor) -> Callable[[], object]:
    asynchronous = dist.AllToAllOptions()
    return lambda: group.alltoall_base(received, sent, [], [], asynchronous).wait()


def _send_and_receive(group: dist.ProcessGroup, received: Tensor, sent: Tensor) -> Callable[[], object]:
    operations = [
        dist.P2POp(operation, parts[peer], group=group, group_peer=peer)
        for peer in range(group.size())
        if peer != group.rank()
        for operation, parts in ((dist.isend, sent), (dist.irecv, received))
    ]
    return lambda: [work.wait() for work in dist.batch_isend_irecv(operations)] if operations else None
