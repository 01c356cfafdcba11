"""Mamba 2 and Mamba 1. Their transitions only decay the state, element by element."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ringattn._torch.compiler import uncompiled
from ringattn.layers import plain
from ringattn.layers.call import LayerCall, around_filler, begin, require_multiple
from ringattn.layers.scan import Recurrence, Started, check_final_state, sharded_scan
from ringattn.sharders import Sharder
from ringattn.tensors import accum_dtype


@uncompiled
@around_filler("x", "dt", "B", "C", "z")
def mamba_chunk_scan_combined(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    sharder: Sharder,
    *,
    chunk_size: int = 256,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    scan: Callable[..., Any] | None = None,
) -> Tensor:
    """Mamba 2's scan over a whole sequence, from this rank's shards. Names and layouts are mamba-ssm's.

    Every rank of the sharder's mesh calls it. For each head, from a state S of zeros at a document's start:

        dt_t = clamp(softplus(dt_t + dt_bias), *dt_limit)
        S = exp(dt_t * A) * S + dt_t * outer(x_t, B_t)
        y_t = (S @ C_t + D * x_t) * silu(z_t)

    A padded token leaves the state as it is, and gives zeros. `A`, `D` and `dt_bias` get this rank's share
    of their gradients.

    Args:
        x: This rank's shard, `[batch, tokens, heads, head size]`.
        dt: `[batch, tokens, heads]`.
        A, D, dt_bias: `[heads]`.
        B, C: `[batch, tokens, groups, state size]`. The number of groups divides the number of heads.
        sharder: How the tokens are sharded, with their documents and padding.
        chunk_size: For `scan`.
        z: A gate, like `x`.
        dt_softplus: Whether to apply the softplus.
        dt_limit: The least and the greatest step.
        scan: The local scan, such as mamba-ssm's function of this name. It is called as
            `scan(x, dt, A, B, C, chunk_size=, return_final_states=)`, and its final state must be
            differentiable. By default, one in plain torch.

    Returns:
        `y`, like `x`.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: The shapes do not fit each other or the sharder, or the ranks disagree.

    Example:
        sharder = ringattn.BalancedSharder(mesh, 100, cu_seqlens=[0, 70, 100])
        x, B, C = (torch.randn(1, sharder.local_len, heads, 16, device=device) for heads in (4, 2, 2))
        dt, A = torch.randn(1, sharder.local_len, 4, device=device), -torch.rand(4, device=device)
        y = ringattn.layers.mamba_chunk_scan_combined(x, dt, A, B, C, sharder, dt_softplus=True)
    """
    tensors = {
        "x": (x, "batch tokens heads head_size"),
        "dt": (dt, "batch tokens heads"),
        "A": (A, "heads"),
        "B": (B, "batch tokens groups state_size"),
        "C": (C, "batch tokens groups state_size"),
        "D": (D, "heads?"),
        "z": (z, "batch tokens heads head_size?"),
        "dt_bias": (dt_bias, "heads?"),
    }
    options = {"dt_softplus": dt_softplus, "dt_limit": dt_limit}
    check = partial(require_multiple, many="heads", few="groups")
    call = begin("mamba_chunk_scan_combined", sharder, tensors, options, check)
    dt = _step_sizes(call, dt, dt_bias, dt_softplus).clamp(*dt_limit)
    y = sharded_scan(call, _Mamba2(partial(scan or plain.mamba2, chunk_size=chunk_size), A), x, dt, B, C)
    return _skip_and_gate(call, y, x, None if D is None else D[:, None], z)


@uncompiled
def selective_scan(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    sharder: Sharder,
    *,
    D: Tensor | None,
    z: Tensor | None,
    dt_bias: Tensor | None,
    dt_softplus: bool,
    scan: Callable[..., Tensor],
) -> Tensor:
    """Mamba 1's scan. Tokens are dimension 1 here, and last for `scan(x, dt, A, B, C)`, as in mamba-ssm."""
    tensors = {
        "x": (x, "batch tokens channels"),
        "dt": (dt, "batch tokens channels"),
        "A": (A, "channels state_size"),
        "B": (B, "batch tokens state_size"),
        "C": (C, "batch tokens state_size"),
        "D": (D, "channels?"),
        "z": (z, "batch tokens channels?"),
        "dt_bias": (dt_bias, "channels?"),
    }
    call = begin("selective_scan", sharder, tensors, {"dt_softplus": dt_softplus})
    y = sharded_scan(call, _Mamba1(scan, A), x, _step_sizes(call, dt, dt_bias, dt_softplus), B, C)
    return _skip_and_gate(call, y, x, D, z).to(x.dtype)


