"""What `ringattn.layers` asks of a local scan, and gives to it."""

from functools import partial
from itertools import accumulate
from random import Random

import pytest
import torch

import ringattn
from ringattn import layers
from ringattn.layers import plain
from ringattn.testing import run_on_ranks
from tests.cases import ON_GPU, on_ranks
from tests.fused import first_configuration, require_fla
from tests.layers.test_recurrent_layers import LAYERS, _inputs, _padding, _random, _sharded_delta


@on_ranks(2)
def test_a_gate_that_resets_the_state(mesh):
    sharder = ringattn.ZigzagSharder(mesh, 40)
    for name in ("gated delta rule", "kda"):
        for gate in (-torch.inf, -1e9):
            (function, reference), (tokens, _) = LAYERS[name][:2], _inputs(name, 40, mesh.device_type)
            tokens[3].data[:, [3, 20], 1:] = gate
            singles = [each.detach().float().requires_grad_() for each in tokens]
            out = sharder.unshard(function(sharder, *(sharder.shard(each, 1) for each in singles)), 1)[0]
            expected = reference(torch.ones(40), *(each[0] for each in tokens))
            torch.testing.assert_close(out, expected.float(), rtol=1e-4, atol=1e-4)
            gradients = torch.autograd.grad(out.sum(), singles), torch.autograd.grad(expected.sum(), tokens)
            for own, whole in zip(*gradients, strict=True):
                own, whole = sharder.shard(own, 1), sharder.shard(whole.float(), 1)
                torch.testing.assert_close(own, whole, rtol=1e-4, atol=1e-4)


@on_ranks(2)
def test_a_final_state_without_a_gradient_raises_on_every_rank(mesh):
    def detached(scan, *args, **kwargs):
        out, state = scan(*args, **kwargs)
        return out, state.detach()

    sharder = ringattn.Sharder.from_ranges(mesh, [[(0, 4), (8, 12)], [(4, 8)]])
    for name, function in [("gated delta rule", layers.chunk_gated_delta_rule), ("kda", layers.chunk_kda)]:
        inputs = [sharder.shard(each, 1) for each in _inputs(name, 12, mesh.device_type)[0]]
        with pytest.raises(ValueError, match="final state without a gradient"):
            function(*inputs, sharder, scan=partial(detached, plain.delta_rule))
        with torch.no_grad():
            out, _ = function(*inputs, sharder, scan=partial(detached, plain.delta_rule))
            assert torch.equal(out, function(*inputs, sharder)[0])
    tokens, parameters = _inputs("mamba 2", 12, mesh.device_type)
    inputs = [sharder.shard(each, 1) for each in tokens] + parameters
    with pytest.raises(ValueError, match="final state without a gradient"):
        LAYERS["mamba 2"][0](sharder, *inputs, scan=partial(detached, plain.mamba2))


def _recording(shapes, q, k, v, **options):
    shapes.append(v.shape)
    return plain.delta_rule(q, k, v, **options)


@on_ranks(2)
def test_packs_show_a_scan_only_a_few_batch_sizes(mesh):
    random, shapes, convolved = Random(0), [], set()

    def conv(x, **_):
        convolved.add(len(x))
        return x

    for documents in range(2, 50, 4):
        edges = list(accumulate((random.choice([2, 3, 9, 140]) for _ in range(documents)), initial=0))
        sharder = ringattn.ZigzagSharder(mesh, edges[-1], cu_seqlens=edges)
        inputs = [
            sharder.shard(each[:1], 1) for each in _inputs("gated delta rule", edges[-1], mesh.device_type)[0]
        ]
        results = []
        for scan in (partial(_recording, shapes), None):
            out = _sharded_delta(partial(layers.chunk_gated_delta_rule, scan=scan), sharder, *inputs)
            results.append([out, *torch.autograd.grad(out.square().sum(), inputs)])
        torch.testing.assert_close(*results)
        layers.causal_conv1d(inputs[3], inputs[3].new_ones(3, 4), sharder, conv=conv)
    assert {shape[0] for shape in shapes} <= {1, 2, 4, 8, 16, 32}
    assert convolved == {1}


def test_fragments_times_heads_stay_within_a_grid():
    documents, heads, shapes = 2500, 64, []
    sharder = ringattn.ZigzagSharder(None, 2 * documents, cu_seqlens=list(range(0, 2 * documents + 1, 2)))
    q, k, v = torch.randn(3, 1, 2 * documents, heads, 1)
    inputs = q, k, v, -torch.rand(v.shape[:3]), torch.rand(v.shape[:3]), sharder
    out, _ = layers.chunk_gated_delta_rule(*inputs, scan=partial(_recording, shapes))
    assert max(shape[0] for shape in shapes) * heads <= 65_535
    torch.testing.assert_close(out, layers.chunk_gated_delta_rule(*inputs)[0])


def _with_fla(mesh, name):
    import fla.ops

    gate = ("decay", 4, 64) if name == "chunk_kda" else ("decay", 4)
    documents = [[0, 70, 71, 90, 100, 300], [0, 200, 300]]
    sharder = ringattn.ZigzagSharder(mesh, 300, cu_seqlens=documents, padding_mask=_padding(300))
    torch.manual_seed(0)
    *inputs, grad = (
        sharder.shard(_random(shape, 2, 300, device=mesh.device_type, dtype=torch.bfloat16), 1)
        for shape in ((4, 64), (4, 64), (4, 64), gate, ("rate", 4), (4, 64))
    )
    results = []
    for scan, dtype in ((getattr(fla.ops, name), torch.bfloat16), (None, torch.float64)):
        leaves = [each.detach().to(dtype).requires_grad_() for each in inputs]
        with first_configuration():
            out = _sharded_delta(partial(getattr(layers, name), scan=scan), sharder, *leaves)
            results.append([out, *torch.autograd.grad(out, leaves, grad.to(dtype))])
    errors = [((a - b).norm() / b.norm()).item() for a, b in zip(*results, strict=True)]
    print(f"{name}: {max(errors):.1e}")
    assert max(errors) < 2e-2, errors


@pytest.mark.skipif(not ON_GPU, reason="needs a CUDA GPU")
@pytest.mark.parametrize("name", ["chunk_gated_delta_rule", "chunk_kda"])
def test_with_fla(name):
    require_fla()
    run_on_ranks(_with_fla, 2, name, timeout=600)
