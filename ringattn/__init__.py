"""Exact context-parallel attention for PyTorch."""

from ringattn import layers, masks, memory  # noqa: F401
from ringattn.api.attention import attention
from ringattn.api.explain import explain, list_kernels
from ringattn.api.planning import plan_ahead
from ringattn.comm.mesh import init_mesh
from ringattn.integrations.module import ContextParallelAttention
from ringattn.integrations.parallel_model import ContextParallelModel
from ringattn.integrations.parallelize import parallelize
from ringattn.integrations.sampler import TokenBudgetSampler
from ringattn.integrations.torch.pipelining import microbatches
from ringattn.integrations.torch.sdpa import context_parallel
from ringattn.kernels.contract import Kernel, Support
from ringattn.kernels.registry import register_kernel, use_kernel
from ringattn.memory.recipe import Memory
from ringattn.sharders import BalancedSharder, EquipartitionSharder, Sharder, ZigzagSharder

__version__ = "0.2.0"

__all__ = [
    "BalancedSharder",
    "ContextParallelAttention",
    "ContextParallelModel",
    "EquipartitionSharder",
    "Kernel",
    "Memory",
    "Sharder",
    "Support",
    "TokenBudgetSampler",
    "ZigzagSharder",
    "attention",
    "context_parallel",
    "explain",
    "init_mesh",
    "list_kernels",
    "microbatches",
    "parallelize",
    "plan_ahead",
    "register_kernel",
    "use_kernel",
]
