"""The gated delta rule and Kimi Delta Attention (KDA).

A fragment's transition is a `[key size, key size]` matrix, and the local scan computes it unaided. Each
column of the state evolves by itself. So append columns that start as the identity and whose values are
zero: they end as the transition, and their outputs map an initial state to what it adds to each token.
"""

from collections.abc import Callable
from functools import partial
from numbers import Real
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from ringattn._torch.compiler import uncompiled
from ringattn.layers import plain
from ringattn.layers.batch_sizes import in_powers_of_two
from ringattn.layers.call import around_filler, begin, require_multiple
from ringattn.layers.scan import Recurrence, Started, check_final_state, sharded_scan
from ringattn.layers.staged import StagedDeltaRule, check_staged
from ringattn.sharders import Sharder
from ringattn.tensors import accum_dtype

Scan = Callable[..., tuple[Tensor, Tensor]]


@around_filler("q", "k", "v", "g", "beta")
def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    sharder: Sharder,
    *,
    scale: float | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    scan: Scan | Literal["attn_gym"] | None = None,
) -> tuple[Tensor, None]:
    """The gated delta rule of Gated DeltaNet over a whole sequence, from this rank's shards.

    Every rank of the sharder's mesh calls it. For each head, from a state S of zeros at a document's start:

        S = exp(g_t) * S
        S = S + beta_t * outer(k_t, v_t - k_t @ S)
        o_t = scale * q_t @ S

    A padded token leaves the state as it is, and gives zeros.

    Args:
        q, k: This rank's shards, `[batch, tokens, key heads, key size]`.
        v: `[batch, tokens, heads, value size]`. The number of key heads divides the number of heads.
        g: The logarithm of the decay, `[batch, tokens, heads]`.
        beta: `[batch, tokens, heads]`.
        sharder: How the tokens are sharded, with their documents and padding.
        scale: By default `key_size ** -0.5`.
        use_qk_l2norm_in_kernel: Normalize `q` and `k` first.
        scan: The local scan, such as flash-linear-attention's function of this name. It is called as
            `scan(q, k, v, g=, beta=, initial_state=, output_final_state=, use_qk_l2norm_in_kernel=)`, and
            its final state must be differentiable. By default, one in plain torch. "attn_gym" takes
            attention-gym's fused kernels, for 16 bits and sizes of 128 on a GPU.

    Returns:
        `(o, None)`, where `o` is like `v`. The None stands for flash-linear-attention's final state.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: The shapes do not fit each other or the sharder, the ranks disagree, or the final
            state of `scan` has no gradient.

    Example:
        sharder = ringattn.ZigzagSharder(mesh, 100, cu_seqlens=[0, 70, 100])
        q, k, v = (torch.randn(1, sharder.local_len, 4, 16, device=device) for _ in range(3))
        g, beta = (torch.rand(1, sharder.local_len, 4, device=device) for _ in range(2))
        k = torch.nn.functional.normalize(k, dim=-1)
        o, _ = ringattn.layers.chunk_gated_delta_rule(q, k, v, -g, beta, sharder)
    """
    inputs = q, k, v, g, beta
    return _delta_rule("chunk_gated_delta_rule", "", inputs, sharder, scale, use_qk_l2norm_in_kernel, scan)


@around_filler("q", "k", "v", "g", "beta")
def chunk_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    sharder: Sharder,
    *,
    scale: float | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    scan: Scan | None = None,
) -> tuple[Tensor, None]:
    """Kimi Delta Attention: `chunk_gated_delta_rule` with a decay for each key channel.

    Args:
        q, k, v, beta, sharder, scale, use_qk_l2norm_in_kernel, scan: As for `chunk_gated_delta_rule`.
        g: The logarithm of the decay, `[batch, tokens, heads, key size]`.

    Returns:
        `(o, None)`, as `chunk_gated_delta_rule` does.

    Raises:
        TypeError, ValueError: As for `chunk_gated_delta_rule`.

    Example:
        sharder = ringattn.ZigzagSharder(mesh, 100)
        q, k, v, g = (torch.rand(1, sharder.local_len, 4, 16, device=device) for _ in range(4))
        beta = torch.rand(1, sharder.local_len, 4, device=device)
        o, _ = ringattn.layers.chunk_kda(q, k, v, -g, beta, sharder, use_qk_l2norm_in_kernel=True)
    """
    return _delta_rule(
        "chunk_kda", "key_size", (q, k, v, g, beta), sharder, scale, use_qk_l2norm_in_kernel, scan
    )


