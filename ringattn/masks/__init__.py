"""Block-sparse masks, for `block_mask=`. What they hide is neither computed nor sent."""

from collections.abc import Callable, Iterable
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ringattn._torch import handles
from ringattn.plan.blocks import UNBOUNDED, Block, first_overlap, join, tight
from ringattn.plan.limits import check_limit, integer
from ringattn.plan.pattern import Pattern
from ringattn.plan.ranges import Range, coalesce, expand

__all__ = ["causal", "from_slices", "prefix_tree"]


class Mask:
    """What this module's functions return. It is immutable, and is pickled as the call that made it."""

    _pattern: Pattern
    _handle: Tensor  # To `torch.compile` it is just another input, so a new mask causes no recompile.
    _made_by: tuple[Callable[..., "Mask"], tuple[Any, ...]]

    def __init__(self, pattern: Pattern, made_by: Any, *arguments: Any) -> None:
        with torch.inference_mode(False):
            handle = handles.hold(pattern)
        vars(self).update(_pattern=pattern, _handle=handle, _made_by=(made_by, arguments))

    def __setattr__(self, name: str, value: object = None) -> None:
        raise AttributeError(f"A mask is immutable; build a new one instead of changing {name}.")

    __delattr__ = __setattr__

    def __reduce__(self) -> tuple[Any, ...]:
        return self._made_by

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Mask) and self._made_by == other._made_by

    def __hash__(self) -> int:
        return hash(self._pattern)

    def __repr__(self) -> str:
        return f"<masks.{self._made_by[0].__name__}: {self._pattern}>"


class PrefixTree(Mask):
    @property
    def position_ids(self) -> Tensor:
        lengths, parents = self._made_by[1]
        spans: list[Range] = []
        for length, parent in zip(lengths, parents, strict=True):
            start = spans[parent][1] if parent >= 0 else 0
            spans.append((start, start + length))
        return torch.from_numpy(expand(spans))[None]


def from_slices(seq_len: int, slices: Iterable[tuple[int, int, int, int, str]]) -> Mask:
    """A mask of rectangles, each full or causal. Pairs outside them are hidden.

    Args:
        seq_len: The whole sequence's length.
        slices: Each is `(q_start, q_stop, k_start, k_stop, "full" or "causal")`. A causal slice's
            diagonal ends at its bottom-right corner.

    Returns:
        A mask for `block_mask=`. It is immutable, needs no mesh, and can be pickled.

    Raises:
        ValueError: A slice lies outside the sequence, or two slices show the same pair.
        TypeError: A slice has another form.

    Example:
        mask = ringattn.masks.from_slices(100, [(0, 100, 0, 100, "causal"), (0, 10, 90, 100, "full")])
    """
    seq_len = _seq_len(seq_len)
    checked, blocks = [], {}
    for i, given in enumerate(_listed(slices, "slices")):
        if not isinstance(given, tuple | list) or len(given) != 5:
            raise TypeError(f"slices[{i}] is {given!r}; expected (q_start, q_stop, k_start, k_stop, kind).")
        queries, keys = (_span(part, seq_len, f"slices[{i}]") for part in (given[:2], given[2:4]))
        if not isinstance(kind := given[4], str) or kind not in ("full", "causal"):
            raise ValueError(f"slices[{i}] is of kind {kind!r}; expected 'full' or 'causal'.")
        checked.append((*queries, *keys, kind))
        if block := tight(*queries, *keys, high=keys[1] - queries[1] if kind == "causal" else UNBOUNDED):
            blocks[i] = block
    if overlap := first_overlap(list(blocks.values())):
        first, second = sorted(checked[list(blocks)[i]] for i in overlap)
        raise ValueError(f"The slices {first} and {second} overlap. Show each pair of tokens only once.")
    return Mask(_square(seq_len, sorted(blocks.values())), from_slices, seq_len, tuple(checked))


