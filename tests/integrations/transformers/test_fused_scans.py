"""Hybrid models with flash-linear-attention's kernels are as exact on shards as on one device."""

import sys
from unittest.mock import patch

import pytest

from ringattn.testing import run_on_ranks
from scripts.census.batches import KINDS, make_batches
from scripts.census.compare import mean_over_ranks, step, worst_error
from tests.cases import ON_GPU
from tests.fused import first_configuration, require_fla
from tests.integrations.transformers.families import Pair

SCANS = {
    "Qwen3_5ForCausalLM": ("torch_chunk_gated_delta_rule", "chunk_gated_delta_rule"),
    "KimiLinearForCausalLM": ("chunk_kimi_delta_attention", "chunk_kda"),
}


def _with_fla(mesh, name):
    import fla.ops

    (theirs, fused), calls = SCANS[name], []

    def scan(q, k, v, g, beta, **given):
        calls.append(len(q))
        names = given.keys() & {"initial_state", "output_final_state", "use_qk_l2norm_in_kernel"}
        return getattr(fla.ops, fused)(q, k, v, g=g, beta=beta, **{key: given[key] for key in names})

    sizes = ["linear_head_dim"] if "Kimi" in name else ["linear_key_head_dim", "linear_value_head_dim"]
    pair = Pair(mesh, name, **dict.fromkeys(sizes, 64))
    with first_configuration(), patch.dict(vars(sys.modules[type(pair.model).__module__]), {theirs: scan}):
        for kind in KINDS:
            batch, alone = make_batches(pair.reference, kind, None, length=120)
            calls.clear()
            actual = mean_over_ranks(step(pair.model, pair.cp.shard_batch(batch)))
            assert calls
            error, worst = worst_error(actual, step(pair.reference, alone))
            print(f"{name}, {kind}: {error:.1e}")
            assert error < 2e-2, (kind, worst, error)  # The kernels multiply in TF32.


@pytest.mark.skipif(not ON_GPU, reason="needs a CUDA GPU")
@pytest.mark.parametrize("name", SCANS)
def test_with_fla(name):
    require_fla()
    run_on_ranks(_with_fla, 2, name, timeout=600)
