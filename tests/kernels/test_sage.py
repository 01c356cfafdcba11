"""The real sageattention, on a GPU."""

import pytest
import torch

import ringattn
from ringattn.testing import reference, run_on_ranks
from tests.kernels.needs import need


def error_under_ulysses(mesh, tokens, is_causal, cu_seqlens):
    generator = torch.Generator("cuda").manual_seed(0)
    q, k, v = (
        torch.randn(1, heads, tokens, 128, generator=generator, device="cuda", dtype=torch.bfloat16)
        for heads in (16, 8, 8)
    )
    k += 3  # Real keys share an offset, which costs precision unless they are smoothed.
    sharder = ringattn.ZigzagSharder(mesh, tokens, cu_seqlens=cu_seqlens)
    shards = [sharder.shard(tensor, 2) for tensor in (q, k, v)]
    out = ringattn.attention(*shards, sharder, is_causal=is_causal, strategy="ulysses", kernel="sage")
    assert torch.equal(shards[1], sharder.shard(k, 2))
    truth = sharder.shard(reference(q, k, v, is_causal=is_causal, cu_seqlens=cu_seqlens), 2)
    return ((out - truth).norm() / truth.norm()).item()


@pytest.mark.parametrize("ranks", [2, 4, 8])
@pytest.mark.parametrize(
    ("tokens", "is_causal", "cu_seqlens"),
    [(1024, True, None), (1024, False, None), (130, False, None), (1000, True, [0, 130, 1000])],
)
def test_under_ulysses(ranks, tokens, is_causal, cu_seqlens):
    need("sage")
    errors = run_on_ranks(error_under_ulysses, ranks, tokens, is_causal, cu_seqlens)
    print(f"relative error {max(errors):.2g}")
    assert max(errors) < 0.05  # Of 8-bit scores, and in release 2 of 8-bit values.
