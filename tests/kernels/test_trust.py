"""What `"auto"` takes, refuses and warns about on GPUs and releases that are only mocked here."""

import sys
import warnings
from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

import ringattn
from ringattn.kernels import configure, registry
from ringattn.kernels.adapters.triton.tilings import _HOPPER, _SMALL, tilings
from ringattn.kernels.contract import OPTIONS, Problem
from ringattn.kernels.modifiers import Modifiers
from ringattn.kernels.vetting import conformance
from ringattn.runtime.compute import Compute
from ringattn.tensors import hardware, triton_support
from ringattn.testing import run_on_ranks
from tests.cases import DEVICE, ON_GPU, Case, Side, check_on_rank
from tests.kernels.gpus import GPUS, pretend
from tests.kernels.stand_ins import adapter_on, stand_in

CUDA = torch.device("cuda")
OPTIONAL = ("flash_attn_4", "flash_attn_3", "flash_attn_2", "xformers", "sage")


def problem(dtype=torch.bfloat16, size=128, **fields):
    return Problem(device=CUDA, dtype=dtype, head_size=size, **{"value_size": size} | fields)


@contextmanager
def machine(gpu, releases=None, installed=(), failing=(), compiler=True, headers=True):
    """Yields the names of the kernels whose self-checks have run. Those in `failing` fail theirs."""
    checked = []

    @cache
    def built_in(name):
        def load():
            if name in OPTIONAL and name not in installed:
                raise ModuleNotFoundError(name)

        kernel = configure(name)
        kernel.load = load
        return kernel

    def first_fault(kernel, problem):
        checked.append(kernel.name)
        return "dq is off." if kernel.name in failing else None

    def get_current_target():
        if not headers:
            raise RuntimeError("Python.h: No such file")

    driver = SimpleNamespace(active=SimpleNamespace(get_current_target=get_current_target))
    with (
        pretend(gpu, releases),
        patch.object(registry, "built_in", built_in),
        patch.object(registry, "first_fault", first_fault),
        patch.object(triton_support, "import_module", lambda name: SimpleNamespace(driver=driver)),
        patch.object(triton_support, "shutil", SimpleNamespace(which=lambda name: compiler and name)),
    ):
        yield checked


def auto(*args, **fields):
    return registry.fastest(problem(*args, **fields)).name


@pytest.mark.parametrize("gpu", ["H100", "H200"])
def test_where_it_has_been_run_nothing_is_checked(gpu):
    with machine(gpu) as checked, patch.object(triton_support, "self_check", checked.append):
        assert [auto(), auto(ragged=True), auto(size=160), auto(options=("mask_mod",)), auto(size=512)] == [
            *("cudnn", "triton", "torch_flash", "flex", "triton")
        ]
        assert triton_support.suits_triton(CUDA, torch.bfloat16)
        half, single = torch.empty(1, 1, 1, 128, dtype=torch.bfloat16), torch.empty(1, 1, 1, 256)
        tiles = [tilings(tensor, tensor, Modifiers(1.0)) for tensor in (half, single)]
        assert tiles == [_HOPPER[128, 128], _SMALL]
        assert not checked
    with machine(gpu, installed=["flash_attn_4"]) as checked:
        assert (auto(), checked) == ("flash_attn_4", [])


@pytest.mark.skipif(not ON_GPU, reason="needs a CUDA GPU")
def test_this_gpu_and_its_releases_are_recognized():
    properties, found = torch.cuda.get_device_properties(CUDA), hardware.release
    assert hardware.gpu(CUDA).capability == (properties.major, properties.minor)
    assert hardware.numbers(found("cudnn"))[0] >= 8
    assert triton_support.unavailable_reason(CUDA) is None
    assert triton_support.self_check(CUDA) is None


