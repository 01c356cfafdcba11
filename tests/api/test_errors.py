"""Bad input and disagreement raise on every rank, before any tensor moves, and leave the group usable."""

import re
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

import ringattn
from ringattn.testing import reference
from tests.cases import (
    DEVICE,
    assert_equal,
    assert_shards_equal,
    checkerboard,
    grid,
    leaves,
    mesh_for,
    on_ranks,
    random_qkv,
    recorded_traffic,
    ripple,
    with_gradients,
)

TOKENS = 16
NAMES = "query", "key", "value"
ones = partial(torch.ones, device=DEVICE)


def each(change, names=NAMES):
    return lambda given: {name: change(given[name]) for name in names}


def option(**options):
    return lambda _: options


def whole_query(given):
    return {"query": random_qkv(TOKENS)[0]}


# What to change in a good call, the error, and part of its message.
MISTAKES = [
    (whole_query, ValueError, "That is the whole sequence: pass sharder.shard(query, dim)"),
    (each(lambda t: t[:, :, 1:], NAMES[1:]), ValueError, "for cross-attention, pass kv_sharder"),
    (each(lambda t: t[:, :, 1:], ["value"]), ValueError, "value has"),
    (each(lambda t: t[0]), ValueError, "layout='bhsd' expects 4 dimensions"),
    (each(lambda t: t[:1], ["key"]), ValueError, "batch sizes 2, 1 and 2"),
    (each(lambda t: t[:0]), ValueError, "must not be empty"),
    (each(lambda t: t[:, :3], ["query"]), ValueError, "have 3, 2 and 2 heads"),
    (each(lambda t: t[:, :1], ["value"]), ValueError, "have 4, 2 and 1 heads"),
    (each(lambda t: t[..., :4], ["key"]), ValueError, "head size 8 and key 4"),
    (each(lambda t: t.float(), ["key"]), TypeError, "cast them to one dtype"),
    (each(lambda t: t.long()), TypeError, "query is torch.int64"),
    (each(lambda t: t.to(torch.float8_e4m3fn)), TypeError, "query is torch.float8_e4m3fn"),
    (each(lambda t: t.to("meta"), ["key"]), ValueError, "key is on meta"),
    (each(lambda t: t.to("meta"), ["query"]), ValueError, "query is on meta"),
    (each(lambda t: t.tolist(), ["value"]), TypeError, "value must be a dense tensor"),
    (option(layout="bshd"), ValueError, "read as layout='bshd'"),
    (option(layout="hbsd"), ValueError, "layout is 'hbsd'; expected one of"),
    (option(strategy="rign"), ValueError, "strategy is 'rign'; expected one of"),
    (option(kernel="flash"), ValueError, "kernel is 'flash'; expected"),
    (option(kernel=3), TypeError, "kernel must be a name"),
    (option(kernel="cudnn"), ValueError, "The kernel 'cudnn' cannot take this call"),
    (option(align="right"), ValueError, "align is 'right'; expected one of"),
    (option(is_causal="yes"), TypeError, "is_causal must be True or False"),
    (option(return_lse=None), TypeError, "return_lse must be True or False"),
    (option(scale=torch.tensor(1.0)), TypeError, "scale must be a Python number"),
    (option(scale=float("nan")), ValueError, "scale is nan"),
    (option(dropout_p=1.5), ValueError, "dropout_p is 1.5"),
    (option(dropout_p=-0.1), ValueError, "dropout_p is -0.1"),
    (option(softcap=0.0), ValueError, "softcap is 0.0"),
    (option(window_size=4), TypeError, "window_size must be a pair"),
    (option(window_size=(1.5, 0)), TypeError, "window_size[0] must be an integer"),
    (option(window_size=(-2, 0)), ValueError, "-1 for no bound"),
    (option(attn_mask=[True]), TypeError, "attn_mask must be a tensor"),
    (lambda _: {"attn_mask": ones(TOKENS, TOKENS)}, ValueError, "Shard it along the queries only"),
    (lambda _: {"attn_mask": ones(1, 1, 1, 1, 1)}, ValueError, "attn_mask has shape [1, 1, 1, 1, 1]"),
    (lambda _: {"attn_mask": ones(TOKENS).long()}, TypeError, "attn_mask is torch.int64"),
    (lambda _: {"sinks": ones(2)}, ValueError, "sinks has shape [2]"),
    (lambda _: {"sinks": ones(4).long()}, TypeError, "sinks is torch.int64"),
    (lambda _: {"sinks": ones(4, device="meta")}, ValueError, "sinks is on meta"),
    (lambda _: {"alibi_slopes": ones(3, 4)}, ValueError, "alibi_slopes has shape [3, 4]"),
    (lambda _: {"alibi_slopes": ones(4, requires_grad=True)}, ValueError, "alibi_slopes requires grad"),
    (option(mask_mod=True), TypeError, "mask_mod must be a function"),
    (option(mask_mod=ripple), ValueError, "mask_mod raised"),
    (option(mask_mod=lambda b, h, i, j: i - j), TypeError, "mask_mod returned"),
    (option(score_mod=checkerboard), ValueError, "score_mod raised"),
    (option(transport_dtype=torch.float16), ValueError, "expected None or torch.float8_e4m3fn"),
    (option(kv_sharder="zigzag"), TypeError, "kv_sharder must be a ringattn.Sharder"),
    (lambda _: {"kv_sharder": ringattn.ZigzagSharder(None, 4)}, ValueError, "different meshes"),
]


