"""One description of an attention problem, run through ringattn and through the reference."""

import inspect
import os
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache, partial, wraps
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import ringattn
from ringattn._torch import collectives
from ringattn.sharders import batch_plan
from ringattn.strategies import choice
from ringattn.tensors import eight_bit
from ringattn.testing import reference, run_on_ranks
from tests.masks.samples import random_mask

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
STRATEGIES = ("ring", "allgather", "ulysses", "hybrid")
LAYOUTS = {"bhsd": (0, 1, 2, 3), "bshd": (0, 2, 1, 3), "sbhd": (2, 0, 1, 3), "thd": (0, 2, 1, 3)}
# The largest error, as a share of the result's largest entry or of 1.
TOLERANCE = {torch.float64: 1e-10, torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


@dataclass(frozen=True)
class Side:
    """The queries' or the keys' sequence."""

    length: int
    sharder: str = "zigzag"
    cu_seqlens: list | None = None
    padding: list | None = None
    replicated: tuple = (0, 0)


@dataclass(frozen=True)
class Case:
    queries: Side
    keys: Side | None = None
    strategy: str = "auto"
    ring_ranks: int | None = None  # Of a hybrid mesh.
    batch: int = 2
    heads: tuple = (4, 2)
    sizes: tuple = (8, 8)
    dtype: torch.dtype = torch.float64
    layout: str = "bhsd"
    kernel: object = "auto"
    options: dict = field(default_factory=dict)
    mask: tuple | None = None  # "bool", "bias" or "learned", and which of its four dimensions are whole.
    block_mask: str | None = None  # Its kind.
    indices: tuple | None = None  # How many keys a query chooses, and whether each key head has its own.
    latent: bool = False  # Whether the values are the start of the keys.
    hiding: float | str = -torch.inf  # What an additive mask hides pairs with; "min" is its dtype's lowest.
    changes: str | None = None  # The callback whose closure changes between forward and backward.
    alibi: int = 0  # The number of its dimensions.
    sinks: bool = False
    lse: bool = False
    tuning: dict = field(default_factory=dict)  # What to change in the cost model's.
    link_speed: float | None = None  # On a slow link, sparse steps are point-to-point.
    seed: int = 0
    repeated: bool = False  # Whether a call on other values comes first, so that this one is prepared.

    but = replace


def checkerboard(b, h, i, j):
    return (b + h + i + 2 * j) % 3 != 0


def ripple(score, b, h, i, j):
    return score * (1 + 0.25 * ((i + h) % 3)) + 0.5 * ((j + b) % 2)


def changing(name):
    """One of the two callbacks, behind a variable, and a function that rebinds the variable."""
    callback = {"mask_mod": checkerboard, "score_mod": ripple}[name]

    def change():
        nonlocal callback
        callback = {"mask_mod": lambda b, h, i, j: i >= j, "score_mod": lambda score, *_: -score}[name]

    return {name: lambda *arguments: callback(*arguments)}, change


@cache
def grid(device_type, rows=2, columns=2, names=None):
    """The ranks serve many tests, and never give back a mesh's threads and GPU memory. So share them."""
    return init_device_mesh(device_type, (rows, columns), mesh_dim_names=names)


def mesh_for(mesh, strategy, ring_ranks=None):
    if mesh is None or (strategy != "hybrid" and not (strategy == "auto" and ring_ranks)):
        return mesh
    size = mesh.size()
    ring_ranks = ring_ranks or (size // 2 if size % 2 == 0 else size)
    return grid(mesh.device_type, ring_ranks, size // ring_ranks)


def scattered_ranges(side, ranks, seed):
    """Pieces dealt to ranks at random, out of order, and perhaps none to some."""
    generator = torch.Generator().manual_seed(seed)
    start, stop = side.replicated[0], side.length - side.replicated[1]
    cuts = sorted({start, stop, *torch.randint(start, stop + 1, (ranks + 2,), generator=generator).tolist()})
    ranges = [[] for _ in range(ranks)]
    for i in torch.randperm(len(cuts) - 1, generator=generator).tolist():
        ranges[torch.randint(ranks, (), generator=generator)].append((cuts[i], cuts[i + 1]))
    return ranges


def make_sharder(mesh, side, seed=0, link_speed=None, block_mask=None):
    padding = None if side.padding is None else torch.tensor(side.padding)
    options = {"cu_seqlens": side.cu_seqlens, "padding_mask": padding, "replicated": side.replicated}
    options["link_speed"] = link_speed
    if side.sharder == "scattered":
        ranks = 1 if mesh is None else mesh.size()
        return ringattn.Sharder.from_ranges(mesh, scattered_ranges(side, ranks, seed), **options)
    if side.sharder == "balanced":
        options["block_mask"] = block_mask
    if side.sharder == "per_document":
        return ringattn.ZigzagSharder(mesh, side.length, per_document=True, **options)
    return getattr(ringattn, f"{side.sharder.capitalize()}Sharder")(mesh, side.length, **options)


def make_block_mask(case, device):
    """The mask and the pairs that it shows, or two Nones."""
    shape = case.batch, case.heads[0], case.queries.length, (case.keys or case.queries).length
    return random_mask(case.block_mask, case.seed, *shape, device) if case.block_mask else (None, None)


def make_inputs(case, device):
    generator = torch.Generator(device).manual_seed(case.seed)
    keys = case.keys or case.queries
    batch, (heads, key_heads), (size, value_size) = case.batch, case.heads, case.sizes

    def random(*shape, dtype=case.dtype):
        return torch.randn(shape, generator=generator, device=device, dtype=torch.float64).to(dtype)

    def tokens(side, heads, size):
        tensor = random(batch, heads, side.length, size)
        if side.padding is not None:
            tensor.masked_fill_(
                ~torch.tensor(side.padding, device=device).bool()[:, None, :, None], torch.nan
            )
        return tensor

    inputs = {
        "query": tokens(case.queries, heads, size),
        "key": tokens(keys, key_heads, size),
        "value": tokens(keys, key_heads, value_size),
    }
    if case.mask:
        kind, whole = case.mask
        full = batch, heads, case.queries.length, keys.length
        mask = random(*(n if keep else 1 for n, keep in zip(full, whole, strict=True)))
        hidden, lowest = mask < -1.5, torch.finfo(case.dtype).min
        if case.hiding != -torch.inf:
            hidden[:, :, 1::3] = True  # Whole rows.
            mask = mask.masked_fill(hidden, lowest if case.hiding == "min" else max(case.hiding, lowest))
        else:
            mask = mask.masked_fill(hidden, -torch.inf)
        inputs["attn_mask"] = mask > -0.5 if kind == "bool" else mask
    if case.latent:
        del inputs["value"]
    if case.indices:  # Some are out of range, on either side.
        count, by_head = case.indices
        shape = batch, *[key_heads] * by_head, case.queries.length, keys.length + 4
        inputs["indices"] = random(*shape, dtype=torch.float64).argsort()[..., :count] - 2
    if case.alibi:
        inputs["alibi_slopes"] = random(*(batch, heads)[-case.alibi :], dtype=torch.float32).abs() / 8
    if case.sinks:
        inputs["sinks"] = random(heads)
    grads = [random(batch, heads, case.queries.length, value_size)]
    grads += [random(batch, heads, case.queries.length)] * case.lse
    return inputs, grads


def differentiate(case, inputs, grads, attend):
    """The outputs and every gradient, by name."""
    learned = [
        "query",
        "key",
        "value",
        "sinks",
        *["attn_mask"] * bool(case.mask and case.mask[0] == "learned"),
    ]
    leaves = {name: tensor.detach().requires_grad_(name in learned) for name, tensor in inputs.items()}
    torch.manual_seed(case.seed)
    outputs = attend(**leaves)
    outputs = outputs if case.lse else (outputs,)
    torch.autograd.backward(
        outputs, [grad.to(output.dtype) for grad, output in zip(grads, outputs, strict=True)]
    )
    results = dict(zip(("out", "lse"), (output.detach() for output in outputs), strict=False))
    return results | {f"{name}.grad": leaf.grad for name, leaf in leaves.items() if leaf.requires_grad}


def dropout_factor(case, device):
    """With equal scores and one-hot values, the output on one device is dropout's mask."""
    keys = (case.keys or case.queries).length
    q = torch.zeros(case.batch, case.heads[0], case.queries.length, 1, dtype=torch.float64, device=device)
    v = torch.eye(keys, dtype=torch.float64, device=device).expand(case.batch, 1, keys, keys)
    torch.manual_seed(case.seed)
    return keys * ringattn.attention(q, v[..., :1] * 0, v, dropout_p=case.options["dropout_p"], kernel="math")


def expected(case, device=DEVICE, stored=None):
    """In float64. With the `stored` output, backward takes delta = rowsum(dO * O) from it, as kernels do."""
    inputs, grads = make_inputs(case, device)
    options = {name: value for name, value in case.options.items() if name != "dropout_p"}
    for prefix, side in (("", case.queries), ("kv_", case.keys)):
        if side:
            options[f"{prefix}cu_seqlens"] = side.cu_seqlens
            options[f"{prefix}padding_mask"] = side.padding
    if "dropout_p" in case.options:
        options["dropout_factor"] = dropout_factor(case, device)
    if case.changes:
        options |= changing(case.changes)[0]
    if case.block_mask:
        shown, mask_mod = make_block_mask(case, device)[1], options.get("mask_mod", lambda *_: True)
        options["mask_mod"] = lambda *indices: shown & mask_mod(*indices)
    if case.mask and case.mask[0] != "bool":  # In float64, float16's lowest number would hide nothing.
        mask = inputs["attn_mask"]
        inputs["attn_mask"] = mask.masked_fill(mask == torch.finfo(mask.dtype).min, -torch.inf)
    inputs = {
        name: tensor.double() if tensor.is_floating_point() else tensor for name, tensor in inputs.items()
    }

    def attend(**tensors):
        tensors.setdefault("value", tensors["key"][..., : case.sizes[1]])
        out, lse = reference(**tensors, **options, cross=bool(case.keys), return_lse=True)
        if stored is not None:  # A change of delta acts as a gradient of the LSE.
            finite = lse.where(lse.isfinite(), 0)[..., None]
            out = out + (finite - finite.detach()) * (out.detach() - stored)
        return (out, lse) if case.lse else out

    return differentiate(case, inputs, grads, attend)


def actual(mesh, case, device=DEVICE):
    """Whole results on every rank: outputs unsharded, and the ranks' shares of each gradient summed."""
    own_mesh = mesh_for(mesh, case.strategy, case.ring_ranks)
    block_mask = make_block_mask(case, device)[0]
    sharder = make_sharder(own_mesh, case.queries, case.seed, case.link_speed, block_mask)
    kv_sharder = case.keys and make_sharder(own_mesh, case.keys, case.seed + 1, case.link_speed)
    order = LAYOUTS[case.layout]

    def local(tensor, sharder):
        tensor = sharder.shard(tensor, 2).permute(order).contiguous()
        return tensor[0] if case.layout == "thd" else tensor

    def attend(query, key, value=None, unshard=sharder.unshard, **tensors):
        if case.indices:
            tensors["indices"] = sharder.shard(tensors["indices"], -2)
        if case.mask and case.mask[1][2]:
            tensors["attn_mask"] = sharder.shard(tensors["attn_mask"], 2)
        qkv = [
            local(query, sharder),
            *(local(x, kv_sharder or sharder) for x in (key, value) if x is not None),
        ]
        before = [tensor.detach().clone() for tensor in qkv]
        callback, change = changing(case.changes) if case.changes else ({}, lambda: None)
        with tuned(**case.tuning):
            result = ringattn.attention(
                *qkv,
                *[case.sizes[1]] * case.latent,
                sharder,
                kv_sharder=kv_sharder,
                block_mask=block_mask,
                strategy=case.strategy,
                kernel=case.kernel,
                layout=case.layout,
                return_lse=case.lse,
                **tensors,
                **case.options | callback,
            )
        change()
        torch.testing.assert_close(list(qkv), before, rtol=0, atol=0, equal_nan=True)
        out = result[0] if case.lse else result
        assert out.dtype == case.dtype
        out = (out[None] if case.layout == "thd" else out).permute([order.index(d) for d in range(4)])
        return (unshard(out, 2), unshard(result[1], 2)) if case.lse else unshard(out, 2)

    def in_place(shard, dim):
        """As `unshard` but with zeros for the other ranks' tokens, which spares the traffic."""
        shape = *shard.shape[:dim], case.queries.length, *shard.shape[dim + 1 :]
        return shard.new_zeros(shape).index_copy(dim, sharder.indices.to(device), shard)

    if case.repeated:
        other = case.but(seed=case.seed + 1)
        differentiate(other, *make_inputs(other, device), partial(attend, unshard=in_place))
    results = differentiate(case, *make_inputs(case, device), attend)
    for name, result in results.items():
        if name.endswith(".grad") and mesh is not None:
            results[name] = result.double().contiguous()
            dist.all_reduce(results[name], group=mesh.get_group())
    return results


_calls_by_tuning = {}


@contextmanager
def tuned(**changes):
    """Small problems are never cut as large ones are, so overrule the cost model."""
    choose = choice.choose

    def overruled(*arguments):
        chosen = choose(*arguments)
        return chosen._replace(tuning=chosen.tuning._replace(**changes))

    calls = _calls_by_tuning.setdefault(tuple(sorted(changes.items())), {})
    with patch.object(choice, "choose", overruled), patch.object(batch_plan, "_recent_calls", calls):
        yield


@contextmanager
def deterministic():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def _limit(case, truth):
    largest = max(1.0, truth.nan_to_num(neginf=0).abs().max().item())
    return TOLERANCE[case.dtype] * (1 if case.dtype == torch.float64 else largest)


def assert_matches(case, results, truth):
    assert results.keys() == truth.keys()
    for name, result in results.items():
        torch.testing.assert_close(
            result.double(),
            truth[name],
            rtol=0,
            atol=_limit(case, truth[name]),
            msg=lambda m, name=name: f"{name} of {case}: {m}",
        )


def check_on_rank(mesh, *cases):
    """A gradient may be the true one, or the one that follows from the output as it was stored."""
    for case in cases:
        results = actual(mesh, case)
        if mesh is None or mesh.get_rank() == mesh.size() - 1:
            truth = expected(case)
            missed = [
                name
                for name, true in truth.items()
                if not torch.allclose(results[name].double(), true, rtol=0, atol=_limit(case, true))
            ]
            if missed:
                from_stored = expected(case, stored=results["out"])
                truth |= {name: from_stored[name] for name in missed}
            assert_matches(case, results, truth)


def check(ranks, *cases):
    run_on_ranks(check_on_rank, ranks, *cases)


def on_ranks(*sizes):
    """Make `test(mesh, ...)` a test that runs on every rank, once for each of these numbers of ranks."""

    def decorate(body):
        _, *parameters = inspect.signature(body).parameters.values()

        @wraps(body)
        def test(ranks, **given):
            run_on_ranks(body, ranks, *(given[parameter.name] for parameter in parameters))

        body.__qualname__ += ".__wrapped__"  # Where pickle finds it.
        ranks = inspect.Parameter("ranks", inspect.Parameter.POSITIONAL_OR_KEYWORD)
        test.__signature__ = inspect.Signature([ranks, *parameters])
        return pytest.mark.parametrize("ranks", sizes)(test)

    return decorate


def torchrun(*arguments):
    """Run a program on two ranks of its own, over loopback, with the ringattn that is being tested."""
    launch = "--nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
    path = os.pathsep.join([str(Path(ringattn.__file__).parents[1]), *sys.path])
    return subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *launch.split(), *arguments],
        capture_output=True,
        text=True,
        timeout=180,
        env=os.environ | {"PYTHONPATH": path, "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"},
    )


every_strategy = pytest.mark.parametrize("strategy", STRATEGIES)


def random_qkv(tokens, *, batch=2, heads=(4, 2), size=8, dtype=torch.float64, seed=0):
    """Whole tensors, the same on every rank."""
    case = Case(Side(tokens), batch=batch, heads=heads, sizes=(size, size), dtype=dtype, seed=seed)
    return list(make_inputs(case, DEVICE)[0].values())


def leaves(tensors, sharder=None):
    """New tensors that require grad: this rank's shards, if there is a sharder."""
    return [(t if sharder is None else sharder.shard(t, 2)).detach().requires_grad_() for t in tensors]


def assert_equal(result, truth, atol=1e-10):
    torch.testing.assert_close(result, truth, rtol=0, atol=atol)


def assert_shards_equal(sharder, results, truths, atol=1e-10):
    assert_equal(list(results), [sharder.shard(truth, 2) for truth in truths], atol)


def with_gradients(out, inputs):
    """The output, and the inputs' gradients under a loss that is a sum over tokens."""
    return [out.detach(), *torch.autograd.grad(out.sin().sum(), inputs)]


def summed(mesh, value):
    total = torch.as_tensor(value, device=mesh.device_type).clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=mesh.get_group())
    return total


@contextmanager
def recorded_traffic():
    """The bytes that this rank sends to others in each exchange, without those that compare arguments."""
    sent, exchange = [], dist.all_to_all_single

    def record(received, send, receive_counts, send_counts, group, **options):
        if send.is_floating_point() or send.dtype == eight_bit.CODE:
            sent.append(send.nbytes - send.split(send_counts)[group.rank()].nbytes)
        return exchange(received, send, receive_counts, send_counts, group, **options)

    def record_gather(group, send):
        if send.is_floating_point():
            sent.append(send.nbytes * (group.size() - 1))
        return collectives.all_gather(group, send)

    with (
        patch.object(dist, "all_to_all_single", record),
        patch("ringattn.comm.group.all_gather", record_gather),
    ):
        yield sent
