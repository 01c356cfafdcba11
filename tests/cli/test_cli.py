"""The `ringattn` command."""

import os
import re

import numpy as np
import pytest
import torch

import ringattn
from ringattn.cli import link_speed, main
from ringattn.cli.picture import pixels
from ringattn.kernels import registry
from ringattn.plan.sequence import Sequence, Visibility
from ringattn.plan.steps import BlockPlan
from ringattn.testing import run_on_ranks
from tests.cases import torchrun
from tests.kernels.samples import Plain


def run(capsys, command):
    status = main(command.split())
    return status, [line.split() for line in capsys.readouterr().out.splitlines()]


def row(lines, name):
    return next(line[1:] for line in lines if line[:1] == [name])


def test_kernels(capsys):
    status, lines = run(capsys, "kernels --device cpu --dtype float32 --options softcap --inference")
    assert status == 0
    assert [line[0] for line in lines[3:]] == list(registry.BUILT_IN)
    assert " ".join(row(lines, "math")) == 'yes "auto" takes it'
    assert " ".join(row(lines, "torch_flash")) == "no it does not take softcap"


# Under torchrun the command ends its process, so there it is tested only in a process of its own.
@pytest.fixture
def alone(monkeypatch):
    monkeypatch.delenv("TORCHELASTIC_RUN_ID", raising=False)


SMALL = "--dtype float64 --head-size 8"


def test_check(capsys, alone):
    status, lines = run(capsys, f"check --ranks 2 {SMALL}")
    assert status == 0
    assert row(lines, "kernel") == ["ring", "allgather", "ulysses", "hybrid"]
    assert row(lines, "math")[::2] == ["ok"] * 4
    assert row(lines, "cudnn")[:2] == ["not", "run:"]


class Broken(Plain):
    def backward(self, *args, **kwargs):
        dq, dk, dv = super().backward(*args, **kwargs)
        return dq, dk * 1.001, dv


def register_broken(mesh, fault):
    kernel = Broken()
    if fault == "missing" and mesh.get_rank() == 1:
        kernel.load = lambda: 1 / 0
    if fault == "refused":
        kernel.unsupported_reason = lambda problem: "no packs" if problem.ragged else None
    registry._registered.clear()
    if fault:
        ringattn.register_kernel(kernel)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("wrong", "plain under ring: an error above 1e-10 on ranks [0, 1]"),
        ("missing", "plain: ranks [1] differ from the others: it is unavailable (ZeroDivisionError"),
        ("refused", "no packs"),
    ],
)
def test_check_fails(capsys, alone, fault, message):
    ringattn.register_kernel(Plain())
    run_on_ranks(register_broken, 2, fault)
    status = main(f"check --ranks 2 --kernels math plain --strategies ring {SMALL}".split())
    run_on_ranks(register_broken, 2, None)
    output = capsys.readouterr().out
    assert status == 1
    assert message in output
    assert output.endswith("1 passed, 1 failed.\n")


def test_check_under_torchrun_fails_on_a_named_kernel_that_cannot_run():
    result = torchrun(*f"-m ringattn check --kernels math cudnn --strategies ring {SMALL}".split())
    assert result.returncode == 1
    assert result.stdout.count("1 passed, 1 failed.") == 1, result.stdout + result.stderr


def test_check_on_a_two_by_two_mesh(capsys, alone):
    status, lines = run(capsys, f"check --ranks 4 --kernels math --strategies hybrid {SMALL}")
    assert (status, row(lines, "math")[0]) == (0, "ok")


def advice_is_due(ranks):
    return not 0 < torch.cuda.device_count() < ranks


def test_check_measures_the_link(capsys, alone):
    assert main(f"check --ranks 2 --kernels math --strategies ring {SMALL}".split()) == 0
    output = capsys.readouterr().out
    (speed,) = re.findall(r"among all ranks: (\S+) GB/s", output)
    assert float(speed) > 0
    assert (f"Pass link_speed={speed} " in output) == advice_is_due(2)