@pytest.mark.parametrize(
    ("gpu", "releases", "installed", "order"),
    [
        ("H100", {"torch": "2.13.0"}, [], "cudnn triton torch_flash efficient flex"),
        ("GH200", {}, [], "cudnn triton torch_flash efficient flex"),
        ("A100", {}, ["flash_attn_2"], "torch_flash flash_attn_2 triton efficient flex"),
        ("RTX 4090", {}, [], "torch_flash triton efficient flex"),
        ("B200", {}, ["flash_attn_4"], "flash_attn_4 cudnn torch_flash triton efficient flex"),
        ("RTX 5090", {}, ["flash_attn_4"], "torch_flash triton efficient flex"),
        ("V100", {}, ["flash_attn_2"], "efficient"),
        ("T4", {}, [], "efficient"),
        ("MI300X", {}, ["flash_attn_4", "flash_attn_3"], "triton flex"),
    ],
)
def test_elsewhere_auto_goes_on_until_a_self_check_passes(gpu, releases, installed, order):
    order = order.split()
    for count, expected in enumerate([*order, "math"]):
        with (
            machine(gpu, releases, installed, failing=order[:count]) as checked,
            warnings.catch_warnings(record=True, action="always") as caught,
        ):
            assert auto(torch.float16) == auto(torch.float16, flops=2e13) == expected
        assert checked == order[: count + 1]
        assert ["failed its self-check: dq is off" in str(w.message) for w in caught] == [True] * count


@pytest.mark.parametrize(
    ("releases", "fields", "name"),
    [
        ({"cudnn": 92100}, {}, "cudnn"),
        ({"triton": "3.7.0"}, {"ragged": True}, "triton"),
        ({"triton": "3.60.0"}, {"options": ("score_mod",)}, "flex"),
        ({"flash-attn-4": "4.0.0b44"}, {"ragged": True}, "flash_attn_4"),
    ],
)
def test_another_release_has_only_its_own_kernel_checked(releases, fields, name):
    with machine("H100", releases, installed=[name]) as checked:
        assert (auto(**fields), auto(size=160), checked) == (name, "torch_flash", [name])


@pytest.mark.parametrize(
    ("gpu", "fields", "installed", "name"),
    [
        ("H100", {"size": 256}, [], "cudnn"),
        ("H100", {"size": 256}, ["flash_attn_4"], "cudnn"),
        ("H100", {"size": 256, "ragged": True}, ["flash_attn_4"], "flash_attn_4"),
        ("H100", {"size": 192, "value_size": 128}, [], "cudnn"),
        ("H100", {"size": 192, "value_size": 128}, ["flash_attn_4"], "flash_attn_4"),
        ("H100", {"size": 192, "value_size": 128, "ragged": True}, [], "triton"),
        ("A100", {"size": 192, "value_size": 128}, [], "torch_flash"),
    ],
)
def test_large_heads_take_a_fast_kernel(gpu, fields, installed, name):
    with machine(gpu, installed=installed) as checked:
        assert (auto(**fields), checked) == (name, [name] * (gpu != "H100"))


@pytest.mark.parametrize(("layers", "name"), [(1, "flash_attn_4"), (9, "triton")])
def test_a_mask_that_would_take_many_calls_stays_on_the_triton_kernel(layers, name):
    with machine("H100", installed=["flash_attn_4"]):
        assert auto(ragged=True, flops=3e12, layers=layers) == name


SOFTCAP = problem(options=("softcap",))


@pytest.mark.parametrize(
    ("gpu", "releases", "name", "asked", "reason"),
    [
        ("H100", {"flash-attn-4": "4.0.0b8"}, "flash_attn_4", SOFTCAP, "b8 ignores softcap in backward"),
        (
            "H100",
            {"cudnn": 91002},
            "cudnn",
            problem(),
            r"cuDNN is 9\.10\.2, and its attention needs 9\.15\.1",
        ),
        ("H100", {"cudnn": 8907}, "cudnn", problem(), r"cuDNN is 8\.9\.7"),
        ("H100", {"cudnn": None}, "cudnn", problem(), "has no cuDNN"),
        ("RTX 5090", {}, "cudnn", problem(), "compute capability 12"),
        ("B200", {}, "cudnn", problem(size=256), "above 128 only on compute capability 9"),
        ("RTX 3090", {}, "torch_flash", problem(value_size=200), "no backward for head sizes 200 to 224"),
        ("RTX 3090", {}, "torch_flash", problem(size=200), "no backward for head sizes 200 to 224"),
        ("RTX 4090", {}, "flash_attn_2", problem(size=224), "no backward for head sizes 200 to 224"),
        ("RTX 5090", {}, "torch_flash", problem(size=208), "no backward for head sizes 200 to 224"),
        ("B200", {"sageattention": "2.2.0"}, "sage", problem(backward=False), "compute capability 10"),
        ("V100", {}, "efficient", problem(), "no bfloat16 kernel"),
        ("T4", {}, "efficient", problem(), "no bfloat16 kernel"),
        ("MI300X", {}, "efficient", problem(), "log-sum-exp"),
        ("MI300X", {}, "torch_flash", problem(), "log-sum-exp"),
        *(("MI300X", {}, n, problem(), "not run on ROCm") for n in ("flash_attn_4", "flash_attn_3", "cudnn")),
    ],
)
def test_a_known_fault_is_refused_even_by_name(gpu, releases, name, asked, reason):
    renamed = configure(name)
    renamed.name = "mine"
    with machine(gpu, releases, installed=[name]):
        assert registry.fastest(asked).name != name
        for kernel in (name, renamed):
            with (
                patch("ringattn.kernels.adapters.sdpa._dispatched", lambda problem: []),
                pytest.raises(ValueError, match=f"{reason}.*These can: .*'math'"),
            ):
                registry.choose(kernel, asked)


