"""A sharded KV cache gives each sample what causal attention over its own tokens gives."""

import copy
from functools import partial
from random import Random
from unittest.mock import patch

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import ringattn
from ringattn.api import planning
from ringattn.inference import pages
from ringattn.inference.store import Store
from ringattn.layers import KVCache
from ringattn.testing import reference
from tests.cases import (
    DEVICE,
    ON_GPU,
    TOLERANCE,
    Side,
    assert_equal,
    make_sharder,
    mesh_for,
    on_ranks,
    random_qkv,
    recorded_traffic,
)


def with_padding(random, batch, tokens, is_sharded):
    valid = torch.ones(batch, tokens, dtype=torch.bool)
    for sample in valid if random.random() < 0.5 else ():
        start, stop = sorted(random.randint(0, tokens) for _ in "ab")
        sample[:start], sample[stop:] = False, False
        sample ^= not is_sharded and random.random() < 0.5  # Whole tokens may have holes.
    return is_sharded, valid


def any_turns(random, batch):
    for _ in range(random.randint(1, 5)):
        is_sharded = random.random() < 0.4
        tokens = random.randint(1, 30 if is_sharded else 4) + 64 * (random.random() < 0.15)
        yield with_padding(random, batch, tokens, is_sharded)


def long_turns_after_a_longer_prompt(random, batch):
    yield True, torch.ones(batch, 450, dtype=torch.bool)
    for tokens in (random.randint(65, 140), random.randint(22, 64)):
        yield with_padding(random, batch, tokens, False)


def conversation(mesh, random, dtype=torch.float64, cache_dtype=None, draw_turns=any_turns):
    """Held to the reference on each sample's valid tokens."""
    batch, key_heads = random.randint(1, 3), random.randint(1, 2)
    turns = list(draw_turns(random, batch))
    valid = torch.cat([own for _, own in turns], 1).to(DEVICE)
    heads = key_heads * random.randint(1, 3), key_heads
    q, k, v = (
        t.masked_fill(~valid[:, None, :, None], torch.nan)
        for t in random_qkv(valid.shape[1], batch=batch, heads=heads, dtype=dtype)
    )
    v = v[..., : random.choice([8, 5])]
    if cache_dtype:  # Numbers that eight bits hold exactly, at a scale that differs between tokens.
        scales = (torch.arange(k.shape[2], device=DEVICE) % 3 - 8.0).exp2()[:, None].to(dtype)
        k, v = (
            (x * 50).to(cache_dtype).to(dtype).index_fill(3, torch.tensor(0, device=DEVICE), 448) * scales / 2
            for x in (k, v)
        )
    choices = {"scale": 0.2, "window_size": (random.randint(0, 9), 0), "softcap": 1.5}
    choices["sinks"] = torch.linspace(-1, 2, heads[0], device=DEVICE)
    options = {name: value for name, value in choices.items() if random.random() < 0.4}

    truth = torch.zeros(*q.shape[:3], v.shape[3], dtype=torch.float64, device=DEVICE)
    for b, own in enumerate(valid):
        if own.any():
            truth[b, :, own] = reference(*(t[b, None, :, own] for t in (q, k, v)), is_causal=True, **options)[
                0
            ]
    max_length = random.choice([max(int(valid.sum(1).max()), 1), None])
    cache = KVCache(mesh, max_length, page_size=random.choice([1, 2, 5, 256]), dtype=cache_dtype)
    parts = zip(*(t.split([own.shape[1] for _, own in turns], 2) for t in (q, k, v, truth)), strict=True)
    for (is_sharded, own), tensors in zip(turns, parts, strict=True):
        if is_sharded:
            kind = random.choice(["zigzag", "equipartition", "scattered"])
            side = Side(own.shape[1], kind, padding=own.tolist(), replicated=(random.choice([0, 0, 1]), 0))
            sharder = make_sharder(mesh, side)
            tensors = [sharder.shard(tensor, 2) for tensor in tensors]
            cache.append(*tensors[1:3], sharder)
        else:
            cache.append(*tensors[1:3], padding_mask=None if own.all() else own)
        for _ in range(1 + is_sharded):  # Only the first attention to a prompt has its shards.
            assert_equal(cache.attend(tensors[0], **options).double(), tensors[3], TOLERANCE[dtype])
    assert torch.equal(cache.lengths, valid.sum(1))


