"""The benchmark's own logic, on the CPU at tiny sizes. Nothing here depends on how long anything takes."""

import json
import re
import struct
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from threading import Barrier
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.attention.flex_attention import create_block_mask

import ringattn
from ringattn.tensors.eight_bit import dequantize
from ringattn.testing import reference
from scripts.benchmark import kernels, wire
from scripts.benchmark.__main__ import main
from scripts.benchmark.caches import decoding_step
from scripts.benchmark.cell import ON_GPU, Cell, pack
from scripts.benchmark.contenders import Contender, ours, plain_ulysses
from scripts.benchmark.link import EMPTY_PART, LATENCY, Link, emulate
from scripts.benchmark.measure import Effort, measure, one_call, without_backward
from scripts.benchmark.report import tables
from scripts.benchmark.suites import SUITES, Options
from scripts.benchmark.ulysses import padded_heads, ulysses
from scripts.pool.__main__ import main as pool_benchmark

pytestmark = pytest.mark.skipif(ON_GPU, reason="on a GPU the benchmark picks kernels that compile for long")

LINK = Link(40)


def test_link_copies_its_own_part_and_fills_the_rest():
    sent, received = torch.full((6, 4), 7.0), torch.full((9, 4), torch.nan)
    with emulate(1, 4, LINK) as meter:
        dist.all_to_all_single(received, sent, [3, 2, 0, 4], [1, 2, 3, 0], async_op=True).wait()
    assert (received == 7).all(1).tolist() == [False] * 3 + [True] * 2 + [False] * 4
    assert received.isfinite().all()
    assert meter.sent_bytes == 4 * 16
    assert meter.seconds == pytest.approx(7 * 16 / 40e9 + LATENCY, rel=1e-9)


def test_the_benchmark_of_own_batches_runs(tmp_path):
    text = pool_benchmark(["--json", str(tmp_path / "pool.json"), "--steps", "1", "--shrink", "512"])
    assert re.findall("^(\\w[^:]*): [0-9.]+ ms", text, re.MULTILINE) == [
        "wlbllm",
        "prolong",
        "short documents",
    ]


def test_link_echoes_control_messages_and_does_not_count_them():
    sent, received = torch.arange(8), torch.zeros(8, dtype=torch.long)
    with emulate(2, 4, LINK) as meter:
        dist.all_to_all_single(received, sent)
    assert torch.equal(received, sent)
    assert meter.sent_bytes == 0


def test_link_charges_each_peer_of_an_empty_exchange():
    with emulate(0, 4, LINK) as meter:
        dist.all_to_all_single(torch.empty(0, 4), torch.empty(0, 4), [0] * 4, [0] * 4)
    assert (meter.sent_bytes, meter.seconds) == (0, 3 * EMPTY_PART)


def test_link_charges_the_peers_that_a_ring_step_leaves_out():
    with emulate(1, 8, LINK) as meter:
        dist.all_to_all_single(torch.empty(250), torch.ones(250), [250] + [0] * 7, [0, 0, 250] + [0] * 5)
    assert meter.seconds == pytest.approx(1000 / 40e9 + LATENCY + 5 * EMPTY_PART, rel=1e-9)


@pytest.mark.parametrize(
    ("node_speed", "ranks", "speed"),
    [
        pytest.param(300, range(32), 300e9, id="eight cards outrun the node's own link"),
        pytest.param(300, range(0, 32, 4), 80e9, id="two cards a node"),
        pytest.param(300, range(0, 32, 8), 40e9, id="one card a node"),
        pytest.param(300, range(8), 300e9, id="one node"),
        pytest.param(None, range(32), 40e9, id="one speed"),
    ],
)
def test_link_gathers_over_all_of_a_nodes_cards(node_speed, ranks, speed):
    received = torch.full((len(ranks), 250), torch.nan)
    with emulate(0, 32, Link(40, node_speed)) as meter:
        dist.new_group(list(ranks))._allgather_base(received, torch.ones(250)).wait()
    assert received.isfinite().all()
    assert (received[0] == 1).all()
    assert meter.sent_bytes == (len(ranks) - 1) * 1000
    assert meter.seconds == pytest.approx(meter.sent_bytes / speed + LATENCY, rel=1e-9)


