"""A user's plain function or module as the kernel."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import ringattn
from ringattn.testing import reference, run_on_ranks
from tests.cases import DEVICE, STRATEGIES, Case, Side, actual, check, check_on_rank
from tests.kernels.samples import TwoMethods, base_2_lse, detached_lse, with_lse, without_lse

PACKED = Case(Side(21, cu_seqlens=[0, 4, 21]), options={"is_causal": True, "scale": 0.3})


class Gated(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(()))
        self.dropout = nn.Dropout(dropout)

    def forward(self, q, k, v, *, is_causal, scale):
        out, lse = with_lse(q, k, v, is_causal=is_causal, scale=scale)
        return self.dropout(out) * self.gain, lse


class LseWithoutGradient(torch.autograd.Function):
    """As flash-attn's: the log-sum-exp seems differentiable, and backward ignores its gradient."""

    @staticmethod
    def forward(ctx, lse):
        return lse.clone()

    @staticmethod
    def backward(ctx, grad):
        return None


def silently_dropped(q, k, v, **mask):
    out, lse = with_lse(q, k, v, **mask)
    return out, LseWithoutGradient.apply(lse)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_with_an_lse_it_serves_every_strategy(strategy):
    case = PACKED.but(strategy=strategy, kernel=with_lse)
    windowed = case.but(options={"window_size": (4, 2)}, sinks=True, lse=True)
    check(4, case, windowed, case.but(kernel=Gated().requires_grad_(False)), case.but(kernel=TwoMethods()))


def only_ulysses(mesh, kernel, reason):
    for strategy in ("ring", "allgather"):
        with pytest.raises(ValueError, match=f"{reason}.*Use strategy='ulysses'"):
            actual(mesh, PACKED.but(strategy=strategy, kernel=kernel))
    check_on_rank(mesh, *(PACKED.but(strategy=strategy, kernel=kernel) for strategy in ("ulysses", "auto")))


@pytest.mark.parametrize(
    ("kernel", "reason"),
    [
        (without_lse, "returns only the output"),
        (base_2_lse, "Return the natural logarithm"),
        (detached_lse, r"drops the gradient.*Return a differentiable one, or wrap .* ringattn\.Kernel"),
        (silently_dropped, "drops the gradient"),
    ],
)
def test_without_a_usable_lse_it_serves_ulysses(kernel, reason):
    run_on_ranks(only_ulysses, 2, kernel, reason)


def ring_inference(mesh):
    q, k, v = torch.randn(3, 1, 2, 10, 8, generator=torch.Generator().manual_seed(0)).double().to(DEVICE)
    sharder = ringattn.ZigzagSharder(mesh, 10)
    shards = [sharder.shard(tensor, 2) for tensor in (q, k, v)]
    out = ringattn.attention(*shards, sharder, strategy="ring", kernel=detached_lse)
    torch.testing.assert_close(out, sharder.shard(reference(q, k, v), 2))


def test_inference_needs_no_gradient_of_the_lse():
    run_on_ranks(ring_inference, 2)


def changes_keys(q, k, v, **mask):
    return with_lse(q, k.mul_(2), v, **mask)


def ignores(keyword, value):
    return lambda q, k, v, **mask: without_lse(q, k, v, **mask | {keyword: value})


def closure_over(weight):
    return lambda q, k, v, **mask: without_lse(q, k, v, **mask) * weight


