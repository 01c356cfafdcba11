"""Naming, registering, choosing and explaining kernels."""

import sys
from dataclasses import dataclass
from importlib import import_module

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import ringattn
from ringattn.kernels import registry
from ringattn.kernels.contract import Problem
from ringattn.testing import reference, run_on_ranks
from tests.cases import DEVICE, ON_GPU, STRATEGIES, Case, Side, check
from tests.kernels.samples import Plain, TwoMethods, declared, without_lse

FAST = 1e6  # TFLOP/s


def chosen(**configuration):
    [name] = [fit.name for fit in ringattn.list_kernels(device="cpu", **configuration) if fit.chosen]
    return name


def attend_anew(qkv, **options):
    return ringattn.attention(*qkv, ringattn.ZigzagSharder(None, 12), **options)


@pytest.mark.parametrize(("kernel", "name"), [(Plain(), "plain"), (TwoMethods(), "TwoMethods")])
def test_a_registered_object_runs_by_name(qkv, kernel, name):
    ringattn.register_kernel(kernel)
    out, truth = ringattn.attention(*qkv, is_causal=True, kernel=name), reference(*qkv, is_causal=True)
    torch.testing.assert_close(torch.autograd.grad(out.sum(), qkv), torch.autograd.grad(truth.sum(), qkv))
    assert (kernel.forwards, kernel.backwards) == (1, 1)


def test_registering_a_name_again_replaces_it(qkv):
    kernels = Plain(), Plain()
    for kernel in kernels:
        ringattn.register_kernel(kernel)
        ringattn.attention(*qkv, kernel="plain")
    assert [kernel.forwards for kernel in kernels] == [1, 1]


def test_a_kernel_may_be_a_dataclass(qkv):
    @dataclass
    class Config(Plain):
        forwards: int = 0

    torch.testing.assert_close(ringattn.attention(*qkv, kernel=Config()), reference(*qkv))


@pytest.mark.parametrize(
    ("kernel", "error", "message"),
    [
        (declared("math"), ValueError, "ringattn's own"),
        (declared("auto"), ValueError, "ringattn's own"),
        (Plain, TypeError, "an object with forward and backward"),
        (without_lse, TypeError, "an object with forward and backward"),
    ],
)
def test_bad_registrations(kernel, error, message):
    with pytest.raises(error, match=message):
        ringattn.register_kernel(kernel)


def test_a_declaration_cannot_claim_what_would_never_arrive():
    with pytest.raises(ValueError, match=r"\['attn_mask'\], which would never reach the kernel"):
        ringattn.Support(options=("attn_mask",))
    with pytest.raises(ValueError, match="masks is 'window'"):
        ringattn.Support(masks="window")


def test_bad_kernel_arguments(qkv):
    for use in (lambda kernel: ringattn.attention(*qkv, kernel=kernel), ringattn.use_kernel):
        with pytest.raises(ValueError, match="kernel is 'flash'; expected 'auto' or one of"):
            use("flash")
        for kernel in (3, Plain):
            with pytest.raises(TypeError, match="kernel must be a name"):
                use(kernel)


def test_auto_takes_the_fastest_that_fits(qkv):
    slow, fast = declared("slow", tflops=FAST), declared("fast", tflops=2 * FAST, head_sizes=(64,))
    for kernel in (slow, fast, declared("unrated"), declared("rough", tflops=9 * FAST, approximate=True)):
        ringattn.register_kernel(kernel)
    assert [chosen(head_size=64), chosen(head_size=8), chosen(options=["softcap"])] == [
        "fast",
        "slow",
        "math",
    ]
    ringattn.register_kernel(idle := declared("idle", tflops=FAST, call_seconds=0))
    attend_anew(qkv)
    assert idle.forwards == 1


class ForwardOnly(ringattn.Kernel):
    forward = Plain.forward


class Trainable(torch.nn.Linear):
    forward, backward = TwoMethods.forward, TwoMethods.backward


@pytest.mark.parametrize(
    ("kernel", "reason"),
    [
        (declared(devices=("xpu",)), f"it runs on xpu, not {DEVICE}"),
        (declared(dtypes=(torch.float16,)), "it takes float16, not float64"),
        (declared(head_sizes=range(16, 65, 16)), "it takes head sizes 16 to 64 in steps of 16, not 8"),
        (declared(value_size=False), "it needs one head size for keys and values"),
        (declared(backward=False), "it has no backward"),
        (ForwardOnly(), "it has no backward"),
        (Trainable(1, 1), "its own parameters would get no gradient"),
        ("cudnn", "not float64" if ON_GPU else "it runs on cuda, not cpu"),
    ],
)
def test_a_kernel_that_does_not_fit_says_why_and_which_would(qkv, kernel, reason):
    q, k, v = qkv
    with (
        ringattn.use_kernel(kernel),
        pytest.raises(ValueError, match=f"{reason}.* These can: 'math', 'sdpa'"),
    ):
        ringattn.attention(q, k, v[..., :4])


def test_deterministic_mode_rules_kernels_out(qkv, monkeypatch):
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    with pytest.raises(ValueError, match="it is not deterministic"):
        ringattn.attention(*qkv, kernel=Plain())


