"""The manual's policy for selective checkpointing spares attention its second forward."""

import functools

import pytest
import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import ringattn


@pytest.mark.parametrize(("kept", "forwards"), [(True, 1), (False, 2)])
def test_a_selective_checkpoint_can_keep_attention(kept, forwards):
    class Counted(ringattn.Kernel):
        calls = 0

        def forward(self, q, k, v, *, is_causal, scale):
            self.calls += 1
            scores = q @ k.mT * scale
            return scores.softmax(3) @ v, scores.logsumexp(3)

        def backward(self, grad_out, q, k, v, out, lse, *, is_causal, scale):
            return q.clone(), k.clone(), v.clone()

    kernel, x = Counted(), torch.randn(1, 2, 8, 16, requires_grad=True)
    policy = functools.partial(
        create_selective_checkpoint_contexts, [torch.ops.ringattn.attention.default] * kept
    )
    out = checkpoint(ringattn.attention, x, x, x, kernel=kernel, use_reentrant=False, context_fn=policy)
    out.sum().backward()
    assert kernel.calls == forwards