def test_link_refuses_splits_that_do_not_fit():
    with emulate(0, 2, LINK), pytest.raises(ValueError, match="do not divide"):
        dist.all_to_all_single(torch.empty(4), torch.empty(4), [1, 1], [2, 2])


@pytest.mark.parametrize(("dim", "peers", "speed"), [(0, 3, 40e9), (1, 7, 300e9)])
def test_link_has_two_tiers(dim, peers, speed):
    with emulate(11, 32, Link(40, node_speed=300)) as meter:
        group = init_device_mesh("cpu", (4, 8)).get_group(dim)
        dist.all_to_all_single(torch.empty(peers + 1, 250), torch.ones(peers + 1, 250), group=group)
    assert meter.seconds == pytest.approx(peers * 1000 / speed + LATENCY, rel=1e-9)


def test_link_sends_and_receives():
    received = torch.full((5,), torch.nan)
    with emulate(1, 4, LINK) as meter:
        operations = [dist.P2POp(dist.isend, torch.ones(3), 2), dist.P2POp(dist.irecv, received, 0)]
        for work in dist.batch_isend_irecv(operations):
            work.wait()
    assert meter.sent_bytes == 12
    assert received.isfinite().all()


def test_link_runs_a_batch_as_one_transfer():
    received = [torch.full((size,), torch.nan) for size in (100, 200, 300)]
    received.append(torch.full((600,), torch.nan).to(torch.float8_e4m3fn))
    original = dist.batch_isend_irecv
    with emulate(1, 8, LINK) as meter:
        group = dist.new_group([1, 3, 5, 7])
        operations = [dist.P2POp(dist.isend, torch.ones(50), peer, group) for peer in (3, 3, 7)]
        for tensor, peer in zip(received, (1, 1, 2, 3), strict=True):
            operations.append(dist.P2POp(dist.irecv, tensor, group=group, group_peer=peer))
        for _ in range(2):
            (work,) = dist.batch_isend_irecv(operations)
            work.wait()
    assert dist.batch_isend_irecv is original
    assert all(tensor.float().isfinite().all() for tensor in received)
    assert meter.sent_bytes == 2 * 600
    assert meter.seconds == pytest.approx(2 * (3000 / 40e9 + LATENCY), rel=1e-9)


def test_link_echoes_integers_within_a_batch():
    sent, received = torch.arange(4), torch.zeros(4, dtype=torch.long)
    with emulate(1, 4, LINK) as meter:
        dist.batch_isend_irecv([dist.P2POp(dist.irecv, received, 0), dist.P2POp(dist.isend, sent, 2)])
        with pytest.raises(ValueError, match="nothing to echo"):
            dist.irecv(received, 0)
    assert torch.equal(received, sent)
    assert (meter.sent_bytes, meter.seconds) == (0, 0)


def test_link_goes_on_after_a_refused_batch():
    with emulate(1, 4, LINK) as meter:
        with pytest.raises(ValueError, match="p2p_op_list"):
            dist.batch_isend_irecv([dist.P2POp(dist.isend, torch.ones(3), 2), None])
        dist.isend(torch.ones(5), 2).wait()
    assert meter.sent_bytes == 20


def test_a_transfer_holds_more_multiprocessors_on_a_fast_link():
    def blocks(link, peer):
        sent = [1000 * (rank == peer) for rank in range(16)]
        with emulate(0, 16, link):
            return dist.group.WORLD._route([0] * 16, sent).blocks

    assert [blocks(Link(speed), 1) for speed in (40, 100, 300)] == [8, 8, 24]
    assert [blocks(Link(40, node_speed=300), peer) for peer in (1, 8)] == [24, 8]


@pytest.mark.parametrize(
    "dtype", [torch.float8_e4m3fn, torch.float8_e5m2, torch.float16, torch.float32, torch.float64]
)
def test_noise_is_finite_in_every_type(dtype):
    assert wire.noise(2**16, "cpu").view(dtype).double().isfinite().all()


