"""`top_keys` chooses what a dense indexer would, and attention sees only those keys."""

from itertools import pairwise
from unittest.mock import patch

import pytest
import torch

import ringattn
from ringattn.kernels.adapters import cudnn_sparse
from ringattn.kernels.modifiers import Modifiers
from ringattn.layers import scoring, top_keys
from ringattn.layers.neighbours import Groups
from ringattn.sharders import plan_of
from tests.cases import DEVICE, ON_GPU, Case, Side, check, deterministic, make_sharder, mesh_for, on_ranks
from tests.kernels.needs import need

PADDING = [[0] * 3 + [1] * 30 + [0] * 2 + [1] * 26, [1] * 55 + [0] * 6]
SIDES = {
    "plain": Side(61),
    "padded": Side(61, "equipartition", padding=PADDING),
    "packed": Side(61, "balanced", cu_seqlens=[0, 2, 2, 45, 61]),
    "all": Side(61, "scattered", cu_seqlens=[[0, 38, 61], [0, 7, 61]], padding=PADDING),
    "short": Side(2),
}


def dense_choice(q, k, weights, side, count, size):
    """For each sample and query, the set of keys."""
    edges = side.cu_seqlens or [0, side.length]
    chosen = [[set() for _ in range(side.length)] for _ in q]
    for b, own in enumerate(edges if isinstance(edges[0], list) else [edges] * len(q)):
        for start, stop in pairwise(own):
            tokens = [t for t in range(start, stop) if not side.padding or side.padding[b][t]]
            for seen, t in enumerate(tokens, 1):
                groups = torch.tensor(tokens[: seen - seen % size], dtype=torch.int64).view(-1, size)
                scores = weights[b, t] @ (q[b, t] @ k[b, groups].mean(1).T).relu()
                best = groups[scores.argsort(descending=True, stable=True)[:count]]
                chosen[b][t] = {*best.flatten().tolist(), *tokens[seen - seen % size : seen]}
    return chosen


@on_ranks(1, 3, 4)
def test_the_choice_is_one_devices_even_among_equal_scores(mesh):
    """Small whole numbers make many ties, and no rounding in any dtype."""
    torch.manual_seed(0)
    for side in SIDES.values():
        for size in (1, 4):
            q, k, weights = (
                torch.randint(-2, 3, (2, side.length, *dims)).float() for dims in ((3, 8), (8,), (3,))
            )
            sharder = make_sharder(mesh_for(mesh, "hybrid" if mesh.size() == 4 else "ring"), side)
            shards = [sharder.shard(x.to(DEVICE, torch.bfloat16), 1) for x in (q, k, weights)]
            with patch.object(scoring, "SCORES_AT_ONCE", 1000):
                indices = sharder.unshard(top_keys(*shards, sharder, 5, group_size=size), 1)
            assert indices.shape == (2, side.length, 6 * size - 1)
            found = [[sorted(i for i in row if i != -1) for row in sample] for sample in indices.tolist()]
            assert found == [list(map(sorted, own)) for own in dense_choice(q, k, weights, side, 5, size)]


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
def test_equal_scores_go_by_position_in_long_rows():
    q = torch.zeros(1, 40_000, 2, 64, dtype=torch.bfloat16, device=DEVICE)
    indices = top_keys(q, q[:, :, 0], q[..., 0], ringattn.ZigzagSharder(None, 40_000), 512)
    assert (indices[0, 511:].sort().values == torch.arange(512, device=DEVICE)).all()


@on_ranks(8)
def test_scoring_is_balanced(mesh):
    for edges in (None, [0, 70_000, 71_000, 100_000, 1 << 17]):
        sharder = (ringattn.BalancedSharder if edges else ringattn.ZigzagSharder)(
            mesh, 1 << 17, cu_seqlens=edges
        )
        groups = Groups(plan_of(sharder), 1, 4, 0, torch.device(DEVICE))
        pairs = plan_of(sharder).group.all_gather_json(groups.candidates.pairs, torch.device(DEVICE))
        assert max(pairs) <= 1.05 * sum(pairs) / 8


def test_a_checkpoint_keeps_the_indices():
    sharder, x = ringattn.ZigzagSharder(None, 30), torch.randn(1, 30, 2, 8, device=DEVICE, requires_grad=True)

    def layer(x):
        indices = top_keys(x, x[:, :, 0], x[..., 0], sharder, 4)
        return ringattn.attention(x.sin(), x.cos(), 8, sharder, indices=indices, layout="bshd").tanh().sum()

    with patch.object(scoring, "_scores", side_effect=scoring._scores) as scores:
        (kept,) = torch.autograd.grad(ringattn.memory.checkpoint(layer, x), x)
    assert scores.call_count == 1
    torch.testing.assert_close(kept, torch.autograd.grad(layer(x), x)[0])


