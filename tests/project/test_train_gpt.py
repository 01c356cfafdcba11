"""The example's loss curve is the one-process curve."""

import pytest

from examples import train_gpt
from tests.cases import ON_GPU, on_ranks

SMALL = ["--seq-len", "2048" if ON_GPU else "131", "--layers", "2"]


@on_ranks(2, 4, 8)
def test_twenty_steps_match_one_process(mesh):
    strategy = {2: "ulysses", 4: "hybrid", 8: "ring"}[mesh.size()]
    assert train_gpt.run(mesh, train_gpt.parse([*SMALL, "--strategy", strategy, "--compare"]))


@on_ranks(2)
def test_the_comparison_fails_when_losses_differ(mesh):
    args = train_gpt.parse([*SMALL, "--steps", "2", "--compare", "--text", __file__, "--seq-len", "64"])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(train_gpt.ringattn, "attention", lambda q, k, v, **_: 10 * q)
        assert train_gpt.run(mesh, args) == (mesh.get_rank() != 0)