def test_check_advises_no_link_speed_for_one_rank(capsys, alone):
    assert main(f"check --ranks 1 --kernels math --strategies ring {SMALL}".split()) == 0
    output = capsys.readouterr().out
    assert "would mean nothing" in output
    assert "link_speed=" not in output


def test_check_fails_if_the_link_cannot_be_measured(capsys, alone, monkeypatch):
    def hang(ranks, timeout):
        raise TimeoutError("hung on ranks [1]")

    monkeypatch.setattr(link_speed, "report", hang)
    assert main(f"check --ranks 2 --kernels math --strategies ring {SMALL}".split()) == 1
    assert capsys.readouterr().out.endswith("measuring the link: hung on ranks [1]\n1 passed, 1 failed.\n")


def pretend_machines(mesh, sizes):
    os.environ["LOCAL_WORLD_SIZE"] = str(sizes[mesh.get_rank()])


@pytest.mark.parametrize(
    ("sizes", "grid"), [((2, 2, 2, 2), True), ((3, 3, 3, 1), False), ((1, 1, 1, 1), False), ((4,) * 4, False)]
)
def test_the_link_is_measured_within_and_between_machines_that_form_a_grid(alone, monkeypatch, sizes, grid):
    # The pretence hides that ranks may share a GPU.
    monkeypatch.setattr(link_speed, "_LARGE", link_speed._SMALL)
    run_on_ranks(pretend_machines, 4, sizes)
    try:
        text = link_speed.report(4, timeout=180)
    finally:
        run_on_ranks(pretend_machines, 4, (4,) * 4)
    assert "among all ranks:" in text
    assert ("within a machine:" in text) == ("between machines:" in text) == grid


def test_link_speed_is_the_median_of_the_slowest_rank():
    sent = 10**9
    assert link_speed.speed([link_speed.Timing(sent, [1, 4, 1]), link_speed.Timing(sent, [2, 1, 50])]) == 0.25


def test_link_advice():
    speeds = link_speed.Speeds(overall=51.23, between=40.04, within=1234.5)
    text = link_speed.describe(speeds, shared_gpu=False)
    assert "link_speed=51.2 " in text
    assert "link_speed=(40, 1230)" in text
    text = link_speed.describe(speeds, shared_gpu=True)
    assert "means nothing" in text
    assert "link_speed=" not in text


def test_plan_of_a_dense_causal_sequence(capsys):
    status, lines = run(capsys, "plan 2048 --ranks 2 --causal --sharders equipartition")
    assert status == 0
    # 1024 keys and values of 8 heads are 4 MiB: out in both passes, and their gradients back once.
    # Ulysses sends half of 1024 tokens' 32 + 8 + 8 + 32 heads of 256 bytes, in both passes.
    assert row(lines, "0") == ["1024", "0.50", "8.0", "1.00", "20.0"]
    assert row(lines, "1") == ["1024", "1.50", "4.0", "1.00", "20.0"]
    assert row(lines, "Predicted,")[:2] == ["not", "measured:"]
    assert all(float(ms) > 0 for ms in lines[-1][1:4])


def test_plan_with_more_ranks_than_tokens_or_heads(capsys):
    _, lines = run(capsys, "plan 2 1 --ranks 5 --heads 2 --key-heads 1 --window 1 0")
    assert [int(line[1]) for line in lines if len(line) == 6 and line[0].isdecimal()][:5] == [1, 1, 1, 0, 0]
    assert [line[0] for line in lines[-4:]] == ["equipartition", "zigzag", "zigzag_per_document", "balanced"]