class FakeCuda:
    """Records what a `Wire` asks of CUDA, and refuses the waits that CUDA refuses around a capture."""

    def __init__(self, monkeypatch):
        self.current, self.captures = 0, {}  # the current stream, and each captured stream's capture
        self.recorded, self.waits, self.launches = {}, [], []
        handles = iter(range(100, 10_000))
        cupy = Mock()
        cupy.cuda.runtime = SimpleNamespace(
            setDevice=Mock(),
            deviceGetAttribute=Mock(return_value=227 * 1024),
            eventCreateWithFlags=lambda flags: next(handles),
            streamCreateWithPriority=Mock(side_effect=lambda flags, priority: next(handles)),
            eventRecord=self.record,
            streamWaitEvent=self.wait,
        )
        cupy.cuda.driver.launchKernel = self.launch
        self.runtime = cupy.cuda.runtime
        fake = Mock()
        fake.randn().data_ptr.return_value = 0
        fake._C._cuda_getCurrentRawStream = lambda device: self.current
        fake._C._cuda_isCurrentStreamCapturing = lambda: self.current in self.captures
        monkeypatch.setitem(sys.modules, "cupy", cupy)
        monkeypatch.setattr(wire, "torch", fake)
        monkeypatch.setattr(wire, "_capture_id", lambda stream: self.captures.get(stream, 0))
        self.wire = wire.Wire()

    def record(self, event, stream):
        self.recorded[event] = stream, self.captures.get(stream)

    def wait(self, stream, event):
        source, capture = self.recorded[event]
        if capture is not None and capture in self.captures.values():
            self.captures.setdefault(stream, capture)
        assert self.captures.get(stream) == capture, "a wait crosses a capture's boundary"
        self.waits.append((stream, source))

    def launch(self, *arguments):
        nanoseconds, _, _, _, _, count, *fills = struct.unpack("134Q", self.wire._argument.raw)
        self.launches.append((nanoseconds, fills[: 2 * count]))

    def transfer(self, stream, *resources, fills=()):
        return self.wire.start(stream, resources, 1e-3, 8, fills, wire.NO_COPY)


@pytest.fixture
def cuda(monkeypatch):
    return FakeCuda(monkeypatch)


def test_wire_gives_each_group_one_stream_of_its_priority(cuda):
    streams = [cuda.wire.stream(*key) for key in ((0, "high"), (0, "high"), (1, "high"), (0, "normal"))]
    assert streams[0] == streams[1]
    assert len(set(streams)) == 3
    priorities = [call.args[1] for call in cuda.runtime.streamCreateWithPriority.call_args_list]
    assert priorities[0] == priorities[1] < priorities[2] == 0


def test_wire_orders_only_transfers_that_share_a_resource(cuda):
    cuda.transfer(1, "first group", "in")
    cuda.transfer(2, "second group", "out")
    assert cuda.waits == [(1, 0), (2, 0)]
    cuda.transfer(2, "second group", "in")
    cuda.transfer(None, "first group")
    assert cuda.waits[2:] == [(2, 0), (2, 1), (0, 1)]


def test_wire_never_waits_across_a_capture(cuda):
    earlier = cuda.transfer(1, "group")
    for capture in (1, 2):
        cuda.current, cuda.captures, cuda.waits = 5, {5: capture}, []
        cuda.wire.wait(earlier)
        cuda.transfer(None, "group")
        earlier = cuda.transfer(1, "group")
        cuda.current = 6  # This stream joins the capture by waiting.
        cuda.wire.wait(earlier)
        assert set(cuda.waits) == {(1, 5), (6, 1)}
    cuda.current, cuda.captures, cuda.waits = 0, {}, []
    cuda.wire.wait(earlier)
    cuda.transfer(None, "group")
    assert cuda.waits == []


@pytest.mark.parametrize(("buffers", "launches"), [(0, 1), (wire.MAX_FILLS, 1), (2 * wire.MAX_FILLS + 1, 3)])
def test_wire_fills_every_buffer_within_the_time(cuda, buffers, launches):
    fills = list(range(2 * buffers))
    cuda.transfer(1, "group", fills=fills)
    assert len(cuda.launches) == launches
    assert [number for _, part in cuda.launches for number in part] == fills
    assert sum(nanoseconds for nanoseconds, _ in cuda.launches) == pytest.approx(1e6, abs=launches)