@on_ranks(2)
def test_bad_arguments_raise_on_every_rank(mesh):
    x, rank = torch.randn(1, 2, 5, 8, device=DEVICE), mesh.get_local_rank()
    good = torch.zeros(1, 5, 1, dtype=torch.int64, device=DEVICE)
    for changes, message in [
        ({"indices": good.float()}, "expected signed integers"),
        ({"indices": good[:, :4]}, "indices has shape"),
        ({"indices": good.expand(1, 3, 5, 1)}, "indices has shape"),
        ({"indices": good.expand(1, 5, 2)}, "disagree on indices"),
        ({"attn_mask": torch.ones(3, 3, dtype=torch.bool, device=DEVICE)}, "attn_mask has shape"),
        ({"value": 9}, "a size from 1 to the keys' 8"),
        ({"kernel": "torch_flash"}, "cannot take this call"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            options = {"value": x, "indices": good} | (changes if rank else {})
            ringattn.attention(x, x, sharder=ringattn.ZigzagSharder(mesh, 10), **options)
    x = x.transpose(1, 2)
    with pytest.raises(ValueError, match="disagree on count"):
        top_keys(x, x[:, :, 0], x[..., 0], ringattn.ZigzagSharder(mesh, 10), 2 + rank)
    with pytest.raises(ValueError, match=r"pool gave each group a key of shape \[16\]"):
        sharder, joined = ringattn.ZigzagSharder(mesh, 10), torch.nn.Flatten()
        top_keys(x, x[:, :, 0], x[..., 0], sharder, 2, group_size=2, pool=joined)


def test_a_huge_index_does_not_wrap_round():
    x = torch.randn(1, 1, 3, 8, device=DEVICE)
    assert not ringattn.attention(x, x, x, indices=torch.full((1, 3, 1), 1 << 32, device=DEVICE)).any()


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled(dynamic):
    x = torch.randn(1, 2, 9, 16, device=DEVICE, requires_grad=True)
    indices = torch.rand(1, 9, 9, device=DEVICE).argsort()[..., :4]

    def loss(x):
        return ringattn.attention(x, x[:, :1].cos(), 8, indices=indices).square().sum()

    compiled = torch.compile(loss, backend="aot_eager", fullgraph=True, dynamic=dynamic)
    torch.testing.assert_close(*(torch.autograd.grad(f(x), x) for f in (compiled, loss)))


MODELS = {
    "GLM-5": {"heads": (64, 1), "sizes": (576, 512), "latent": True},
    "DeepSeek-V4": {"heads": (64, 1), "sizes": (512, 512), "latent": True, "sinks": True},
    "Qwen4": {"heads": (16, 2), "sizes": (256, 256)},
    "MiniMax-M3": {"heads": (64, 4), "sizes": (128, 128), "indices": (150, True)},
    "expanded MLA": {"heads": (4, 4), "sizes": (192, 128)},
}


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
@pytest.mark.parametrize("name", MODELS)
def test_the_fused_kernel_at_models_shapes(name):
    side = Side(300, cu_seqlens=[0, 260, 300])
    case = Case(side, batch=1, dtype=torch.bfloat16, kernel="indexed", indices=(150, False))
    check(2, case.but(options={"is_causal": True}, **MODELS[name]))


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
@pytest.mark.parametrize("heads", [16, 6])
def test_gradients_of_keys_that_are_chosen_in_groups(heads):
    torch.manual_seed(0)
    q, k, v = (torch.randn(2, 701, count, 256, device=DEVICE).bfloat16() for count in (heads, 2, 2))
    sharder = ringattn.ZigzagSharder(None, 701, cu_seqlens=[0, 450, 701])
    indices = ringattn.layers.top_keys(q, k[:, :, 0], q[..., 0].abs(), sharder, 70, group_size=4)

    def gradients(kernel, dtype):
        inputs = [x.to(dtype).requires_grad_() for x in (q, k, v)]
        out = ringattn.attention(*inputs, indices=indices, kernel=kernel, layout="bshd")
        return torch.autograd.grad(out, inputs, q.to(dtype))

    for own, exact in zip(
        gradients("indexed", torch.bfloat16), gradients("math", torch.float64), strict=True
    ):
        assert (own - exact).norm() < 1e-2 * exact.norm()


@pytest.mark.parametrize("name", ["GLM-5", "DeepSeek-V4"])
@pytest.mark.parametrize("lse", [False, True])
def test_cudnns_kernel_at_models_shapes(name, lse):
    need("cudnn_sparse")
    side = Side(300, cu_seqlens=[0, 260, 300], padding=[[1] * 300, [1] * 100 + [0] * 5 + [1] * 190 + [0] * 5])
    case = Case(side, batch=2, dtype=torch.bfloat16, kernel="cudnn_sparse", indices=(150, False), lse=lse)
    check(2, case.but(options={"is_causal": True}, **MODELS[name]))


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
def test_deterministic_mode_repeats():
    q, k = (torch.randn(1, heads, 2000, 64, device=DEVICE).bfloat16().requires_grad_() for heads in (16, 1))
    indices = torch.rand(1, 2000, 300, device=DEVICE).argsort()[..., :200]
    with deterministic():
        outs = [ringattn.attention(q, k, 64, indices=indices, kernel="indexed") for _ in range(2)]
        assert torch.equal(*(torch.autograd.grad(out.square().sum(), k)[0] for out in outs))


@pytest.mark.parametrize(
    ("batch", "queries", "keys", "suits"),
    [(1, 4096, 1 << 20, True), (4, 4096, 1 << 20, False), (1, 1, 1 << 17, False)],
)
def test_cudnn_gets_no_call_that_would_overflow_or_copy_a_cache(batch, queries, keys, suits):
    q, k = (torch.empty(batch, *shape, device="meta") for shape in ((64, queries, 576), (1, keys, 64)))
    indices = torch.empty(batch, 1, queries, 2048, device="meta")
    assert cudnn_sparse._suits(q, k, Modifiers(1.0, indices=indices)) == suits
