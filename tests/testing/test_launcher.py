"""`run_on_ranks` reports failures, deaths and hangs; and what importing ringattn leaves alone."""

import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import ringattn
from ringattn.testing import run_on_ranks

# Under torchrun, its own ranks must not be the ones that die.
RANKS = 3 if os.environ.get("WORLD_SIZE") == "2" else 2


def _process(mesh, offset):
    return mesh.get_rank() + offset, os.getpid()


def test_results_come_in_rank_order_from_ranks_that_are_reused():
    first, second = run_on_ranks(_process, 2, 10), run_on_ranks(_process, 2, 10)
    assert first == second
    assert [number for number, _ in first] == [10, 11]


def _fail(mesh):
    assert mesh.get_rank() != 1, "the reason"


def test_a_failure_names_its_rank():
    with pytest.raises(RuntimeError, match=r"(?s)_fail failed on ranks \[1\].*the reason"):
        run_on_ranks(_fail, 2)


def _die(mesh, strategy, before_backward):
    # On gloo, whatever the device: with NCCL it is torch's watchdog that ends the survivors.
    sharder = ringattn.ZigzagSharder(dist.new_group(backend="gloo"), 12)
    x = torch.zeros(1, 4, sharder.local_len, 8, requires_grad=True)
    out = ringattn.attention(x, x, x, sharder, strategy=strategy)
    if mesh.get_rank() == 1:
        os._exit(1)
    if before_backward:
        out.sum().backward()
    else:
        ringattn.attention(x, x, x, sharder, strategy=strategy)


@pytest.mark.parametrize("strategy, before_backward", [("ring", True), ("ulysses", False)])
def test_when_a_rank_dies_the_others_raise(strategy, before_backward):
    with pytest.raises(
        RuntimeError, match=r"(?s)failed on ranks \[0, 1.*Rank 0:.*Error.*Rank 1:\nThe process died"
    ):
        run_on_ranks(_die, RANKS, strategy, before_backward)


def _stuck(mesh):
    if mesh.get_rank() == 1:
        threading.Event().wait()


def test_a_hang_is_named_with_its_stack_and_the_next_run_works():
    run_on_ranks(_process, RANKS, 0)  # Starting the ranks takes longer than the timeout below.
    with pytest.raises(TimeoutError, match=r"(?s)_stuck hung on ranks \[1\].*in _stuck"):
        run_on_ranks(_stuck, RANKS, timeout=1)
    assert len(run_on_ranks(_process, RANKS, 0)) == RANKS


IMPORT = """
import sys, torch
before = set(sys.modules)
import ringattn, ringattn.testing
assert not torch.cuda.is_initialized() and not torch.distributed.is_initialized()
new = set(sys.modules) - before
packages = {name.partition(".")[0] for name in new} - sys.stdlib_module_names - {"__mp_main__"}
assert packages <= {"ringattn", "torch", "numpy", "einops"}, packages
assert not new & {"torch._dynamo", "torch.distributed.tensor"}, "these take seconds"
"""


def test_importing_starts_nothing_and_loads_no_optional_package():
    subprocess.run([sys.executable, "-c", IMPORT], check=True, cwd=Path(__file__).parents[2])
