"""ringattn's Triton kernels on the CPU, through Triton's interpreter, against the reference.

The interpreter has no products in bfloat16, so 16 bits are float16 here.
"""

import os
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from importlib.util import find_spec
from multiprocessing import get_context
from random import Random
from unittest.mock import patch

import numpy as np
import pytest
import torch

import ringattn
from ringattn.inference import pages
from ringattn.kernels import configure
from ringattn.kernels.contract import Problem
from ringattn.kernels.vetting import conformance, trials
from ringattn.layers import scoring
from ringattn.tensors import merge, message, triton_support
from ringattn.testing import ranks, reference, run_on_ranks
from tests.cases import Case, Side, check_on_rank, deterministic
from tests.inference.test_kv_cache import check_long_turns, conversation
from tests.kernels.gpus import pretend
from tests.kernels.test_fp8 import InPlainTorch

pytestmark = pytest.mark.skipif(not find_spec("triton"), reason="needs the package triton")


@pytest.fixture(scope="module")
def in_interpreter():
    """Call a function in another process, since Triton reads TRITON_INTERPRET as it is imported."""
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        with patch.dict(os.environ, TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1"):
            process.submit(os.getpid).result()
        yield lambda function, *args: process.submit(function, *args).result()
        process.submit(ranks._close_pools).result()


@contextmanager
def triton_on_the_cpu(gpu="H100"):
    from triton.runtime import interpreter

    patch_tensor = interpreter._patch_lang_tensor

    def with_scalar_indices(tensor, scope):
        """Triton 3.6 takes `int` of an array with one dimension, which numpy 2.4 refuses."""
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    convert = interpreter._convert_float

    def with_carries(numbers, source, target, rounding):
        """The interpreter drops the carry when it rounds up to a power of two."""
        if not (source.is_fp32() and target.is_fp8e4nv()):
            return convert(numbers, source, target, rounding)
        return torch.tensor(numbers).to(torch.float8_e4m3fn).view(torch.uint8).numpy()

    with (
        pretend(gpu),
        patch.object(interpreter, "_convert_float", with_carries),
        patch.object(interpreter, "_patch_lang_tensor", with_scalar_indices),
        patch.object(merge, "suits_triton", lambda _, dtype: dtype != torch.float64),
        patch.object(message, "suits_triton", lambda _, dtype: dtype != torch.float64),
        np.errstate(all="ignore"),  # The kernels compute with infinities.
    ):
        yield


def attend_in_triton(mesh, gpu, *cases):
    kernel = configure("indexed" if cases[0].indices else "triton")
    kernel.supports = replace(kernel.supports, devices=("cpu",))
    with triton_on_the_cpu(gpu):
        check_on_rank(mesh, *(case.but(kernel=kernel) if case.kernel == "auto" else case for case in cases))


CAUSAL = {"is_causal": True}
SMALL = Case(Side(45), batch=1, heads=(2, 1), sizes=(16, 16), dtype=torch.float32)
HOLES = [[1] * 20 + [0] * 3 + [1] * 18 + [0] * 4, [0] * 2 + [1] * 43]
FEW = SMALL.but(queries=Side(5), sizes=(24, 16), dtype=torch.float16, indices=(6, False))
# With the GPU whose tiles it takes.
CASES = {
    "causal, through TMA": ("H100", SMALL.but(queries=Side(200), dtype=torch.float16, options=CAUSAL)),
    "a prefix tree": ("H100", SMALL.but(queries=Side(200), dtype=torch.float16, block_mask="tree")),
    "slices": ("H100", SMALL.but(queries=Side(150), dtype=torch.float16, block_mask="slices")),
    "a BlockMask's full blocks": ("A100", SMALL.but(queries=Side(70), block_mask="BlockMask")),
    "windowed documents, with odd head sizes": (
        "A100",
        SMALL.but(
            queries=Side(150, cu_seqlens=[0, 1, 20, 150]),
            heads=(1, 1),
            sizes=(20, 9),
            dtype=torch.float16,
            options={"window_size": (100, 3)},
        ),
    ),
    "rows with no key": ("MI300X", SMALL.but(keys=Side(30), options=CAUSAL | {"align": "bottom_right"})),
    "the smallest tiles": ("RTX 3090", SMALL.but(heads=(1, 1), sizes=(192, 128), options=CAUSAL, lse=True)),
    "heads in slices, with ALiBi for each sample": (
        "H100",
        SMALL.but(queries=Side(45, padding=HOLES), batch=2, sizes=(300, 200), dtype=torch.float16, alibi=2),
    ),
    "dk and dv in slices": ("H100", SMALL.but(sizes=(256, 160), dtype=torch.float16, options=CAUSAL)),
    "a bias that is read in runs": (
        "H100",
        SMALL.but(queries=Side(80, cu_seqlens=[0, 24, 80]), dtype=torch.float16, mask=("bias", (0, 1, 1, 1))),
    ),
    "softcap, ALiBi and a learned bias": (
        "H100",
        SMALL.but(options={"softcap": 2.0}, alibi=1, mask=("learned", (0, 0, 1, 1)), hiding="min"),
    ),
    "dropout, holes and a boolean mask": (
        "H100",
        SMALL.but(
            queries=Side(45, padding=HOLES),
            batch=2,
            dtype=torch.float16,
            options={"dropout_p": 0.3},
            mask=("bool", (1, 1, 1, 1)),
        ),
    ),
    "indices into a latent, with holes": (
        "H100",
        FEW.but(queries=Side(9, padding=[[1, 1, 0, 1, 1, 1, 1, 1, 0], [0] + [1] * 8]), batch=2, latent=True),
    ),
    "indices over several tiles, for each key head": (
        "A100",
        FEW.but(keys=Side(90), heads=(4, 2), indices=(70, True), options={"softcap": 2.0}, lse=True),
    ),
    "indices into keys that are all value, under a window": (
        "H100",
        FEW.but(sizes=(20, 20), latent=True, sinks=True, options={"window_size": (2, 1)}),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_attention(in_interpreter, name):
    in_interpreter(attend_in_triton, None, *CASES[name])


@pytest.mark.parametrize("strategy", ["ring", "allgather", "ulysses"])
def test_merges_and_messages_between_ranks(in_interpreter, strategy):
    """The kernel takes one tile a call, so there are many parts to merge. Ulysses repeats the key head."""
    side = Side(21, "scattered", cu_seqlens=[0, 5, 21], replicated=(2, 0))
    case = SMALL.but(queries=side, strategy=strategy, kernel="torch_flash", options=CAUSAL, lse=True)
    in_interpreter(run_on_ranks, attend_in_triton, 2, "H100", case)


def attend_deterministically(mesh, case):
    from ringattn.kernels.adapters import indexed

    with patch.object(indexed, "SCRATCH_BYTES", 500), deterministic():
        attend_in_triton(mesh, "H100", case)


def test_indices_between_ranks_in_deterministic_mode(in_interpreter):
    side = Side(7, cu_seqlens=[[0, 2, 7], [0, 6, 7]], replicated=(1, 0))
    case = FEW.but(queries=side, batch=2, latent=True, options=CAUSAL)
    in_interpreter(run_on_ranks, attend_deterministically, 2, case)


def fused_and_exact_gradients(indices, heads, keys):
    sizes = (heads, indices.shape[1]), (2, keys), (2, keys), (heads, indices.shape[1])
    q, k, v, grad = (torch.randn(len(indices), *size, 20).half() for size in sizes)
    kernel = configure("indexed")
    kernel.supports = replace(kernel.supports, devices=("cpu",))

    def gradients(kernel, dtype):
        inputs = [x.to(dtype).requires_grad_() for x in (q, k, v)]
        out = ringattn.attention(*inputs, indices=indices, kernel=kernel)
        return [x.float() for x in torch.autograd.grad(out, inputs, grad.to(dtype))]

    with triton_on_the_cpu(), patch("ringattn.kernels.adapters.indexed._CACHED_BYTES", 1000):
        return gradients(kernel, torch.float16), gradients("math", torch.float64)


def test_keys_that_are_chosen_in_groups(in_interpreter):
    """Runs at any row, which overlap; one query whose runs break off; and an unfinished group."""
    groups = torch.rand(2, 12, 10).argsort()[..., :3] * 4 + torch.randint(3, (2, 12, 1))
    unfinished = torch.tensor([47, 48]).expand(2, 12, 2)
    indices = torch.cat([(groups[..., None] + torch.arange(4)).flatten(2), unfinished], 2)
    indices[:, 5, 5] = -1
    torch.testing.assert_close(*in_interpreter(fused_and_exact_gradients, indices, 6, 50), rtol=0, atol=1e-2)


def test_long_lists_of_keys_are_added_in_parts(in_interpreter):
    indices = torch.rand(1, 2, 700).argsort()[..., :600]
    indices[:, 1, 300:] = -1
    torch.testing.assert_close(
        *in_interpreter(fused_and_exact_gradients, indices, 18, 700), rtol=0, atol=1e-3
    )


def fused_and_plain_scores():
    from ringattn.layers.scoring_triton import fused_scores

    q, k, weights = torch.randn(70, 3, 20).half(), torch.randn(300, 20).half(), torch.randn(70, 3)
    first = torch.arange(70, dtype=torch.int32) // 64 * 150
    with triton_on_the_cpu():
        return [score(q, k, weights, first, first + 100) for score in (fused_scores, scoring._scores)]


def test_the_indexers_scores(in_interpreter):
    fused, plain = in_interpreter(fused_and_plain_scores)
    torch.testing.assert_close(fused, torch.nn.functional.pad(plain, (0, 4), value=-torch.inf))


def float8_error(is_causal):
    q, k, v = (torch.randn(2, heads, tokens, 64).half() for heads, tokens in ((2, 70), (1, 150), (1, 150)))
    k[:, :, 128:] /= 4
    v[:, :, 128:] *= 5  # The tiles then have other scales.
    kernel = configure("fp8")
    with triton_on_the_cpu():
        kernel.load()
        out, lse = kernel.forward(q, k, v, is_causal=is_causal, scale=0.125)
        assert torch.equal(kernel.rounded(v), InPlainTorch().rounded(v))
    truth, true_lse = reference(q.double(), k.double(), v.double(), is_causal=is_causal, return_lse=True)
    return ((out - truth).norm() / truth.norm()).item(), (lse - true_lse).abs().max().item()


@pytest.mark.parametrize("is_causal", [False, True])
def test_the_forward_in_float8(in_interpreter, is_causal):
    out_error, lse_error = in_interpreter(float8_error, is_causal)
    assert out_error < 0.06
    assert lse_error < 0.15


def converse_in_triton(mesh, seeds):
    from ringattn.inference import pages_triton

    with (
        triton_on_the_cpu(),
        patch.object(pages, "is_tested_in_triton", return_value=True),
        patch.object(pages_triton, "_MOST_SPLITS", 2),
    ):
        for seed in seeds:
            conversation(mesh, Random(seed), torch.float16, torch.float8_e4m3fn if seed == 1 else None)
        check_long_turns(mesh, range(2), torch.float16)


def test_decoding_steps(in_interpreter):
    in_interpreter(run_on_ranks, converse_in_triton, 2, range(4))


def last_trial_of_the_self_check():
    """The one for ALiBi, a learned bias, holes and dropout. The others are those of `check_kernel`."""
    kernel = configure("triton")
    problem = Problem(
        device=torch.device("cpu"),
        dtype=torch.float16,
        head_size=16,
        value_size=16,
        options=kernel.supports.options,
    )
    with triton_on_the_cpu():
        kernel.load()
        *_, trial = conformance._trials(kernel, problem)
        conformance._run(kernel, trial, trials.RandomInputs(problem))
    return trial.options


def test_the_self_check_accepts_its_modifiers(in_interpreter):
    assert "dropout" in in_interpreter(last_trial_of_the_self_check)


def self_check(broken):
    from ringattn.tensors import merge_triton

    describe = merge_triton.describe_launch

    def without_the_last_program(*args):
        launcher, programs, *arguments = describe(*args)
        return launcher, programs - broken, *arguments

    # The check's first results stand for the GPU's, and those of plain torch come second.
    results = triton_support._merge_and_copy
    with triton_on_the_cpu(), patch.object(merge_triton, "describe_launch", without_the_last_program):
        in_triton = results(torch.device("cpu"))
    with patch.object(
        triton_support, "_merge_and_copy", side_effect=[in_triton, results(torch.device("cpu"))]
    ):
        return triton_support.self_check(torch.device("cuda"))


def test_the_self_check_of_merges_and_messages(in_interpreter):
    assert in_interpreter(self_check, False) is None
    assert "wrong output" in in_interpreter(self_check, True)