@uncompiled
def _delta_rule(
    name: str,
    gate_dim: str,
    inputs: tuple[Tensor, ...],
    sharder: Sharder,
    scale: float | None,
    normalize: bool,
    scan: Scan | str | None,
) -> tuple[Tensor, None]:
    def check(sizes: dict[str, int]) -> None:
        require_multiple(sizes, "heads", "key_heads")
        if scale is not None and not isinstance(scale, Real):
            raise TypeError(f"scale must be a number; got {type(scale).__name__}.")
        if scan == "attn_gym" and not gate_dim:
            check_staged(q, v)
        elif not (scan is None or callable(scan)):
            raise TypeError(f"scan must be a function{'' if gate_dim else ' or attn_gym'}; got {scan!r}.")

    q, k, v, g, beta = inputs
    tensors: dict[str, tuple[Tensor | None, str]] = {
        "q": (q, "batch tokens key_heads key_size"),
        "k": (k, "batch tokens key_heads key_size"),
        "v": (v, "batch tokens heads value_size"),
        "g": (g, f"batch tokens heads {gate_dim}"),
        "beta": (beta, "batch tokens heads"),
    }
    call = begin(name, sharder, tensors, {"scale": scale, "use_qk_l2norm_in_kernel": normalize}, check)
    if isinstance(scan, str):
        if normalize:  # Padding may hold anything, which the norm's backward would spread.
            q, k = (plain.l2_normalized(call.fragments.zero_padding(each)).to(each.dtype) for each in (q, k))
        out = sharded_scan(call, StagedDeltaRule(), q, k, v, g, beta)
    else:
        local = partial(scan or plain.delta_rule, use_qk_l2norm_in_kernel=normalize)
        out = sharded_scan(call, _DeltaRule(local, is_plain=scan is None), *inputs)
    # Some scans take a scale and ignore it, so they are all left at the default.
    return (out if scale is None else out * (scale * q.shape[-1] ** 0.5)), None


class _DeltaRule(Recurrence):
    def __init__(self, scan: Scan, is_plain: bool) -> None:
        self._scan, self._is_plain = scan, is_plain

    def whole(self, *inputs: Tensor) -> Tensor:
        return self._run(self._from_zeros, inputs)[0]

    def _run(
        self, function: Callable[..., tuple[Tensor, ...]], inputs: tuple[Tensor, ...]
    ) -> tuple[Tensor, ...]:
        heads = inputs[2].shape[2]
        return function(*inputs) if self._is_plain else in_powers_of_two(function, inputs, heads)

    def _from_zeros(self, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> tuple[Tensor, ...]:
        return self._scan(q, k, v, g=g, beta=beta, initial_state=None, output_final_state=False)[:1]

    def _widened(self, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
        key_size, (count, _, heads, value_size) = k.shape[-1], v.shape
        identity = torch.eye(key_size, dtype=accum_dtype(v.dtype), device=v.device)
        initial = F.pad(identity, (value_size, 0)).repeat(count, heads, 1, 1)
        wide = F.pad(v, (0, key_size))
        wide, final = self._scan(q, k, wide, g=g, beta=beta, initial_state=initial, output_final_state=True)
        check_final_state(final, k, v, g, beta)
        return wide, final

    def start(self, *inputs: Tensor) -> Started:
        key_size, value_size = inputs[1].shape[-1], inputs[2].shape[-1]
        wide, final = self._run(self._widened, inputs)
        out, from_state = wide.split([value_size, key_size], dim=-1)
        final_state, transition = final.split([value_size, key_size], dim=-1)

        def finish(state: Tensor) -> Tensor:
            return out + torch.einsum("bthk,bhkv->bthv", from_state, state.to(out.dtype))

        return Started(final_state, transition, finish)

    def carry(self, transition: Tensor, state: Tensor) -> Tensor:
        return transition @ state
