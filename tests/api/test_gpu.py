"""The GPU's kernels, on one device and over real NCCL."""

from functools import partial

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import ringattn
from ringattn.kernels import registry
from ringattn.kernels.contract import Problem
from ringattn.kernels.vetting.conformance import first_fault
from ringattn.tensors import TokenIndex, eight_bit
from ringattn.tensors.message import Field, Message
from ringattn.testing import reference, run_on_ranks
from tests.cases import (
    ON_GPU,
    STRATEGIES,
    Case,
    Side,
    actual,
    check_on_rank,
    checkerboard,
    expected,
    grid,
    ripple,
)
from tests.masks.samples import KINDS

pytestmark = pytest.mark.skipif(not ON_GPU, reason="needs a CUDA GPU")

TORCH_KERNELS = ("cudnn", "torch_flash", "efficient")
CAUSAL = {"is_causal": True}
BF16 = Case(Side(512), dtype=torch.bfloat16, heads=(8, 2), sizes=(128, 128), repeated=True)


def require(kernel):
    (fit,) = (fit for fit in ringattn.list_kernels() if fit.name == kernel)
    if not fit.fits and "ModuleNotFoundError" in fit.reason:
        pytest.skip(f"needs the package of {kernel}: {fit.reason}")


def error(result, truth):
    return ((result.double() - truth).norm() / truth.norm()).item()


def error_ratios(results, alone, truth):
    return {name: error(results[name], truth[name]) / error(alone[name], truth[name]) for name in truth}


def ratios_on_rank(mesh, cases):
    results = [actual(mesh, case) for case in cases]
    if mesh.get_rank():
        return []
    return [
        error_ratios(result, actual(None, case), expected(case))
        for case, result in zip(cases, results, strict=True)
    ]


def assert_within_twice_one_device(ranks, cases):
    ratios = run_on_ranks(ratios_on_rank, ranks, cases, timeout=400)[0]
    print(f"largest error over one device's: {max(max(r.values()) for r in ratios):.2f}")
    for case, by_name in zip(cases, ratios, strict=True):
        assert all(ratio <= 2 for ratio in by_name.values()), (case, by_name)


@pytest.mark.parametrize("kernel", [*TORCH_KERNELS, "triton", "flash_attn_4"])
@pytest.mark.parametrize(
    "changes",
    [
        {"options": CAUSAL},
        {"queries": Side(1001), "options": CAUSAL, "layout": "sbhd", "lse": True},
        {"queries": Side(333), "keys": Side(777), "layout": "bshd", "sinks": True},
        {"queries": Side(700, cu_seqlens=[0, 1, 300, 300, 700]), "options": CAUSAL},
        {"queries": Side(600), "keys": Side(200), "options": {"window_size": (450, -1)}},
    ],
    ids=["causal", "ragged", "cross", "packed", "window"],
)
def test_one_device(kernel, changes):
    require(kernel)
    check_on_rank(None, BF16.but(kernel=kernel, **changes))


@pytest.mark.parametrize("kernel", ["triton", "flex"])
def test_every_option_on_one_device(kernel):
    own = {"dropout_p": 0.2} if kernel == "triton" else {"mask_mod": checkerboard, "score_mod": ripple}
    side = Side(200, cu_seqlens=[0, 90, 200], padding=[[i % 7 > 0 for i in range(200)], [1] * 150 + [0] * 50])
    options = CAUSAL | {"softcap": 3.0} | own
    case = BF16.but(queries=side, kernel=kernel, options=options, alibi=2, sinks=True, lse=True)
    check_on_rank(None, case.but(mask=("learned", (False, True, True, True))))


@pytest.mark.parametrize("whole", [(False, False, False, True), (False,) * 4], ids=["by key", "scalar"])
def test_flex_learns_a_broadcast_bias(whole):
    case = Case(Side(100), dtype=torch.float32, sizes=(32, 32), mask=("learned", whole), sinks=True)
    check_on_rank(None, case.but(options={"mask_mod": checkerboard}))


