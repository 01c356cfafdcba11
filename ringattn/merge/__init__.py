"""Combine partial results: outputs by their log-sum-exp, gradients by addition."""

from ringattn.merge.accumulator import Accumulator, merge_stacked, wide
from ringattn.merge.part import Part

__all__ = ["Accumulator", "Part", "merge_stacked", "wide"]
