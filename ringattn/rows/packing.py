"""The buffers that travel: `[tokens, batch, heads, sizes]`, with tensors side by side."""

from collections.abc import Sequence

from torch import Tensor

from ringattn.rows.choice import Rows
from ringattn.rows.layout import copy_into, tokens_first, tokens_third
from ringattn.triton_program import suits_triton

_WIDEST = 1024  # Beyond this it is no head but a mask's row, too long for a tile.


def pack(tensors: Sequence[Tensor], rows: Rows | None = None, into: Tensor | None = None) -> Tensor:
    """A contiguous buffer of these tokens of one or two tensors. It is a view if that will do."""
    first = tensors[0]
    batch, heads, tokens, _ = first.shape
    rows = rows or Rows.all(tokens)
    if len(tensors) == 1 and into is None and rows.is_slice and (view := tokens_first(first)).is_contiguous():
        return rows.select(view)
    sizes = [tensor.shape[3] for tensor in tensors]
    buffer = first.new_empty((rows.count, batch, heads, sum(sizes))) if into is None else into
    if suits_triton(buffer) and max(sizes) <= _WIDEST:
        from ringattn.rows.fused import gather

        gather(buffer, tensors, rows)
    else:
        for target, tensor in zip(unpack(buffer, sizes), tensors, strict=True):
            copy_into(target, rows.take(tensor))
    return buffer


def unpack(buffer: Tensor, sizes: Sequence[int]) -> Sequence[Tensor]:
    return tokens_third(buffer).split_with_sizes(sizes, 3)
