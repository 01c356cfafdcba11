"""`ringattn.layers` equals each recurrence written token by token, for any sharder."""

from functools import partial
from itertools import pairwise
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import ringattn
from ringattn import layers
from ringattn.layers import delta_rule, exchange, staged
from ringattn.layers.mamba import selective_scan
from ringattn.testing import run_on_ranks
from tests.cases import grid, on_ranks
from tests.layers import plain_stages

BATCH = 2


# The references take one document of one sample, and `valid`, which is false for its padding.
def _convolve(valid, x, weight, bias, dilation=1):
    x = x * valid[:, None]
    taps = [F.pad(x, (0, 0, i * dilation, 0))[: len(x)] * w for i, w in enumerate(weight.T.flip(0))]
    return F.silu(sum(taps) + bias)


def _delta_rule(valid, q, k, v, g, beta):
    q, k = (
        (each / (each.square().sum(-1, keepdim=True) + 1e-6).sqrt()).repeat_interleave(3, 1)
        for each in (q, k)
    )
    state, outputs = v.new_zeros(3, 4, 5), []
    for t, is_valid in enumerate(valid.tolist()):
        if is_valid:
            state = state * g[t].exp().view(3, -1, 1)
            error = v[t, :, None] - k[t, :, None] @ state
            state = state + beta[t, :, None, None] * k[t, :, :, None] * error
        outputs.append(0.7 * (q[t, :, None] @ state)[:, 0])
    return torch.stack(outputs)


def _state_space(valid, x, dt, A, B, C):
    """`x` and `dt` are `[tokens, ..., 1]`, and `B` and `C` `[tokens, ..., state size]`."""
    state, outputs = 0 * x[0] * B[0], []
    for t, is_valid in enumerate(valid.tolist()):
        if is_valid:
            state = (dt[t] * A).exp() * state + dt[t] * x[t] * B[t]
        outputs.append((state * C[t]).sum(-1))
    return torch.stack(outputs)


def _mamba2(valid, x, dt, B, C, z, A, D, bias):
    dt = F.softplus(dt + bias).clamp(0.5, 1.5)[..., None, None]
    B, C = (each.repeat_interleave(3, 1)[:, :, None] for each in (B, C))
    return (_state_space(valid, x[..., None], dt, A[:, None, None], B, C) + D[:, None] * x) * F.silu(z)


def _mamba1(valid, x, dt, B, C, z, A, D, bias):
    y = _state_space(valid, x[..., None], F.softplus(dt + bias)[..., None], A, B[:, None], C[:, None])
    return (y + D * x) * F.silu(z)


def _local_mamba1(x, dt, A, B, C):
    x, dt, B, C = (each.permute(2, 0, 1) for each in (x, dt, B, C))
    y = _state_space(torch.ones(len(x)), x[..., None], dt[..., None], A, B[:, :, None], C[:, :, None])
    return y.permute(1, 2, 0)


def _sharded_conv(sharder, x, weight, bias, **options):
    return layers.causal_conv1d(x, weight, sharder, bias=bias, activation="silu", **options)[0]


def _sharded_delta(function, sharder, *inputs):
    return function(*inputs, sharder, scale=0.7, use_qk_l2norm_in_kernel=True)[0]


def _sharded_mamba(function, sharder, x, dt, B, C, z, A, D, bias, **options):
    return function(x, dt, A, B, C, sharder, D=D, z=z, dt_bias=bias, dt_softplus=True, **options)


# A shape for each input with tokens, and for each parameter. "decay" is slightly below zero, so that a
# state outlasts several fragments, and "rate" is between 0 and 1.
DELTA = [(1, 4), (1, 4), (3, 5)]
LAYERS = {
    "convolution": (_sharded_conv, _convolve, [(5,)], [(5, 4), (5,)]),
    "dilated": (partial(_sharded_conv, dilation=3), partial(_convolve, dilation=3), [(5,)], [(5, 3), (5,)]),
    "pointwise": (_sharded_conv, _convolve, [(5,)], [(5, 1), (5,)]),
    "gated delta rule": (
        partial(_sharded_delta, layers.chunk_gated_delta_rule),
        _delta_rule,
        [*DELTA, ("decay", 3), ("rate", 3)],
        [],
    ),
    "kda": (
        partial(_sharded_delta, layers.chunk_kda),
        _delta_rule,
        [*DELTA, ("decay", 3, 4), ("rate", 3)],
        [],
    ),
    "mamba 2": (
        partial(_sharded_mamba, layers.mamba_chunk_scan_combined, dt_limit=(0.5, 1.5)),
        _mamba2,
        [(6, 3), (6,), (2, 4), (2, 4), (6, 3)],
        [("decay", 6), (6,), (6,)],
    ),
    "mamba 1": (
        partial(_sharded_mamba, selective_scan, scan=_local_mamba1),
        _mamba1,
        [(5,), (5,), (3,), (3,), (5,)],
        [("decay", 5, 3), (5,), (5,)],
    ),
}


