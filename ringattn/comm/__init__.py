"""The one place that communicates."""

from ringattn.comm.group import Group, Mesh
from ringattn.comm.lockstep import Turn, agree, agreement

__all__ = ["Group", "Mesh", "Turn", "agree", "agreement"]
