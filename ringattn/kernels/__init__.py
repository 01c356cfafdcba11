"""Local attention kernels behind one contract. They know nothing of ranks."""

from ringattn.kernels.registry import configure

__all__ = ["configure"]
