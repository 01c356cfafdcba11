"""The flat buffers that travel between ranks, and the copies into and out of them."""

from collections.abc import Iterator, Sequence
from functools import cache, cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ringattn.plan.ranges import Range
from ringattn.tensors.index import TokenIndex
from ringattn.tensors.layout import copy_into
from ringattn.tensors.tables import upload
from ringattn.tensors.triton_launcher import suits_triton

TENSORS_PER_LAUNCH = 3
_WIDEST = 1024  # Anything wider is a row of attn_mask, which is too long for a Triton tile.


class Field(NamedTuple):
    """One tensor's share of a message."""

    size: int | None  # Of a head. An LSE has none.
    heads: tuple[Range, ...]  # For each section of the message.
    adds: bool = False  # Whether unpacking adds to the tensor, since several ranks return the same head.


class _Slot(NamedTuple):
    """Where one field's heads lie in one section, in elements for each token and sample."""

    field: int
    heads: Range
    section_start: int
    column: int
    width: int


class Message:
    """Sections laid end to end, each `[tokens, batch, width]` with the fields' heads side by side.

    A message has one section if all ranks get the same heads, as in the ring, and otherwise one for
    each rank. Tokens come first so that the part for a rank is contiguous either way.
    """

    def __init__(self, fields: tuple[Field, ...]) -> None:
        self.fields, self.width = fields, 0
        self._slots: list[_Slot] = []
        for section in zip(*(field.heads for field in fields), strict=True):
            widths = [(b - a) * (field.size or 1) for (a, b), field in zip(section, fields, strict=True)]
            for i, heads in enumerate(section):
                self._slots.append(_Slot(i, heads, self.width, sum(widths[:i]), sum(widths)))
            self.width += sum(widths)
        self._fits_tiles = self.width > 0 and all((field.size or 1) <= _WIDEST for field in fields)
        self._tables: dict[torch.device, list[tuple[int, Tensor]]] = {}

    @staticmethod
    @lru_cache(maxsize=256)
    def of(fields: tuple[Field, ...]) -> "Message":
        return Message(fields)

    def pack(self, tensors: Sequence[Tensor], tokens: TokenIndex) -> Tensor:
        """The message that holds these tokens. It is a view if a lone tensor is laid out as one."""
        first = tensors[0]
        batch, heads = first.shape[:2]
        if len(self._slots) == 1 and tokens.is_slice and self._slots[0].heads == (0, heads):
            by_token = first.movedim(2, 0)
            if by_token.is_contiguous():
                return tokens.select(by_token).view(tokens.count * batch * self.width)
        message = first.new_empty(tokens.count * batch * self.width)
        if not self._copy_by_triton(message, tensors, tokens, packing=True):
            for slot, view in self._views(message, batch, tokens.count):
                copy_into(view, tokens.take(tensors[slot.field][:, slice(*slot.heads)]))
        return message

    def unpack_into(self, tensors: Sequence[Tensor], message: Tensor) -> None:
        batch, _, tokens = tensors[0].shape[:3]
        if not self._copy_by_triton(message, tensors, TokenIndex.all(tokens), packing=False):
            for slot, view in self._views(message, batch, tokens):
                target = tensors[slot.field][:, slice(*slot.heads)]
                (Tensor.add_ if self.fields[slot.field].adds else copy_into)(target, view)

    def unpack(self, message: Tensor, batch: int, tokens: int) -> list[Tensor]:
        """Views of the tensors in a message of one section."""
        return [view for _, view in self._views(message, batch, tokens)]

    def _views(self, message: Tensor, batch: int, tokens: int) -> Iterator[tuple[_Slot, Tensor]]:
        for slot in self._slots:
            field, (first, last), section_start, column, width = slot
            size = self.fields[field].size
            shape, strides = [batch, last - first, tokens], [width, size or 1, batch * width]
            if size is not None:
                shape, strides = [*shape, size], [*strides, 1]
            offset = message.storage_offset() + section_start * tokens * batch + column
            yield slot, message.as_strided(shape, strides, offset)

    def _copy_by_triton(
        self, message: Tensor, tensors: Sequence[Tensor], tokens: TokenIndex, packing: bool
    ) -> bool:
        device = message.device
        if not (self._fits_tiles and tokens.count and suits_triton(device, message.dtype)):
            return False
        if any(tensor.dim() == 4 and tensor.stride(3) != 1 for tensor in tensors):
            return False
        if device not in self._tables:
            self._tables[device] = [(first, upload(table, device)) for first, table in self._launches]
        for first, table in self._tables[device]:
            some = slice(first, first + TENSORS_PER_LAUNCH)
            _triton().copy(message, tensors[some], self.fields[some], table, tokens, self._alignment, packing)
        return True

    @cached_property
    def _launches(self) -> list[tuple[int, np.ndarray]]:
        """Each launch's first field, and its table with a row for each head that it copies.

        A head that several sections add to is in a launch only once, so the sum has a fixed order.
        """
        rows: dict[tuple[int, int], list[tuple[int, ...]]] = {}
        additions: dict[tuple[int, int], int] = {}
        for field, (first, last), section_start, column, width in self._slots:
            size, _, adds = self.fields[field]
            which = field % TENSORS_PER_LAUNCH
            for head in range(first, last):
                turn = additions[field, head] = additions.get((field, head), -1) + 1 if adds else 0
                row = which, head, section_start, column + (head - first) * (size or 1), width
                rows.setdefault((field - which, turn), []).append(row)
        return [(first, np.array(table, dtype=np.int64)) for (first, _), table in rows.items()]

    @cached_property
    def _alignment(self) -> int:
        """A power of two that divides every offset in the message, which lets Triton vectorise."""
        return int(np.gcd.reduce([16, *(field.size or 1 for field in self.fields)]))


@cache
def _triton() -> Any:
    from ringattn.tensors import message_triton

    return message_triton