def _random(shape, *leading, device, dtype=torch.float64):
    if isinstance(shape[0], str):
        values = torch.rand(*leading, *shape[1:]) * (-0.1 if shape[0] == "decay" else 1)
    else:
        values = torch.randn(*leading, *shape)
    return values.to(device, dtype).requires_grad_()


def _inputs(name, seq_len, device, dtype=torch.float64):
    torch.manual_seed(0)
    tokens = [_random(shape, BATCH, seq_len, device=device, dtype=dtype) for shape in LAYERS[name][2]]
    return tokens, [_random(shape, device=device, dtype=dtype) for shape in LAYERS[name][3]]


def _compare(name, sharder, device, cu_seqlens=None, padding_mask=None, wrap=lambda f, *args: f(*args), **_):
    function, reference = LAYERS[name][:2]
    tokens, parameters = _inputs(name, sharder.seq_len, device)
    valid = torch.ones(BATCH, sharder.seq_len).bool() if padding_mask is None else padding_mask
    valid = valid.to(device)

    def at_padding(tensor, value):
        return tensor.where(valid.view(*valid.shape, *[1] * (tensor.dim() - 2)), value)

    shards = [sharder.shard(at_padding(each, torch.nan), 1) for each in tokens]
    out = sharder.unshard(wrap(function, sharder, *shards, *parameters), 1)
    weights = torch.randn(out.shape).to(out)
    (out * weights).sum().backward()
    actual = torch.cat([each.grad.flatten() for each in tokens + parameters])
    dist.all_reduce(actual)
    if dist.get_rank() != len(name) % dist.get_world_size():  # One rank judges, for speed.
        return
    samples = []
    for i, edges in enumerate(cu_seqlens or [[0, sharder.seq_len]] * BATCH):
        spans = [slice(a, b) for a, b in pairwise(edges) if a < b]
        samples.append(
            torch.cat([reference(valid[i, s], *(t[i, s] for t in tokens), *parameters) for s in spans])
        )
    expected = at_padding(torch.stack(samples), 0)
    gradients = torch.autograd.grad((expected * weights).sum(), tokens + parameters)
    message = partial("{}, {}: {}".format, name, sharder._plan.fields)
    torch.testing.assert_close(out, expected, rtol=1e-9, atol=1e-9, msg=message)
    torch.testing.assert_close(
        actual, torch.cat([g.flatten() for g in gradients]), rtol=1e-8, atol=1e-8, msg=message
    )


def _padding(seq_len):
    mask = torch.ones(BATCH, seq_len).bool()
    mask[0, -7:] = mask[1, :5] = mask[1, 11:13] = False
    return mask


def _placements(mesh):
    ranks = mesh.size()
    packed = {"cu_seqlens": [[0, 3, 3, 4, 17, 23], [0, 12, 23]]}
    both = packed | {"padding_mask": _padding(23)}
    strided = [[(i, i + 1) for i in reversed(range(rank, 23, ranks))] for rank in range(ranks)]
    lopsided = [[], [(9, 23), (0, 9)], *[[]] * (ranks - 2)]
    whole_documents = [[(0, 9)], [(9, 23)], *[[]] * (ranks - 2)]
    for build, options in [
        (partial(ringattn.EquipartitionSharder, mesh, 23), {}),
        (partial(ringattn.ZigzagSharder, mesh, 23), {"padding_mask": _padding(23)}),
        (partial(ringattn.ZigzagSharder, mesh, 23, per_document=True), both),
        (
            partial(ringattn.BalancedSharder, mesh, 23),
            packed | {"wrap": partial(checkpoint, use_reentrant=False)},
        ),
        (partial(ringattn.ZigzagSharder, mesh, 23, replicated=(4, 2)), packed),
        (partial(ringattn.ZigzagSharder, mesh, 2), {"wrap": partial(checkpoint, use_reentrant=False)}),
        (partial(ringattn.EquipartitionSharder, mesh, 1), {}),
        (partial(ringattn.Sharder.from_ranges, mesh, strided), both),
        (
            partial(ringattn.Sharder.from_ranges, mesh, lopsided),
            {"wrap": partial(checkpoint, use_reentrant=True)},
        ),
        (partial(ringattn.Sharder.from_ranges, mesh, whole_documents), {"cu_seqlens": [[0, 9, 23]] * 2}),
    ]:
        sharder = build(**{key: value for key, value in options.items() if key != "wrap"})
        for name in LAYERS:
            _compare(name, sharder, mesh.device_type, **options)


