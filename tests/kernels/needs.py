"""Skip what this machine lacks, and nothing else."""

from importlib import import_module

import pytest
import torch

from ringattn.kernels import registry
from ringattn.kernels.contract import capability

PACKAGES = {
    "flash_attn_4": "flash_attn.cute.interface",
    "flash_attn_3": "flash_attn_interface",
    "flash_attn_2": "flash_attn.flash_attn_interface",
    "xformers": "xformers.ops.fmha",
    "sage": "sageattention",
    "triton": "triton",
    "indexed": "triton",
    "flex": "triton",
    "cudnn_sparse": "cudnn",
    "fp8": "triton",
}


def need(name):
    """Skip unless the built-in kernel's hardware and package are here."""
    if name in ("math", "torch_flash", "sdpa"):
        return
    if not torch.cuda.is_available():
        pytest.skip(f"{name} needs a CUDA GPU")
    low, high = registry.built_in(name).supports.capabilities
    if not low <= capability(torch.device("cuda")) <= high:
        pytest.skip(f"{name} needs a GPU of compute capability {low} to {high}")
    try:
        import_module(PACKAGES.get(name, "torch"))
    except ModuleNotFoundError as error:
        pytest.skip(f"{name} needs the package {error.name}")
