"""Loads ring-flash-attn, on torch's FlashAttention-2 where flash-attn 2 is absent."""

from __future__ import annotations

import sys
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten


def installed() -> bool:
    return find_spec("ring_flash_attn") is not None


@cache
def load() -> ModuleType:
    # Its Hugging Face adapter needs an old transformers, and the benchmark needs no adapter.
    stand_ins: dict[str, dict[str, Any]] = {
        "ring_flash_attn.adapters": {"substitute_hf_flash_attn": None, "update_ring_flash_attn_params": None}
    }
    if find_spec("flash_attn_2_cuda") is None:
        stand_ins["flash_attn.flash_attn_interface"] = {
            "_flash_attn_forward": _forward,
            "_flash_attn_varlen_forward": _forward,
            "_flash_attn_backward": _backward,
            "_flash_attn_varlen_backward": _backward,
        }
    for name, members in stand_ins.items():
        sys.modules[name] = ModuleType(name)
        vars(sys.modules[name]).update(members)
    try:
        return import_module("ring_flash_attn")
    finally:
        for name in stand_ins:  # nothing else may take flash-attn 2 for installed
            del sys.modules[name]


# ring-flash-attn passes everything by keyword. Here dropout, windows and ALiBi are always off.
def _forward(*, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> tuple[Tensor, Tensor, None, None]:
    out, lse, *_ = aten._flash_attention_forward.default(
        q, k, v, *_problem(q, k, options), False, scale=options["softmax_scale"]
    )
    return out, lse, None, None


def _backward(*, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, **options: Any) -> None:
    lse, state = options["softmax_lse"].contiguous(), _random_state(q.device)
    grads = aten._flash_attention_backward.default(
        dout, q, k, v, out, lse, *_problem(q, k, options), state, state, scale=options["softmax_scale"]
    )
    # flash-attn writes into the leading tokens of the caller's buffers, and torch allocates. The
    # caller reads only those tokens, so pointing its buffers at the results spares it a copy.
    for name, grad in zip(("dq", "dk", "dv"), grads, strict=True):
        buffer = options[name]
        (buffer if buffer._base is None else buffer._base).set_(grad)


def _problem(q: Tensor, k: Tensor, options: dict[str, Any]) -> tuple[Any, ...]:
    bounds = options.get("cu_seqlens_q"), options.get("cu_seqlens_k")
    longest = options.get("max_seqlen_q", q.size(1)), options.get("max_seqlen_k", k.size(1))
    return *bounds, *longest, 0.0, options["causal"]


@cache
def _random_state(device: torch.device) -> Tensor:
    return torch.empty(2, dtype=torch.uint64, device=device)