def test_any_placement_documents_and_padding():
    run_on_ranks(_placements, 3)


def _long(mesh):
    """Fragments of several chunks, in several buckets."""
    documents = [[0, 140, 150, 300], [0, 300]]
    sharder = ringattn.Sharder.from_ranges(mesh, [[(0, 160), (290, 300)], [(160, 290)]], cu_seqlens=documents)
    for name in ("convolution", "gated delta rule", "kda", "mamba 2"):
        _compare(name, sharder, mesh.device_type, documents)


def test_long_and_short_fragments_together():
    run_on_ranks(_long, 2)


def _two_dimensions(mesh):
    sharder = ringattn.ZigzagSharder(grid(mesh.device_type), 23, cu_seqlens=[0, 8, 23])
    for name in LAYERS:
        _compare(name, sharder, mesh.device_type, [[0, 8, 23]] * 2)


def test_a_mesh_of_two_dimensions():
    run_on_ranks(_two_dimensions, 4)


def _run(name, sharder, device, dtype=torch.float64, wrap=lambda function: function):
    tokens, parameters = _inputs(name, sharder.seq_len, device, dtype)
    out = wrap(LAYERS[name][0])(sharder, *(sharder.shard(each, 1) for each in tokens), *parameters)
    out.sum().backward()
    return out


def _traffic(mesh):
    for name in ("convolution", "gated delta rule", "kda", "mamba 2", "mamba 1"):
        sent = []
        for seq_len in (16, 64):
            with mock.patch.object(exchange, "all_to_all", wraps=exchange.all_to_all) as spy:
                _run(name, ringattn.ZigzagSharder(mesh, seq_len), mesh.device_type)
            sent.append([call.args[1].numel() for call in spy.call_args_list])
        assert sent[0] == sent[1] and len(sent[0]) == 4


def test_what_is_sent_does_not_grow_with_the_sequence():
    run_on_ranks(_traffic, 2)


def _with_torch(mesh):
    device, sharder = mesh.device_type, ringattn.ZigzagSharder(mesh, 23, cu_seqlens=[0, 3, 23])
    for name in LAYERS:
        expected = _run(name, sharder, device)
        with torch.autocast(device, torch.bfloat16):
            mixed = _run(name, sharder, device, torch.float32)
        half = _run(name, sharder, device, torch.bfloat16)
        assert half.dtype == torch.bfloat16
        assert all((out - expected).norm() < 0.03 * expected.norm() for out in (half, mixed))
    compiled = _run("kda", sharder, device, wrap=partial(torch.compile, backend="eager"))
    assert torch.equal(compiled, _run("kda", sharder, device))


def test_bfloat16_autocast_and_compile():
    run_on_ranks(_with_torch, 2)


def test_one_device_needs_no_process_group():
    sharder = ringattn.ZigzagSharder(None, 9)
    (x,), parameters = _inputs("convolution", 9, "cpu")
    expected = _convolve(torch.ones(9), x[0], *parameters)
    torch.testing.assert_close(_sharded_conv(sharder, x, *parameters)[0], expected)
    with pytest.raises(TypeError, match="mesh=None"):
        _sharded_conv(None, x, *parameters)