def good_call(sharder, **options):
    whole = leaves(random_qkv(TOKENS))
    qkv = leaves(whole, sharder)
    out = ringattn.attention(*qkv, sharder, **options)
    assert_shards_equal(sharder, with_gradients(out, qkv), with_gradients(reference(*whole), whole))


def changed_call(sharder, change, **options):
    given = dict(zip(NAMES, leaves(random_qkv(sharder.seq_len), sharder), strict=True)) | options
    return ringattn.attention(**given | change(given), sharder=sharder)


def assert_raises_before_sending(error, pattern, call, *arguments, **options):
    with recorded_traffic() as sent, pytest.raises(error, match=pattern):
        call(*arguments, **options)
    assert not sent


@pytest.mark.parametrize("strategy", ["ring", "hybrid"])
@pytest.mark.parametrize("culprits", ["rank 2", "ranks 0, 3", "all"])
@on_ranks(4)
def test_a_mistake_on_any_rank_raises_on_every_rank(mesh, culprits, strategy):
    guilty = culprits == "all" or str(mesh.get_rank()) in culprits
    where = "" if culprits == "all" else f"On {culprits}: .*"
    for change, error, message in MISTAKES:
        sharder = ringattn.ZigzagSharder(mesh_for(mesh, strategy), TOKENS)
        own = change if guilty else option()
        assert_raises_before_sending(error, where + re.escape(message), changed_call, sharder, own)
    good_call(sharder, strategy=strategy)


@on_ranks(4)
def test_with_the_switch_on_later_mistakes_raise_on_every_rank(mesh):
    sharder = ringattn.ZigzagSharder(mesh, TOKENS, check_every_call=True)
    good_call(sharder)
    for change, error, message in MISTAKES:
        own = change if mesh.get_rank() == 1 else option()
        assert_raises_before_sending(error, f"On rank 1: .*{re.escape(message)}", changed_call, sharder, own)
    good_call(sharder)


@on_ranks(2)
def test_later_calls_are_still_checked_locally(mesh):
    sharder = ringattn.ZigzagSharder(mesh, TOKENS)
    good_call(sharder)
    if mesh.get_rank() == 0:  # Alone, so a collective of any kind would hang.
        for change, error, message in MISTAKES:
            assert_raises_before_sending(error, re.escape(message), changed_call, sharder, change)
    with pytest.raises(ValueError, match="one that raised on rank 0; none on rank 1"):
        good_call(ringattn.ZigzagSharder(mesh, TOKENS))
    good_call(sharder)


