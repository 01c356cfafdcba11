"""Where one device would run a Mamba layer as one kernel, the shards give that kernel's result."""

import sys
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F

from ringattn.testing import run_on_ranks
from scripts.census.batches import make_batches
from scripts.census.compare import mean_over_ranks, step, worst_error
from tests.cases import ON_GPU, on_ranks
from tests.fused import first_configuration, require
from tests.integrations.transformers.families import Pair


def _convolved(x, weight, bias):
    return F.silu(F.conv1d(F.pad(x, (weight.shape[-1] - 1, 0)), weight, bias, groups=len(weight)))


def _state_space(x, dt, A, B, C):
    """Inputs are `[batch, tokens, channels]`, and `B` and `C` have a state's size behind that."""
    state, outputs = 0, []
    for t in range(x.shape[1]):
        state = (dt[:, t, :, None] * A).exp() * state + (dt * x)[:, t, :, None] * B[:, t]
        outputs.append((state * C[:, t]).sum(-1))
    return torch.stack(outputs, 1)


def mamba2_kernel(projected, weight, bias, dt_bias, A, D, headdim, ngroups, **given):
    """A stand-in, which like the kernel gates first and then normalizes each group."""
    width = len(A) * headdim
    z, mixed, dt = projected.split([width, len(weight), len(A)], -1)
    mixed = _convolved(mixed.mT, weight[:, None], bias).mT
    x = mixed[..., :width]
    B, C = mixed[..., width:].unflatten(-1, (2, ngroups, -1)).repeat_interleave(width // ngroups, 3).unbind(2)
    dt = F.softplus(dt + dt_bias).clamp(*given["dt_limit"])
    dt, A, D = (each.repeat_interleave(headdim, -1) for each in (dt, A, D))
    y = (_state_space(x, dt, A[:, None], B, C) + D * x) * F.silu(z)
    if given["rmsnorm_weight"] is not None:
        y = y.unflatten(-1, (ngroups, -1))
        y = (y / (y.square().mean(-1, keepdim=True) + given["rmsnorm_eps"]).sqrt()).flatten(2)
        y = y * given["rmsnorm_weight"]
    return F.linear(y, given["outproj_weight"], given["outproj_bias"])


def mamba1_kernel(xz, weight, bias, x_proj, dt_proj, out_proj, out_bias, A, B, C, D, delta_bias, **_):
    x, z = xz.chunk(2, 1)
    x = _convolved(x, weight, bias).mT
    dt, B, C = (x @ x_proj.T).tensor_split([dt_proj.shape[1], -A.shape[1]], -1)
    y = _state_space(x, F.softplus(dt @ dt_proj.T + delta_bias), A, B[:, :, None], C[:, :, None])
    return F.linear((y + D * x) * F.silu(z.mT), out_proj, out_bias)


@on_ranks(2)
def test_with_stand_ins_for_the_kernels(mesh):
    for name, changes in [
        ("Mamba2ForCausalLM", {"n_groups": 2}),
        (
            "FalconH1ForCausalLM",
            {"mamba_n_groups": 2, "mamba_rms_norm": True, "mamba_norm_before_gate": True},
        ),
        ("FalconH1ForCausalLM", {"mamba_rms_norm": False}),
        ("MambaForCausalLM", {}),
    ]:
        pair = Pair(mesh, name, **changes)
        kernel = {"mamba2_split_conv1d_scan_combined": mamba2_kernel, "mamba_inner_fn": mamba1_kernel}
        with patch.dict(vars(sys.modules[type(pair.model).__module__]), kernel):
            for kind in ("padded", "packed"):
                pair.check(*make_batches(pair.reference, kind, None), (None, False))


def _with_mamba_ssm(mesh):
    with first_configuration():
        pair = Pair(mesh, "Mamba2ForCausalLM", n_groups=2, state_size=16, chunk_size=64, num_hidden_layers=2)
        batch, _ = make_batches(pair.reference, "plain", None, length=200)
        actual = mean_over_ranks(step(pair.model, pair.cp.shard_batch(batch)))
        error, name = worst_error(actual, step(pair.reference, batch))
    print(f"Mamba 2: {error:.1e}")
    assert error < 2e-2, (name, error)  # The kernels multiply in TF32.


@pytest.mark.skipif(not ON_GPU, reason="needs a CUDA GPU")
def test_with_mamba_ssm():
    require(mamba_ssm="mamba-ssm", causal_conv1d="causal-conv1d")
    run_on_ranks(_with_mamba_ssm, 2, timeout=400)
