"""Test your own code on several ranks, against the definition of attention."""

from ringattn.testing.kernels import check_kernel
from ringattn.testing.ranks import run_on_ranks
from ringattn.testing.reference import reference

__all__ = ["check_kernel", "reference", "run_on_ranks"]