REFUSALS = {
    "signature": (lambda q, k, v: v, {}, r"calling it as f\(q, k, v, is_causal=.*raised TypeError"),
    "shape": (lambda q, k, v, **_: v.transpose(1, 2), {}, r"returned shapes .* as out or \(out, lse\)"),
    "nothing": (lambda q, k, v, **_: None, {}, "returned shapes"),
    "NaN": (lambda q, k, v, **_: v * torch.nan, {}, "not finite"),
    "in place": (changes_keys, {}, "changes its inputs; clone them"),
    "module": (Gated(), {}, "would get no gradient; apply them outside it, or freeze them"),
    "closure": (closure_over(torch.ones((), requires_grad=True)), {}, "would get no gradient"),
    "random": (Gated(0.1).requires_grad_(False), {}, "it is random.*use dropout_p"),
    "detached": (torch.no_grad()(without_lse), {}, r"no gradient; call it under torch\.no_grad"),
    "is_causal": (ignores("is_causal", False), {"is_causal": True}, "does not apply is_causal"),
    "scale": (ignores("scale", None), {"scale": 2.0}, "does not apply scale"),
    "softcap": (with_lse, {"softcap": 5.0}, "does not take softcap. These can: .*'math'"),
    "dropout": (with_lse, {"dropout_p": 0.1}, "does not take dropout"),
    "attn_mask": (with_lse, {"attn_mask": torch.ones(12, 12, device=DEVICE)}, "does not take attn_mask"),
    "alibi": (with_lse, {"alibi_slopes": torch.ones(4, device=DEVICE)}, "does not take alibi_slopes"),
    "mask_mod": (with_lse, {"mask_mod": lambda b, h, i, j: i > j}, "does not take mask_mod"),
    "score_mod": (with_lse, {"score_mod": lambda s, b, h, i, j: s}, "does not take score_mod"),
    "return_lse": (without_lse, {"return_lse": True}, "return_lse and sinks need one.*Drop them"),
    "sinks": (without_lse, {"sinks": torch.ones(4, device=DEVICE)}, "return_lse and sinks need one"),
    "window": (without_lse, {"window_size": (3, 0)}, "several calls a query.*Use another kernel"),
}


@pytest.mark.parametrize("name", REFUSALS)
def test_it_is_refused_with_the_mend(qkv, name):
    kernel, options, message = REFUSALS[name]
    with pytest.raises(ValueError, match=message):
        ringattn.attention(*qkv, kernel=kernel, **options)


@pytest.mark.parametrize("name", ["module", "closure", "detached"])
def test_no_grad_mends_it(qkv, name):
    with torch.no_grad():
        torch.testing.assert_close(ringattn.attention(*qkv, kernel=REFUSALS[name][0]), reference(*qkv))


@pytest.mark.parametrize("name", ["is_causal", "scale"])
def test_a_keyword_that_the_call_does_not_need_may_be_ignored(qkv, name):
    torch.testing.assert_close(ringattn.attention(*qkv, kernel=REFUSALS[name][0]), reference(*qkv))


def test_a_module_is_refused_when_only_it_trains(qkv):
    with pytest.raises(ValueError, match="would get no gradient"):
        ringattn.attention(*(tensor.detach() for tensor in qkv), kernel=Gated())


@pytest.mark.parametrize(
    ("change", "message"), [(nn.Module.train, "it is random"), (nn.Module.requires_grad_, "no gradient")]
)
def test_a_module_that_changes_is_probed_again(qkv, change, message):
    module = Gated(0.5).requires_grad_(False).eval()
    with ringattn.use_kernel(module):
        torch.testing.assert_close(ringattn.attention(*qkv), reference(*qkv))
        change(module)
        with pytest.raises(ValueError, match=message):
            ringattn.attention(*qkv)


class Counted:
    calls = 0

    def attend(self, q, k, v, **mask):
        self.calls += 1
        torch.rand(1)
        return with_lse(q, k, v, **mask)


@torch.no_grad()
def test_it_is_probed_once_whatever_the_sharder(qkv):
    counted = Counted()
    ringattn.attention(*qkv, ringattn.ZigzagSharder(None, 12), kernel=counted.attend)
    counted.calls = 0
    ringattn.attention(*qkv, ringattn.ZigzagSharder(None, 12), kernel=counted.attend)
    assert counted.calls == 1


def test_the_probe_leaves_the_random_state(qkv):
    counted, draws = Counted(), []
    for _ in range(2):
        torch.manual_seed(0)
        ringattn.attention(*qkv, kernel=counted.attend)
        draws.append(torch.rand(1))
    assert draws[0] == draws[1]


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_first_use_under_checkpointing(qkv, reentrant):
    kernel = Counted().attend
    out = checkpoint(lambda *t: ringattn.attention(*t, kernel=kernel), *qkv, use_reentrant=reentrant)
    out.sum().backward()
    torch.testing.assert_close([t.grad for t in qkv], list(torch.autograd.grad(reference(*qkv).sum(), qkv)))
