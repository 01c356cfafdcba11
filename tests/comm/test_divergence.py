"""Ranks that part ways, fail alone or die: every rank raises, and none hangs or is silently wrong.

DRAWS and DRAWS_SEED in the environment make a longer or another run of the property test.
"""

import multiprocessing
import os
import socket
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from datetime import timedelta
from functools import cache, partial
from random import Random
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

import ringattn
from ringattn.api import arguments, lockstep, shapes
from ringattn.comm import lockstep as comm_lockstep
from ringattn.runtime.compute import Compute
from ringattn.runtime.executor import Executor
from ringattn.sharders import unshard
from ringattn.sharders.batch_plan import forget_recent_batches
from ringattn.testing import reference, run_on_ranks
from ringattn.testing.ranks import join_world
from tests.cases import (
    ON_GPU,
    STRATEGIES,
    assert_shards_equal,
    checkerboard,
    every_strategy,
    leaves,
    mesh_for,
    on_ranks,
    random_qkv,
    tuned,
    with_gradients,
)

TOKENS = 16


def problem(mesh, strategy="ulysses", **options):
    """A new sharder, this rank's inputs, and attention on them. Ulysses sends the same for any mask."""
    sharder = ringattn.ZigzagSharder(mesh_for(mesh, strategy), TOKENS, **options)
    qkv = leaves(random_qkv(TOKENS), sharder)
    return sharder, qkv, partial(ringattn.attention, *qkv, sharder, strategy=strategy)


def next_batch(mesh, strategy="ulysses"):
    """A new sharder's first call, which must be right."""
    (sharder, qkv, attend), whole = problem(mesh, strategy), leaves(random_qkv(TOKENS))
    assert_shards_equal(sharder, with_gradients(attend(), qkv), with_gradients(reference(*whole), whole))


def as_on_a_gpu():
    """No rank waits for the stamps, even on the CPU."""
    return patch.object(comm_lockstep, "_FREE_TO_READ", ())


def raised_by_now(mesh, pattern, mode, deviate, strategy="ulysses"):
    """By the next batch, or at once if the ranks wait. Until then all is NaN. The group is then usable."""
    with as_on_a_gpu() if mode == "no waiting" else nullcontext(), pytest.raises(ValueError, match=pattern):
        results = deviate()
        assert mode != "check_every_call" and (ON_GPU or mode == "no waiting")
        assert all(result.isnan().all() for result in results)
        next_batch(mesh, strategy)
    next_batch(mesh, strategy)


every_mode = pytest.mark.parametrize("mode", ["default", "no waiting", "check_every_call"])


@every_mode
@pytest.mark.parametrize("strategy", ["ulysses", "hybrid"])
@on_ranks(4)
def test_a_later_call_disagrees(mesh, strategy, mode):
    for name, value in (("scale", 0.5), ("mask_mod", checkerboard), ("layer_idx", 1)):
        _, _, attend = problem(mesh, strategy, check_every_call=mode == "check_every_call")
        attend()
        later = partial(attend, **{name: value} if mesh.get_rank() == 3 else {})
        pattern = f"disagree on {name}: .* on ranks 0, 1, 2; .* on rank 3"
        raised_by_now(mesh, pattern, mode, lambda later=later: [later()], strategy)


