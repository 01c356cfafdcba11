"""Selecting, packing and merging tokens on one device.

Tensors inside ringattn are indexed `[batch, heads, tokens, size]`, whatever their strides. A
log-sum-exp (LSE) has no last dimension.
"""

from ringattn.tensors.alarm import Alarm
from ringattn.tensors.index import TokenIndex, are_disjoint
from ringattn.tensors.layout import accum_dtype, copy_into, empty_output, heads_of, is_aligned, with_zeros
from ringattn.tensors.merge import merge_stacked
from ringattn.tensors.random import default_generator
from ringattn.tensors.tables import is_capturing, protect_tables, upload, upload_soon, uploading_together

__all__ = [
    "Alarm",
    "TokenIndex",
    "accum_dtype",
    "are_disjoint",
    "copy_into",
    "default_generator",
    "empty_output",
    "heads_of",
    "is_aligned",
    "is_capturing",
    "merge_stacked",
    "protect_tables",
    "upload",
    "upload_soon",
    "uploading_together",
    "with_zeros",
]