@pytest.mark.parametrize(
    "mask", [{}, {"window": 300}, {"cu_seqlens": (0, 5, 128, 700, 768)}], ids=["causal", "window", "pack"]
)
def test_pairs_and_block_mask_match_the_definition(mask):
    cell = Cell(768, LINK, **mask)
    visible = torch.block_diag(*(torch.ones(b - a, b - a) for a, b in pairwise(cell.boundaries))).bool()
    visible = visible.tril().triu(1 - (cell.window or cell.seq_len))
    assert cell.pairs == visible.sum()

    built, index = kernels.block_mask(cell), torch.arange(768)
    expected = create_block_mask(lambda b, h, q, k: visible[q, k], 1, 1, 768, 768, device="cpu")
    assert torch.equal(built.mask_mod(0, 0, index[:, None], index), visible)
    assert torch.equal(built.to_dense(), expected.to_dense())
    assert torch.equal(built.full_kv_num_blocks, expected.full_kv_num_blocks)


def test_packs_are_seeded_and_within_their_range():
    boundaries = pack(65536, 128, 4096, seed=3)
    assert boundaries == pack(65536, 128, 4096, seed=3) != pack(65536, 128, 4096, seed=4)
    assert boundaries[-1] == 65536
    assert all(128 <= stop - start <= 4096 for start, stop in pairwise(boundaries[:-1]))


class ThreadGroup:
    """A real all-to-all between threads."""

    def __init__(self, rank, posted, barrier):
        self.rank, self.posted, self.barrier = rank, posted, barrier

    def size(self):
        return len(self.posted)

    def alltoall_base(self, received, sent, *_):
        self.posted[self.rank] = sent
        self.barrier.wait()
        received.copy_(torch.stack([theirs[self.rank] for theirs in self.posted]))
        self.barrier.wait()


@pytest.mark.parametrize(("batch", "value_size"), [(1, 4), (2, 6)])
@pytest.mark.parametrize(("heads", "kv_heads"), [(16, 2), (16, 8), (14, 2), (3, 3), (10, 5), (2, 1)])
def test_plain_ulysses_is_attention(heads, kv_heads, batch, value_size):
    world, kernel = 4, kernels.sdpa(Cell(16, LINK))
    shapes = (heads, 4), (kv_heads, 4), (kv_heads, value_size), (heads, value_size)
    *inputs, grad = (torch.randn(batch, 16, *shape) for shape in shapes)
    posted, barrier = [None] * world, Barrier(world, timeout=60)

    def results(attend, tokens):
        leaves = [t[:, tokens].clone().requires_grad_() for t in inputs]
        out = attend(*leaves)
        return out, *torch.autograd.grad(out, leaves, grad[:, tokens])

    def on_rank(rank):
        return results(ulysses(kernel, ThreadGroup(rank, posted, barrier)), slice(4 * rank, 4 * rank + 4))

    with ThreadPoolExecutor(world) as pool:
        gathered = [torch.cat(shards, 1) for shards in zip(*pool.map(on_rank, range(world)), strict=True)]
    torch.testing.assert_close(gathered, list(results(kernel, slice(None))))


def test_plain_ulysses_pads_as_few_heads_as_it_can():
    found = [padded_heads(*heads, 8)[1:] for heads in ((32, 8), (32, 2), (28, 4), (12, 12), (40, 5))]
    assert found == [(32, 8), (32, 8), (32, 8), (16, 16), (40, 40)]


def test_padding_is_left_out_and_not_counted():
    cell, q = Cell(4, LINK, batch=2, valid=(3, 1)), torch.arange(1.0, 9).view(2, 4, 1, 1)
    assert cell.pairs == 6 + 1
    out = kernels.on_valid_tokens(lambda q, k, v: q.cumsum(0), cell)(q, q, q)
    assert out.flatten().tolist() == [1, 3, 6, 0, 11, 0, 0, 0]


def test_the_hand_written_decoding_step_is_attention():
    q, k, v = torch.randn(1, 6, 1, 4), torch.randn(1, 2, 10, 4), torch.randn(1, 2, 10, 4)
    parts = []
    for shard in zip(k.chunk(2, 2), v.chunk(2, 2), strict=True):  # The last rank sees all the parts.
        out = decoding_step(q, *shard, lambda own: parts.append(own) or torch.stack(parts))
    torch.testing.assert_close(out, reference(q, k, v).float())


def test_link_counts_eight_bit_codes_and_delivers_small_values():
    contenders = [ours("ring", eight_bit=eight_bit) for eight_bit in (False, True)]
    effort = Effort(ranks=[1], repeats=0, ideal=False)
    plain, codes = measure(Cell(64, LINK, head_dim=16), contenders, effort, without_backward(one_call))
    assert codes["sent_bytes"] * 16 * 4 == plain["sent_bytes"] * 17
    assert dequantize(wire.codes(17 * 1000, "cpu"), 16, torch.float32).abs().max() < 2


