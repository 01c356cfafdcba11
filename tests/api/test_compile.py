"""`torch.compile` takes a block that calls attention as one graph, and keeps it for new sharders."""

import gc
from functools import partial

import pytest
import torch
import torch._inductor.config
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import ringattn
from tests.cases import (
    DEVICE,
    LAYOUTS,
    assert_equal,
    assert_shards_equal,
    checkerboard,
    every_strategy,
    leaves,
    mesh_for,
    on_ranks,
    random_qkv,
    recorded_traffic,
    with_gradients,
)


def compiled(function, backend="aot_eager", fullgraph=True, **options):
    torch.compiler.reset()
    counter = CompileCounterWithBackend(backend)
    return torch.compile(function, backend=counter, fullgraph=fullgraph, **options), counter


def assert_same_as_eager(fast, function, inputs, *arguments):
    results = []
    for candidate in (fast, function):
        own = leaves(inputs)
        torch.manual_seed(0)
        results.append(with_gradients(candidate(*own, *arguments), own))
    assert_equal(*results)


def block(q, k, v, sharder, strategy):
    q, k, v = (sharder.shard(t, 2) for t in (q, k, v))
    q = q + sharder.position_ids[:, None, :, None] / 8
    out = ringattn.attention(q, k * 2, v, sharder, is_causal=True, strategy=strategy)
    return sharder.unshard(out.cos(), 2)


@every_strategy
@on_ranks(4)
def test_one_graph_serves_every_sharder_of_the_same_shapes(mesh, strategy):
    fast, counter = compiled(block)
    padding = torch.arange(48).view(2, 24) % 7 > 0
    for options in (
        {},
        {},
        {"cu_seqlens": [0, 5, 24]},
        {"cu_seqlens": [0, 9, 10, 24], "padding_mask": padding},
    ):
        sharder = ringattn.BalancedSharder(mesh_for(mesh, strategy), 24, **options)
        assert_same_as_eager(fast, block, random_qkv(24), sharder, strategy)
    assert counter.frame_count == 1


@pytest.mark.parametrize("strategy", ["ring", "ulysses"])
@on_ranks(2)
def test_every_option(mesh, strategy):
    def with_options(q, k, v, bias, sinks, sharder, kv_sharder):
        out, lse = ringattn.attention(
            *(
                t.transpose(1, 2)
                for t in (sharder.shard(q, 2), kv_sharder.shard(k, 2), kv_sharder.shard(v, 2))
            ),
            sharder,
            kv_sharder=kv_sharder,
            scale=0.3,
            dropout_p=0.25,
            attn_mask=sharder.shard(bias, 1),
            window_size=(6, 2),
            softcap=5.0,
            alibi_slopes=sinks.detach().abs(),
            sinks=sinks,
            align="bottom_right",
            strategy=strategy,
            layout="bshd",
            return_lse=True,
        )
        return out * lse.transpose(1, 2)[..., None]

    q, (_, k, v) = random_qkv(9)[0], random_qkv(14)
    inputs = q, k, v[..., :5], q[0] @ k[0, 0].T, q[0, :, 0, 0]
    sharders = ringattn.ZigzagSharder(mesh, 9, replicated=(2, 0)), ringattn.EquipartitionSharder(mesh, 14)
    assert_same_as_eager(compiled(with_options)[0], with_options, inputs, *sharders)


@on_ranks(2)
def test_dynamic_shapes_compile_once(mesh):
    fast, counter = compiled(block, dynamic=True)
    counts = set()
    for tokens in (21, 32, 45):
        assert_same_as_eager(fast, block, random_qkv(tokens), ringattn.ZigzagSharder(mesh, tokens), "auto")
        counts.add(counter.frame_count)  # The first compile may restart once, to fix its floats.
    assert len(counts) == 1


@pytest.mark.parametrize("first_ranks_tokens", [7, 12], ids=["uneven", "a rank has none"])
@on_ranks(2)
def test_inductor_in_every_layout(mesh, first_ranks_tokens):
    def both(q, k, v, sharder):
        out = ringattn.attention(q, k, v, sharder, is_causal=True, strategy="ring")
        out = ringattn.attention(out, k, v, sharder, strategy="ulysses")
        for layout in ("bshd", "sbhd"):
            order = LAYOUTS[layout]
            out = ringattn.attention(*(t.permute(order) for t in (out, k, v)), sharder, layout=layout)
            out = out.permute([order.index(dim) for dim in range(4)])
        row = ringattn.attention(*(t[0].transpose(0, 1) for t in (out, k, v)), sharder, layout="thd")
        return sharder.unshard(out + row.transpose(0, 1), 2, sum_grad=True)

    sharder = ringattn.Sharder.from_ranges(mesh, [[(0, first_ranks_tokens)], [(first_ranks_tokens, 12)]])
    # Probing the CPU's vector instructions and precompiling headers would take most of the time.
    with torch._inductor.config.patch({"cpp.vec_isa_ok": False, "cpp_cache_precompile_headers": False}):
        assert_same_as_eager(
            compiled(both, "inductor", fullgraph=first_ranks_tokens < 12)[0],
            both,
            leaves(random_qkv(12), sharder),
            sharder,
        )