@on_ranks(2, 3, 4)
def test_conversations(mesh):
    for seed in range(24):
        conversation(mesh_for(mesh, "hybrid" if seed % 3 == 0 else "ring"), Random(seed))


@pytest.mark.skipif(not ON_GPU, reason="needs a CUDA GPU")
@on_ranks(3)
def test_conversations_in_the_fused_step(mesh):
    for seed in range(5):
        conversation(mesh, Random(seed), torch.bfloat16)


def check_long_turns(mesh, seeds, dtype):
    """Long turns take the fused kernel. If one rank cannot run it, all ranks fall back together."""
    converse = partial(conversation, dtype=dtype, draw_turns=long_turns_after_a_longer_prompt)
    with patch.object(Store, "attend_whole", side_effect=AssertionError):
        for seed in seeds:
            converse(mesh, Random(seed), cache_dtype=torch.float8_e4m3fn if seed % 2 else None)
    with patch.object(pages, "is_tested_in_triton", return_value=mesh.get_rank() > 0):
        converse(mesh, Random(0))


@pytest.mark.skipif(not ON_GPU, reason="needs a CUDA GPU")
@on_ranks(3)
def test_long_turns_in_the_fused_step(mesh):
    check_long_turns(mesh, range(6), torch.bfloat16)


@pytest.mark.skipif(not ON_GPU, reason="needs a CUDA GPU")
@pytest.mark.parametrize("cache_dtype", [None, torch.float8_e4m3fn])
@pytest.mark.parametrize("size", [64, 96, 128, 256])
def test_a_long_turn_at_each_head_size(size, cache_dtype):
    whole, cache = (
        random_qkv(3000, heads=(8, 2), size=size, dtype=torch.bfloat16),
        KVCache(None, dtype=cache_dtype),
    )
    cache.append(*(tensor[:, :, :2750] for tensor in whole[1:]))
    with patch.object(Store, "attend_whole", side_effect=AssertionError):
        out = step(cache, *(tensor[:, :, 2750:] for tensor in whole))
    truth = reference(*whole, is_causal=True)[:, :, 2750:]
    assert (out - truth).norm() < (0.05 if cache_dtype else 0.005) * truth.norm()


@on_ranks(2)
def test_conversations_in_eight_bits(mesh):
    for seed in range(6):
        conversation(mesh, Random(seed), torch.bfloat16 if ON_GPU else torch.float32, torch.float8_e4m3fn)
    caches = [KVCache(mesh, dtype=dtype) for dtype in (torch.float8_e4m3fn, None)]
    rounded, exact = (
        step(cache, *random_qkv(50, size=128, dtype=torch.bfloat16)).float() for cache in caches
    )
    assert (rounded - exact).norm() < 0.05 * exact.norm() and caches[0].nbytes < 0.55 * caches[1].nbytes


def test_conversations_on_one_device():
    for seed in range(10):
        conversation(None, Random(seed))


def filled(mesh, tokens, max_length, **sizes):
    cache, sharder = KVCache(mesh, max_length, page_size=16), ringattn.ZigzagSharder(mesh, tokens)
    whole = random_qkv(int(max_length), **sizes)
    cache.append(*(sharder.shard(tensor[:, :, :tokens], 2) for tensor in whole[1:]), sharder)
    return cache, whole


def step(cache, q, k, v):
    cache.append(k, v)
    return cache.attend(q)