def causal(seq_len: int, bidirectional: Iterable[tuple[int, int]] = ()) -> Mask:
    """A causal mask in which the tokens of a span see each other both ways.

    That is a prefix-LM, the image blocks of a vision-language model, or block-causal video. Leave
    `is_causal` off, since it would hide those pairs again.

    Args:
        seq_len: The whole sequence's length.
        bidirectional: Spans `(start, stop)`.

    Returns:
        A mask for `block_mask=`, as from `from_slices`.

    Raises:
        ValueError: A span lies outside the sequence, or two spans overlap.
        TypeError: A span is not a pair of integers.

    Example:
        frames = ringattn.masks.causal(100, bidirectional=[(i, i + 25) for i in range(0, 100, 25)])
    """
    seq_len = _seq_len(seq_len)
    given = [_span(span, seq_len, "A bidirectional span") for span in _listed(bidirectional, "bidirectional")]
    spans = sorted(span for span in given if span[0] < span[1])
    for first, second in pairwise(spans):
        if second[0] < first[1]:
            raise ValueError(f"The bidirectional spans {first} and {second} overlap. Join or shorten them.")
    blocks = [tight(0, seq_len, 0, seq_len, high=0), *(tight(*span, *span, low=1) for span in spans)]
    return Mask(_square(seq_len, blocks), causal, seq_len, tuple(spans))


def prefix_tree(lengths: Iterable[int], parents: Iterable[int]) -> PrefixTree:
    """Segments that lie end to end, each of which sees itself causally and all of its ancestors.

    So completions can share one copy of their prompt.

    Args:
        lengths: Each segment's tokens.
        parents: Each segment's parent, which comes before it; -1 for a root.

    Returns:
        A mask for `block_mask=`, as from `from_slices`. Its `position_ids`, `[1, seq_len]` on the CPU,
        count along the path from the root.

    Raises:
        ValueError: A length is negative, there is not one parent for each, or a parent comes too late.
        TypeError: One of them is not an integer.

    Example:
        tree = ringattn.masks.prefix_tree(lengths=[3, 2, 1], parents=[-1, 0, 0])
        assert tree.position_ids.tolist() == [[0, 1, 2, 3, 4, 3]]
    """
    lengths = tuple(integer(length, "Each of lengths") for length in _listed(lengths, "lengths"))
    parents = tuple(integer(parent, "Each of parents") for parent in _listed(parents, "parents"))
    if len(lengths) != len(parents):
        raise ValueError(f"There are {len(lengths)} lengths and {len(parents)} parents; expected as many.")
    for i, (length, parent) in enumerate(zip(lengths, parents, strict=True)):
        if length < 0:
            raise ValueError(f"lengths[{i}] is {length}; expected at least 0.")
        if not -1 <= parent < i:
            raise ValueError(f"parents[{i}] is {parent}; expected an earlier segment, or -1 for a root.")
    seq_len = _seq_len(sum(lengths))
    segments = list(pairwise([0, *accumulate(lengths)]))
    # A segment's keys are seen by its subtree, which is one range if the order is depth-first.
    subtrees, blocks = [[segment] for segment in segments], []
    for i in reversed(range(len(segments))):
        readers = coalesce(sorted(subtrees[i]))
        blocks += [tight(*queries, *segments[i], high=0) for queries in reversed(readers)]
        check_limit("blocks in a mask", len(blocks), "Put the segments in depth-first order.")
        if parents[i] >= 0:
            subtrees[parents[i]] += readers
    return PrefixTree(_square(seq_len, reversed(blocks)), prefix_tree, lengths, parents)


def _square(seq_len: int, blocks: Iterable[Block | None]) -> Pattern:
    return Pattern.of(seq_len, seq_len, [join(filter(None, blocks))])


def _seq_len(given: Any) -> int:
    if (seq_len := integer(given, "seq_len")) < 1:
        raise ValueError(f"The mask has {seq_len} tokens; expected at least 1.")
    check_limit("tokens in a sequence", seq_len, "Check seq_len.")
    return seq_len


def _listed(values: Any, name: str) -> list[Any]:
    if not isinstance(values, Iterable):
        raise TypeError(f"{name} must be a list; got {values!r}.")
    listed = list(values.tolist() if isinstance(values, Tensor | np.ndarray) else values)
    check_limit("blocks in a mask", len(listed), "Join some of them.")
    return listed


def _span(given: Any, seq_len: int, name: str) -> Range:
    if not isinstance(given, tuple | list) or len(given) != 2:
        raise TypeError(f"{name} is {given!r}; expected (start, stop).")
    start, stop = (integer(end, f"{name}'s start and stop") for end in given)
    if not 0 <= start <= stop <= seq_len:
        raise ValueError(f"{name} has the range ({start}, {stop}); expected 0 <= start <= stop <= {seq_len}.")
    return start, stop