def _mistakes(mesh):
    x, weight = torch.ones(2, 4, 6, device=mesh.device_type), torch.ones(6, 3, device=mesh.device_type)
    for odd, message in [
        ({"x": x[:, :3]}, r"x has shape \[2, 3, 6\]; expected \[batch, tokens=4, channels\]"),
        ({"x": x[:1]}, "disagree on batch"),
        ({"x": x.long()}, "floating-point"),
        ({"x": x.clone().requires_grad_()}, "disagree on what requires grad"),
        ({"weight": weight[:5]}, r"expected \[channels=6, width\]"),
        ({"weight": weight[:, :2]}, "disagree on width"),
        ({"dilation": 0}, "at least 1"),
        ({"activation": "relu"}, "activation is 'relu'"),
    ]:
        arguments = {"x": x, "weight": weight} | (odd if mesh.get_local_rank() else {})
        with pytest.raises((TypeError, ValueError), match=message):
            layers.causal_conv1d(**arguments, sharder=ringattn.ZigzagSharder(mesh, 8))
    q, v = x.view(2, 4, 2, 3), x.view(2, 4, 3, 2)
    with pytest.raises(ValueError, match="multiple of key_heads"):
        layers.chunk_gated_delta_rule(q, q, v, v[..., 0], v[..., 0], ringattn.ZigzagSharder(mesh, 8))


def test_one_rank_s_mistake_raises_on_every_rank():
    run_on_ranks(_mistakes, 2)


def _staged_on_rank(mesh, size, dtype, tolerance):
    documents, mask = [[0, 70, 71, 300], [0, 200, 300]], _padding(300)
    for sharder in (
        ringattn.EquipartitionSharder(mesh, 256),
        ringattn.ZigzagSharder(mesh, 300, cu_seqlens=documents, padding_mask=mask),
    ):
        torch.manual_seed(0)
        shapes = (2, size), (2, size), (4, size), ("decay", 4), ("rate", 4), (4, size)
        *inputs, grad = (
            sharder.shard(_random(shape, BATCH, sharder.seq_len, device=mesh.device_type, dtype=dtype), 1)
            for shape in shapes
        )
        results = []
        for scan, own in (("attn_gym", dtype), (None, torch.float64)):
            leaves = [each.detach().to(own).requires_grad_() for each in inputs]
            function = partial(layers.chunk_gated_delta_rule, scan=scan)
            out = checkpoint(_sharded_delta, function, sharder, *leaves, use_reentrant=False)
            results.append([out, *torch.autograd.grad(out, leaves, grad.to(own))])
        errors = [((a - b).norm() / b.norm()).item() for a, b in zip(*results, strict=True)]
        assert max(errors) < tolerance, errors


def _with_plain_stages(mesh):
    with (
        mock.patch.object(staged, "import_module", return_value=plain_stages),
        mock.patch.object(delta_rule, "check_staged"),
    ):
        _staged_on_rank(mesh, 4, torch.float64, 1e-12)


def test_attention_gyms_stages_in_plain_torch():
    run_on_ranks(_with_plain_stages, 3)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_attention_gyms_fused_scan():
    pytest.importorskip("cutlass", reason="needs the package nvidia-cutlass-dsl")
    run_on_ranks(_staged_on_rank, 2, 128, torch.bfloat16, 2e-2, timeout=400)


def test_attention_gyms_scan_is_refused_where_it_cannot_run():
    inputs, sharder = _inputs("gated delta rule", 8, "cpu")[0], ringattn.ZigzagSharder(None, 8)
    with pytest.raises(ValueError, match="on a GPU, with keys and values of size 128"):
        layers.chunk_gated_delta_rule(*inputs, sharder, scan="attn_gym")
    with pytest.raises(TypeError, match="scan must be a function"):
        layers.chunk_kda(*_inputs("kda", 8, "cpu")[0], sharder, scan="attn_gym")


@on_ranks(2)
def test_ranks_that_part_ways_in_a_later_scan_get_no_finite_result(mesh):
    sharder = ringattn.EquipartitionSharder(mesh, 16)
    q, g = (torch.rand(1, 8, 2, *size, device=mesh.device_type) for size in ((4,), ()))
    ringattn.layers.chunk_gated_delta_rule(q, q, q, -g, g, sharder)
    with pytest.raises(ValueError, match="disagree on scale"):
        out, _ = ringattn.layers.chunk_gated_delta_rule(q, q, q, -g, g, sharder, scale=mesh.get_local_rank())
        assert out.isnan().all()  # A GPU raises only at the next comparison.
        ringattn.plan_ahead(sharder, like=sharder)
    ringattn.plan_ahead(sharder, like=sharder)
