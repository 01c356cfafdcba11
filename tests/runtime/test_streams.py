"""CUDA streams that lag on purpose, and CUDA graphs."""

from functools import cache as cache_result
from unittest.mock import patch

import numpy as np
import pytest
import torch

import ringattn
from ringattn.api.call import Call
from ringattn.runtime import state
from ringattn.sharders.batch_plan import forget_recent_batches
from ringattn.tensors import upload
from ringattn.testing import reference
from scripts import pinned
from tests.cases import ON_GPU, every_strategy, leaves, mesh_for, on_ranks, random_qkv, tuned, with_gradients

pytestmark = pytest.mark.skipif(not ON_GPU, reason="needs a CUDA GPU")

WINDOW = {"window_size": (100, 0)}


def lag():
    """Hold the current stream up for about a tenth of a second."""
    torch.cuda._sleep(200_000_000)


@cache_result
def stream(name):
    """torch has only 32 streams, and then hands out the same ones again."""
    return torch.cuda.Stream()


def overwrite_free_memory():
    """Write NaN over the allocator's free blocks, on each stream of torch's pool."""
    for _ in range(32):
        with torch.cuda.stream(torch.cuda.Stream()):
            held = [torch.empty(1 << 16, device="cuda") for _ in range(32)]
            torch._foreach_add_(held, torch.nan)


def bf16_qkv(tokens, seed=0):
    return random_qkv(tokens, batch=1, heads=(8, 2), size=128, dtype=torch.bfloat16, seed=seed)


def truth_of(whole, **options):
    whole = leaves(tensor.double() for tensor in whole)
    return with_gradients(reference(*whole, **options), whole)


def assert_close(results, truths, sharder=None):
    for result, truth in zip(results, truths, strict=True):
        truth = truth if sharder is None else sharder.shard(truth, 2)
        assert (result.double() - truth).norm() < 0.02 * truth.norm()


def attend(whole, sharder=None, **options):
    shards = leaves(whole, sharder)
    return with_gradients(ringattn.attention(*shards, sharder, **options), shards)


def test_a_plan_made_on_a_lagging_stream_is_right_at_once_on_another():
    slow, other = stream("a"), stream("b")
    for tokens in (700, 701, 702):  # The first compiles, which would outlast the lag.
        whole = bf16_qkv(tokens)
        torch.cuda.synchronize()
        with torch.cuda.stream(slow):
            lag()
            first = attend(whole, kernel="triton", **WINDOW)
        with torch.cuda.stream(other):
            second = attend(whole, kernel="triton", **WINDOW)
        torch.cuda.synchronize()
        for results in (first, second):
            assert_close(results, truth_of(whole, **WINDOW))


def test_a_plan_that_is_dropped_stays_right_on_a_lagging_stream():
    slow, problems = stream("a"), [(bf16_qkv(600), {"window_size": (n, 0)}) for n in (30, 200, 500)]
    for whole, window in problems:
        attend(whole, kernel="triton", **window)
        torch.cuda.synchronize()
        with torch.cuda.stream(slow):
            lag()
            results = attend(whole, kernel="triton", **window)
        forget_recent_batches()
        attend(whole, kernel="triton", window_size=(3, 3))  # Its tables have the same sizes.
        torch.cuda.synchronize()
        assert_close(results, truth_of(whole, **window))


@on_ranks(1)
def test_a_sharder_from_a_loaders_stream_keeps_its_tokens_after_it_is_dropped(mesh):
    loader, tokens, results = stream("a"), torch.arange(4096, device="cuda"), []
    cuts = [1000, 2000, 3000, 500]
    for cut in cuts:
        with torch.cuda.stream(loader):
            sharder = ringattn.Sharder.from_ranges(mesh, [[(cut, 4096), (0, cut)]])
        torch.cuda.current_stream().wait_stream(loader)
        lag()
        results.append((sharder.shard(tokens, 0), sharder.indices + 0, sharder.position_ids[0] + 0))
        del sharder
    for cut, own in zip(cuts, results, strict=True):
        assert all(torch.equal(result, tokens.roll(-cut)) for result in own)


