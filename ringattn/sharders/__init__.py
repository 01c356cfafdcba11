"""Which rank holds which token."""

from ringattn.sharders.sharder import (
    BalancedSharder,
    EquipartitionSharder,
    Sharder,
    ZigzagSharder,
    handles_of,
    plan_of,
)

__all__ = ["BalancedSharder", "EquipartitionSharder", "Sharder", "ZigzagSharder", "handles_of", "plan_of"]
