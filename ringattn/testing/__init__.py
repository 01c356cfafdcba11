"""Test your own code on several ranks, against the definition of attention."""

from ringattn.testing.ranks import run_on_ranks
from ringattn.testing.reference import reference

__all__ = ["reference", "run_on_ranks"]
