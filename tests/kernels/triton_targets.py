"""Compile ringattn's Triton kernels for GPUs that this machine does not have.

The adapters run as usual on CPU tensors, so Triton sees the arguments of real launches. Each launch only
compiles. This prints every configuration's needs on the GPUs named, or on all, and takes many minutes:

    python -m tests.kernels.triton_targets [GPU ...]
"""

import itertools
import sys
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import torch

from ringattn.kernels import configure
from ringattn.kernels.launches import launches
from ringattn.kernels.modifiers import Modifiers
from ringattn.plan.blocks import tight
from ringattn.tensors import merge, message, triton_support
from ringattn.tensors.triton_launcher import Launcher
from tests.kernels.gpus import GPUS, pretend

TARGETS = ("A100", "RTX 3090", "H100", "B200", "RTX 5090", "MI300X")
PROGRAMS = ("forward", "dq", "dkv")
INDEXED_PROGRAMS = ("select", "forward", "pairs", "dq", "add")
TENSOR_MEMORY_COLUMNS = 512  # Of a B200. Other GPUs have none, and need none.


class Configuration(NamedTuple):
    dtype: torch.dtype
    head_size: int
    modified: bool  # With a learned float32 attn_mask, the modifier that takes the most memory.
    value_size: int | None = None
    other_modifiers: bool = False


# The widest heads of each choice of tiles. float16 takes what bfloat16 does.
MATRIX = [
    Configuration(dtype, size, modified)
    for dtype, size, modified in itertools.product((torch.bfloat16, torch.float32), (128, 256), (False, True))
]
HOPPER_MATRIX = [
    Configuration(torch.bfloat16, size, modified, value_size, other_modifiers=True)
    for size, value_size in ((64, 64), (128, 128), (192, 128), (256, 256), (512, 512))
    for modified in (False, True)
]


class Needs(NamedTuple):
    shared_memory: float  # KiB
    tensor_memory_columns: int

    def fit(self, gpu):
        return (
            self.shared_memory <= GPUS[gpu].shared_memory
            and self.tensor_memory_columns <= TENSOR_MEMORY_COLUMNS
        )


def attention_needs(gpu, configuration, programs=PROGRAMS):
    """What each of these programs needs, with the tiles that the adapter picks for this GPU."""
    dtype, size, modified, value_size, other_modifiers = configuration
    q, k = (torch.zeros(2, heads, 208, size, dtype=dtype) for heads in (4, 2))
    mask = torch.zeros(2, 4, 208, 208) if modified else None
    v, valid, modifiers = (
        k[..., :value_size].contiguous(),
        torch.ones(2, 208).bool(),
        Modifiers(0.1, mask=mask),
    )
    if other_modifiers:
        modifiers = modifiers._replace(
            softcap=3.0, alibi=torch.ones(1, 4), dropout_p=0.1, seed=torch.arange(2)
        )
        modifiers = modifiers._replace(valid_queries=valid, valid_keys=valid)
    tokens = np.outer([0, 1, 1, 1], np.arange(208)).astype(np.int32)
    with _compiling_for(gpu, programs) as needs:
        kernel = configure("triton")
        kernel.load()
        [launch] = launches(kernel, [tight(0, 208, 0, 208, high=0)], lambda: (tokens, tokens))
        out, lse = launch.forward(q, k, v, modifiers)
        launch.backward(out, None, q, k, v, out, lse, modifiers._replace(mask_grad=mask))
    return needs


def merge_and_copy_needs(gpu):
    with (
        _compiling_for(gpu, ("_merge", "_copy")) as needs,
        patch.object(merge, "suits_triton", lambda *_: True),
        patch.object(message, "suits_triton", lambda *_: True),
    ):
        triton_support._merge_and_copy(torch.device("cpu"))
    return needs


def indexed_needs(gpu, dtype, heads, size, latent_size=None):
    """Of the kernel for `indices`, with one key head."""
    q, k = (torch.zeros(1, count, 32, size, dtype=dtype) for count in (heads, 1))
    k, v = (k, k) if latent_size is None else (k[..., latent_size:], k[..., :latent_size])
    indices = torch.zeros(1, 1, 32, 2048, dtype=torch.int32)
    modifiers = Modifiers(0.1, indices=indices, is_latent=bool(latent_size))
    tokens = np.outer([0, 1, 1, 1], np.arange(32)).astype(np.int32)
    with _compiling_for(gpu, INDEXED_PROGRAMS) as needs:
        kernel = configure("indexed")
        kernel.load()
        [launch] = launches(kernel, [tight(0, 32, 0, 32, high=0)], lambda: (tokens, tokens))
        out, lse = launch.forward(q, k, v, modifiers)
        launch.backward(out, None, q, k, v, out, lse, modifiers)
    return needs


@contextmanager
def _compiling_for(name, programs):
    from triton.backends.compiler import GPUTarget
    from triton.runtime import JITFunction, driver

    gpu, needs = GPUS[name], {}
    major, minor = gpu.capability
    target = (
        GPUTarget("hip", gpu.rocm_target, 64)
        if gpu.rocm_target
        else GPUTarget("cuda", 10 * major + minor, 32)
    )
    fake = SimpleNamespace(
        get_current_target=lambda: target,
        get_current_device=lambda: name,  # Triton keeps its variants by device.
        get_current_stream=lambda device: 0,
    )

    def compile_only(kernel, *arguments, **options):
        if (program := kernel.__name__) in programs:
            compiled = kernel.warmup(*arguments, grid=(1,), **options)
            assert compiled.asm["hsaco" if gpu.rocm_target else "cubin"]
            columns = getattr(compiled.metadata, "tmem_size", None) or 0
            needs[program] = Needs(compiled.metadata.shared / 1024, columns)

    with (
        pretend(name),
        patch.object(driver, "_active", fake),
        patch.object(Launcher, "__call__", lambda own, _, a, b, **k: compile_only(own.kernel, *a, *b, **k)),
        patch.object(JITFunction, "__getitem__", lambda kernel, _: partial(compile_only, kernel)),
    ):
        yield needs


def main(gpus):
    fits = True
    for gpu in gpus:
        for configuration in (None, *MATRIX, *HOPPER_MATRIX * (gpu == "H100")):
            needs = attention_needs(gpu, configuration) if configuration else merge_and_copy_needs(gpu)
            cells = [
                f"{program} {own.shared_memory:g} KiB" + " TOO MUCH" * (not own.fit(gpu))
                for program, own in needs.items()
            ]
            print(
                f"{gpu} ({GPUS[gpu].shared_memory} KiB)", *configuration or (), *cells, sep=" | ", flush=True
            )
            fits &= all(own.fit(gpu) for own in needs.values())
    return 0 if fits else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or TARGETS))
