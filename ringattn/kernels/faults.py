"""The GPUs and releases on which a built-in kernel is known to fail, or to be wrong.

Most come from the kernels' sources. A kernel is refused there even when it is asked for by name.
"""

import torch

from ringattn.kernels.contract import Problem
from ringattn.tensors import hardware, triton_support
from ringattn.tensors.hardware import numbers, release

_CUDA_ONLY = ("flash_attn_4", "flash_attn_3", "cudnn", "sage")


def known_fault(name: str, problem: Problem) -> str | None:
    """Why the built-in kernel of this name must not take a problem that its declaration allows."""
    if problem.device.type != "cuda":
        return None
    gpu = hardware.gpu(problem.device)
    if name in ("triton", "flex"):
        return triton_support.unavailable_reason(problem.device)
    if gpu.is_rocm:
        if name in ("torch_flash", "efficient"):
            return "on ROCm it lays out its log-sum-exp differently"
        return "it does not run on ROCm" if name in _CUDA_ONLY else None
    if name == "cudnn":
        return _cudnn_fault(gpu, problem)
    if name == "flash_attn_4":
        return _flash_attn_4_fault(problem)
    if name in ("torch_flash", "flash_attn_2"):
        return _flash_attn_2_fault(gpu, problem)
    if name == "efficient" and problem.dtype == torch.bfloat16 and gpu.capability < (8, 0):
        return "it has no bfloat16 kernel before compute capability 8.0; use float16"
    if name == "sage" and gpu.capability[0] == 10 and numbers(release("sageattention") or "0") >= (2,):
        return "sageattention 2 has no kernel for compute capability 10"
    return None


def _cudnn_fault(gpu: hardware.Gpu, problem: Problem) -> str | None:
    if gpu.capability[0] == 12:
        return "torch does not use cuDNN's attention on compute capability 12"
    if problem.head_size > 128 and not gpu.is_hopper:
        return "ringattn gives it heads above 128 only on compute capability 9"
    if (found := release("cudnn")) is None:
        return "this torch has no cuDNN"
    if numbers(found) < (9, 15, 1):
        return f"cuDNN is {found}, and its attention needs 9.15.1; install a torch built for a newer CUDA"
    return None


def _flash_attn_4_fault(problem: Problem) -> str | None:
    found = release("flash-attn-4") or ""
    is_early = found.startswith("4.0.0b") and numbers(found)[3] <= 8
    if is_early and problem.backward and "softcap" in problem.options:
        return f"flash-attn-4 {found} ignores softcap in backward; upgrade it to 4.0.0b43 or later"
    return None


def _flash_attn_2_fault(gpu: hardware.Gpu, problem: Problem) -> str | None:
    if problem.backward and 192 < max(problem.sizes) <= 224 and not gpu.has_large_shared_memory:
        return "it has no backward for head sizes 200 to 224 on this GPU"
    return None
