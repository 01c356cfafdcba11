"""Spare the host: record what a function does to its tensors, and repeat only that for the next ones.

Every layer of a model makes the same call, and most of Python's time goes into deciding the same
things again. A tape keeps the allocations, launches and transfers, and none of the deciding.
"""

from ringattn.replay.recorder import constant, later, launched, opaque
from ringattn.replay.replayed import Replayed

__all__ = ["Replayed", "constant", "later", "launched", "opaque"]
