"""The one place that communicates."""

from ringattn.comm.agreement import agree
from ringattn.comm.group import Group, Mesh, Transfer

__all__ = ["Group", "Mesh", "Transfer", "agree"]