@on_ranks(3)
def test_a_step_plans_nothing_moves_no_page_and_sends_only_outputs_and_lses(mesh):
    cache, whole = filled(mesh, 190, 250)
    keys = cache._store.pages.stored[0].numbers
    assert keys.untyped_storage().nbytes() <= whole[1].nbytes * (1 / 3 + 16 / 250)
    step(cache, *(tensor[:, :, 190:191] for tensor in whole))
    with patch.object(planning, "Call", side_effect=AssertionError), recorded_traffic() as sent:
        outs = [step(cache, *(tensor[:, :, i : i + 1] for tensor in whole)) for i in range(191, 250)]
    assert_equal(torch.cat(outs, 2), reference(*whole, is_causal=True)[:, :, 191:])
    assert sent == [2 * (2 * 4) * (8 + 1) * 8] * 59  # Peers, samples and heads, output and LSE, bytes.
    assert cache._store.pages.stored[0].numbers.data_ptr() == keys.data_ptr()


@pytest.mark.skipif(not ON_GPU, reason="needs a CUDA GPU")
@on_ranks(2)
def test_a_step_replays_from_a_cuda_graph(mesh):
    cache, whole = filled(mesh, 60, 100, size=64, dtype=torch.bfloat16)
    truth, inputs = reference(*whole, is_causal=True), [tensor[:, :, 60:61].clone() for tensor in whole]
    step(cache, *inputs)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = step(cache, *inputs)
    for i in range(61, 100):
        for static, tensor in zip(inputs, whole, strict=True):
            static.copy_(tensor[:, :, i : i + 1])
        graph.replay()
        assert_equal(out.double(), truth[:, :, i : i + 1], atol=3e-2)
    graph.replay()
    assert out.isnan().all()


@pytest.mark.skipif(not ON_GPU, reason="needs a CUDA GPU")
def test_a_cuda_graph_cannot_capture_a_cache_that_grows():
    cache, inputs = KVCache(None), random_qkv(1, size=64, dtype=torch.bfloat16)
    step(cache, *inputs)
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(ValueError, match="cache that grows"):
        step(cache, *(tensor.clone() for tensor in inputs))


class LargestTensor(TorchDispatchMode):
    nbytes = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.nbytes = max(self.nbytes, result.untyped_storage().nbytes())
        return result


@on_ranks(2)
def test_a_whole_prompt_takes_linear_memory(mesh):
    q, k, v = random_qkv(4096, batch=1, heads=(2, 1), size=32, dtype=torch.float32)
    step(KVCache(mesh, 128), q[:, :, :128], k[:, :, :128], v[:, :, :128])  # Kernels test themselves once.
    with LargestTensor() as largest:
        out = step(KVCache(mesh, 4096), q, k, v)
    assert largest.nbytes <= 4 * q.nbytes
    assert_equal(out, ringattn.attention(q, k, v, is_causal=True), TOLERANCE[torch.float32])


@on_ranks(2)
def test_a_cache_begun_under_inference_mode_goes_on_outside_it(mesh):
    with torch.inference_mode():
        cache, whole = filled(mesh, 20, 22)
        step(cache, *(tensor[:, :, 20:21] for tensor in whole))
    with torch.no_grad():
        out = step(cache, *(tensor[:, :, 21:] for tensor in whole))
    assert_equal(out, reference(*whole, is_causal=True)[:, :, 21:])


@on_ranks(2)
def test_shards_without_their_sharder_raise_and_change_nothing(mesh):
    cache, whole = KVCache(mesh), random_qkv(14)
    for start, stop in ((0, 2), (2, 8), (8, 14)):  # A prompt of one token a rank, and later turns.
        turn, sharder = [t[:, :, start:stop] for t in whole], ringattn.ZigzagSharder(mesh, stop - start)
        with pytest.raises(ValueError, match="Pass shards with their sharder"):
            cache.append(*(sharder.shard(tensor, 2) for tensor in turn[1:]))
        out = step(cache, *(tensor * (1 + 1e-14 * mesh.get_rank()) for tensor in turn))
        assert_equal(out, reference(*whole, is_causal=True)[:, :, start:stop])