@pytest.mark.parametrize(
    ("gpu", "releases", "name", "asked"),
    [
        ("H100", {"flash-attn-4": "4.0.0b8"}, "flash_attn_4", problem(options=("softcap",), backward=False)),
        ("H100", {"flash-attn-4": "4.0.0b10"}, "flash_attn_4", SOFTCAP),
        ("H100", {"flash-attn-4": "4.0.0"}, "flash_attn_4", SOFTCAP),
        ("H100", {"cudnn": 91501}, "cudnn", problem()),
        ("A100", {}, "torch_flash", problem(size=200)),
        ("RTX 3090", {}, "torch_flash", problem(size=200, backward=False)),
        ("RTX 3090", {}, "torch_flash", problem(size=256)),
    ],
)
def test_what_lies_beside_a_fault_is_taken(gpu, releases, name, asked):
    with machine(gpu, releases, installed=[name]):
        assert registry.choose(name, asked).name == name


def test_the_flash_attn_cute_of_flash_attn_2_is_refused(qkv):
    interface = SimpleNamespace(_flash_attn_fwd=lambda q, k, v, softcap=None: None, _flash_attn_bwd=None)
    with pytest.raises(ValueError, match=r"flash-attn 2\.8; install flash-attn-4"):
        ringattn.attention(*qkv, kernel=adapter_on("flash_attn_4", {"flash_attn.cute.interface": interface}))


@pytest.mark.parametrize(
    ("lacks", "advice"), [("compiler", "install gcc"), ("headers", "development headers")]
)
def test_where_triton_cannot_build_its_launchers_nothing_uses_it(lacks, advice):
    with machine("H100", **{lacks: False}):
        assert [auto(), auto(ragged=True), auto(options=("mask_mod",))] == ["cudnn", "torch_flash", "math"]
        assert advice in registry.judge("triton", problem()).reason
        with pytest.warns(UserWarning, match=f"merges and packs in plain torch.*{advice}") as caught:
            assert not any(triton_support.suits_triton(CUDA, torch.bfloat16) for _ in range(2))
        assert len(caught) == 1


def test_a_triton_that_does_not_import_is_named():
    with pretend("A100"), patch.dict(sys.modules, {"triton.runtime": None}):
        assert triton_support.unavailable_reason(CUDA).endswith("install triton")


@pytest.mark.filterwarnings("ignore:ringattn merges")
@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize("fault", [None, "a wrong output"])
def test_merges_take_triton_where_it_was_run_or_passes(gpu, fault):
    with machine(gpu), patch.object(triton_support, "self_check", lambda device: fault):
        expected = gpu in ("H100", "H200") or (gpu not in ("V100", "T4") and not fault)
        assert triton_support.suits_triton(CUDA, torch.float16) == expected


