"""ringattn's Triton kernels compile for six kinds of GPU, and fit the shared memory of each.

A compile takes seconds, so each program gets one configuration on each GPU, chosen to cover the
largest needs. `python -m tests.kernels.triton_targets` compiles all of them.
"""

from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec
from multiprocessing import get_context

import pytest
import torch

from tests.kernels.triton_targets import (
    INDEXED_PROGRAMS,
    PROGRAMS,
    TARGETS,
    Configuration,
    attention_needs,
    indexed_needs,
    merge_and_copy_needs,
)

pytestmark = pytest.mark.skipif(not find_spec("triton"), reason="needs the package triton")

PLAIN, MODIFIED = Configuration(torch.bfloat16, 128, False), Configuration(torch.bfloat16, 128, True)
WIDE, WIDEST = Configuration(torch.bfloat16, 256, False), Configuration(torch.float32, 256, False)
TIGHTEST = WIDE._replace(other_modifiers=True)
# For forward, dq and dkv.
CONFIGURATIONS = {
    "A100": (PLAIN, WIDEST, PLAIN),
    "RTX 3090": (MODIFIED, PLAIN, WIDEST),
    "H100": (PLAIN, TIGHTEST, PLAIN),
    "B200": (MODIFIED, PLAIN, PLAIN),
    "RTX 5090": (PLAIN, MODIFIED, WIDE),
    "MI300X": (WIDEST, MODIFIED, PLAIN),
}


def compile_for(gpu):
    needs = merge_and_copy_needs(gpu)
    for program, configuration in zip(PROGRAMS, CONFIGURATIONS[gpu], strict=True):
        needs |= attention_needs(gpu, configuration, [program])
    return needs


@pytest.fixture(scope="module")
def compiles():
    """In other processes, so that this one's Triton never sees a GPU that is not there."""
    with ProcessPoolExecutor(2, get_context("spawn")) as processes:
        latent = processes.submit(indexed_needs, "H100", torch.bfloat16, 64, 576, 512)
        yield {gpu: processes.submit(compile_for, gpu) for gpu in TARGETS} | {"latent": latent}


@pytest.mark.parametrize("gpu", TARGETS)
def test_every_program_compiles_and_fits(compiles, gpu):
    needs = compiles[gpu].result()
    assert set(needs) == {"_merge", "_copy", *PROGRAMS}
    assert {program: own for program, own in needs.items() if not own.fit(gpu)} == {}


def test_the_kernel_for_indices_fits_at_its_widest(compiles):
    needs = compiles["latent"].result()
    assert {program: own.fit("H100") for program, own in needs.items()} == dict.fromkeys(
        INDEXED_PROGRAMS, True
    )


def test_an_a100s_tiles_would_not_fit_a_consumer_card(compiles):
    assert not compiles["A100"].result()["dq"].fit("RTX 3090")