@pytest.mark.parametrize("strategy", ["auto", "ring"])
@on_ranks(2)
def test_on_the_cpu_a_later_call_with_other_messages_raises_before_it_sends_them(mesh, strategy):
    sharder, x = ringattn.ZigzagSharder(cpu_group(), TOKENS), torch.ones(1, 2, TOKENS // 2, 8)
    attend = partial(ringattn.attention, x, x, x, sharder, strategy=strategy)
    attend()
    for is_causal in (bool(mesh.get_rank()), False):  # It goes on raising, since the ranks may have slipped.
        with pytest.raises(ValueError, match="is_causal: False on rank 0; True on rank 1"):
            attend(is_causal=is_causal)
    torch.testing.assert_close(ringattn.attention(x, x, x, ringattn.ZigzagSharder(cpu_group(), TOKENS)), x)


@every_mode
@on_ranks(2)
def test_a_later_unshard_disagrees(mesh, mode):
    sharder, (q, _, _), _ = problem(mesh, check_every_call=mode == "check_every_call")
    sharder.unshard(q, 2)
    odd = q.transpose(0, 1) if mesh.get_rank() else q
    raised_by_now(mesh, "disagree on shape", mode, lambda: [sharder.unshard(odd, 2)])


@on_ranks(2)
def test_an_unshard_of_integers_waits_since_they_have_no_nan(mesh):
    sharder, _, _ = problem(mesh)
    sharder.unshard(sharder.indices, 0)
    with as_on_a_gpu(), pytest.raises(ValueError, match="disagree on shape"):
        sharder.unshard(sharder.indices.view((-1, 1) if mesh.get_rank() else -1), 0)
    next_batch(mesh)


@every_mode
@pytest.mark.parametrize("kind", ["eager", "compiled", "unshard"])
@on_ranks(2)
def test_backwards_in_different_orders(mesh, kind, mode):
    sharder, qkv, _ = problem(mesh, check_every_call=mode == "check_every_call")

    def layer(q, k, v):
        if kind == "unshard":
            return sharder.unshard(q, 2, sum_grad=True)
        return ringattn.attention(q, k, v, sharder, strategy="ring")

    if kind == "compiled":
        torch.compiler.reset()
        layer = torch.compile(layer, backend="aot_eager", fullgraph=True)
    losses = [layer(*qkv).sum() for _ in range(2)]

    def backwards():
        return [
            torch.autograd.grad(loss, qkv[0])[0] for loss in (losses[::-1] if mesh.get_rank() else losses)
        ]

    raised_by_now(mesh, "disagree on which forward this backward is of", mode, backwards)


@pytest.mark.parametrize("mode", ["default", "no waiting"])
@on_ranks(2)
def test_a_rank_that_goes_on_after_a_refusal_gives_no_rank_a_number(mesh, mode):
    sharder, qkv, attend = problem(mesh)
    for _ in range(3):
        attend()
    if mesh.get_rank():
        with pytest.raises(TypeError, match="int64"):
            ringattn.attention(qkv[0].long(), *qkv[1:], sharder)
    pattern = "the call: attention on rank 0; one that raised on rank 1"
    raised_by_now(mesh, pattern, mode, lambda: [attend() for _ in range(5)])


@pytest.mark.parametrize("mode", ["default", "no waiting"])
@on_ranks(2)
def test_ranks_that_drop_different_layers(mesh, mode):
    _, _, attend = problem(mesh)
    attend(layer_idx=0)
    kept = [(1, 3), (2, 3)][mesh.get_rank()]
    raised_by_now(mesh, "disagree on layer_idx", mode, lambda: [attend(layer_idx=i) for i in kept])


@pytest.mark.parametrize("mode", ["default", "no waiting"])
@on_ranks(2)
def test_threads_that_take_turns_in_different_orders(mesh, mode):
    _, _, attend = problem(mesh)
    attend()

    def in_threads(names):
        pools = [ThreadPoolExecutor(1, name) for name in names]
        return [pool.submit(attend).result() for pool in pools]

    assert all(out.isfinite().all() for out in in_threads("ab"))
    raised_by_now(mesh, "disagree on the thread", mode, partial(in_threads, ["ab", "ba"][mesh.get_rank()]))


@on_ranks(4)
def test_every_rank_raises_before_the_optimizers_step(mesh):
    """Only neighbours exchange anything, so in forward only rank 2 can tell that rank 3 differs."""
    sharder = ringattn.EquipartitionSharder(mesh, TOKENS, link_speed=10)
    qkv = leaves(random_qkv(TOKENS), sharder)
    attend = partial(ringattn.attention, *qkv, sharder, window_size=(1, 0), strategy="ring")
    optimizer, before, truth = torch.optim.SGD(qkv, lr=1), qkv[0].detach().clone(), attend()
    with as_on_a_gpu():
        out = attend(scale=0.9 if mesh.get_rank() == 3 else None)
        assert out.isnan().all() if mesh.get_rank() >= 2 else torch.equal(out, truth)
        out.sum().backward()
    assert all(leaf.grad.isnan().all() for leaf in qkv)
    with pytest.raises(ValueError, match="parted ways"):
        optimizer.step()
    assert torch.equal(qkv[0], before)
    with pytest.raises(ValueError, match="disagree on scale"):
        next_batch(mesh)
    optimizer.step()


@pytest.mark.parametrize("strategy", ["ring", "ulysses"])
@on_ranks(2)
def test_a_later_call_that_fails_on_one_rank_sends_nan(mesh, strategy):
    _, _, attend = problem(mesh, strategy)
    attend()
    if mesh.get_rank():
        with patch.object(Executor, "run", fail), pytest.raises(RuntimeError, match="Broken"):
            attend()
    else:
        assert attend().isnan().any(3).any(1).all()
    with pytest.raises(ValueError, match="none on rank 0; one that raised on rank 1"):
        next_batch(mesh)
    next_batch(mesh)


@on_ranks(2)
def test_a_skipped_call_that_sends_nothing(mesh):
    sharder = ringattn.EquipartitionSharder(mesh, TOKENS, cu_seqlens=[0, TOKENS // 2, TOKENS])
    for _ in range(3 - mesh.get_rank()):
        ringattn.attention(*leaves(random_qkv(TOKENS), sharder), sharder, strategy="ring")
    with pytest.raises(ValueError, match="the call: attention on rank 0; none on rank 1"):
        next_batch(mesh)
    next_batch(mesh)


@on_ranks(2)
def test_a_rank_that_runs_ahead_into_the_next_batch_ends_the_group(mesh):
    """If both caught the error and went on, each batch would meet the other rank's next."""
    group, x = dist.new_group(backend="gloo"), torch.ones(1, 2, TOKENS // 2, 8)
    sharder = ringattn.ZigzagSharder(group, TOKENS)
    ringattn.attention(x, x, x, sharder)
    for is_new in (mesh.get_rank(), True, True):
        with pytest.raises(ValueError, match="of no further use"):
            ringattn.attention(x, x, x, ringattn.ZigzagSharder(group, TOKENS) if is_new else sharder)


@on_ranks(2)
def test_a_skipped_backward_raises_at_once_with_the_switch_on(mesh):
    _, _, attend = problem(mesh, check_every_call=True)
    loss = attend().sum()
    with pytest.raises(ValueError, match="the call: attention's backward on rank 0; attention on rank 1"):
        attend() if mesh.get_rank() else loss.backward()
    next_batch(mesh)


@on_ranks(2)
def test_one_rank_may_replay_a_graph_of_calls_that_another_runs(mesh):
    """The capture is pretended. A replay is, to Python, no call, and these calls send nothing."""
    options = {"cu_seqlens": [0, TOKENS // 2, TOKENS]}
    sharder = ringattn.EquipartitionSharder(mesh, TOKENS, **options)
    attend = partial(ringattn.attention, *leaves(random_qkv(TOKENS), sharder), sharder, strategy="ring")
    attend(scale=0.123)
    with patch.object(comm_lockstep, "is_capturing", lambda _: bool(mesh.get_rank())):
        attend(scale=0.123)
    for _ in range(2):
        for _ in range(0 if mesh.get_rank() else 10):
            attend(scale=0.123)
        next_batch(mesh)
    attend(scale=1.0 + mesh.get_rank())
    with pytest.raises(ValueError, match="disagree on scale"):
        next_batch(mesh)


@on_ranks(2)
def test_ranks_may_differ_in_what_they_explain_cache_and_compile(mesh):
    def layer(q, k, v):
        return ringattn.attention(q.cos(), k, v, sharder, strategy="ring").sin()

    (sharder, qkv, attend), odd = problem(mesh, "ring"), mesh.get_rank()
    forget_recent_batches()
    if odd:  # An equal sharder of another class, whose call the cache then holds.
        twin = ringattn.Sharder.from_ranges(mesh, sharder._plan.placement, check_every_call=True)
        ringattn.explain(*qkv, twin, strategy="ring")
    attend()
    torch.compiler.reset()
    function = torch.compile(layer, backend="aot_eager", fullgraph=True) if odd else layer
    out = checkpoint(function, *qkv, use_reentrant=False)
    whole = leaves(random_qkv(TOKENS))
    truth = with_gradients(reference(whole[0].cos(), *whole[1:]).sin(), whole)
    assert_shards_equal(sharder, with_gradients(out, qkv), truth)
    next_batch(mesh)


@cache
def cpu_group():
    return dist.new_group(backend="gloo")


@pytest.mark.parametrize("strategy", ["ring", "allgather"])
@on_ranks(2)
def test_a_mask_mod_that_indexes_a_tensor_of_local_length(mesh, strategy):
    """On the CPU, whatever the device: on a GPU a bad index is a device-side assert, which is fatal."""
    sharder = ringattn.EquipartitionSharder(cpu_group(), TOKENS)
    x, keep = torch.ones(1, 2, sharder.local_len, 8, dtype=torch.float64), torch.ones(sharder.local_len) > 0
    with pytest.raises(ValueError, match=r"(?s)On rank 1: .*out of bounds"):
        ringattn.attention(x, x, x, sharder, strategy=strategy, mask_mod=lambda b, h, i, j: keep[i])
    torch.testing.assert_close(ringattn.attention(x, x, x, sharder, strategy=strategy), x)


def fail(*_):
    raise RuntimeError("Broken.")


def failing_kernel(backward=False):
    """Every kernel call of one pass raises, in the calls that are planned from now on."""
    prepare = Compute.attend
    return patch.object(
        Compute, "attend", lambda self, op: [prepare(self, op), fail][(op.grad is not None) == backward]
    )


rank_2_is_blamed = partial(pytest.raises, ValueError, match="On rank 2: RuntimeError: Broken")
FAILURES = {
    "checking the arguments": lambda: patch.object(arguments, "check_inputs", fail),
    "describing the call": lambda: patch.object(shapes, "fields", fail),
    "preparing the executor": lambda: patch.object(Executor, "_prepare", fail),
    "the kernel": failing_kernel,
    "a merge": lambda: patch.object(Compute, "_merge", lambda *_, **__: fail),
}


@pytest.mark.parametrize("replicated", [(0, 0), (3, 0)], ids=["sharded", "replicated"])
@every_strategy
@on_ranks(4)
def test_an_error_anywhere_in_a_first_call_reaches_every_rank(mesh, strategy, replicated):
    whole = leaves(random_qkv(TOKENS))
    with tuned(head_chunks=2, overlap=True):
        sharder, _, attend = problem(mesh, strategy, replicated=replicated, link_speed=10)
        for failure in FAILURES.values():
            forget_recent_batches()
            with failure() if mesh.get_rank() == 2 else nullcontext(), rank_2_is_blamed():
                attend()
        forget_recent_batches()
        assert_shards_equal(sharder, [attend()], [reference(*whole)])


@every_strategy
@on_ranks(4)
def test_with_the_switch_on_an_error_in_backward_reaches_every_rank(mesh, strategy):
    (_, qkv, attend), odd = (
        problem(mesh, strategy, replicated=(3, 0), check_every_call=True),
        mesh.get_rank() == 2,
    )
    forget_recent_batches()
    loss = attend().sum()
    with pytest.raises(ValueError, match=r"On rank 2: .* no double backward"):
        torch.autograd.grad(loss, qkv, create_graph=odd, retain_graph=True)
    next_batch(mesh, strategy)
    forget_recent_batches()  # The first forward has planned its backward too.
    with failing_kernel(backward=True) if odd else nullcontext():
        loss = attend().sum()
        with rank_2_is_blamed():
            loss.backward()
    forget_recent_batches()
    next_batch(mesh, strategy)


@on_ranks(4)
def test_an_error_in_a_first_unshard_reaches_every_rank(mesh):
    sharder, _, _ = problem(mesh)
    failure = patch.object(unshard._Gather, "pack", fail)
    with failure if mesh.get_rank() == 2 else nullcontext(), rank_2_is_blamed():
        sharder.unshard(sharder.indices, 0)
    assert sharder.unshard(sharder.indices, 0).tolist() == list(range(TOKENS))


@on_ranks(2)
def test_an_integration_can_refuse_a_first_call_on_one_rank(mesh):
    sharder, (q, _, _), attend = problem(mesh)
    with pytest.raises(ValueError, match="On rank 1: No masks"):
        lockstep.refuse(
            q, sharder._handles.handle, None, ValueError("No masks.")
        ) if mesh.get_rank() else attend()
    next_batch(mesh)


def deviate_at_random(mesh, number):
    """One rank deviates in one of a few layers, or none does. Every rank draws the same."""
    random = Random(number)
    strategy, at_once = random.choice(STRATEGIES), random.random() < 0.5
    # Without the switch, a deviation must leave the messages' sizes alone: see docs/troubleshooting.md.
    changes = [{"scale": 0.9}, {"softcap": 5.0}, {"dropout_p": 0.5}]
    if at_once:
        changes += [{"is_causal": True}, {"window_size": (1, 1)}, {"return_lse": True}, {"align": "middle"}]
    kind = random.choice(["none", "option", "option", "order", *["forward", "backward"] * at_once])
    layers, change = random.randint(2, 5), random.choice(changes)
    where, is_odd = random.randrange(1, layers), random.randrange(mesh.size()) == mesh.get_rank()
    deviation = kind if is_odd else "none"
    waits, extra_calls = random.random() < 0.5, random.choice([0, 6])
    sharder, qkv, attend = problem(mesh, strategy, check_every_call=at_once)
    whole, results = leaves(random_qkv(TOKENS)), {}

    def run():
        outs = {}
        for layer in range(layers):
            if (deviation, layer) != ("forward", where):
                own = change if (deviation, layer) == ("option", where) else {}
                outs[layer] = attend(**{"scale": 1 / (2 + layer)} | own)
        order = list(outs)
        if deviation == "order":
            order[0], order[where] = order[where], order[0]
        for layer in order:
            if (deviation, layer) != ("backward", where):
                results[layer] = with_gradients(outs[layer], qkv)
        for _ in range(extra_calls):
            attend()
        next_batch(mesh, strategy)

    with nullcontext() if waits else as_on_a_gpu():
        if kind == "none":
            run()
        else:
            with pytest.raises(ValueError, match=r"ranks disagree|align is 'middle'"):
                run()
    next_batch(mesh, strategy)
    for layer, result in results.items():  # Whatever was returned is right, or NaN.
        truth = with_gradients(reference(*whole, scale=1 / (2 + layer)), whole)
        for own, true in zip(result, truth, strict=True):
            if kind == "none" or not own.isnan().all():
                assert_shards_equal(sharder, [own], [true])


@seed(int(os.environ.get("DRAWS_SEED", "0")))
@settings(
    max_examples=int(os.environ.get("DRAWS", "25")),
    deadline=None,
    database=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
@given(st.sampled_from([2, 4]), st.integers(0, 2**32))
def test_a_rank_that_deviates_at_a_random_call_is_caught(ranks, number):
    run_on_ranks(deviate_at_random, ranks, number)


GROUP_TIMEOUT, DIED, RAISED = 10, 7, 8


def start_ranks(target, size, *arguments):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "torch._dynamo", "torch.distributed.tensor"])
    processes = [context.Process(target=target, args=(rank, size, *arguments)) for rank in range(size)]
    for process in processes:
        process.start()
    return processes


def exit_codes(processes, seconds):
    deadline = time.monotonic() + seconds
    for process in processes:
        process.join(max(deadline - time.monotonic(), 0))
    codes = [process.exitcode for process in processes]
    for process in processes:
        process.kill()
        process.join()
    return codes


def end_after_a_call_that_differs(rank, size, store):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    _, _, attend = problem(join_world(rank, size, rank, size, init_method=f"file://{store}"))
    attend()
    with as_on_a_gpu():
        attend(is_causal=bool(rank))
    dist.barrier()
    dist.destroy_process_group()
    store.with_name(f"finished{rank}").touch()


def test_a_program_that_ends_after_a_call_that_differs_fails(tmp_path):
    assert exit_codes(start_ranks(end_after_a_call_that_differs, 2, tmp_path / "store"), 180) == [1, 1]
    assert len(list(tmp_path.glob("finished*"))) == 2


def outlive_the_store(rank, size, port, ended):
    """Rank 0 hosts the store, as it does without torchrun, and is not in the other two's group."""
    os.environ.update(GLOO_SOCKET_IFNAME="lo")
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=size)
    group, x = dist.new_group([1, 2]), torch.ones(1, 2, TOKENS // 2, 8)
    dist.barrier()
    if rank == 0:
        os._exit(0)
    assert ended.wait(180)
    sharder = ringattn.ZigzagSharder(group, TOKENS)
    for _ in range(300):
        out = ringattn.attention(x, x, x, sharder, strategy="ulysses")
    torch.testing.assert_close(out, x)
    dist.barrier(group)
    os._exit(0)


def test_ranks_go_on_after_the_one_with_the_store_has_ended():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    ended = multiprocessing.get_context("forkserver").Event()
    first, *others = start_ranks(outlive_the_store, 3, port, ended)
    codes = exit_codes([first], 180)
    ended.set()
    assert codes + exit_codes(others, 180) == [0, 0, 0]


def run_until_rank_1_dies(rank, size, store, ready):
    # NCCL's watchdog would otherwise spend a minute on its flight recorder before it ends the process.
    os.environ.update(TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC="500", TORCH_NCCL_ASYNC_ERROR_HANDLING="3")
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    mesh = join_world(rank, size, rank, size, init_method=f"file://{store}")
    next_batch(mesh, "ring")  # Compiling could outlast the short timeout.
    _, qkv, attend = problem(dist.new_group(timeout=timedelta(seconds=GROUP_TIMEOUT)), "ring")

    def step():
        return [tensor.cpu() for tensor in with_gradients(attend(), qkv)]

    step(), step()
    ready.wait()
    if rank == 1:
        os._exit(DIED)
    try:
        step()
        time.sleep(5 * GROUP_TIMEOUT)  # An aborted NCCL kernel returns, a moment before the watchdog acts.
    except RuntimeError:
        traceback.print_exc()
        os._exit(RAISED)  # Tearing a broken group down could hang.
    os._exit(0)


def test_a_rank_that_dies_fails_the_others_within_the_groups_timeout(tmp_path):
    """gloo raises. NCCL raises too, or its watchdog aborts the process."""
    ready = multiprocessing.get_context("forkserver").Barrier(4, timeout=180)
    processes = start_ranks(run_until_rank_1_dies, 3, tmp_path / "store", ready)
    try:
        ready.wait()
    finally:
        codes = exit_codes(processes, 3 * GROUP_TIMEOUT)  # Ending a process that holds a GPU takes a while.
    assert codes.pop(1) == DIED
    assert all(code == RAISED or (torch.cuda.is_available() and code and code < 0) for code in codes), codes