@pytest.mark.parametrize("strategy", ["ring", "ulysses"])
@pytest.mark.parametrize("first_compiled", [False, True])
@on_ranks(2)
def test_one_rank_may_later_differ_in_being_compiled(mesh, strategy, first_compiled):
    """As when it alone reaches the limit on recompiles."""

    def windowed(q, k, v, sharder):
        return ringattn.attention(q, k, v, sharder, window_size=(2, 2), strategy=strategy)

    fast, sharder, whole = (
        compiled(windowed)[0],
        ringattn.EquipartitionSharder(mesh, 16),
        leaves(random_qkv(16)),
    )
    truth = with_gradients(windowed(*whole, None), whole)
    for is_compiled in (first_compiled, mesh.get_rank() == 0):
        shards = leaves(whole, sharder)
        out = (fast if is_compiled else windowed)(*shards, sharder)
        assert_shards_equal(sharder, with_gradients(out, shards), truth)


@pytest.mark.parametrize("strategy", ["ring", "ulysses"])
@on_ranks(2)
def test_a_compiled_cross_attention_leaves_an_earlier_checkpoint_as_it_was(mesh, strategy):
    def windowed(q, k, v, *sharders):
        options = {"kv_sharder": sharders[-1], "window_size": (2, 2), "strategy": strategy}
        return ringattn.attention(q, k, v, sharders[0], **options)

    sharders, whole = [ringattn.EquipartitionSharder(mesh, 16) for _ in range(2)], leaves(random_qkv(16))
    q, k, v = shards = leaves(whole, sharders[0])
    out = compiled(windowed)[0](
        checkpoint(windowed, q, k, v, sharders[0], use_reentrant=False), k, v, *sharders
    )
    truth = windowed(windowed(*whole, None), *whole[1:], None)
    assert_shards_equal(sharders[0], with_gradients(out, shards), with_gradients(truth, whole))


@on_ranks(2)
def test_selective_checkpointing_inside_a_graph_sends_nothing_again(mesh):
    def layer(q, k, v):
        return ringattn.attention(q.cos(), k, v, sharder, strategy="ring").sin()

    def checkpointed(q, k, v):
        return checkpoint(layer, q, k, v, use_reentrant=False, context_fn=contexts)

    sharder = ringattn.ZigzagSharder(mesh, 12)
    contexts = partial(create_selective_checkpoint_contexts, [torch.ops.ringattn.attention.default])
    runs = []
    for function in (compiled(checkpointed)[0], layer):
        qkv = leaves(random_qkv(12), sharder)
        with recorded_traffic() as sent:
            runs.append((with_gradients(function(*qkv), qkv), sent))
    assert_equal(*runs)


@pytest.mark.parametrize("fullgraph", [False, True])
@on_ranks(2)
def test_one_ranks_mistake_raises_on_every_rank(mesh, fullgraph):
    def attend(q, k, v, sharder, align):
        return ringattn.attention(q, k, v, sharder, align=align).cos()

    fast, _ = compiled(attend, fullgraph=fullgraph)
    sharder, whole = ringattn.ZigzagSharder(mesh, 12), random_qkv(12)
    qkv, wrong = leaves(whole, sharder), mesh.get_rank() == 1
    with pytest.raises(ValueError, match="On rank 1: query has 12 tokens"):
        fast(*(leaves(whole) if wrong else qkv), sharder, "top_left")
    with pytest.raises(ValueError, match="On rank 1: align is 'middle'"):
        fast(*qkv, sharder, "middle" if wrong else "top_left")
    assert_same_as_eager(fast, attend, qkv, sharder, "top_left")


@pytest.mark.parametrize("strategy", ["ring", "ulysses"])
@on_ranks(2)
def test_a_checkpointed_graph_outlives_its_sharder(mesh, strategy):
    def layer(q, k, v, sharder):
        return ringattn.attention(q.cos(), k, v, sharder, strategy=strategy).sin()

    fast, _ = compiled(lambda *arguments: checkpoint(layer, *arguments, use_reentrant=False))
    whole, sharder = leaves(random_qkv(12)), ringattn.ZigzagSharder(mesh, 12)
    shards = leaves(whole, sharder)
    out = fast(*shards, ringattn.ZigzagSharder(mesh, 12))
    gc.collect()
    assert_shards_equal(sharder, with_gradients(out, shards), with_gradients(layer(*whole, None), whole))


@pytest.mark.parametrize("strategy", ["ring", "ulysses"])
@on_ranks(2)
def test_saved_tensors_may_be_copied(mesh, strategy):
    fast, sharder = compiled(block)[0], ringattn.ZigzagSharder(mesh, 12)
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda tensor: tensor):
        assert_same_as_eager(fast, block, random_qkv(12), sharder, strategy)


def test_without_a_sharder_under_autocast_and_without_grad():
    def attend(x):
        with torch.autocast(DEVICE, torch.bfloat16):
            return ringattn.attention(x, x, x, is_causal=True)

    (x,), (fast, _) = leaves(random_qkv(12, dtype=torch.float32)[:1]), compiled(attend)
    assert_equal(with_gradients(fast(x), [x]), with_gradients(attend(x), [x]), 3e-2)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert_equal(fast(x), attend(x), 0)


def test_a_callback_breaks_the_graph_and_stays_right():
    def attend(q, k, v):
        return ringattn.attention(q * 2, k, v, mask_mod=checkerboard).cos()

    assert_same_as_eager(compiled(attend, fullgraph=False)[0], attend, random_qkv(12))
