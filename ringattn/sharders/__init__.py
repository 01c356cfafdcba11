"""Which rank holds which token."""

from ringattn.sharders.builtin import BalancedSharder, EquipartitionSharder, ZigzagSharder
from ringattn.sharders.sharder import Sharder, handles_of, plan_of

__all__ = ["BalancedSharder", "EquipartitionSharder", "Sharder", "ZigzagSharder", "handles_of", "plan_of"]
