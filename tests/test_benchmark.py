"""The benchmark's own logic, on the CPU at tiny sizes. Nothing here depends on how long anything takes."""

import json
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from threading import Barrier

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.attention.flex_attention import create_block_mask

from scripts.benchmark import kernels
from scripts.benchmark.__main__ import main
from scripts.benchmark.cell import ON_GPU, Cell, pack
from scripts.benchmark.contenders import Contender, plain_ulysses
from scripts.benchmark.link import LATENCY, Link, emulate
from scripts.benchmark.measure import Effort, measure
from scripts.benchmark.report import tables
from scripts.benchmark.suites import SUITES
from scripts.benchmark.ulysses import ulysses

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


def test_link_echoes_control_messages_and_does_not_count_them():
    sent, received = torch.arange(8), torch.zeros(8, dtype=torch.long)
    with emulate(2, 4, LINK) as meter:
        dist.all_to_all_single(received, sent)
    assert torch.equal(received, sent)
    assert meter.sent_bytes == 0


def test_link_charges_nothing_for_an_empty_exchange():
    with emulate(0, 2, LINK) as meter:
        dist.all_to_all_single(torch.empty(0, 4), torch.empty(0, 4), [0, 0], [0, 0])
    assert (meter.sent_bytes, meter.seconds) == (0, 0)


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


@pytest.mark.parametrize("kv_heads", [2, 8])
def test_plain_ulysses_is_attention(kv_heads):
    world, kernel = 4, kernels.sdpa(Cell(16, LINK))
    *inputs, grad = (torch.randn(1, 16, heads, 4) for heads in (16, kv_heads, kv_heads, 16))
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


QUICK = "--shrink 128 --head-dim 8 --repeats 1 --burst 0 --ranks 1 --links 40 --packs 1 --steps 1"
SMALLER = {"million": "--lengths 32K", "memory": "--worlds 4", "lengths": "--worlds 2 --lengths 8K"}


@pytest.mark.parametrize("suite", SUITES)
def test_suite_runs(suite, tmp_path, capsys):
    path = tmp_path / "results.json"
    flags = f"{QUICK} --lengths 32K {SMALLER.get(suite, '')}".split()
    assert main([suite, "--json", str(path), *flags]) == 0
    printed = capsys.readouterr().out
    assert "emulated" in printed
    assert json.loads(path.read_text())["suites"][suite]["rows"]
    assert main(["tables", "--json", str(path)]) == 0
    assert capsys.readouterr().out == printed


def test_plot_and_profile(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    picture = tmp_path / "dense.png"
    flags = f"{QUICK} --lengths 16K --strategies auto --profile".split()
    assert main(["dense", "plot", "--picture", str(picture), *flags]) == 0
    assert "Profile of ringattn: auto" in capsys.readouterr().out
    assert picture.read_bytes().startswith(b"\x89PNG")
