"""The adapters whose packages need a GPU and a build, against stand-ins for those packages."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

import ringattn
from ringattn.kernels import configure, registry
from ringattn.testing import check_kernel, reference, run_on_ranks
from tests.cases import Case, Side, check_on_rank
from tests.kernels import stand_ins
from tests.kernels.stand_ins import RELEASES, adapter_on, stand_in
from tests.kernels.test_built_in import natural_log_case


@pytest.mark.parametrize("release", RELEASES)
def test_it_keeps_the_contract(release):
    check_kernel(stand_in(release), dtype=torch.float64, head_size=8)


def across_ranks(mesh, release):
    kernel = stand_in(release)
    if release == "sage 1":
        with pytest.raises(ValueError, match=r"no usable log-sum-exp.*release 2.*strategy='ulysses'"):
            natural_log_case(mesh, kernel, "ring", with_lse=False)
        natural_log_case(mesh, kernel, "ulysses", with_lse=False)
        return
    for strategy in ("ring", "allgather", "ulysses"):
        natural_log_case(mesh, kernel, strategy)
        if kernel.supports.backward:
            options = {"is_causal": True, "window_size": (6, 0)}
            side = Side(23, cu_seqlens=[0, 5, 23])
            check_on_rank(mesh, Case(side, strategy=strategy, kernel=kernel, options=options, lse=True))


@pytest.mark.parametrize("release", RELEASES)
def test_across_ranks(release):
    run_on_ranks(across_ranks, 2, release)


@pytest.mark.parametrize(
    ("release", "sizes"),
    [
        ("flash_attn_2", (24, 16)),
        ("flash_attn_2", (8, 16)),
        ("flash_attn_3 operators", (24, 16)),
        ("flash_attn_4", (192, 128)),
    ],
)
@pytest.mark.parametrize("heads", [(2, 2), (6, 2)])
def test_values_may_have_another_size_than_keys(release, sizes, heads):
    case = Case(Side(23), kernel=stand_in(release), heads=heads, sizes=sizes, options={"is_causal": True})
    check_on_rank(None, case)
    check_on_rank(None, case.but(queries=Side(23, cu_seqlens=[0, 5, 23]), lse=True))


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("smooth_k", [False, True])
@pytest.mark.parametrize("tokens", [1, 64, 65, 130])
def test_sage_1_takes_any_length(tokens, is_causal, smooth_k):
    q, k, v = torch.randn(3, 1, 2, tokens, 8, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    kernel = adapter_on("sage", stand_ins.sage_1(), smooth_k=smooth_k)
    out = ringattn.attention(q, k, v, is_causal=is_causal, kernel=kernel)
    torch.testing.assert_close(out, reference(q, k, v, is_causal=is_causal))


def test_sage_refuses_to_train(qkv):
    with pytest.raises(ValueError, match=r"no backward; call it under torch\.no_grad"):
        ringattn.attention(*qkv, kernel=stand_in("sage 2"))


def test_settings_reach_the_package(qkv):
    modules = stand_ins.flash_attn_3_functions() | stand_ins.xformers() | stand_ins.sage_2()
    margins = {"forward_settings": {"sm_margin": 4}, "backward_settings": {"sm_margin": 8}}
    for name, settings in (("flash_attn_3", margins), ("xformers", {"op": ("FwOp", "BwOp")})):
        ringattn.attention(*qkv, kernel=adapter_on(name, modules, **settings)).sum().backward()
    sage = adapter_on("sage", modules, variant="sageattn_qk_int8_pv_fp8_cuda", pv_accum_dtype="fp32")
    with torch.no_grad():
        ringattn.attention(*qkv, kernel=sage)
    assert modules["flash_attn_interface"].margins == {("forward", 4), ("backward", 8)}
    assert modules["xformers.ops.fmha"].ops == {"FwOp", "BwOp"}
    assert modules["sageattention"].accumulators == {"fp32"}


def test_flash_attn_2_follows_deterministic_mode(qkv):
    modules = stand_ins.flash_attn_2()
    kernel = adapter_on("flash_attn_2", modules)
    for mode in (True, False):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch, "are_deterministic_algorithms_enabled", lambda mode=mode: mode)
            ringattn.attention(*qkv, kernel=kernel).sum().backward()
        assert modules["flash_attn.flash_attn_interface"].deterministic is mode


ONLY_CUTE = {"flash_attn": SimpleNamespace(__path__=[]), "flash_attn.flash_attn_interface": None}


@pytest.mark.parametrize(
    ("name", "modules", "settings", "message"),
    [
        ("flash_attn_2", stand_ins.flash_attn_2("2.6.3"), {}, "upgrade it to 2.7"),
        ("flash_attn_2", ONLY_CUTE, {}, "ModuleNotFoundError"),
        ("flash_attn_3", stand_ins.flash_attn_3_functions(), {"forward_settings": {"x": 1}}, "no setting x"),
        ("xformers", {"xformers.ops.fmha": SimpleNamespace()}, {}, "AttributeError"),
        (
            "sage",
            stand_ins.sage_1(),
            {"variant": "sageattn_qk_int8_pv_fp8_cuda"},
            "no attribute 'sageattn_qk",
        ),
        ("sage", stand_ins.sage_2(), {"pv_accum_dtype": "fp32"}, r"not \['pv_accum_dtype'\]"),
        ("sage", stand_ins.sage_2(), {"sm_scale": 2.0}, r"not \['sm_scale'\]"),
    ],
)
def test_a_release_that_cannot_serve_says_why(qkv, name, modules, settings, message):
    with torch.no_grad(), pytest.raises(ValueError, match=f"unavailable.*{message}"):
        ringattn.attention(*qkv, kernel=adapter_on(name, modules, **settings))


def test_configure_refuses_what_it_does_not_know():
    with pytest.raises(ValueError, match="expected one of 'flash_attn_4'"):
        configure("flash")
    with pytest.raises(TypeError, match="'xformers' has op"):
        configure("xformers", ops=None)
    with pytest.raises(TypeError, match="'cudnn' has none"):
        configure("cudnn", tile=2)


def chosen_with(monkeypatch, kernel):
    built_in = registry.built_in
    monkeypatch.setattr(registry, "built_in", lambda name: kernel if name == kernel.name else built_in(name))
    fits = ringattn.list_kernels(
        device="cpu", dtype=torch.float32, head_size=8, backward=kernel.supports.backward
    )
    assert next(fit.fits for fit in fits if fit.name == kernel.name)
    return next(fit.name for fit in fits if fit.chosen)


@pytest.mark.parametrize("release", ["flash_attn_2", "flash_attn_3 operators", "xformers"])
def test_auto_takes_it_only_after_a_self_check(monkeypatch, release):
    sound, broken = stand_in(release), stand_in(release)
    assert chosen_with(monkeypatch, sound) == sound.name
    backward = broken.backward
    broken.backward = lambda *args, **kwargs: tuple(2 * grad for grad in backward(*args, **kwargs))
    with pytest.warns(UserWarning, match=f"leaves out '{broken.name}'.*self-check.*dq is off"):
        assert chosen_with(monkeypatch, broken) == "torch_flash"


def test_the_self_check_runs_once(monkeypatch):
    kernel = stand_in("flash_attn_2")
    chosen_with(monkeypatch, kernel)
    calls = stand_ins.Flash.calls
    assert chosen_with(monkeypatch, kernel) == "flash_attn_2"
    assert stand_ins.Flash.calls == calls


def test_auto_never_takes_sage(monkeypatch):
    assert chosen_with(monkeypatch, stand_in("sage 2")) == "torch_flash"


def test_adapters_import_no_package_until_loaded():
    code = """
import sys, torch
packages = "flash_attn", "flash_attn_interface", "sageattention", "xformers", "triton", "matplotlib"
sys.modules.update(dict.fromkeys(packages))
import ringattn.cli
print(len([ringattn.kernels.configure(name) for name in ringattn.kernels.registry.BUILT_IN]))
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.stdout.strip() == str(len(registry.BUILT_IN)), result.stderr
