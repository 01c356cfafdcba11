"""Each rank takes some heads of all the tokens, and runs a ring on them: of one rank, or for hybrid of more.

Heads go in rounds, so that one round's transfers hide behind another's arithmetic.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from ringattn.kernels.modifiers import Modifiers
from ringattn.merge import Accumulator, wide
from ringattn.plan.heads import HeadGroup
from ringattn.plan.ranges import Range, chunks, length
from ringattn.rows import Rows, empty_output
from ringattn.strategies.ring import Ring
from ringattn.strategies.shuffle import Shuffle, Spans

T = TypeVar("T")
_NONE = (0, 0)


class Round(NamedTuple):
    own: HeadGroup
    queries: Spans
    keys_in: Spans | None  # A key head travels with the first round that uses it, and returns with the last.
    keys_out: Spans | None

    @staticmethod
    def of(groups: list[HeadGroup], rank: int) -> "Round":
        keys_in = tuple(group.keys if group.first else _NONE for group in groups)
        keys_out = tuple(group.keys if group.last else _NONE for group in groups)
        keys = (spans if length(spans) else None for spans in (keys_in, keys_out))
        return Round(groups[rank], tuple(group.queries for group in groups), *keys)


class Ulysses:
    def __init__(
        self,
        ring: Ring,
        rounds: list[list[HeadGroup]],
        queries: Shuffle,
        keys: Shuffle,
        mask: Shuffle,
        with_lse: bool,
        overlap: bool,
    ) -> None:
        self.ring, self.queries, self.keys, self.mask, self.with_lse = ring, queries, keys, mask, with_lse
        self.group, self.overlap = queries.group, overlap
        self.rounds = [Round.of(groups, self.group.rank) for groups in rounds]
        self.heads = tuple(chunks(0, sum(length(r.queries) for r in self.rounds), self.group.size))
        # With few key heads, several ranks use one, and its owner sums their gradients.
        returned = [span for r in self.rounds for span in r.keys_out or ()]
        self.keys_shared = length(returned) > max(stop for _, stop in returned)

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, modifiers: Modifiers
    ) -> tuple[Tensor, Tensor, list[Tensor]]:
        """Also returns what backward needs: the mask, if any, and each round's q, k, v, out and lse."""
        out = empty_output(q, (*q.shape[:3], v.shape[3]))
        lse = q.new_empty(q.shape[:3], dtype=wide(q.dtype))
        kept = self._spread_mask(modifiers)
        modifiers = self._own(modifiers, *kept)
        finishing: list[Callable[[], None]] = []

        def attend(r: Round, q: Tensor, k: Tensor, v: Tensor, modifiers: Modifiers) -> Sequence[Tensor]:
            if r.own.queries == _NONE:
                return q, k, v, q.new_empty(*q.shape[:3], v.shape[3]), lse.new_empty(q.shape[:3])
            return q, k, v, *self.ring.forward(q, k, v, self._for_round(modifiers, r))[:2]

        def send_back(r: Round, tensors: Sequence[Tensor]) -> None:
            kept.extend(tensors)
            earlier = len(finishing)
            finishing.append(self.queries.collect([tensors[3]], r.queries, [out]))
            if self.with_lse:
                finishing.append(
                    self.queries.collect([tensors[4].unsqueeze(3)], r.queries, [lse.unsqueeze(3)])
                )
            _finish(finishing, earlier)

        lanes = self.ring.lanes(self.overlap, modifiers)
        for r, qkv in zip(self.rounds, self._spread_inputs([q], k, v), strict=True):
            lanes.run(partial(send_back, r), attend, r, *qkv, modifiers)
        lanes.finish()
        _finish(finishing, len(finishing))
        return out, lse, kept

    def keep_again(
        self, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, modifiers: Modifiers
    ) -> list[Tensor]:
        """What `forward` kept, from its inputs and outputs, for a caller that could not store it."""
        kept = self._spread_mask(modifiers)
        for query, output, log, key, value in self._spread_inputs([q, out, lse.unsqueeze(3)], k, v):
            kept += [query, key, value, output, log.squeeze(3)]
        return kept

    def backward(
        self,
        grad_out: Tensor,
        grad_lse: Tensor | None,
        kept: Sequence[Tensor],
        key_shape: Sequence[int],
        modifiers: Modifiers,
    ) -> list[Tensor]:
        masks, kept = kept[: len(kept) % 5], kept[len(kept) % 5 :]
        mask_grad, own = modifiers.mask_grad, self._own(modifiers, *masks)
        grads = [grad_out] if grad_lse is None else [grad_out, grad_lse.unsqueeze(3)]
        arriving = _one_ahead(self._spread_queries(grads, r) for r in self.rounds)
        dq = empty_output(grad_out, (*grad_out.shape[:3], key_shape[3]))
        dkv = [empty_output(grad_out, (*key_shape[:3], size)) for size in (key_shape[3], grad_out.shape[3])]
        if self.keys_shared:
            dkv = [torch.zeros_like(grad, dtype=wide(grad.dtype)) for grad in dkv]

        finishing: list[Callable[[], None]] = []
        totals: list[Accumulator] = []

        def differentiate(
            r: Round, grads: list[Tensor], tensors: Sequence[Tensor], own: Modifiers
        ) -> Sequence[Tensor]:
            q, k, v, out, lse = tensors
            if r.own.queries == _NONE:
                return q, k, v
            grad_lse = grads[1].squeeze(3) if grads[1:] else None
            return self.ring.backward(grads[0], grad_lse, q, k, v, out, lse, self._for_round(own, r))

        def send_back(r: Round, parts: Sequence[Tensor]) -> None:
            earlier = len(finishing)
            finishing.append(self.queries.collect(parts[:1], r.queries, [dq]))
            if r.own.first:
                totals[:] = [Accumulator(part, part.shape) for part in parts[1:]]
            for total, part in zip(totals, parts[1:], strict=True):
                total.add(Rows.all(part.shape[2]), part)
            if r.keys_out:
                done = (
                    [total.result().value for total in totals]
                    if r.own.last
                    else [t[:, :0] for t in parts[1:]]
                )
                finishing.append(self.keys.collect(done, r.keys_out, dkv, add=self.keys_shared))
            _finish(finishing, earlier)

        lanes = self.ring.lanes(self.overlap, own)
        for i, (r, waits) in enumerate(zip(self.rounds, arriving, strict=True)):
            lanes.run(
                partial(send_back, r),
                differentiate,
                r,
                [wait()[0] for wait in waits],
                kept[5 * i : 5 * i + 5],
                own,
            )
        lanes.finish()
        if mask_grad is not None and own.mask_grad is not None:
            finishing.append(
                self.mask.collect([own.mask_grad], self._mask_spans(mask_grad), [mask_grad], add=True)
            )
        _finish(finishing, len(finishing))
        return [dq, *(grad.to(dq.dtype) for grad in dkv)]

    def _spread_queries(self, tensors: Sequence[Tensor], r: Round) -> list[Callable[[], Sequence[Tensor]]]:
        return [self.queries.spread([tensor], r.queries) for tensor in tensors]

    def _spread_inputs(self, by_query: Sequence[Tensor], k: Tensor, v: Tensor) -> Iterator[list[Tensor]]:
        starts = (
            (r, r.keys_in and self.keys.spread([k, v], r.keys_in), self._spread_queries(by_query, r))
            for r in self.rounds
        )
        keys: Sequence[Tensor] = ()
        for r, wait_keys, waits in _one_ahead(starts):
            arrived = wait_keys() if wait_keys else [tensor[:, :0] for tensor in keys]
            keys = arrived if r.own.first else keys
            yield [*(wait()[0] for wait in waits), *keys]

    def _mask_spans(self, mask: Tensor) -> Spans:
        return self.heads if mask.shape[1] > 1 else tuple((0, int(a < b)) for a, b in self.heads)

    def _spread_mask(self, modifiers: Modifiers) -> list[Tensor]:
        mask = modifiers.mask
        return [] if mask is None else list(self.mask.spread([mask], self._mask_spans(mask))())

    def _own(self, modifiers: Modifiers, mask: Tensor | None = None) -> Modifiers:
        """The modifiers of this rank's heads, with the mask's rows for all the tokens."""
        own = modifiers._replace(mask=None, mask_grad=None).for_heads(self.heads[self.group.rank])
        if mask is None or modifiers.mask_grad is None:
            return own._replace(mask=mask)
        return own._replace(mask=mask, mask_grad=torch.zeros_like(mask, dtype=modifiers.mask_grad.dtype))

    def _for_round(self, own: Modifiers, r: Round) -> Modifiers:
        first = self.heads[self.group.rank][0]
        heads: Range = r.own.queries[0] - first, r.own.queries[1] - first
        return own.for_heads(heads)


def _one_ahead(starts: Iterator[T]) -> Iterator[T]:
    """Each item, once the next has been started."""
    current = next(starts)
    for following in starts:
        yield current
        current = following
    yield current


def _finish(transfers: list[Callable[[], None]], count: int) -> None:
    for _ in range(count):
        transfers.pop(0)()