def test_a_failing_contender_is_reported_and_the_rest_go_on(capsys):
    def broken(cell, mesh):
        raise RuntimeError("no kernel")

    cell = Cell(64, LINK, head_dim=4)
    failed, sound = measure(cell, [Contender("broken", broken), plain_ulysses(cell, "sdpa")], Effort(burst=0))
    assert failed["error"] == "RuntimeError: no kernel"
    assert "Traceback" in capsys.readouterr().err
    assert "no kernel" in tables([failed, sound])
    # Each way, seven eighths of 8 tokens' query, key, value and output, in float32.
    assert sound["sent_bytes"] == 2 * 7 * (32 + 8 + 8 + 32) * 4 * 4


def test_speed_is_over_the_fastest_variant_and_the_mean_of_packs():
    times = {"ringattn: auto": (1.0, 3.0), "peer: slow": (9.0, 9.0), "peer: fast": (2.0, 4.0)}
    cell = {"workload": "mixed", "seq_len": 64, "world": 8, "link": "40", "host_ms": 0.0}
    rows = [
        cell | {"contender": name, "pack": number, "ms": ms}
        for name, by_pack in times.items()
        for number, ms in enumerate(by_pack)
    ]
    assert tables(rows).endswith("| speed over peer |\n| --- | --- |\n| ringattn: auto | 1.50 |")


QUICK = "--shrink 128 --head-dim 8 --repeats 1 --burst 0 --ranks 1 --links 40 --packs 1 --steps 1 --draws 3"
HOSTS = "megatron", "torchtitan"  # tests/hosts runs their suites.
SMALLER = {"million": "--lengths 32K", "memory": "--worlds 4", "lengths": "--worlds 2 --lengths 8K"}


@pytest.mark.parametrize("suite", [name for name in SUITES if name not in HOSTS])
def test_suite_runs(suite, tmp_path, capsys):
    path = tmp_path / "results.json"
    flags = f"{QUICK} --lengths 32K {SMALLER.get(suite, '')}".split()
    assert main([suite, "--json", str(path), *flags]) == 0
    printed = capsys.readouterr().out
    assert "emulated" in printed
    assert json.loads(path.read_text())["suites"][suite]["rows"]
    assert main(["tables", "--json", str(path)]) == 0
    assert capsys.readouterr().out == printed


def test_a_conversation_is_timed_and_weighed():
    from scripts import conversation

    results = conversation.main(["--tokens", "2K", "--turn", "80", "--layers", "1", "--shrink", "64"])
    assert results["the eight-bit cache over the plain one"] < 0.55
    assert results["eight samples' cache over one's"] < 3


@pytest.mark.parametrize(("flag", "priority"), [("", "high"), ("--priority normal", "normal")])
def test_priority_reaches_the_link_and_the_tables(flag, priority, capsys):
    assert main(f"link {QUICK} {flag}".split()) == 0
    assert f"transfers at {priority} priority" in capsys.readouterr().out
    assert {cell.link.priority for cell in Options(priority=priority).cells(64)} == {priority}


def test_planning_is_timed_on_a_new_window_and_then_on_an_equal_sharder(monkeypatch, capsys):
    calls, attention = [], ringattn.attention

    def spy(*args, sharder, window_size, **options):
        if not calls or calls[-1][0] is not sharder:
            calls.append((sharder, window_size))
        return attention(*args, sharder=sharder, window_size=window_size, **options)

    monkeypatch.setattr(ringattn, "attention", spy)
    assert main(f"window {QUICK} --lengths 32K --only ringattn --no-ideal".split()) == 0
    assert "| planning ms | planned ahead ms | equal sharder ms |" in capsys.readouterr().out
    sharders, windows = zip(*calls, strict=True)
    assert windows[:3] == ((15, 0), (31, 0), (31, 0))
    assert sharders[1] is not sharders[2]


def test_plot_and_profile(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    picture = tmp_path / "dense.png"
    flags = f"{QUICK} --lengths 16K --strategies auto --profile".split()
    assert main(["dense", "plot", "--picture", str(picture), *flags]) == 0
    assert "Profile of ringattn: auto" in capsys.readouterr().out
    assert picture.read_bytes().startswith(b"\x89PNG")
