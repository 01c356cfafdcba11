"""Kernels as a user would write them."""

import torch

import ringattn
from tests.kernels.stand_ins import attend, differentiate


def with_lse(q, k, v, *, is_causal, scale):
    scores = q @ k.mT * scale
    if is_causal:
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)
    return scores.softmax(3) @ v, scores.logsumexp(3)


def without_lse(q, k, v, *, is_causal, scale):
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=is_causal, scale=scale)


def detached_lse(q, k, v, *, is_causal, scale):
    out, lse = with_lse(q, k, v, is_causal=is_causal, scale=scale)
    return out, lse.detach()


def base_2_lse(q, k, v, *, is_causal, scale):
    out, lse = with_lse(q, k, v, is_causal=is_causal, scale=scale)
    return out, lse * 1.442695


class TwoMethods:
    """It counts its calls."""

    def __init__(self):
        self.forwards = self.backwards = 0

    def forward(self, q, k, v, *, is_causal, scale):
        self.forwards += 1
        return attend(q, k, v, scale, high=0 if is_causal else None)

    def backward(self, grad_out, q, k, v, out, lse, *, is_causal, scale):
        self.backwards += 1
        return differentiate(grad_out, q, k, v, out, lse, scale, high=0 if is_causal else None)


class Plain(TwoMethods, ringattn.Kernel):
    name = "plain"


def declared(name="plain", **supports):
    kernel = Plain()
    kernel.name, kernel.supports = name, ringattn.Support(**supports)
    return kernel
