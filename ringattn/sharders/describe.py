"""Check a sharder's arguments, and turn them into a `Sequence`."""

import operator
from collections.abc import Sized
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch

from ringattn.plan.limits import check_limit, integer
from ringattn.plan.ranges import Range, coalesce
from ringattn.plan.sequence import Document, Sequence
from ringattn.plan.steps import Placement


class Description(NamedTuple):
    sequence: Sequence
    batch: int | None = None  # The batch size that documents or padding were given for.
    boundaries: tuple[tuple[int, ...], ...] = ()  # One row, or one for each sample.
    valid: np.ndarray | None = None  # [batch, seq_len], if anything is padded.
    has_holes: bool = False  # Padding inside a document, which blocks cannot express.


def describe(seq_len: int, cu_seqlens: Any, padding_mask: Any, replicated: Any) -> Description:
    seq_len = integer(seq_len, "seq_len")
    if seq_len < 1:
        raise ValueError(f"seq_len is {seq_len}; expected the whole sequence's length, at least 1.")
    check_limit("tokens in a sequence", seq_len, "Check seq_len.")
    replicated = replicated_counts(replicated)
    if sum(replicated) > seq_len:
        raise ValueError(f"replicated={replicated} is more than seq_len={seq_len}, which includes them.")
    boundaries, batch = _boundaries(cu_seqlens, seq_len)
    valid = _valid_tokens(padding_mask, seq_len)
    if valid is not None:
        if batch not in (None, len(valid)):
            raise ValueError(
                f"cu_seqlens has {batch} rows but padding_mask has {len(valid)}; expected the same."
            )
        batch, valid = len(valid), None if valid.all() else valid

    has_holes = False
    if valid is None:
        rows = [tuple(Document(start, stop, start, stop) for start, stop in pairwise(b)) for b in boundaries]
    else:
        _check_documents(sum(len(row) - 1 for row in boundaries) * len(valid) // len(boundaries))
        rows = [_trim(boundaries[i % len(boundaries)], row) for i, row in enumerate(valid)]
        has_holes = sum(d.valid_stop - d.valid_start for row in rows for d in row) != int(valid.sum())
    if len(set(rows)) == 1:
        rows = rows[:1]
    return Description(Sequence(seq_len, tuple(rows), replicated), batch, boundaries, valid, has_holes)


def flag(value: Any, name: str) -> bool:
    if not isinstance(value, int) or value not in (0, 1):
        raise TypeError(f"{name} must be True or False; got {value!r}.")
    return bool(value)


def replicated_counts(replicated: Any) -> tuple[int, int]:
    if not isinstance(replicated, tuple | list) or len(replicated) != 2:
        raise TypeError(
            f"replicated must be a pair (tokens at the start, tokens at the end); got {replicated!r}."
        )
    prefix, suffix = (integer(count, "each count in replicated") for count in replicated)
    if min(prefix, suffix) < 0:
        raise ValueError(f"replicated is {replicated}; expected counts of at least 0.")
    return prefix, suffix


def checked_ranges(ranges: Any, ranks: int, prefix: int) -> tuple[Placement, int]:
    """The placement, and where its tokens end."""
    if isinstance(ranges, list | tuple):
        count = sum(len(own) for own in ranges if isinstance(own, Sized))
        check_limit("token ranges on all ranks", count, "Give each rank fewer, longer ranges.")
    try:
        placement = [[(operator.index(a), operator.index(b)) for a, b in own] for own in ranges]
    except (TypeError, ValueError):
        raise TypeError(
            "ranges must hold, for each rank, a list of integer pairs (start, stop), such as "
            f"[[(0, 2), (6, 8)], [(2, 6)]]; got {ranges!r}."
        ) from None
    if len(placement) != ranks:
        raise ValueError(f"ranges has {len(placement)} entries; expected one for each of the {ranks} ranks.")
    end = prefix
    every: list[Range] = sorted(r for own in placement for r in own if r[0] != r[1])
    for start, stop in every:
        if start != end or stop < start:
            raise ValueError(
                f"ranges has ({start}, {stop}) where a range from {end} upward was expected. Give every "
                "token that is not replicated to exactly one rank."
            )
        end = stop
    return [coalesce(own) for own in placement], end


def _boundaries(cu_seqlens: Any, seq_len: int) -> tuple[tuple[tuple[int, ...], ...], int | None]:
    if cu_seqlens is None:
        return ((0, seq_len),), None
    given = _listed(cu_seqlens)
    per_row = bool(given) and (isinstance(given[0], list | tuple) or getattr(given[0], "ndim", 0) > 0)
    rows, given_rows = [], [_listed(row) for row in given] if per_row else [given]
    _check_documents(sum(len(row) - 1 for row in given_rows))
    for row in given_rows:
        edges = tuple(integer(edge, "each boundary in cu_seqlens") for edge in row)
        if len(edges) < 2 or edges[0] != 0 or edges[-1] != seq_len or any(a > b for a, b in pairwise(edges)):
            raise ValueError(
                f"cu_seqlens is {list(edges)}; expected boundaries that rise from 0 to seq_len={seq_len}. "
                "Pass the running sum of the whole sequence's document lengths, starting with 0."
            )
        rows.append(edges)
    return tuple(rows[:1] if len(set(rows)) == 1 else rows), len(rows) if per_row else None


def _check_documents(count: int) -> None:
    check_limit("documents in all samples", count, "Use a smaller batch.")


def _listed(values: Any) -> list[Any] | tuple[Any, ...] | range:
    values = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(values, list | tuple | range):
        raise TypeError(
            f"cu_seqlens must be a list or tensor of boundaries, or one for each sample; got {values!r}."
        )
    return values


def _valid_tokens(padding_mask: Any, seq_len: int) -> np.ndarray | None:
    if padding_mask is None:
        return None
    if isinstance(padding_mask, torch.Tensor):
        padding_mask = (padding_mask.float() if padding_mask.is_floating_point() else padding_mask).numpy(
            force=True
        )
    try:
        mask = np.asarray(padding_mask)
    except ValueError:
        raise ValueError(f"padding_mask has rows of different lengths; expected seq_len={seq_len}.") from None
    if mask.ndim != 2 or mask.shape[1] != seq_len or not len(mask):
        raise ValueError(
            f"padding_mask has shape {list(mask.shape)}; expected [batch, seq_len={seq_len}]. "
            "Pass the whole sequence's mask, not this rank's shard."
        )
    if not ((mask == 0) | (mask == 1)).all():
        raise ValueError("padding_mask has values other than 0 and 1; expected true or 1 for real tokens.")
    return mask.astype(bool)


def _trim(boundaries: tuple[int, ...], valid: np.ndarray) -> tuple[Document, ...]:
    tokens = np.flatnonzero(valid)
    spans = pairwise(np.searchsorted(tokens, boundaries).tolist())
    return tuple(
        Document(start, stop, int(tokens[first]), int(tokens[last - 1]) + 1)
        if first < last
        else Document(start, stop, start, start)
        for (start, stop), (first, last) in zip(pairwise(boundaries), spans, strict=True)
    )
