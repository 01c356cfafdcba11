"""Every built-in adapter, on its real kernel."""

import math

import pytest
import torch

import ringattn
from ringattn.kernels import registry
from ringattn.testing import check_kernel, run_on_ranks
from tests.kernels.needs import need


@pytest.mark.parametrize("name", registry.BUILT_IN)
def test_it_keeps_the_contract(name):
    need(name)
    check_kernel(name, head_size=512 if name == "cudnn_sparse" else 128)


def natural_log_case(mesh, kernel, strategy, with_lse=True):
    """Weights of 1, 1, 3 and 3. Merged as if in the other base, the two ranks' halves would weigh wrongly."""
    size = 128 if mesh.device_type == "cuda" else 64
    q, k, v = torch.zeros(3, 1, 2, 4, size, device=mesh.device_type, dtype=torch.bfloat16)
    q[..., 0], k[..., 2:, 0], v[..., 2:, 0] = 1, 1, 1
    sharder = ringattn.EquipartitionSharder(mesh, 4)
    shards = [sharder.shard(tensor, 2) for tensor in (q, k, v)]
    options = {"scale": math.log(3), "kernel": kernel, "strategy": strategy}
    if kernel == "indexed":
        options["indices"] = torch.arange(4, device=q.device).expand(1, 2, 4)
    if not with_lse:
        out = ringattn.attention(*shards, sharder, **options)
    else:
        out, lse = ringattn.attention(*shards, sharder, return_lse=True, **options)
        torch.testing.assert_close(lse, torch.full_like(lse, math.log(8)), rtol=0, atol=0.01)
    torch.testing.assert_close(out[..., 0], torch.full_like(out[..., 0], 0.75), rtol=0, atol=0.01)


# The one that takes only a latent has its LSE checked in `test_indexer.py`.
@pytest.mark.parametrize("name", [name for name in registry.BUILT_IN if name != "cudnn_sparse"])
def test_its_lse_is_a_natural_logarithm(name):
    need(name)
    for strategy in ("ulysses",) if name == "sage" else ("ring", "allgather", "ulysses"):
        run_on_ranks(natural_log_case, 2, name, strategy, name != "sage")
