"""The flat buffers that travel between ranks, and the copies into and out of them."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ringattn.plan.ranges import Range
from ringattn.tensors.index import TokenIndex
from ringattn.tensors.layout import Field, copy_into
from ringattn.tensors.tables import upload
from ringattn.tensors.triton_launcher import TENSORS_PER_LAUNCH, Site
from ringattn.tensors.triton_support import sample, suits_triton, trial

_WIDEST = 1024  # Of a head that fits in a Triton tile.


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
        self._tables: dict[torch.device, list[tuple[int, Tensor]]] = {}

    @staticmethod
    @lru_cache(maxsize=256)
    def of(fields: tuple[Field, ...]) -> "Message":
        return Message(fields)

    def views(self, batch: int, tokens: int) -> list[tuple[list[int], list[int], int]]:
        """The shape, strides and offset of each slot in a message, as `[batch, heads, tokens, size]`."""
        views = []
        for field, (first, last), section_start, column, width in self._slots:
            size = self.fields[field].size
            shape, strides = [batch, last - first, tokens, size or 0], [width, size or 1, batch * width, 1]
            dims = 3 if size is None else 4
            views.append((shape[:dims], strides[:dims], section_start * tokens * batch + column))
        return views

    def copier(
        self, batch: int, tokens: TokenIndex, dtype: torch.dtype, device: torch.device, packs: bool
    ) -> Callable[[Tensor, Sequence[Tensor]], None]:
        """A function that copies these tokens of the fields' tensors into a message, or out of one."""

        def in_torch(message: Tensor, tensors: Sequence[Tensor]) -> None:
            for slot, view in zip(self._slots, self.views(batch, tokens.count), strict=True):
                packed, tensor = message.as_strided(*view), tensors[slot.field][:, slice(*slot.heads)]
                if packs:
                    copy_into(packed, tokens.take(tensor))
                else:
                    (Tensor.add_ if self.fields[slot.field].adds else copy_into)(tensor, packed)

        fits_tiles = all((field.size or 1) <= _WIDEST and not field.is_strided for field in self.fields)
        if not (fits_tiles and self.width and tokens.count and suits_triton(device, dtype)):
            return in_torch
        from ringattn.tensors.message_triton import describe_launch

        tokens.prepare(device)
        if device not in self._tables:
            self._tables[device] = [(first, upload(table, device)) for first, table in self._launches]
        launches = [
            (Site(), slice(first, first + TENSORS_PER_LAUNCH), table) for first, table in self._tables[device]
        ]
        alignment = math.gcd(16, *(field.size or 1 for field in self.fields))  # It lets Triton vectorise.

        def in_triton(message: Tensor, tensors: Sequence[Tensor]) -> None:
            for site, some, table in launches:
                own = tensors[some]
                site.launch(
                    (message, *own),
                    [],
                    describe_launch,
                    own,
                    self.fields[some],
                    table,
                    tokens,
                    alignment,
                    packs,
                )

        return in_triton

    @cached_property
    def _launches(self) -> list[tuple[int, np.ndarray]]:
        """Each launch's first field, and its table with a row for each head that it copies.

        A head that several sections add to is in a launch only once, so the sum has a fixed order.
        """
        rows: dict[tuple[int, int], list[tuple[int, ...]]] = {}
        additions: dict[tuple[int, int], int] = {}
        for field, (first, last), section_start, column, width in self._slots:
            size, adds = self.fields[field].size, self.fields[field].adds
            which = field % TENSORS_PER_LAUNCH
            for head in range(first, last):
                turn = additions[field, head] = additions.get((field, head), -1) + 1 if adds else 0
                row = which, head, section_start, column + (head - first) * (size or 1), width
                rows.setdefault((field - which, turn), []).append(row)
        return [(first, np.array(table, dtype=np.int64)) for (first, _), table in rows.items()]


@trial
def _small_round_trip(device: torch.device) -> dict[str, Tensor]:
    source, some = sample(2, 3, 50, 24, device=device), TokenIndex([(31, 50), (2, 13)])
    message = Message((Field(24, ((0, 2), (2, 3))),))
    pack = message.copier(2, some, source.dtype, device, packs=True)
    unpack = message.copier(2, TokenIndex.all(some.count), source.dtype, device, packs=False)
    for _ in range(2):  # A second launch takes a short cut through Triton's internals.
        unpacked = source.new_zeros(2, 3, some.count, 24)
        pack(packed := unpacked.flatten().clone(), [source])
        unpack(packed, [unpacked])
    return {"message": packed, "copy": unpacked}