@every_strategy
@on_ranks(4)
def test_calls_on_streams_that_lag_by_turns(mesh, strategy):
    streams, runs = [stream("a"), stream("b")], []
    wholes = [bf16_qkv(1024, seed) for seed in range(6)]
    torch.cuda.synchronize()
    for i, whole in enumerate(wholes):
        with torch.cuda.stream(streams[i % 2]), tuned(head_chunks=2, overlap=True):
            options = {"cu_seqlens": [0, 100 + i // 2, 1024]}
            sharder = ringattn.BalancedSharder(mesh_for(mesh, strategy), 1024, link_speed=40, **options)
            attend(whole, sharder, is_causal=True, strategy=strategy)  # Its comparison waits for the GPU.
            if (i + mesh.get_rank()) % 2:
                lag()
            runs.append((attend(whole, sharder, is_causal=True, strategy=strategy), sharder, options))
    torch.cuda.synchronize()
    for whole, (results, sharder, options) in zip(wholes, runs, strict=True):
        assert_close(results, truth_of(whole, is_causal=True, **options), sharder)


@every_strategy
@on_ranks(2)
def test_no_other_stream_is_given_a_result_that_is_yet_to_be_read(mesh, strategy):
    sharder, whole = ringattn.ZigzagSharder(mesh_for(mesh, strategy), 1024), bf16_qkv(1024)
    shards, wait = leaves(whole, sharder), state.State.wait

    def step():
        out = ringattn.attention(*shards, sharder, is_causal=True, strategy=strategy, kernel="triton")
        overwrite_free_memory()
        results = with_gradients(out, shards)
        overwrite_free_memory()
        return results

    with tuned(head_chunks=2, overlap=True):
        step()
        with patch.object(state.State, "wait", lambda *arguments: wait(*arguments) or lag()):
            results = step()
    assert_close(results, truth_of(whole, is_causal=True), sharder)


@on_ranks(2)
def test_an_output_is_read_before_the_stream_that_made_it_goes_on(mesh):
    """Allocators that unmap memory, or share it between streams, wait only for that stream."""
    sharder, sides, side_stream = ringattn.ZigzagSharder(mesh, 1024), [], state._side_stream
    shards = [sharder.shard(tensor, 2) for tensor in bf16_qkv(1024)]

    def noted(*key):
        sides.append(side_stream(*key))
        return sides[-1]

    with tuned(head_chunks=1, overlap=True), patch.object(state, "_side_stream", noted):
        out = ringattn.attention(*shards, sharder, strategy="ring", kernel="triton")
    torch.cuda.synchronize()
    lag()
    read = torch.cuda.current_stream().record_event()
    del out
    for side in sides:
        side.synchronize()
    assert read.query()


def test_offloaded_layers_on_two_streams():
    x = torch.randn(64 << 20, device="cuda", requires_grad=True)  # Its copy outlasts a layer.
    truth = torch.autograd.grad(x.sin().sin().sin().sin().sum(), x)
    for _ in range(2):  # Pinning memory waits for the GPU.
        y, before = x + 0, torch.cuda.current_stream()
        for own in [stream("a"), stream("b")] * 2:
            own.wait_stream(before)
            y.record_stream(own)
            with torch.cuda.stream(own), ringattn.memory.offload():
                y, before = y.sin(), own
        torch.cuda.synchronize()
        torch.testing.assert_close(torch.autograd.grad(y.sum(), x), truth)


@pytest.mark.parametrize("options", [{"is_causal": True}, WINDOW], ids=["causal", "window"])
@every_strategy
@on_ranks(4)
def test_forward_and_backward_can_be_captured(mesh, strategy, options):
    sharder = ringattn.ZigzagSharder(mesh_for(mesh, strategy), 1024, link_speed=40)
    shards, graph, side = leaves(bf16_qkv(1024), sharder), torch.cuda.CUDAGraph(), stream("a")

    def step():
        with tuned(head_chunks=2, overlap=True):
            return with_gradients(ringattn.attention(*shards, sharder, strategy=strategy, **options), shards)

    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    with torch.cuda.graph(graph):
        results = step()
    with tuned(head_chunks=2, overlap=True):
        forget_recent_batches()  # The graph must keep the tables that it reads.
    for seed in (1, 2):
        whole = bf16_qkv(1024, seed)
        attend(whole, window_size=(seed, 0))
        for shard, tensor in zip(shards, whole, strict=True):
            shard.detach().copy_(sharder.shard(tensor, 2))
        graph.replay()
        assert_close(results, truth_of(whole, **options), sharder)


def test_a_capture_without_a_warm_up_is_refused():
    qkv = bf16_qkv(333)
    with pytest.raises(RuntimeError, match="before the capture"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        ringattn.attention(*qkv, window_size=(17, 0), kernel="triton")


def counting(passes, name):
    """A mock would keep the tensors that it is given, which a graph's memory pool must not."""
    method = getattr(Call, name)
    return patch.object(Call, name, lambda *arguments: passes.append(name) or method(*arguments))


@pytest.mark.parametrize("strategy", ["ring", "ulysses"])
@on_ranks(2)
def test_reduce_overhead_replays_each_sharders_own_graph(mesh, strategy):
    def layer(q, k, v, sharder):
        return ringattn.attention(-q, -k, -v, sharder, is_causal=True, strategy=strategy).neg()

    torch.compiler.reset()
    fast = torch.compile(layer, mode="reduce-overhead", fullgraph=True)
    packs = [0, 100, 1024], [0, 700, 1024], [0, 300, 1024]
    sharders = [ringattn.ZigzagSharder(mesh, 1024, cu_seqlens=pack) for pack in packs]
    layer(*leaves(bf16_qkv(1024), sharders[2]), sharders[2])  # An eager first call keeps it out of graphs.
    forget_recent_batches()
    for seed in range(4):
        for i, (sharder, pack) in enumerate(zip(sharders, packs, strict=True)):
            whole = bf16_qkv(1024, seed)
            shards = leaves(whole, sharder)
            passes = []
            with counting(passes, "forward"), counting(passes, "backward"):
                results = with_gradients(fast(*shards, sharder), shards)
            assert_close(results, truth_of(whole, is_causal=True, cu_seqlens=pack), sharder)
            if seed == 3:  # A replay runs no Python.
                assert passes == ["forward", "backward"] * (i == 2)
            del results


@on_ranks(4)
def test_sends_and_receives_hold_no_more_memory_than_all_to_alls(mesh):
    all_to_all, send_and_receive = pinned.measure(mesh, tokens=2048, layers=3, repeats=1).values()
    assert send_and_receive["active"] <= 1.1 * all_to_all["active"]


@pytest.mark.parametrize("strategy", ["ring", "ulysses"])
@on_ranks(2)
def test_a_later_call_does_not_wait_for_the_gpu(mesh, strategy):
    sharder = ringattn.EquipartitionSharder(mesh, 1024, link_speed=40)
    shards = leaves(bf16_qkv(1024), sharder)
    for _ in range(3):
        torch.cuda.synchronize()
        torch.cuda._sleep(1_000_000_000)
        slept = torch.cuda.current_stream().record_event()
        with_gradients(ringattn.attention(*shards, sharder, strategy=strategy, **WINDOW), shards)
    assert not slept.query()
    torch.cuda.synchronize()


@on_ranks(2)
def test_one_rank_may_replay_what_another_runs(mesh):
    sharder, whole = ringattn.ZigzagSharder(mesh, 1024), bf16_qkv(1024)
    shards, graph = leaves(whole, sharder), torch.cuda.CUDAGraph()

    def step():
        return with_gradients(ringattn.attention(*shards, sharder, scale=0.07), shards)

    stream("a").wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream("a")):
        step()
    with torch.cuda.graph(graph):
        results = step()
    for _ in range(2):
        results = graph.replay() or results if mesh.get_rank() else step()
        assert_close(results, truth_of(whole, scale=0.07), sharder)
        attend(whole, ringattn.ZigzagSharder(mesh, 1024))


def test_a_table_that_is_dropped_at_once_is_not_overwritten_by_the_next():
    lag()
    late = upload(np.arange(6), "cuda") + 1
    upload(np.full(6, -7), "cuda")
    assert late.tolist() == [1, 2, 3, 4, 5, 6]
