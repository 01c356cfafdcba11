"""The one place that communicates."""

from ringattn.comm.agreement import agree
from ringattn.comm.group import Group, Mesh

__all__ = ["Group", "Mesh", "agree"]