# Each is a good call in itself, and the field that the error names.
OTHER_CALLS = [
    ("the batch size", each(lambda t: t[:1])),
    ("the number of query heads", each(lambda t: t[:, :2], ["query"])),
    ("the number of key heads", each(lambda t: t[:, :1], NAMES[1:])),
    ("the head size", each(lambda t: t[..., :4], NAMES[:2])),
    ("the value's head size", each(lambda t: t[..., :4], ["value"])),
    ("the dtype", each(lambda t: t.float())),
    ("what requires grad", each(lambda t: t.detach(), ["key"])),
    ("layout", lambda given: each(lambda t: t.transpose(1, 2))(given) | {"layout": "bshd"}),
    ("is_causal", option(is_causal=True)),
    ("scale", option(scale=0.5)),
    ("dropout_p", option(dropout_p=0.1)),
    ("window_size", option(window_size=(3, 3))),
    ("softcap", option(softcap=30.0)),
    ("align", option(align="bottom_right")),
    ("strategy", option(strategy="ulysses")),
    ("kernel", option(kernel="math")),
    ("return_lse", option(return_lse=True)),
    ("transport_dtype", option(transport_dtype=torch.float8_e4m3fn)),
    ("mask_mod", option(mask_mod=checkerboard)),
    ("score_mod", option(score_mod=ripple)),
    ("attn_mask", lambda _: {"attn_mask": ones(TOKENS)}),
    ("sinks", lambda _: {"sinks": ones(4)}),
    ("alibi_slopes", lambda _: {"alibi_slopes": ones(4)}),
]


def disagreement(field):
    return f"disagree on {re.escape(field)}.*: .* on ranks 0, 1, 3; .* on rank 2\\."


@pytest.mark.parametrize("check_every_call", [False, True])
@pytest.mark.parametrize("strategy", ["ring", "hybrid"])
@on_ranks(4)
def test_ranks_that_disagree_on_a_call(mesh, strategy, check_every_call):
    odd = mesh.get_rank() == 2
    new_sharder = partial(
        ringattn.ZigzagSharder, mesh_for(mesh, strategy), TOKENS, check_every_call=check_every_call
    )
    sharder = new_sharder()
    for field, change, mode in [
        *((field, change, nullcontext) for field, change in OTHER_CALLS),
        ("what requires grad (or grad mode)", option(), torch.no_grad),
        ("what requires grad", option(), torch.inference_mode),
    ]:
        sharder = sharder if check_every_call else new_sharder()
        with mode() if odd else nullcontext():
            own = change if odd else option()
            assert_raises_before_sending(ValueError, disagreement(field), changed_call, sharder, own)
        good_call(sharder, strategy=strategy)


@on_ranks(4)
def test_ranks_that_disagree_on_the_values_or_shape_of_an_option(mesh):
    odd = mesh.get_rank() == 2
    for name, common, other in (
        ("sinks", ones(4), ones(4) * 2),
        ("alibi_slopes", ones(4), ones(4) * 2),
        ("attn_mask", ones(TOKENS), ones(4, 1, TOKENS)),
        ("attn_mask", ones(TOKENS), ones(TOKENS).bool()),
        ("attn_mask", ones(TOKENS), ones(4, TOKENS)),
    ):
        sharder, change = ringattn.ZigzagSharder(mesh, TOKENS), option(**{name: other if odd else common})
        assert_raises_before_sending(ValueError, disagreement(name), changed_call, sharder, change)
    good_call(sharder)


@on_ranks(4)
def test_ranks_that_disagree_on_the_sharder(mesh):
    odd, zigzag = mesh.get_rank() == 2, partial(ringattn.ZigzagSharder, mesh, TOKENS)
    real, many = torch.arange(TOKENS).expand(2, -1) < 12, list(range(201))
    for field, common, other in [
        ("seq_len", zigzag(), ringattn.ZigzagSharder(mesh, TOKENS + 1)),
        ("the sharder's placement", zigzag(), ringattn.EquipartitionSharder(mesh, TOKENS)),
        ("the documents", zigzag(cu_seqlens=[0, 5, TOKENS]), zigzag(cu_seqlens=[0, 6, TOKENS])),
        (
            "the documents",  # Too many to print, and different only in the middle.
            ringattn.ZigzagSharder(mesh, 200, cu_seqlens=many),
            ringattn.ZigzagSharder(mesh, 200, cu_seqlens=[*many[:100], 101, *many[101:]]),
        ),
        ("the padding", zigzag(), zigzag(padding_mask=real)),
        ("the padding", zigzag(padding_mask=real), zigzag(padding_mask=real.flip(1))),
        ("replicated", zigzag(), zigzag(replicated=(2, 0))),
        ("link_speed", zigzag(link_speed=300), zigzag(link_speed=1)),
        ("check_every_call", zigzag(), zigzag(check_every_call=True)),
    ]:
        sharder = other if odd else common
        assert_raises_before_sending(ValueError, disagreement(field), changed_call, sharder, option())
        assert_raises_before_sending(ValueError, disagreement(field), sharder.unshard, sharder.indices, 0)
        good_call(zigzag())

    sharder = zigzag()
    good_call(sharder)  # A new kv_sharder is compared, even beside a sharder that has been.
    change = option(kv_sharder=zigzag(padding_mask=real if odd else None))
    assert_raises_before_sending(ValueError, disagreement("kv_sharder's"), changed_call, sharder, change)
    good_call(sharder, kv_sharder=zigzag())


