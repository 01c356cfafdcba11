"""A stand-in for attention-gym's staged gated delta rule, with its layouts, in plain torch."""

from types import SimpleNamespace
from typing import NamedTuple

import torch

from ringattn.layers import plain


class ChunkGDNSaved(NamedTuple):
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    gate: torch.Tensor
    beta: torch.Tensor


def chunk_gdn(*inputs):
    return plain.delta_rule(*inputs)


def _run(inputs, state):
    """`inputs` are of equally long fragments, end to end."""
    out, final = plain.delta_rule(*(each[0].unflatten(0, (len(state), -1)) for each in inputs), state.mT)
    return out.flatten(0, 1)[None], final.mT


def chunk_gdn_prepare(*inputs, cu_seqlens):
    def state_summaries(bounds):
        heads, size = inputs[2].shape[2:]
        identity = torch.eye(size).to(inputs[2]).expand(len(bounds), heads, -1, -1)
        final = _run(inputs, 0 * identity)[1]
        return torch.cat([final, _run(inputs, identity)[1] - final], dim=2)

    saved = ChunkGDNSaved(*inputs)
    return SimpleNamespace(
        saved=saved, scale=None, state_summaries=state_summaries, run=lambda s: _run(inputs, s)
    )


def chunk_gdn_prepare_backward(saved, grad_out, state, scale):
    @torch.enable_grad()
    def run(grad_final):
        leaves = [each.detach().requires_grad_() for each in (*saved, state)]
        return torch.autograd.grad(_run(leaves[:5], leaves[5]), leaves, (grad_out, grad_final))

    def state_grad_summaries(bounds):
        unread = torch.full_like(state, torch.nan)
        return torch.cat([run(0 * state)[5], unread], dim=2)

    return SimpleNamespace(saved=saved, state_grad_summaries=state_grad_summaries, run=run)
