"""A user's kernel that cares which heads or tokens it has is refused where it would get only some."""

import pytest
import torch

import ringattn
from ringattn.testing import reference
from tests.cases import (
    DEVICE,
    assert_equal,
    assert_shards_equal,
    leaves,
    on_ranks,
    random_qkv,
    tuned,
    with_gradients,
)
from tests.kernels.samples import TwoMethods, with_lse

TOKENS = 16


def distances(q, k):
    return torch.arange(q.shape[2], device=q.device)[:, None] - torch.arange(k.shape[2], device=q.device)


def biased(q, k, v, bias, is_causal, scale):
    scores = q @ k.mT * scale + bias
    if is_causal:
        scores = scores.masked_fill(distances(q, k) < 0, -torch.inf)
    return scores.softmax(3) @ v, scores.logsumexp(3)


def alibi(q, k, v, *, is_causal, scale):
    slopes = 2 ** (-8 * torch.arange(1, q.shape[1] + 1, device=q.device) / q.shape[1])
    return biased(q, k, v, -slopes[:, None, None] * distances(q, k).abs(), is_causal, scale)


def temperature_by_head(q, k, v, **mask):
    return with_lse(q * torch.arange(1, q.shape[1] + 1, device=q.device)[:, None, None], k, v, **mask)


def one_slope(q, k, v, *, is_causal, scale):
    return biased(q, k, v, -0.1 * distances(q, k).abs(), is_causal, scale)


def rope(q, k, v, **mask):
    def rotated(x):
        angles, (a, b) = torch.arange(x.shape[2], device=x.device, dtype=x.dtype)[:, None], x.chunk(2, 3)
        return torch.cat([a * angles.cos() - b * angles.sin(), a * angles.sin() + b * angles.cos()], 3)

    return with_lse(rotated(q), rotated(k), v, **mask)


def causal_window(size):
    def attend(q, k, v, *, is_causal, scale):
        return biased(q, k, v, -1e4 * (distances(q, k) > size) * is_causal, is_causal, scale)

    return attend


class Rotating(TwoMethods):
    def forward(self, q, k, v, **mask):
        return rope(q, k, v, **mask)


def call(sharder, kernel, **options):
    """On the sharder's ranks, it must equal the kernel on each whole document."""
    whole = leaves(random_qkv(TOKENS, heads=(4, 4)))
    qkv, edges = leaves(whole, sharder), options.pop("edges", [0, TOKENS])
    out = ringattn.attention(*qkv, sharder, is_causal=True, kernel=kernel, **options)
    documents = zip(*(tensor.tensor_split(edges[1:-1], 2) for tensor in whole), strict=True)
    truth = torch.cat([kernel(*own, is_causal=True, scale=8**-0.5)[0] for own in documents], 2)
    assert_shards_equal(sharder, with_gradients(out, qkv), with_gradients(truth, whole))


@on_ranks(2)
def test_one_that_depends_on_the_head(mesh):
    sharder = ringattn.ZigzagSharder(mesh, TOKENS)
    for kernel in (alibi, temperature_by_head):
        with pytest.raises(ValueError, match=r"depends on which heads.*Use alibi_slopes"):
            call(sharder, kernel, strategy="ulysses")
    with tuned(head_chunks=2), pytest.raises(ValueError, match="depends on which heads"):
        call(sharder, temperature_by_head, strategy="allgather")
    call(sharder, temperature_by_head, strategy="ring")


@on_ranks(2)
def test_one_that_depends_on_positions(mesh):
    sharder = ringattn.ZigzagSharder(mesh, TOKENS)
    for kernel in (one_slope, rope, causal_window(5), Rotating()):
        for strategy in ("ring", "allgather"):
            with pytest.raises(ValueError, match=r"depends on the positions.*strategy='ulysses'"):
                call(sharder, kernel, strategy=strategy)
    for kernel in (one_slope, rope, causal_window(5)):
        call(sharder, kernel, strategy="ulysses")


@on_ranks(2)
def test_whole_documents_are_not_cut(mesh):
    edges = [0, 3, 8, TOKENS]
    sharder = ringattn.EquipartitionSharder(mesh, TOKENS, cu_seqlens=edges)
    call(sharder, causal_window(2), strategy="ring", edges=edges)
    call(sharder, rope, strategy="ulysses", edges=edges)


@on_ranks(2)
def test_a_window_longer_than_the_short_trials(mesh):
    sharder = ringattn.ZigzagSharder(mesh, 8192)
    qkv = torch.zeros(3, 1, 1, sharder.local_len, 8, device=DEVICE)
    with pytest.raises(ValueError, match="depends on the positions"):
        ringattn.attention(*qkv, sharder, is_causal=True, strategy="ring", kernel=causal_window(4096))


@on_ranks(2)
def test_replicated_keys_are_not_cut(mesh):
    def first_keys_count_more(q, k, v, *, is_causal, scale):
        return biased(q, k, v, 2.0 * (torch.arange(k.shape[2], device=k.device) < 3), is_causal, scale)

    q, k, v = random_qkv(TOKENS)
    sharder = ringattn.ZigzagSharder(mesh, TOKENS)
    text = ringattn.EquipartitionSharder(mesh, TOKENS, replicated=(TOKENS, 0))
    out = ringattn.attention(
        sharder.shard(q, 2), k, v, sharder, kv_sharder=text, kernel=first_keys_count_more
    )
    truth = reference(q, k, v, score_mod=lambda s, b, h, i, j: s + 2.0 * (j < 3))
    assert_equal(out, sharder.shard(truth, 2))
    with pytest.raises(ValueError, match="positions or number of its queries"):
        ringattn.attention(sharder.shard(q, 2), k, v, sharder, kv_sharder=text, kernel=rope)


def test_one_device_cuts_only_windows():
    call(ringattn.ZigzagSharder(None, TOKENS), alibi)
    call(ringattn.ZigzagSharder(None, TOKENS, cu_seqlens=[0, 5, TOKENS]), alibi, edges=[0, 5, TOKENS])
    with pytest.raises(ValueError, match="this window or alignment gives it parts of a document"):
        call(ringattn.ZigzagSharder(None, TOKENS), rope, window_size=(3, 0))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_rounding_is_no_dependence(dtype):
    def in_16_bits(q, k, v, **mask):
        out = with_lse(q.bfloat16(), k.bfloat16(), v.bfloat16(), **mask)[0]
        return out.to(q.dtype), with_lse(q.float(), k.float(), v.float(), **mask)[1]

    qkv = random_qkv(300, batch=1, size=32, dtype=dtype)
    out = ringattn.attention(*qkv, window_size=(100, 0), kernel=in_16_bits)
    assert_equal(out.double(), reference(*qkv, window_size=(100, 0)), 0.05)


def test_one_that_depends_on_the_sample():
    def temperature_by_sample(q, k, v, **mask):
        return with_lse(q * torch.arange(1, len(q) + 1, device=q.device).view(-1, 1, 1, 1), k, v, **mask)

    call(ringattn.ZigzagSharder(None, TOKENS), temperature_by_sample)
    sharder = ringattn.ZigzagSharder(None, TOKENS, cu_seqlens=[[0, 5, TOKENS], [0, TOKENS]])
    with pytest.raises(ValueError, match="depends on which sample"):
        call(sharder, temperature_by_sample)