def test_only_the_newest_cache_keeps_a_copy_of_its_prompt():
    layers = [filled(None, 20, torch.tensor(30)) for _ in range(3)]
    assert [cache._prompt is not None for cache, _ in layers] == [False, False, True]
    for cache, whole in layers:
        assert type(cache._max_length) is int  # Triton takes no other.
        assert_equal(cache.attend(whole[0][:, :, :20]), reference(*whole, is_causal=True)[:, :, :20])


@on_ranks(2)
def test_mistakes_raise_on_every_rank_and_change_nothing(mesh):
    q, k, v = (tensor[:, :, :4] for tensor in random_qkv(8))
    odd, zigzag = mesh.get_rank() == 1, partial(ringattn.ZigzagSharder, mesh)
    holes = torch.tensor([[1, 0, 1, 1, 1, 1, 1, 1]] * 2)
    cache = KVCache(mesh, 10)
    for arguments, options, message in [
        ((k, v[:, :1] if odd else v), {}, "On rank 1: .*only their head sizes may differ"),
        ((k[:, :, : 1 + odd], v[:, :, : 1 + odd]), {}, "disagree on the number of tokens"),
        ((k, v.clone().requires_grad_()), {}, "no backward"),
        ((k, v), {"padding_mask": torch.ones(4)}, r"expected \[batch, tokens\]"),
        ((k, v, zigzag(10)), {}, "its 5 tokens on this rank"),
        ((k, v, zigzag(8, cu_seqlens=[0, 3, 8])), {}, "one document a sample"),
        ((k, v, zigzag(8, padding_mask=holes)), {}, "only at its ends"),
        ((k, v, zigzag(8)), {"padding_mask": holes}, "give padding_mask to the sharder"),
        ((k, v, ringattn.ZigzagSharder(None, 4)), {}, "different meshes"),
        (
            (k, v, zigzag(8) if odd else ringattn.EquipartitionSharder(mesh, 8)),
            {},
            "disagree on the sharder's",
        ),
    ]:
        with pytest.raises(ValueError, match=message):
            cache.append(*arguments, **options)
    with pytest.raises(ValueError, match="is empty"):
        cache.attend(q)

    cache.append(k, v)
    for query, options, message in [
        (q[:, :3], {}, "does not fit keys"),
        (q[:, :, :1], {}, "the last append's 4"),
        (q, {"scale": 1.0 + odd}, "disagree on scale"),
        (q, {"sinks": torch.ones(2, device=DEVICE)}, r"expected \[4\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            cache.attend(query, **options)
    with pytest.raises(ValueError, match="the cache holds"):
        cache.append(k.float(), v.float())
    with pytest.raises(ValueError, match="would have 12 tokens"):
        cache.append(k, v, zigzag(8))
    with pytest.raises(ValueError, match="would have 12 tokens"):
        cache.append(k.repeat(1, 1, 2, 1), v.repeat(1, 1, 2, 1))
    assert_equal(cache.attend(q), reference(q, k, v, is_causal=True))


@on_ranks(2)
@pytest.mark.parametrize("max_length", [None, 20])
def test_a_deep_copy_goes_its_own_way(mesh, max_length):
    (q, k, v), sharder = random_qkv(13), ringattn.ZigzagSharder(mesh, 10)
    cache = KVCache(mesh, max_length, page_size=2)
    cache.append(*(sharder.shard(x[:, :, :10], 2) for x in (k, v)), sharder)

    def step(own, token, earlier):
        own.append(k[:, :, token, None], v[:, :, token, None])
        seen = [*range(earlier), token]
        expected = ringattn.attention(q[:, :, -1:], k[:, :, seen], v[:, :, seen])
        torch.testing.assert_close(own.attend(q[:, :, -1:]), expected)

    for length in (10, 11):  # After shards, and after a step.
        twin = copy.deepcopy(cache)
        step(cache, length, length)
        step(twin, 12, length)
