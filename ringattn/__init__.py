"""Exact context-parallel attention for PyTorch."""

from ringattn.api.attention import attention
from ringattn.api.explain import explain, list_kernels
from ringattn.integrations.module import ContextParallelAttention
from ringattn.integrations.parallelize import parallelize
from ringattn.integrations.sdpa import context_parallel
from ringattn.kernels.contract import Kernel, Support
from ringattn.kernels.registry import register_kernel, use_kernel
from ringattn.sharders import BalancedSharder, EquipartitionSharder, Sharder, ZigzagSharder

__all__ = [
    "BalancedSharder",
    "ContextParallelAttention",
    "EquipartitionSharder",
    "Kernel",
    "Sharder",
    "Support",
    "ZigzagSharder",
    "attention",
    "context_parallel",
    "explain",
    "list_kernels",
    "parallelize",
    "register_kernel",
    "use_kernel",
]
