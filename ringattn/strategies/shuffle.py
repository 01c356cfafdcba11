"""Ulysses' two exchanges: from all heads of some tokens to some heads of all tokens, and back."""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache

from torch import Tensor

from ringattn.comm import Group
from ringattn.plan.ranges import Range
from ringattn.rows import Rows, copy_into, pack, unpack

Spans = tuple[Range, ...]  # The heads that go to, or come from, each rank.


class Shuffle:
    def __init__(self, group: Group, counts: list[int], inward: Rows, outward: Rows) -> None:
        """`counts` are the ranks' tokens. With those laid end to end, `inward` picks them in the
        order to compute in, and `outward` picks from that order what goes back to each rank."""
        self.group, self.counts, self.inward, self.outward = group, counts, inward, outward

    @staticmethod
    def of_sequence(group: Group, placement: list[list[Range]], replicated: tuple[int, int]) -> "Shuffle":
        """Tokens are computed in the sequence's order, with this rank's own copy of the replicated ones."""
        prefix, suffix = replicated
        offset, counts, held = 0, [], []
        for ranges in placement:
            first, offset = offset, offset + prefix
            for start, stop in ranges:
                held.append((start, offset, offset + stop - start))
                offset += stop - start
            offset += suffix
            counts.append(offset - first)
        own_start, own_stop = sum(counts[: group.rank]), sum(counts[: group.rank + 1])
        inward = [
            (own_start, own_start + prefix),
            *(rows[1:] for rows in sorted(held)),
            (own_stop - suffix, own_stop),
        ]

        place, offset = {}, prefix
        for token, start, stop in sorted(held):
            place[token] = offset, offset + stop - start
            offset += stop - start
        outward = [
            rows
            for ranges in placement
            for rows in ((0, prefix), *(place[start] for start, _ in ranges), (offset, offset + suffix))
        ]
        return Shuffle(group, counts, Rows(inward), Rows(outward))

    @staticmethod
    def of_one_row_each(group: Group) -> "Shuffle":
        rows = Rows([(0, group.size)])
        return Shuffle(group, [1] * group.size, rows, rows)

    def spread(self, tensors: Sequence[Tensor], spans: Spans) -> Callable[[], Sequence[Tensor]]:
        """Start sending each rank its heads. The result waits, and gives ours for all tokens."""
        batch, sizes = len(tensors[0]), [tensor.shape[3] for tensor in tensors]
        by_head, by_token, own = self._counts(spans, batch * sum(sizes))
        buffer = tensors[0].new_empty(sum(by_head))
        for part, heads in _pairs(buffer, tensors, spans, by_head):
            copy_into(part, heads)
        transfer = self.group.exchange(buffer, by_head, by_token)
        shape = sum(self.counts), batch, own, sum(sizes)
        return lambda: unpack(self.inward.select(transfer.wait().view(shape)), sizes)

    def collect(
        self, tensors: Sequence[Tensor], spans: Spans, targets: Sequence[Tensor], *, add: bool = False
    ) -> Callable[[], None]:
        """Start returning our heads to their tokens' ranks. The result waits, and fills `targets`."""
        by_head, by_token, _ = self._counts(
            spans, len(tensors[0]) * sum(tensor.shape[3] for tensor in tensors)
        )
        transfer = self.group.exchange(pack(tensors, self.outward).view(-1), by_token, by_head)

        def finish() -> None:
            for part, heads in _pairs(transfer.wait(), targets, spans, by_head):
                if add:
                    heads.add_(part.sum(1, keepdim=True, dtype=heads.dtype))
                else:
                    copy_into(heads, part)

        return finish

    def _counts(self, spans: Spans, size: int) -> tuple[list[int], list[int], int]:
        """Elements for each rank: our tokens of its heads, and its tokens of our heads."""
        rank = self.group.rank
        own, tokens = spans[rank][1] - spans[rank][0], self.counts[rank]
        return [(b - a) * tokens * size for a, b in spans], [own * count * size for count in self.counts], own


def _pairs(
    buffer: Tensor, tensors: Sequence[Tensor], spans: Spans, counts: list[int]
) -> Iterator[tuple[Tensor, Tensor]]:
    """Matching views of a flat buffer and the tensors: one for all ranks, if evenly spaced heads allow.

    They are `[spans, ranks that share a span, tokens, batch, heads, size]`; a tensor's has one sharer.
    """
    batch, _, tokens, _ = tensors[0].shape
    sizes = [tensor.shape[3] for tensor in tensors]
    if not buffer.numel():
        return
    if spacing := _spacing(spans):
        (sharers, step), chunks = spacing, [(buffer, spans[0])]
    else:
        (sharers, step), chunks = (1, 0), list(zip(buffer.split_with_sizes(counts), spans, strict=True))
    for chunk, (first, last) in chunks:
        if first < last:
            parts = chunk.view(-1, sharers, tokens, batch, last - first, sum(sizes)).split_with_sizes(
                sizes, 5
            )
            for part, tensor in zip(parts, tensors, strict=True):
                by_batch, by_head, by_token, by_size = tensor.stride()
                shape = part.shape[0], 1, *part.shape[2:]
                strides = step * by_head, 0, by_token, by_batch, by_head, by_size
                yield part, tensor.as_strided(shape, strides, tensor.storage_offset() + first * by_head)


@lru_cache(maxsize=1024)
def _spacing(spans: Spans) -> tuple[int, int] | None:
    """How many successive ranks share each span, and the step to the next, if both are constant."""
    (first, last), sharers = spans[0], spans.count(spans[0])
    step = spans[sharers][0] - first if sharers < len(spans) else last - first
    even = tuple((first + i // sharers * step, last + i // sharers * step) for i in range(len(spans)))
    return (sharers, step) if spans == even and step >= last - first and not len(spans) % sharers else None
