"""For tests that run other projects' Triton kernels."""

from importlib.metadata import version
from importlib.util import find_spec
from unittest.mock import patch

import pytest
import torch
from packaging.version import Version


def require(**packages):
    """Skip without these modules. Only the ranks import them, since an import may start CUDA."""
    for module, package in packages.items():
        if not find_spec(module):
            pytest.skip(f"needs the package {package}")


def require_fla():
    require(fla="fla-core")
    if torch.cuda.get_device_capability()[0] == 9 and Version(version("triton")) < Version("3.7.1"):
        pytest.skip("needs the package triton at 3.7.1 or later, as fla's gated backward does on Hopper")


def first_configuration():
    """Triton's autotuner would take minutes. Inside this it keeps the first configuration that runs."""
    from triton.runtime.autotuner import Autotuner

    bench, found = Autotuner._bench, {}

    def bench_until_one_runs(tuner, *args, config, **meta):
        if found.get(tuner) is not tuner.nargs:  # Each launch has its own `nargs`.
            times = bench(tuner, *args, config=config, **meta)
            if times[0] < float("inf"):
                found[tuner] = tuner.nargs
            return times
        return [float("inf")] * 3

    return patch.multiple(Autotuner, _bench=bench_until_one_runs, check_disk_cache=_without_disk_cache)


def _without_disk_cache(tuner, key, configs, benchmark):
    """A choice made here must not be kept for real runs."""
    benchmark()
    return False
