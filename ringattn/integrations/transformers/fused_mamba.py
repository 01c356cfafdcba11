"""What mamba-ssm's kernels for a whole layer compute, from a convolution and a scan that can be sharded.

A mixer's own separate path is no substitute. It masks padding again after the convolution, and in some
releases of transformers it normalizes over all of Mamba 2's groups together.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Functions = Mapping[str, Callable[..., Tensor]]  # A modeling file's globals.


def mamba2_layer(
    functions: Functions,
    zxbcdt: Tensor,
    conv1d_weight: Tensor,
    conv1d_bias: Tensor | None,
    dt_bias: Tensor,
    A: Tensor,
    *,
    D: Tensor,
    chunk_size: int,
    activation: str,
    rmsnorm_weight: Tensor | None,
    rmsnorm_eps: float,
    outproj_weight: Tensor,
    outproj_bias: Tensor | None,
    headdim: int,
    ngroups: int,
    norm_before_gate: bool,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    **_: Any,
) -> Tensor:
    """`mamba_split_conv1d_scan_combined`, as transformers calls it."""
    width, channels = len(A) * headdim, len(conv1d_weight)
    z, xBC, dt = zxbcdt.split([width, channels, len(A)], dim=-1)
    xBC = functions["causal_conv1d_fn"](xBC.mT, conv1d_weight, conv1d_bias, activation=activation).mT
    x, (B, C) = xBC[..., :width], xBC[..., width:].unflatten(-1, (2, ngroups, -1)).unbind(2)
    options = {
        "chunk_size": chunk_size,
        "D": D,
        "dt_bias": dt_bias,
        "dt_softplus": True,
        "dt_limit": dt_limit,
    }
    y = functions["mamba2_chunk_scan"](x.unflatten(-1, (-1, headdim)), dt, A, B, C, **options).flatten(2)
    gate = F.silu(z.float())
    if rmsnorm_weight is None:
        y = y * gate
    elif norm_before_gate:
        y = _rms_norm(y, rmsnorm_weight, rmsnorm_eps, ngroups) * gate
    else:
        y = _rms_norm(y * gate, rmsnorm_weight, rmsnorm_eps, ngroups)
    return F.linear(y.to(zxbcdt.dtype), outproj_weight, outproj_bias)


def mamba1_layer(
    functions: Functions,
    xz: Tensor,
    conv1d_weight: Tensor,
    conv1d_bias: Tensor | None,
    x_proj_weight: Tensor,
    delta_proj_weight: Tensor,
    out_proj_weight: Tensor,
    out_proj_bias: Tensor | None,
    A: Tensor,
    _B: None,
    _C: None,
    D: Tensor,
    *,
    delta_bias: Tensor,
    delta_softplus: bool,
    b_rms_weight: Tensor | None = None,
    c_rms_weight: Tensor | None = None,
    dt_rms_weight: Tensor | None = None,
    b_c_dt_rms_eps: float = 1e-6,
    **_: Any,
) -> Tensor:
    """`mamba_inner_fn`, as transformers calls it. Tokens are the last dimension of `xz`."""
    x, z = xz.chunk(2, dim=1)
    x = functions["causal_conv1d_fn"](x, conv1d_weight.squeeze(1), conv1d_bias, activation="silu")
    dt, B, C = F.linear(x.mT, x_proj_weight).split([delta_proj_weight.shape[1], *[A.shape[1]] * 2], dim=-1)
    inputs = (F.linear(dt, delta_proj_weight), dt_rms_weight), (B, b_rms_weight), (C, c_rms_weight)
    dt, B, C = (each.mT if w is None else _rms_norm(each, w, b_c_dt_rms_eps).mT for each, w in inputs)
    options = {"D": D, "z": z, "delta_bias": delta_bias, "delta_softplus": delta_softplus}
    y = functions["mamba_selective_scan"](x, dt, A, B, C, **options).mT
    return F.linear(y, out_proj_weight, None if out_proj_bias is None else out_proj_bias.to(y.dtype))


def _rms_norm(x: Tensor, weight: Tensor, eps: float, groups: int = 1) -> Tensor:
    grouped = x.to(torch.promote_types(x.dtype, torch.float32)).unflatten(-1, (groups, -1))
    return (F.rms_norm(grouped, grouped.shape[-1:], eps=eps).flatten(-2) * weight).to(x.dtype)
