"""Which rank holds which token."""

from ringattn.sharders.sharder import BalancedSharder, EquipartitionSharder, Sharder, ZigzagSharder

__all__ = ["BalancedSharder", "EquipartitionSharder", "Sharder", "ZigzagSharder"]
