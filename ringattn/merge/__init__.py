"""Combine partial results: outputs by their log-sum-exp, gradients by addition."""

from ringattn.merge.accumulator import Accumulator, merge_stacked, wide

__all__ = ["Accumulator", "merge_stacked", "wide"]
