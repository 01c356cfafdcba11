"""cuDNN's attention in float8, through nvidia-cudnn-frontend. It has no backward."""

from collections.abc import Callable
from functools import cache, lru_cache
from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ringattn.kernels.contract import HALF, Kernel, Support
from ringattn.tensors import empty_output, upload
from ringattn.tensors.eight_bit import FLOAT8

_LARGEST = torch.finfo(FLOAT8).max
_WEIGHT_SCALE = 256.0  # Softmax weights are at most 1, and would otherwise use little of float8's range.


class Fp8(Kernel):
    """Query, key and value each get one scale. So does the output, which cuDNN gives in float8 too."""

    name = "fp8"
    supports = Support(
        devices=("cuda",),
        capabilities=(9, 9),
        dtypes=HALF,
        head_sizes=(128,),
        value_size=False,
        grouped_heads=True,
        backward=False,
        approximate=True,
    )

    def load(self) -> None:
        import_module("cudnn")

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, *, is_causal: bool, scale: float
    ) -> tuple[Tensor, Tensor]:
        largest = torch.stack([torch.linalg.vector_norm(t, torch.inf) for t in (q, k, v)]).float()
        largest = largest[:, None].repeat(1, 4)  # cuDNN wants each number on a 16-byte boundary.
        # Powers of two are exact in any dtype. The limits keep their inverses within float16.
        descales = (
            (largest / _LARGEST).log2().ceil().clamp(-15 if q.dtype == torch.half else -100, 120).exp2()
        )
        scales = descales.reciprocal()
        inputs = [
            torch.mul(t, own[0], out=_empty(t, FLOAT8)) for t, own in zip((q, k, v), scales, strict=True)
        ]
        out, lse = _empty(q, FLOAT8), q.new_empty(q.shape[:3], dtype=torch.float32)
        run = _plan(q.shape, k.shape, is_causal, scale, q.device)
        run(*inputs, *descales, *_weight_scales(q.device), scales[2], out, lse)
        return out.to(q.dtype).mul_(descales[2, 0]), lse


def _empty(like: Tensor, dtype: torch.dtype) -> Tensor:
    return empty_output(like.new_empty(0, dtype=dtype), like.shape)


@cache
def _weight_scales(device: torch.device) -> Tensor:
    return upload(np.array([[1 / _WEIGHT_SCALE] * 4, [_WEIGHT_SCALE] * 4], dtype=np.float32), device)


@cache
def _handle(device: torch.device) -> Any:
    return import_module("cudnn").create_handle()


@lru_cache(maxsize=256)
def _plan(
    queries: torch.Size, keys: torch.Size, is_causal: bool, scale: float, device: torch.device
) -> Callable[..., None]:
    """A function of the three inputs, six scales, the output and the LSE."""
    cudnn = import_module("cudnn")
    eight, single, handle = cudnn.data_type.FP8_E4M3, cudnn.data_type.FLOAT, _handle(device)
    graph = cudnn.pygraph(
        io_data_type=eight, intermediate_data_type=single, compute_data_type=single, handle=handle
    )
    like = torch.empty(0, device="meta")
    q, k = (empty_output(like, shape) for shape in (queries, keys))
    lse, scalar = like.new_empty(*queries[:3], 1), like.new_empty(1, 1, 1, 1)
    kinds = [(q, eight), (k, eight), (k, eight), *[(scalar, single)] * 6]
    inputs = [graph.tensor(dim=[*t.shape], stride=[*t.stride()], data_type=dtype) for t, dtype in kinds]
    outputs = graph.sdpa_fp8(*inputs, generate_stats=True, attn_scale=scale, use_causal_mask=is_causal)
    for output, (t, dtype) in zip(outputs, [(q, eight), (lse, single), *[(scalar, single)] * 2], strict=True):
        output.set_output(True).set_dim([*t.shape]).set_stride([*t.stride()]).set_data_type(dtype)
    graph.build([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
    workspace = max(graph.get_workspace_size(), 1)

    def run(*tensors: Tensor) -> None:
        unread = torch.empty(2, 4, dtype=torch.float32, device=device)  # The largest weight and output.
        addresses = dict(zip((*inputs, *outputs), map(Tensor.data_ptr, (*tensors, *unread)), strict=True))
        cudnn.set_stream(handle=handle, stream=torch.cuda.current_stream(device).cuda_stream)
        graph.execute(addresses, torch.empty(workspace, dtype=torch.uint8, device=device), handle=handle)

    return run
