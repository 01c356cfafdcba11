"""Choices of tokens, and the memory layouts that make moving them cheap.

Tensors inside ringattn are indexed `[batch, heads, tokens, size]`, whatever their strides.
"""

from ringattn.rows.choice import Rows, are_disjoint, expand
from ringattn.rows.layout import (
    copy_into,
    empty_output,
    heads_of,
    is_aligned,
    tokens_third,
    upload,
)
from ringattn.rows.packing import pack, unpack

__all__ = [
    "Rows",
    "are_disjoint",
    "copy_into",
    "empty_output",
    "expand",
    "heads_of",
    "is_aligned",
    "pack",
    "tokens_third",
    "unpack",
    "upload",
]