def test_cudnn_is_right_whatever_strides_came_before():
    q, k, v, grad = (torch.randn(2, 4, 256, 64, device="cuda", dtype=torch.bfloat16) for _ in range(4))
    inputs = [tensor.requires_grad_() for tensor in (q, k, v)]
    other_strides = grad.transpose(1, 2).contiguous().transpose(1, 2)
    truth = torch.autograd.grad(reference(*inputs), inputs, grad.double())
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        torch.autograd.grad(torch.nn.functional.scaled_dot_product_attention(*inputs), inputs, grad)
    for given in (other_strides, grad):
        grads = torch.autograd.grad(ringattn.attention(*inputs, kernel="cudnn"), inputs, given)
        assert max(error(result, right.double()) for result, right in zip(grads, truth, strict=True)) < 0.01


@pytest.mark.parametrize("keys", [64, 320, 640, 704, 1088])
def test_cudnn_gives_finite_gradients_for_very_low_scores(keys):
    q, k, v, grad = (tensor / 8 for tensor in whole_inputs((1, 2, keys, 64)))
    q[..., 0], k[..., 0] = 1, -120 * 8
    results = with_gradients(partial(ringattn.attention, kernel="cudnn"), q, k, v, grad)
    truth = with_gradients(reference, q, k, v, grad.double())
    assert results["dq"].isfinite().all()
    assert max(error(results[name], truth[name].double()) for name in ("out", "dk", "dv")) < 0.01


def test_a_repeated_triton_launch_notices_another_alignment_or_dtype():
    tokens, message = TokenIndex([(40, 70), (3, 9)]), Message((Field(32, ((0, 4),)),) * 2)
    pack = message.copier(1, tokens, torch.float32, torch.device("cuda", 0), packs=True)
    for dtype in (torch.bfloat16, torch.float32):
        for offset in (0, 0, 1, 1, 0):
            k, v = (
                torch.randn(offset + 2 * 4 * 70 * 32, device="cuda").to(dtype)[offset:].view(2, 1, 4, 70, 32)
            )
            expected = tokens.take(torch.cat([k, v], 1)).permute(2, 0, 1, 3)
            pack(packed := k.new_empty(expected.numel()), [k, v])
            assert torch.equal(packed, expected.flatten())


def test_the_unfused_kernel_warns_once_with_the_reason(recwarn):
    q = torch.randn(1, 2, 8, 300, device="cuda")
    for tokens in (8, 7):
        ringattn.attention(q[:, :, :tokens], q, q)
    assert sum("not 300" in str(warning.message) for warning in recwarn) == 1


@pytest.mark.parametrize("kernel", [*TORCH_KERNELS, "triton"])
@pytest.mark.parametrize("ranks", [2, 4, 8])
def test_error_is_within_twice_one_devices(ranks, kernel):
    case = BF16.but(kernel=kernel)
    small = case.but(queries=Side(256), heads=(2, 2), sizes=(16, 16), layout="bshd", strategy="ring")
    cases = [
        case.but(strategy=strategy, options=CAUSAL, tuning={"head_chunks": 2, "overlap": True})
        for strategy in STRATEGIES
    ]
    cases += [case.but(queries=Side(1003), strategy="ring", options=CAUSAL)]
    assert_within_twice_one_device(ranks, [*cases, small, small.but(options=CAUSAL)])


@pytest.mark.parametrize("kernel", ["cudnn", "torch_flash", "flash_attn_4"])
@pytest.mark.parametrize("sizes", [(192, 128), (256, 256)], ids=str)
def test_large_heads(kernel, sizes):
    require(kernel)
    problem = Problem(
        device=torch.device("cuda"), dtype=torch.bfloat16, head_size=sizes[0], value_size=sizes[1]
    )
    if fault := registry.built_in(kernel).known_fault(problem):
        pytest.skip(f"needs another GPU or release: {fault}")
    assert first_fault(registry.choose(kernel, problem), problem) is None
    case = BF16.but(kernel=kernel, sizes=sizes, options=CAUSAL)
    ragged = case.but(queries=Side(1003), heads=(4, 4), strategy="ring")
    assert_within_twice_one_device(4, [*(case.but(strategy=strategy) for strategy in STRATEGIES), ragged])


