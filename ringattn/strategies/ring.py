"""Queries stay; the keys they need come to them, and the keys' gradients go straight back.

Ring fetches from a rank or two a step. Allgather fetches from all at once, in groups of heads.
Either way later keys travel while earlier ones are computed.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from einops import rearrange
from torch import Tensor

from ringattn.comm import Group, Transfer
from ringattn.kernels.contract import Kernel
from ringattn.kernels.launches import Launch, launches
from ringattn.kernels.modifiers import Modifiers
from ringattn.merge import Accumulator, Part, merge_stacked, wide
from ringattn.plan.cost import Schedule
from ringattn.plan.heads import HeadGroup, head_groups
from ringattn.plan.ranges import Range
from ringattn.plan.ring import RingPlan, Stage
from ringattn.rows import Rows, are_disjoint, empty_output, heads_of, unpack
from ringattn.strategies.lanes import Lanes
from ringattn.strategies.remote import KeyGradients, Step, already_fetched, fetch
from ringattn.strategies.tokens import token_table

Gradients = tuple[Launch, Sequence[Tensor]]


class Ring:
    def __init__(
        self,
        group: Group,
        plan: RingPlan,
        kernel: Kernel,
        schedule: Schedule,
        *,
        keeps: bool = False,
        mask_rows: np.ndarray | None = None,
    ) -> None:
        """`keeps` the fetched keys for backward. `mask_rows` gives each query's row of `attn_mask`."""
        self.group, self.schedule, self.keeps, self.flatten = group, schedule, keeps, plan.mask.rows > 1
        own = plan.queries[group.rank]
        queries = [(piece.start, piece.stop) for piece in own]

        def calls(stage: Stage) -> list[Launch]:
            return launches(
                kernel, stage.blocks, cache(partial(token_table, plan.mask, queries, stage.keys, mask_rows))
            )

        self.local = calls(plan.local_stage(group.rank))
        self.steps = [Step(s, calls(s)) for s in plan.remote_stages(group.rank, schedule.ranks_a_step)]
        self.has_lse, self._any_stream = kernel.supports.lse, kernel._any_stream
        # A user's kernel may return a view of an input, or keep its result.
        self._total = partial(Accumulator, owns_parts=kernel.supports.masks != "causal")
        self.replicated = Rows(p.rows(p.start, p.stop) for p in own if p.replicated and group.size > 1)
        self.counted = Rows(p.rows(p.start, p.stop) for p in own if not p.replicated or group.rank == 0)

    @property
    def merges(self) -> bool:
        """Whether any query is in two calls on this rank."""
        return not are_disjoint([call.queries for call in self.local])

    def lanes(self, overlap: bool, modifiers: Modifiers) -> Lanes:
        # Calls side by side would sum into the options' gradients at once.
        sums = modifiers.mask_grad is not None or modifiers.sinks_grad is not None
        return Lanes(overlap, streams=self._any_stream and not sums)

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, modifiers: Modifiers
    ) -> tuple[Tensor, Tensor, list[Tensor]]:
        """Also returns each step's keys and values, if it keeps them."""
        batch = len(q)
        q, k, v = self._flat(q, k, v)
        shape = (*q.shape[:3], v.shape[3])
        groups = self._head_groups(q, k)
        fetched = fetch(self.group, self.steps, groups, k, v)
        totals = [self._total(q, _of_heads(shape, g.queries), softmax=self.has_lse) for g in groups]

        def add(first: int, last: int, parts: Iterable[Part]) -> None:
            for rows, out, lse in parts:
                for i in range(first, last):
                    own = _less(groups[i].queries, groups[first].queries[0])
                    totals[i].add(rows, heads_of(out, own), None if lse is None else heads_of(lse, own))

        if modifiers.sinks is not None:  # A sink is one more part, with no value.
            zeros = q.new_zeros((*shape[:2], self.counted.count, shape[3]))
            sinks = modifiers.sinks.unsqueeze(2).repeat(len(q), 1, zeros.shape[2])
            add(0, len(groups), [Part(self.counted, zeros, sinks)])
        lanes, kept = self.lanes(self.schedule.overlap, modifiers), []
        lanes.run(partial(add, 0, len(groups)), _attend, self.local, q, k, v, modifiers)
        for i, step, keys, values in fetched:
            heads = groups[i].queries
            kept += [keys, values] * self.keeps
            totals[i].settle()
            own = heads_of(q, heads), keys, values, modifiers.for_heads(heads)
            lanes.run(partial(add, i, i + 1), _attend, step.launches, *own)
        lanes.finish()

        out, lse = _results(totals, [g.queries for g in groups], q, shape)
        if lse is None:
            lse = q.new_zeros(shape[:3], dtype=wide(q.dtype))
        if self.replicated.count:
            out, lse = self._merge_replicated(out, lse)
        return self._unflat(batch, out), self._unflat(batch, lse), kept

    def backward(
        self,
        grad_out: Tensor,
        grad_lse: Tensor | None,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        modifiers: Modifiers,
        kept: Sequence[Tensor] = (),
    ) -> Sequence[Tensor]:
        """The gradients of replicated queries' outputs must already be summed over ranks."""
        batch = len(q)
        grad_out, q, k, v, out, lse = self._flat(grad_out, q, k, v, out, lse)
        # It doubles the kernel calls, so it is worth a wait to learn that it is zero, and having no tape.
        grad_lse = self._flat(grad_lse)[0] if grad_lse is not None and grad_lse.any() else None
        if self._is_one_call(q, k) and modifiers.sinks is None:
            grads = self.local[0].backward(grad_out, grad_lse, q, k, v, out, lse, modifiers)
            return [self._unflat(batch, grad.to(q.dtype)) for grad in grads]
        groups = self._head_groups(q, k)
        fetched = (
            already_fetched(self.steps, groups, kept) if kept else fetch(self.group, self.steps, groups, k, v)
        )
        dq = [self._total(q, _of_heads(q.shape, g.queries)) for g in groups]
        dk, dv = ([self._total(t, _of_heads(t.shape, g.keys)) for g in groups] for t in (k, v))

        lanes = self.lanes(self.schedule.overlap, modifiers)
        returning: list[tuple[int, Step, Transfer]] = []

        def run(
            use: Callable[..., None], calls: list[Launch], heads: Range, keys: Tensor, values: Tensor
        ) -> None:
            grad, query, output, log = (heads_of(tensor, heads) for tensor in (grad_out, q, out, lse))
            grad_log = None if grad_lse is None else heads_of(grad_lse, heads)
            own = grad, grad_log, query, keys, values, output, log, modifiers.for_heads(heads)
            lanes.run(use, _differentiate, calls, *own)

        def run_local(first: int, last: int) -> None:
            heads = groups[first].queries[0], groups[last - 1].queries[1]
            key_heads = groups[first].keys[0], groups[last - 1].keys[1]

            def add(results: Iterable[Gradients]) -> None:
                for call, grads in results:
                    for i in range(first, last):
                        dq[i].add(call.queries, heads_of(grads[0], _less(groups[i].queries, heads[0])))
                        for totals, grad in ((dk, grads[1]), (dv, grads[2])):
                            totals[i].add(call.keys, heads_of(grad, _less(groups[i].keys, key_heads[0])))

            run(add, self.local, heads, heads_of(k, key_heads), heads_of(v, key_heads))

        def send_back(i: int, step: Step, outgoing: KeyGradients, results: Iterable[Gradients]) -> None:
            for call, grads in results:
                dq[i].add(call.queries, grads[0])
                outgoing.add(call.keys, grads[1:])
            returning.append((i, step, outgoing.send(self.group)))

        def receive(leave: int) -> None:
            while len(returning) > leave:
                i, step, transfer = returning.pop(0)
                for totals, grad in zip(
                    (dk, dv), unpack(transfer.wait(), (k.shape[3], v.shape[3])), strict=True
                ):
                    totals[i].add(step.send, grad)

        # The local blocks need no transfer, so they hide the first fetch and the last return.
        early = 0 if kept else len(groups) // 2
        if early:
            run_local(0, early)
        for i, step, keys, values in fetched:
            use = partial(send_back, i, step, KeyGradients(step, keys, values))
            run(use, step.launches, groups[i].queries, keys, values)
            del use
            if len(self.steps) > 1:  # The ring keeps nothing of a step but its totals.
                receive(leave=1)
                for totals in (dq, dk, dv):
                    totals[i].settle()
        lanes.finish()  # Or the last return would queue behind the blocks that are to hide it.
        run_local(early, len(groups))
        lanes.finish()
        grad_q, _ = _results(dq, [g.queries for g in groups], q, q.shape)
        if modifiers.sinks_grad is not None:
            self._add_sinks_gradient(grad_out, grad_lse, out, lse, modifiers)
        receive(leave=0)
        grad_k, grad_v = (
            _results(totals, [g.keys for g in groups], t, t.shape)[0] for totals, t in ((dk, k), (dv, v))
        )
        return [self._unflat(batch, grad) for grad in (grad_q, grad_k, grad_v)]

    def _is_one_call(self, q: Tensor, k: Tensor) -> bool:
        """Whether there is nothing to fetch or sum, as in most of Ulysses' rounds."""
        if self.steps or len(self.local) != 1:
            return False
        return self.local[0].queries.covers(q.shape[2]) and self.local[0].keys.covers(k.shape[2])

    def _head_groups(self, q: Tensor, k: Tensor) -> list[HeadGroup]:
        return _head_groups(q.shape[1], k.shape[1], self.schedule.head_groups if self.steps else 1)

    def _merge_replicated(self, out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor]:
        """Each rank has met the replicated queries with its own keys. Only outputs and LSEs travel."""
        rows = self.replicated.on(out.device)
        own = out.index_select(2, rows).to(lse.dtype), lse.index_select(2, rows).unsqueeze(3)
        parts = self.group.all_gather(torch.cat(own, dim=3))
        merged, merged_lse = merge_stacked(parts[..., :-1], parts[..., -1])
        # Not in place: a lone part is a kernel's own result, which may be a view of an input.
        return out.index_copy(2, rows, merged.to(out.dtype)), lse.index_copy(2, rows, merged_lse)

    def _add_sinks_gradient(
        self, grad_out: Tensor, grad_lse: Tensor | None, out: Tensor, lse: Tensor, modifiers: Modifiers
    ) -> None:
        assert modifiers.sinks is not None and modifiers.sinks_grad is not None
        share = (modifiers.sinks.unsqueeze(2) - lse).exp().masked_fill(lse == -torch.inf, 0)
        by_row = -(grad_out.to(lse.dtype) * out).sum(3) + (0 if grad_lse is None else grad_lse)
        modifiers.sinks_grad.add_(self.counted.take(share * by_row).sum((0, 2)))

    def _flat(self, *tensors: Tensor) -> Sequence[Tensor]:
        """Lay the batch's rows end to end, if their masks differ."""
        if not self.flatten:
            return tensors
        return [rearrange(t, "b h s ... -> 1 (b s) h ...").transpose(1, 2) for t in tensors]

    def _unflat(self, batch: int, tensor: Tensor) -> Tensor:
        if not self.flatten:
            return tensor
        return tensor[0].unflatten(1, (batch, tensor.shape[2] // batch)).transpose(0, 1)


def _attend(calls: list[Launch], *arguments: Any) -> Iterator[Part]:
    return (Part(call.queries, *call.forward(*arguments)) for call in calls)


def _differentiate(calls: list[Launch], *arguments: Any) -> Iterator[Gradients]:
    return ((call, call.backward(*arguments)) for call in calls)


@cache
def _head_groups(heads: int, key_heads: int, count: int) -> list[HeadGroup]:
    return head_groups((0, heads), heads // key_heads, count, share_keys=False)


def _results(
    totals: list[Accumulator], heads: list[Range], like: Tensor, shape: Sequence[int]
) -> tuple[Tensor, Tensor | None]:
    if len(totals) == 1:
        return totals[0].result()[1:]
    value = empty_output(like, shape)
    lses = [total.result(into=heads_of(value, own)).lse for total, own in zip(totals, heads, strict=True)]
    return value, None if lses[0] is None else torch.cat(lses, dim=1)  # type: ignore[arg-type]


def _of_heads(shape: Sequence[int], heads: Range) -> tuple[int, ...]:
    return shape[0], heads[1] - heads[0], *shape[2:]


def _less(heads: Range, first: int) -> Range:
    return heads[0] - first, heads[1] - first
