"""Packages that need a GPU and a build, remade in plain torch with their releases' signatures and quirks."""

import math
import sys
from dataclasses import replace
from functools import cache
from itertools import pairwise
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch import Tensor
from torch.nn.functional import pad

from ringattn.kernels import configure
from ringattn.kernels.contract import FLOATS
from ringattn.tensors import accum_dtype


def scores(q, k, scale, low=None, high=None, softcap=0.0):
    """Of `[batch, heads, tokens, size]` tensors, with -inf outside `low <= j - i <= high`."""
    s = q.double() @ k.double().repeat_interleave(q.shape[1] // k.shape[1], 1).mT * scale
    s = softcap * (s / softcap).tanh() if softcap else s
    visible = torch.ones(s.shape[2:], dtype=torch.bool, device=s.device)
    visible = visible if low is None else visible.triu(low)
    return s.masked_fill(~(visible if high is None else visible.tril(high)), -math.inf)


def attend(q, k, v, scale, low=None, high=None, softcap=0.0):
    """As in flash-attn, a row with no key has a log-sum-exp of plus infinity."""
    s = scores(q, k, scale, low, high, softcap)
    lse = s.logsumexp(3).nan_to_num(neginf=math.inf)
    out = (s - lse[..., None]).exp() @ v.double().repeat_interleave(q.shape[1] // v.shape[1], 1)
    return out.to(q.dtype), lse.to(accum_dtype(q.dtype))


def differentiate(grad_out, q, k, v, out, lse, scale, low=None, high=None, softcap=0.0):
    group = q.shape[1] // k.shape[1]
    grad_out, keys, values = grad_out.double(), *(t.double().repeat_interleave(group, 1) for t in (k, v))
    s = scores(q, k, scale, low, high, softcap)
    p = (s - lse[..., None]).exp()
    ds = p * (grad_out @ values.mT - (grad_out * out).sum(3, keepdim=True)) * scale
    ds = ds * (1 - (s.nan_to_num(neginf=0) / softcap) ** 2) if softcap else ds
    dk, dv = (g.unflatten(1, (-1, group)).sum(2) for g in (ds.mT @ q.double(), p.mT @ grad_out))
    return (ds @ keys).to(q.dtype), dk.to(q.dtype), dv.to(q.dtype)


class Flash:
    """One call of flash attention. Its mask is bottom-right, and its window clamped as release 2's."""

    calls = 0
    any_value_size = False

    def __init__(
        self, q, k, scale, causal, left, right, softcap, cu_q=None, cu_k=None, max_q=None, max_k=None
    ):
        Flash.calls += 1
        self.dense = cu_q is None
        assert q.dim() == (4 if self.dense else 3)
        assert q.stride(-1) == k.stride(-1) == 1
        if self.dense:
            self.spans, max_k = [(slice(0, q.shape[1]), slice(0, k.shape[1]))], k.shape[1]
        else:
            assert cu_q.dtype == cu_k.dtype == torch.int32
            assert (cu_q[-1], cu_k[-1]) == (len(q), len(k))
            assert max_q >= cu_q.diff().max() and max_k >= cu_k.diff().max()
            assert max_q > 1, "at one query it takes a decoding path, whose log-sum-exp has another layout"
            sides = ([slice(*span) for span in pairwise(cu.tolist())] for cu in (cu_q, cu_k))
            self.spans = list(zip(*sides, strict=True))
        left, right = (-1 if side >= max_k else side for side in (left, 0 if causal else right))
        self.window = None if left == right == -1 else [max_k if side < 0 else side for side in (left, right)]
        self.scale, self.softcap = scale, softcap

    def _mask(self, queries, keys):
        shift = (keys.stop - keys.start) - (queries.stop - queries.start)
        band = (shift - self.window[0], shift + self.window[1]) if self.window else (None, None)
        return self.scale, *band, self.softcap

    def _rows(self, rows, *tensors):
        return [(t if self.dense else t[None])[:, rows].transpose(1, 2) for t in tensors]

    def forward(self, q, k, v):
        assert self.any_value_size or k.shape[-1] == v.shape[-1]
        parts = [attend(*self._rows(i, q), *self._rows(j, k, v), *self._mask(i, j)) for i, j in self.spans]
        out, lse = (torch.cat(tensors, 2) for tensors in zip(*parts, strict=True))
        out = out.transpose(1, 2).contiguous()
        return (out, lse) if self.dense else (out[0], lse[0])

    def backward(self, dout, q, k, v, out, lse, dq, dk, dv):
        assert k.shape[-1] == v.shape[-1] or (self.any_value_size and q.shape[-2] == k.shape[-2])
        assert lse.is_contiguous()
        assert lse.shape == q.transpose(-3, -2).shape[:-1]
        for i, j in self.spans:
            own_lse = (lse if self.dense else lse[None])[:, :, i]
            inputs = *self._rows(i, dout, q), *self._rows(j, k, v), *self._rows(i, out), own_lse
            grads = differentiate(*inputs, *self._mask(i, j))
            for target, grad in zip(self._rows(i, dq) + self._rows(j, dk, dv), grads, strict=True):
                target.copy_(grad)
        return torch.zeros_like(lse)


# fmt: off
def flash_attn_2(version="2.8.3"):
    def forward(q, k, v, dropout_p, softmax_scale, causal, window_size_left, window_size_right, softcap,
                alibi_slopes, return_softmax):
        call = Flash(q, k, softmax_scale, causal, window_size_left, window_size_right, softcap)
        return *call.forward(q, k, v), None, None

    def varlen_forward(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p,
                       softmax_scale, causal, window_size_left=-1, window_size_right=-1, softcap=0.0,
                       alibi_slopes=None, return_softmax=False, block_table=None, leftpad_k=None,
                       seqused_k=None, zero_tensors=False):
        call = Flash(q, k, softmax_scale, causal, window_size_left, window_size_right, softcap,
                     cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
        return *call.forward(q, k, v), None, None

    def backward(dout, q, k, v, out, softmax_lse, dq, dk, dv, dropout_p, softmax_scale, causal,
                 window_size_left, window_size_right, softcap, alibi_slopes, deterministic, rng_state=None):
        interface.deterministic = deterministic
        call = Flash(q, k, softmax_scale, causal, window_size_left, window_size_right, softcap)
        return call.backward(dout, q, k, v, out, softmax_lse, dq, dk, dv)

    def varlen_backward(dout, q, k, v, out, softmax_lse, dq, dk, dv, cu_seqlens_q, cu_seqlens_k, max_seqlen_q,
                        max_seqlen_k, dropout_p, softmax_scale, causal, window_size_left, window_size_right,
                        softcap, alibi_slopes, deterministic, rng_state=None, zero_tensors=False):
        call = Flash(q, k, softmax_scale, causal, window_size_left, window_size_right, softcap,
                     cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
        return call.backward(dout, q, k, v, out, softmax_lse, dq, dk, dv)

    interface = SimpleNamespace(
        _flash_attn_forward=forward, _flash_attn_varlen_forward=varlen_forward,
        _flash_attn_backward=backward, _flash_attn_varlen_backward=varlen_backward,
    )
    return {"flash_attn": SimpleNamespace(__version__=version), "flash_attn.flash_attn_interface": interface}


def flash_attn_3_functions():
    """Earlier commits: plain functions with few defaults, a window as a pair, and `causal` in both."""

    def forward(q, k, v, k_new, v_new, qv, out, cu_seqlens_q, cu_seqlens_k, cu_seqlens_k_new, seqused_q,
                seqused_k, max_seqlen_q, max_seqlen_k, page_table, kv_batch_idx, leftpad_k, rotary_cos,
                rotary_sin, seqlens_rotary, q_descale, k_descale, v_descale, softmax_scale, causal,
                window_size=(-1, -1), attention_chunk=0, softcap=0.0, rotary_interleaved=True,
                scheduler_metadata=None, num_splits=1, pack_gqa=None, sm_margin=0):
        interface.margins.add(("forward", sm_margin))
        call = Flash(q, k, softmax_scale, causal, *window_size, softcap,
                     cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
        return *call.forward(q, k, v), None, None

    def backward(dout, q, k, v, out, softmax_lse, cu_seqlens_q, cu_seqlens_k, sequed_q, sequed_k,
                 max_seqlen_q, max_seqlen_k, dq, dk, dv, softmax_scale, causal, window_size=(-1, -1),
                 softcap=0.0, deterministic=False, sm_margin=0):
        interface.margins.add(("backward", sm_margin))
        call = Flash(q, k, softmax_scale, causal, *window_size, softcap,
                     cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
        return dq, dk, dv, call.backward(dout, q, k, v, out, softmax_lse, dq, dk, dv)

    interface = SimpleNamespace(_flash_attn_forward=forward, _flash_attn_backward=backward, margins=set())
    return {"flash_attn_interface": interface}


@cache
def flash_attn_3_operators():
    """Later commits: torch operators, a window in two keywords, and `is_causal` in backward.

    Of the optional parameters that stay at their defaults, a few stand for the rest.
    """

    @torch.library.custom_op("stand_in::forward", mutates_args=())
    def forward(
        q: Tensor, k: Tensor, v: Tensor, k_new: Tensor | None = None, out_: Tensor | None = None,
        cu_seqlens_q: Tensor | None = None, cu_seqlens_k: Tensor | None = None,
        max_seqlen_q: int | None = None, max_seqlen_k: int | None = None, softmax_scale: float | None = None,
        causal: bool = False, window_size_left: int = -1, window_size_right: int = -1, softcap: float = 0.0,
        num_splits: int = 1, pack_gqa: bool | None = None, sm_margin: int = 0,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        call = Flash(q, k, softmax_scale, causal, window_size_left, window_size_right, softcap,
                     cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
        return *call.forward(q, k, v), q.new_empty(0), q.new_empty(0)

    @torch.library.custom_op("stand_in::backward", mutates_args=("dq", "dk", "dv"))
    def backward(
        dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, softmax_lse: Tensor,
        cu_seqlens_q: Tensor | None = None, cu_seqlens_k: Tensor | None = None,
        sequed_q: Tensor | None = None, sequed_k: Tensor | None = None, max_seqlen_q: int | None = None,
        max_seqlen_k: int | None = None, dq: Tensor | None = None, dk: Tensor | None = None,
        dv: Tensor | None = None, softmax_scale: float | None = None, is_causal: bool = False,
        window_size_left: int = -1, window_size_right: int = -1, softcap: float = 0.0,
        deterministic: bool = False, sm_margin: int = 0,
    ) -> Tensor:
        call = Flash(q, k, softmax_scale, is_causal, window_size_left, window_size_right, softcap,
                     cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
        return call.backward(dout, q, k, v, out, softmax_lse, dq, dk, dv)

    interface = SimpleNamespace(_flash_attn_forward=forward, _flash_attn_backward=backward)
    return {"flash_attn_interface": interface}


def flash_attn_4():
    def call(q, k, softmax_scale, causal, window_size_left, window_size_right, softcap, cu_seqlens_q=None,
             cu_seqlens_k=None, max_seqlen_q=None, max_seqlen_k=None):
        left, right = (-1 if side is None else side for side in (window_size_left, window_size_right))
        flash = Flash(q, k, softmax_scale, causal, left, right, softcap, cu_seqlens_q, cu_seqlens_k,
                      max_seqlen_q, max_seqlen_k)
        flash.any_value_size = True
        return flash

    def forward(q, k, v, return_lse=False, **keywords):
        return *call(q, k, **keywords).forward(q, k, v), None, None

    def backward(q, k, v, out, dout, lse, **keywords):
        grads = tuple(map(torch.empty_like, (q, k, v)))
        call(q, k, **keywords).backward(dout, q, k, v, out, lse, *grads)
        return grads

    return {"flash_attn.cute.interface": SimpleNamespace(_flash_attn_fwd=forward, _flash_attn_bwd=backward)}


def xformers():
    """As its CUTLASS operator: equal head counts, a padded log-sum-exp, and one layout of the output."""

    class LowerTriangularMask:
        pass

    def forward(query, key, value, attn_bias=None, p=0.0, scale=None, *, op=None, output_dtype=None):
        assert query.shape[2] == key.shape[2]
        fmha.ops.add(op)
        high = 0 if isinstance(attn_bias, LowerTriangularMask) else None
        out, lse = attend(*(t.transpose(1, 2) for t in (query, key, value)), scale, high=high)
        return out.transpose(1, 2).contiguous(), pad(lse, (0, -lse.shape[2] % 32), value=math.inf)

    def backward(grad, output, lse, query, key, value, attn_bias=None, p=0.0, scale=None, *, op=None):
        assert output.is_contiguous()
        fmha.ops.add(op)
        high = 0 if isinstance(attn_bias, LowerTriangularMask) else None
        tensors = (t.transpose(1, 2) for t in (grad, query, key, value, output))
        grads = differentiate(*tensors, lse[:, :, : query.shape[1]], scale, high=high)
        return tuple(g.transpose(1, 2) for g in grads)

    fmha = SimpleNamespace(
        memory_efficient_attention_forward_requires_grad=forward,
        memory_efficient_attention_backward=backward, LowerTriangularMask=LowerTriangularMask, ops=set(),
    )
    return {"xformers.ops.fmha": fmha}


def sage_1():
    def sageattn(q, k, v, tensor_layout="HND", is_causal=False, sm_scale=None, smooth_k=True, **kwargs):
        assert tensor_layout == "HND"
        if smooth_k:
            k -= k.mean(2, keepdim=True)
        if is_causal:
            assert q.shape[2] == k.shape[2]
            out = attend(q, k, v, sm_scale, high=0)[0]
            # It reads a scale past the end of its buffer, where anything may lie.
            return out * math.nan if -q.shape[2] % 128 >= 64 else out
        k, v = (pad(t, (0, 0, 0, -t.shape[2] % 64)) for t in (k, v))  # It does not mask these.
        return attend(q, k, v, sm_scale)[0]

    return {"sageattention": SimpleNamespace(sageattn=sageattn)}


def sage_2():
    def fp8(q, k, v, tensor_layout="HND", is_causal=False, qk_quant_gran="per_thread", sm_scale=None,
            pv_accum_dtype="fp32+fp16", smooth_k=True, smooth_v=False, return_lse=False, **kwargs):
        assert tensor_layout == "HND"
        assert not is_causal or q.shape[2] == k.shape[2]
        package.accumulators.add(pv_accum_dtype)
        mean = k.mean(2, keepdim=True) * smooth_k
        out, lse = attend(q, k - mean, v, sm_scale, high=0 if is_causal else None)
        # This product does not broadcast over grouped heads.
        return (out, lse + (q @ mean.mT)[..., 0].to(lse.dtype) * sm_scale) if return_lse else out

    def sageattn(q, k, v, tensor_layout="HND", is_causal=False, sm_scale=None, return_lse=False, **kwargs):
        return fp8(q, k, v, tensor_layout, is_causal, sm_scale=sm_scale, return_lse=return_lse)

    package = SimpleNamespace(sageattn=sageattn, sageattn_qk_int8_pv_fp8_cuda=fp8, accumulators=set())
    return {"sageattention": package}
# fmt: on


RELEASES = {
    "flash_attn_2": ("flash_attn_2", flash_attn_2),
    "flash_attn_3 functions": ("flash_attn_3", flash_attn_3_functions),
    "flash_attn_3 operators": ("flash_attn_3", flash_attn_3_operators),
    "flash_attn_4": ("flash_attn_4", flash_attn_4),
    "xformers": ("xformers", xformers),
    "sage 1": ("sage", sage_1),
    "sage 2": ("sage", sage_2),
}


def adapter_on(name, modules, **settings):
    """The real adapter, loading these modules. They take any device, and are exact, so it is held to that."""
    kernel = configure(name, **settings)
    anywhere = {"devices": ("cpu", "cuda"), "capabilities": (0, 99), "dtypes": FLOATS, "head_sizes": None}
    kernel.supports = replace(kernel.supports, **anywhere, approximate=False)
    real_load = kernel.load

    def load():
        with patch.dict(sys.modules, modules):
            real_load()

    kernel.load = load
    return kernel


def stand_in(release):
    name, make = RELEASES[release]
    return adapter_on(name, make())