@on_ranks(4)
def test_ranks_that_disagree_in_unshard(mesh):
    odd, shard = mesh.get_rank() == 2, ones(3, 4)
    for error, pattern, call in [
        (ValueError, disagreement("shape"), lambda s: s.unshard(shard[:2], 1)),
        (ValueError, disagreement("dtype"), lambda s: s.unshard(shard.double(), 1)),
        (ValueError, disagreement("sum_grad"), lambda s: s.unshard(shard, 1, sum_grad=True)),
        (ValueError, disagreement("requires_grad"), lambda s: s.unshard(*leaves([shard]), 1)),
        (ValueError, disagreement("the call"), good_call),
        (ValueError, "On rank 2: unshard got 3 tokens", lambda s: s.unshard(shard, 0)),
        (ValueError, "On rank 2: unshard got 3 tokens", lambda s: s.unshard(shard.to("meta"), 0)),
        (TypeError, "On rank 2: Expected a tensor", lambda s: s.unshard(None, 0)),
    ]:
        sharder = ringattn.ZigzagSharder(mesh, TOKENS)
        assert_raises_before_sending(error, pattern, call if odd else lambda s: s.unshard(shard, 1), sharder)
        assert_equal(sharder.unshard(shard, 1), ones(3, TOKENS))


@on_ranks(4)
def test_sharders_that_do_not_fit_the_call(mesh):
    zigzag = partial(ringattn.ZigzagSharder, seq_len=TOKENS)
    for message, sharder, change in [
        ("does not fit a 1-D mesh", zigzag(mesh), option(strategy="hybrid")),
        ("does not fit a 2-D mesh", zigzag(grid(mesh.device_type, 2, 2)), option(strategy="ring")),
        ("has 3 rows", zigzag(mesh, padding_mask=ones(3, TOKENS)), option()),
        (
            "has 2 documents and kv_sharder has 1",
            zigzag(mesh, cu_seqlens=[0, 4, 16]),
            option(kv_sharder=zigzag(mesh)),
        ),
    ]:
        assert_raises_before_sending(ValueError, message, changed_call, sharder, change)


@on_ranks(2)
def test_a_cpu_mesh_whose_process_group_serves_only_gpus(mesh):
    group = dist.new_group(backend="nccl" if DEVICE == "cuda" else "cuda:gloo")
    sharder = ringattn.ZigzagSharder(DeviceMesh.from_group(group, "cpu"), TOKENS)
    shard = sharder.shard(torch.ones(1, 1, TOKENS, 8), 2)
    for call in [
        partial(ringattn.attention, shard, shard, shard, sharder),
        partial(sharder.unshard, shard, 2),
    ]:
        with pytest.raises(ValueError, match="mesh is for cpu, but its process group communicates on cuda"):
            call()


def test_mistakes_without_a_sharder():
    q, k, v = random_qkv(8)
    for error, message, call in [
        (TypeError, "sharder must be a ringattn.Sharder", lambda: ringattn.attention(q, k, v, True)),
        (
            ValueError,
            "without sharder",
            lambda: ringattn.attention(q, k, v, kv_sharder=ringattn.ZigzagSharder(None, 8)),
        ),
        (ValueError, "value has 7 tokens .* key has 8", lambda: ringattn.attention(q, k, v[:, :, 1:])),
        (ValueError, "query has no tokens", lambda: ringattn.attention(q[:, :, :0], k, v)),
    ]:
        with pytest.raises(error, match=message):
            call()