@pytest.mark.parametrize(
    ("source", "error"),
    [(None, "ModuleNotFoundError"), ("raise OSError('undefined symbol')", "OSError"), ("", "AttributeError")],
)
def test_a_broken_package_only_makes_its_kernel_unavailable(qkv, tmp_path, monkeypatch, source, error):
    if source is not None:
        (tmp_path / "fragile.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    kernel = declared("fragile", tflops=FAST, call_seconds=0)
    kernel.load = lambda: import_module("fragile").attention
    ringattn.register_kernel(kernel)
    torch.testing.assert_close(attend_anew(qkv), reference(*qkv))
    sys.modules.pop("fragile", None)
    assert kernel.forwards == 0
    assert ringattn.list_kernels()[-1].reason.startswith(f"it is unavailable ({error}")
    with pytest.raises(ValueError, match=f"unavailable .{error}.*These can: .*'math'"):
        ringattn.attention(*qkv, kernel="fragile")


def test_use_kernel_nests_and_yields_to_a_named_kernel(qkv):
    outer, inner = Plain(), Plain()
    with ringattn.use_kernel(outer):
        with ringattn.use_kernel(inner):
            ringattn.attention(*qkv)
            ringattn.attention(*qkv, kernel="math")
        ringattn.attention(*qkv)
    ringattn.attention(*qkv)
    assert (outer.forwards, inner.forwards) == (1, 1)


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_backward_and_recomputation_keep_the_forwards_kernel(qkv, reentrant):
    first, later = Plain(), Plain()
    with ringattn.use_kernel(first):
        if reentrant is None:
            out = ringattn.attention(*qkv)
        else:
            out = checkpoint(ringattn.attention, *qkv, use_reentrant=reentrant)
    with ringattn.use_kernel(later):
        out.sum().backward()
    assert (first.forwards, first.backwards) == (1 if reentrant is None else 2, 1)
    assert (later.forwards, later.backwards) == (0, 0)
    torch.testing.assert_close([t.grad for t in qkv], list(torch.autograd.grad(reference(*qkv).sum(), qkv)))


def test_list_kernels():
    fits = {fit.name: fit for fit in ringattn.list_kernels(device="cpu")}
    assert list(fits) == list(registry.BUILT_IN)
    assert fits["torch_flash"] == ("torch_flash", True, None, True)
    assert fits["math"] == ("math", True, None, False)
    assert fits["cudnn"] == ("cudnn", False, "it runs on cuda, not cpu", False)
    assert chosen(value_size=64) == chosen(options=["holes"]) == "math"


@pytest.mark.parametrize(
    ("configuration", "message"),
    [({"options": ["window"]}, r"options has \['window'\]"), ({"head_size": 0}, "at least 1")],
)
def test_list_kernels_refuses_bad_input(configuration, message):
    with pytest.raises(ValueError, match=message):
        ringattn.list_kernels(**configuration)


def explain_alone(mesh):
    """Only the first rank asks, so it would hang if it communicated."""
    sharder = ringattn.ZigzagSharder(mesh, 16)
    q = torch.ones(1, 2, 8, 8, dtype=torch.float64, device=DEVICE)
    asked = {"strategy": "ring", "softcap": 5.0}, {"kernel": without_lse}
    return [ringattn.explain(q, q, q, sharder, **options) for options in asked if mesh.get_rank() == 0]


def test_explain():
    named, forced = run_on_ranks(explain_alone, 2)[0]
    assert named.startswith("strategy: ring, because it was asked for\n")
    assert all(f"  {strategy}: predicted" in named for strategy in STRATEGIES[:3])
    assert "\nkernel: math\n" in named
    assert "  math: fits" in named
    assert forced.startswith("strategy: ulysses, because the kernel gives no log-sum-exp")
    assert "\nkernel: without_lse\n" in forced


def test_sdpa_follows_sdpa_kernel_from_call_to_call():
    q = torch.ones(1, 2, 8, 64, device=DEVICE, dtype=torch.bfloat16)
    backends = {SDPBackend.FLASH_ATTENTION: "torch_flash", SDPBackend.MATH: "math"}
    if ON_GPU:
        backends |= {SDPBackend.CUDNN_ATTENTION: "cudnn", SDPBackend.EFFICIENT_ATTENTION: "efficient"}
    for backend, name in backends.items():
        with sdpa_kernel(backend):
            assert f"\nkernel: {name}\n" in ringattn.explain(q, q, q, kernel="sdpa")
    with (
        sdpa_kernel(SDPBackend.FLASH_ATTENTION),
        pytest.raises(ValueError, match=r"leaves on \(torch_flash\)"),
    ):
        ringattn.attention(q, q, q, kernel="sdpa", softcap=5.0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("value_size", [64, 32])
def test_sdpa_takes_what_torch_runs(dtype, value_size):
    q, v = (
        torch.ones(1, 2, 128, size, device=DEVICE, dtype=dtype, requires_grad=True)
        for size in (64, value_size)
    )
    node = torch.nn.functional.scaled_dot_product_attention(q, q, v).grad_fn.name().lower()
    problem = Problem(device=q.device, dtype=dtype, head_size=64, value_size=value_size)
    by_torch = next((word for word in ("cudnn", "flash", "efficient") if word in node), "math")
    if by_torch == "cudnn" and value_size != 64:
        by_torch = "flash"  # The adapter for cuDNN does not take this pair of sizes.
    assert registry.choose("sdpa", problem).name.endswith(by_torch)


def test_sdpa_serves_every_strategy():
    case = Case(Side(21), kernel="sdpa", options={"is_causal": True})
    check(4, *(case.but(strategy=strategy) for strategy in STRATEGIES), case.but(mask=("bool", (0, 0, 1, 1))))
