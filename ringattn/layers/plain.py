"""The local scans in plain torch, for a caller who brings no fused one."""

from typing import Any

import torch
from torch import Tensor

from ringattn.tensors import accum_dtype

_CHUNK = 64


def delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[Tensor, Tensor]:
    """The gated delta rule if `g` has one gate a head, and KDA if it has one a key channel."""
    q, k = (each.to(accum_dtype(each.dtype)) for each in (q, k))
    if use_qk_l2norm_in_kernel:
        q, k = l2_normalized(q), l2_normalized(k)
    return _chunked(q * q.shape[-1] ** -0.5, k, v, g if g.dim() == 4 else g[..., None], beta, initial_state)


def l2_normalized(x: Tensor) -> Tensor:
    x = x.to(accum_dtype(x.dtype))
    return x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt()


def mamba2(
    x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, return_final_states: bool = False, **_: Any
) -> Tensor | tuple[Tensor, Tensor]:
    """Mamba 2 is gated linear attention, with C for queries and B for keys."""
    y, state = _chunked(C, B, x * dt[..., None], (dt * A)[..., None], None, None)
    return (y.to(x.dtype), state.mT) if return_final_states else y.to(x.dtype)


def _chunked(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor | None, state: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Masked attention within a chunk, and a `[key size, value size]` state between chunks."""
    out_dtype, dtype = v.dtype, accum_dtype(v.dtype)
    q, k = (each.repeat_interleave(v.shape[2] // each.shape[2], dim=2) for each in (q, k))
    chunks = [each.transpose(1, 2).to(dtype).split(_CHUNK, dim=2) for each in (q, k, v, g)]
    rates = None if beta is None else beta.mT[..., None].to(dtype).split(_CHUNK, dim=2)
    if state is None:
        state = v.new_zeros(len(v), v.shape[2], k.shape[3], v.shape[3], dtype=dtype)
    outputs = []
    with torch.autocast(v.device.type, enabled=False):
        for i, (q, k, v, g) in enumerate(zip(*chunks, strict=True)):
            decay, from_start = _decays(g), g.cumsum(2).exp()
            if rates is not None:
                # A token writes only what the state, with the earlier tokens' writes, fails to predict.
                errors = rates[i] * (v - (k * from_start) @ state)
                v = torch.linalg.solve_triangular(
                    rates[i] * _scores(k, k, decay), errors, upper=False, unitriangular=True
                )
            outputs.append((q * from_start) @ state + _scores(q, k, decay) @ v)
            state = from_start[:, :, -1:].mT * state + (k * decay[:, :, -1]).mT @ v
    return torch.cat(outputs, dim=2).transpose(1, 2).to(out_dtype), state


def _decays(g: Tensor) -> Tensor:
    """`[batch, heads, queries, keys, gates]`: the decay from a key to a query, or zero for a later key.

    Each pair sums its own gates. A difference of running sums would be lost behind a gate of -1e9 or -inf.
    """
    pairs = torch.ones(g.shape[2], g.shape[2], dtype=torch.bool, device=g.device)
    sums = g[:, :, :, None].where(pairs.tril(-1)[..., None], 0).cumsum(2)
    return sums.exp() * pairs.tril()[..., None]


def _scores(q: Tensor, k: Tensor, decay: Tensor) -> Tensor:
    """Causal dot products, each times its decay."""
    if decay.shape[-1] == 1:
        return q @ k.mT * decay[..., 0]
    return (q[:, :, :, None] * k[:, :, None] * decay).sum(-1)