@pytest.mark.parametrize("option", [o for o in OPTIONS if "_mod" not in o])
def test_the_self_check_notices_an_ignored_modifier(option):
    field = {"alibi_slopes": "alibi", "holes": "valid_keys", "dropout": "dropout_p", "attn_mask": "mask"}
    field = (field | {"attn_mask gradient": "mask_grad", "latent": "is_latent"}).get(option, option)
    options = (option, "indices") if option == "latent" else (option,)
    asked = Problem(
        device=torch.device(DEVICE), dtype=torch.float32, head_size=8, value_size=8, options=options
    )
    kernel, sound = configure("math"), configure("math")
    assert conformance.first_fault(kernel, asked) is None
    kernel.backward = lambda *args, blocks, modifiers: sound.backward(
        *args, blocks=blocks, modifiers=modifiers._replace(**{field: modifiers._field_defaults[field]})
    )
    assert conformance.first_fault(kernel, asked).startswith(option)


def test_a_registered_copy_of_a_built_in_kernel_is_checked_too():
    kernel = configure("torch_flash")
    kernel.name, kernel.seconds = "mine", lambda problem: 0
    ringattn.register_kernel(kernel)
    with machine("A100", failing=["mine"]), pytest.warns(UserWarning, match="leaves out 'mine'"):
        assert auto() == "torch_flash"


def attend_with_a_faulty_gpu_on_rank_1(mesh):
    kernel, built_in = stand_in("flash_attn_2"), registry.built_in
    kernel.seconds = lambda problem: 0
    if mesh.get_rank() == 1:
        backward = kernel.backward
        kernel.backward = lambda *args, **kwargs: tuple(2 * grad for grad in backward(*args, **kwargs))
    with (
        patch.object(registry, "built_in", lambda name: kernel if name == kernel.name else built_in(name)),
        patch("tests.cases._calls_by_tuning", {}),
        patch("ringattn.api.call.Compute", wraps=Compute) as compute,
        warnings.catch_warnings(record=True, action="always") as caught,
    ):
        check_on_rank(mesh, Case(Side(12), dtype=torch.float32, options={"is_causal": True}))
    has_warned = any("failed its self-check" in str(warning.message) for warning in caught)
    return compute.call_args.args[0] is kernel, has_warned


def test_a_rank_whose_self_check_fails_takes_another_kernel_and_all_are_exact():
    assert run_on_ranks(attend_with_a_faulty_gpu_on_rank_1, 2) == [(True, False), (False, True)]


def warnings_for(asked, *args, **options):
    with machine(*args, **options), warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(2):
            registry.choose("auto", asked)
    return [str(warning.message) for warning in caught]


@pytest.mark.parametrize(
    ("asked", "gpu", "options", "parts"),
    [
        (problem(size=512), "H100", {}, ["'triton', several times slower", "not 512"]),
        (problem(size=576, value_size=512), "H100", {}, ["cudnn: it takes head sizes"]),
        (problem(size=512), "A100", {}, ["'efficient', several times slower", "not 512"]),
        (SOFTCAP, "A100", {"compiler": False}, ["does not take softcap", "install flash-attn."]),
        (problem(options=("dropout",)), "H100", {"compiler": False}, ["No fused kernel", "install gcc"]),
        (problem(flops=1), "V100", {}, ["No fused kernel", "use float16"]),
        (problem(torch.float64), "H100", {}, ["No fused kernel", "not float64"]),
    ],
)
def test_a_slow_kernel_warns_once_with_the_reason(asked, gpu, options, parts):
    [message] = warnings_for(asked, gpu, **options)
    assert [part for part in parts if part not in message] == []
    assert ("install" in message) == any("install" in part for part in parts)


@pytest.mark.parametrize(
    ("asked", "gpu", "installed"),
    [
        *((problem(torch.float16, ragged=ragged), gpu, []) for gpu in GPUS for ragged in (False, True)),
        (problem(size=256), "H100", []),
        (problem(size=192, value_size=128), "H100", []),
        (problem(size=192, value_size=128, ragged=True), "H100", []),
        (problem(size=512, flops=1e9), "H100", []),
        (problem(torch.float32), "H100", []),
        (problem(torch.float32, options=("softcap",)), "H100", []),
        (problem(options=("mask_mod",)), "H100", []),
        (SOFTCAP, "H100", []),
        (problem(size=16), "H100", []),
    ],
)
def test_a_usual_speed_does_not_warn(asked, gpu, installed):
    assert warnings_for(asked, gpu, installed=installed) == []
