"""Exact context-parallel attention for PyTorch."""

from ringattn.frontend.explain import explain, list_kernels
from ringattn.frontend.function import attention
from ringattn.kernels.contract import Kernel, Support
from ringattn.kernels.registry import register_kernel, use_kernel
from ringattn.sharders import BalancedSharder, EquipartitionSharder, Sharder, ZigzagSharder

__all__ = [
    "BalancedSharder",
    "EquipartitionSharder",
    "Kernel",
    "Sharder",
    "Support",
    "ZigzagSharder",
    "attention",
    "explain",
    "list_kernels",
    "register_kernel",
    "use_kernel",
]
