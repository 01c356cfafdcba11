"""Local attention kernels behind one contract. They know nothing of ranks."""

from ringattn.kernels.registry import configure
from ringattn.kernels.vetting import conformance  # noqa: F401

__all__ = ["configure"]
