"""The one place that communicates."""

from ringattn.comm.group import Group, Mesh
from ringattn.comm.lockstep import Turn, agreement, seal_again

__all__ = ["Group", "Mesh", "Turn", "agreement", "seal_again"]