@pytest.mark.parametrize("kernel", ["flash_attn_4", "flex"])
@pytest.mark.parametrize("ranks", [2, 4, 8])
def test_compiled_kernels_on_dense_packed_and_windowed(ranks, kernel):
    require(kernel)
    length = 1024 * ranks if kernel == "flash_attn_4" else 128 * ranks
    packed = Side(length, "balanced", [0, 5, length // 8, 3 * length // 4 + 3, length])
    dense = BF16.but(
        queries=Side(length), batch=1, heads=(2, 1), kernel=kernel, options=CAUSAL, strategy="ring"
    )
    window = dense.but(queries=Side(length, "equipartition"), options={"window_size": (length // 5, 0)})
    cases = [dense, dense.but(queries=packed), window]
    assert_within_twice_one_device(ranks, cases + [case.but(strategy="ulysses") for case in cases])


@pytest.mark.parametrize("kernel", ["cudnn", "torch_flash", "triton", "flash_attn_4"])
def test_a_batch_padded_at_either_end(kernel):
    require(kernel)
    padding = [[int(start <= i < stop) for i in range(512)] for start, stop in ((0, 301), (97, 512), (5, 40))]
    case = BF16.but(queries=Side(512, padding=padding), batch=3, kernel=kernel, options=CAUSAL)
    assert_within_twice_one_device(4, [case.but(strategy=strategy) for strategy in ("ulysses", "allgather")])


def whole_inputs(shape):
    generator = torch.Generator("cuda").manual_seed(0)
    return [torch.randn(shape, generator=generator, device="cuda", dtype=torch.bfloat16) for _ in range(4)]


def with_gradients(attend, q, k, v, grad=None):
    inputs = [tensor.detach().requires_grad_() for tensor in (q, k, v)]
    out = attend(*inputs)
    grads = torch.autograd.grad(out.sum() if grad is None else out, inputs, grad)
    return dict(zip(("out", "dq", "dk", "dv"), (out.detach(), *grads), strict=True))


def summed_loss_on_rank(mesh, kernel):
    q, k, v, _ = whole_inputs((2, 8, 256 * mesh.size(), 64))
    sharder = ringattn.EquipartitionSharder(mesh, q.shape[2])

    def attend(*qkv):
        return sharder.unshard(ringattn.attention(*qkv, sharder, strategy="allgather", kernel=kernel), 2)

    results = with_gradients(attend, *(sharder.shard(tensor, 2) for tensor in (q, k, v)))
    results |= {name: sharder.unshard(results[name], 2) for name in ("dq", "dk", "dv")}
    if mesh.get_rank():  # The ranks may share a GPU, which has no room for a reference each.
        return None
    alone = with_gradients(lambda *qkv: ringattn.attention(*qkv, kernel=kernel), q, k, v)
    return error_ratios(results, alone, with_gradients(reference, q.double(), k.double(), v.double()))


@pytest.mark.parametrize("kernel", TORCH_KERNELS)
@pytest.mark.parametrize("ranks", [2, 4, 8])
def test_summed_loss_under_allgather(ranks, kernel):
    ratios = run_on_ranks(summed_loss_on_rank, ranks, kernel)[0]
    print(f"largest error over one device's: {max(ratios.values()):.2f}")
    assert all(ratio <= 2 for ratio in ratios.values()), ratios


LARGE = 8192, 2, 32, 128


def large_hybrid_on_rank(mesh, options, folder):
    sharder = ringattn.ZigzagSharder(grid("cuda", 4, 2), LARGE[0])
    shards = [sharder.shard(tensor, 0) for tensor in whole_inputs(LARGE)]
    results = with_gradients(
        lambda *qkv: ringattn.attention(*qkv, sharder, strategy="hybrid", **options), *shards
    )
    torch.save((sharder.indices, results), folder / str(mesh.get_rank()))  # A pipe would be slow.


@pytest.mark.parametrize("is_causal", [False, True])
def test_large_hybrid(is_causal, tmp_path):
    inputs = whole_inputs(LARGE)
    by_head = [
        with_gradients(
            lambda *qkv: reference(*qkv, is_causal=is_causal),
            *(tensor[:, :, head : head + 1].permute(1, 2, 0, 3).double() for tensor in inputs),
        )
        for head in range(LARGE[2])
    ]
    truth = {name: torch.cat([head[name] for head in by_head], 1).permute(2, 0, 1, 3) for name in by_head[0]}
    for kernel in TORCH_KERNELS:
        options = {"is_causal": is_causal, "kernel": kernel, "layout": "sbhd"}
        alone = with_gradients(lambda *qkv, options=options: ringattn.attention(*qkv, **options), *inputs)
        results = {name: torch.empty_like(tensor) for name, tensor in alone.items()}
        run_on_ranks(large_hybrid_on_rank, 8, options, tmp_path)
        for rank in range(8):
            indices, shards = torch.load(tmp_path / str(rank), map_location="cuda:0")
            for name, shard in shards.items():
                results[name][indices] = shard
        torch.testing.assert_close(results, alone, atol=2.5e-2, rtol=2.5e-2)
        ratios = error_ratios(results, alone, truth)
        print(f"largest error over one device's: {max(ratios.values()):.2f}")
        assert all(ratio <= 2 for ratio in ratios.values()), (kernel, ratios)


@pytest.mark.parametrize("kind", KINDS)
def test_block_masks_are_within_twice_one_devices_error(kind):
    case = BF16.but(queries=Side(700, "balanced"), batch=1, block_mask=kind, seed=3)
    assert_within_twice_one_device(4, [case.but(strategy=strategy) for strategy in STRATEGIES])


def test_a_block_mask_with_dozens_of_blocks_a_query():
    check_on_rank(None, BF16.but(queries=Side(165), keys=Side(171), block_mask="BlockMask", seed=984))


@pytest.mark.parametrize(
    "changes",
    [
        *({"sizes": sizes} for sizes in ((64, 64), (192, 128), (256, 256), (512, 512))),
        {"options": CAUSAL | {"softcap": 2.0}},
        {"options": CAUSAL | {"dropout_p": 0.2}},
        {"mask": ("bias", (False, True, True, True))},
        {"alibi": 1},
        {"queries": Side(512, padding=[[i % 7 > 0 for i in range(512)]] * 2)},
    ],
    ids=["64", "192", "256", "512", "softcap", "dropout", "bias", "alibi", "holes"],
)
def test_tritons_tuned_paths(changes):
    case = BF16.but(kernel="triton", options=CAUSAL).but(**changes)
    check_on_rank(None, case)
    assert_within_twice_one_device(4, [case.but(strategy=strategy) for strategy in STRATEGIES])


@pytest.mark.parametrize("kernel", ["flash_attn_2", "xformers"])
def test_installed_kernels_under_every_strategy(kernel):
    require(kernel)
    problem = Problem(device=torch.device("cuda"), dtype=torch.bfloat16, head_size=128, value_size=128)
    assert first_fault(registry.choose(kernel, problem), problem) is None
    dense = BF16.but(kernel=kernel, options=CAUSAL)
    packed = dense.but(queries=Side(1003, "balanced", [0, 5, 130, 760, 1003]))
    window = dense.but(queries=Side(700, "equipartition"), options={"window_size": (150, 0)})
    cases = [dense, dense.but(options={}), packed, window]
    if "softcap" in registry.built_in(kernel).supports.options:
        cases.append(dense.but(options=CAUSAL | {"softcap": 2.0}))
    assert_within_twice_one_device(
        4, [case.but(strategy=strategy) for case in cases for strategy in STRATEGIES]
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("group", [24, 128])
def test_the_fused_codec_equals_the_plain_one(dtype, group):
    values = torch.randn(1000, group, device="cuda") * torch.logspace(-6, 4, 1000, device="cuda")[:, None]
    values[0], values[1, 3], values[2, 5], values[3] = 0, torch.inf, torch.finfo(dtype).max, torch.nan
    message = values.to(dtype).flatten()
    expected = eight_bit.dequantize(eight_bit.quantize(message, group), group, dtype)
    quantize, restore = eight_bit.codec(group), eight_bit.codec(group, dtype)
    for codes in (quantize(message), quantize(message), eight_bit.quantize(message, group)):
        for result in (restore(codes), eight_bit.dequantize(codes, group, dtype)):
            torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)