def _step_sizes(call: LayerCall, dt: Tensor, bias: Tensor | None, softplus: bool) -> Tensor:
    """Outside the local scan, so that a token of zeros takes a step of zero there."""
    dt = call.fragments.zero_padding(dt).to(accum_dtype(dt.dtype))
    dt = dt if bias is None else dt + bias
    return F.softplus(dt) if softplus else dt


def _skip_and_gate(call: LayerCall, y: Tensor, x: Tensor, D: Tensor | None, z: Tensor | None) -> Tensor:
    out = y if D is None else torch.addcmul(y, call.fragments.zero_padding(x), D)
    return (out if z is None else out * F.silu(call.fragments.zero_padding(z))).to(y.dtype)


class _Mamba2(Recurrence):
    def __init__(self, scan: Callable[..., Any], A: Tensor) -> None:
        self._scan, self._A = scan, A

    def whole(self, *inputs: Tensor) -> Tensor:
        x, dt, B, C = inputs
        return self._scan(x, dt, self._A, B, C, return_final_states=False)

    def start(self, *inputs: Tensor) -> Started:
        x, dt, B, C = inputs
        y, final_state = self._scan(x, dt, self._A, B, C, return_final_states=True)
        check_final_state(final_state, x, dt, self._A, B)
        decay = (dt * self._A).cumsum(1).exp()[..., None]

        def finish(state: Tensor) -> Tensor:
            by_group = state.to(C.dtype).unflatten(1, (C.shape[2], -1))
            read = torch.einsum("btgn,bghpn->btghp", C, by_group).flatten(2, 3)
            return torch.addcmul(y, decay, read).to(y.dtype)

        return Started(final_state, decay[:, -1, :, None].expand(-1, -1, x.shape[3], 1), finish)


class _Mamba1(Recurrence):
    """mamba-ssm's scan takes no initial state, and its final state has no gradient.

    So extra tokens read and write the state, one for each of its columns, through a one-hot C or B.
    """

    # A step so short that nothing decays during it. A power of two divides exactly.
    _INSTANT = 2.0**-40

    def __init__(self, scan: Callable[..., Tensor], A: Tensor) -> None:
        self._scan, self._A = scan, A

    def whole(self, *inputs: Tensor) -> Tensor:
        x, dt, B, C = (each.mT.to(inputs[1].dtype) for each in inputs)  # The kernel wants one dtype.
        return self._scan(x, dt, self._A, B, C).mT

    def start(self, *inputs: Tensor) -> Started:
        x, dt, B, C = inputs
        length, size = B.shape[1:]
        one_hot = torch.eye(size, dtype=B.dtype, device=B.device).expand(len(B), -1, -1)
        idle = (F.pad(each, (0, 0, 0, size)) for each in (x, dt, B))
        y, final_state = self.whole(*idle, torch.cat([C, one_hot], dim=1)).split([length, size], dim=1)

        def finish(state: Tensor) -> Tensor:
            writes, columns = (F.pad(each, (0, 0, 0, length)) for each in (state.mT / self._INSTANT, one_hot))
            steps = F.pad(dt, (0, 0, size, 0), value=self._INSTANT)
            return y + self.whole(writes, steps, columns, F.pad(C, (0, 0, size, 0)))[:, size:]

        return Started(final_state.mT, (dt.sum(1)[..., None] * self._A).exp(), finish)