@pytest.mark.parametrize(
    ("mask", "work"),
    [
        ("4 2 2 --parents -1 0 0", ["0.62", "1.38"]),  # 10 and 22 pairs.
        ("8 --bidirectional 0 4", ["0.76", "1.24"]),  # 16 and 26.
        ("8 --slice 0 4 0 8 full --slice 4 8 4 8 causal", ["1.52", "0.48"]),  # 32 and 10.
    ],
)
def test_plan_of_a_block_mask(capsys, tmp_path, mask, work):
    options = f"--ranks 2 --sharders equipartition balanced --picture {tmp_path}/plan.png"
    status, lines = run(capsys, f"plan {mask} {options}")
    first = lines.index(["equipartition"]) + 2
    assert (status, [line[2] for line in lines[first : first + 2]]) == (0, work)
    assert (tmp_path / "plan.png").exists()


def test_plan_of_a_dataset_shows_fixed_groups_beside_the_pool(capsys, tmp_path):
    (file := tmp_path / "lengths").write_text("65536\n" + "1024\n" * 192)
    _, lines = run(capsys, f"plan {file} --ranks 16 --tokens 16K")
    # The long document takes 394 ms, and each short one 2.3. Its group of 8 has 64 of those besides.
    assert lines[-2] == ["dp", "2", "x", "cp", "8,", "at", "best", "77%", "16,384"]
    assert int(row(lines, "own")[1].rstrip("%")) > 90


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"5\n\n7", "line 2: .* got ''"),
        (b"5\n6\n-7", "line 3: .* got '-7'"),
        (b"\xff", "line 1"),
        (b"", "is empty"),
    ],
)
def test_plan_names_a_line_that_is_no_length(capsys, tmp_path, text, message):
    (file := tmp_path / "lengths").write_bytes(text)
    with pytest.raises(SystemExit):
        run(capsys, f"plan {file} --ranks 2")
    assert re.search(message, capsys.readouterr().err)


def test_plan_predicts_hybrid(capsys):
    _, lines = run(capsys, "plan 2048 --ranks 4 --causal --ulysses-ranks 2 --sharders equipartition zigzag")
    (_, _, uneven, _), (name, ms, even, sent) = lines[-2:]
    assert (name, uneven, even) == ("zigzag", "1.50", "1.00") and float(ms) > 0
    # Ulysses sends half of 512 tokens' 80 heads of 256 bytes in both passes. The ring sends 512 tokens'
    # keys and values of 4 heads in both passes, and returns the gradients of 1024.
    assert float(sent) == (2 * 512 * 80 * 256 / 2 + (2 * 512 + 1024) * 8 * 256) / 2**20


def test_the_picture_colours_pairs_by_rank():
    sequence, placement = Sequence.plain(4), [[(0, 1), (3, 4)], [(1, 3)]]
    image = pixels(BlockPlan(Visibility(sequence, sequence, (2, 0)), placement, placement), np.eye(3))
    kinds = {(1, 1, 1): ".", (1, 0, 0): "R", (0, 1, 0): "G", (1, 0.55, 0.55): "r", (0.55, 1, 0.55): "g"}
    assert ["".join(kinds[tuple(p)] for p in line) for line in image] == ["R...", "gG..", "gGG.", ".rrR"]


def test_the_picture_is_written(capsys, tmp_path):
    pytest.importorskip("matplotlib")
    assert run(capsys, f"plan 900 100 --ranks 12 --sharders zigzag --picture {tmp_path}/plan.png")[0] == 0
    assert (tmp_path / "plan.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("", "required: COMMAND"),
        ("plan 0 --ranks 2", "at least 1"),
        ("plan 4 4 --ranks 2 --parents -1", "as many"),
        ("plan 8 --ranks 2 --slice 0 8 0 9 full", "stop <= 8"),
        ("plan 8 --ranks 2 --key-heads 5", "does not divide"),
        ("plan 8 --ranks 2 --window -2 0", "--window is"),
        ("plan 8 --ranks 2 --link-speed 0", "--link-speed is"),
        ("plan 8 --ranks 4 --ulysses-ranks 3", "does not divide"),
        ("check --kernels flash", "invalid choice: 'flash'"),
    ],
)
def test_bad_arguments(capsys, command, message):
    with pytest.raises(SystemExit, match="2"):
        main(command.split())
    assert message in capsys.readouterr().err
