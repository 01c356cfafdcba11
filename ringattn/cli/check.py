"""Check every strategy and available kernel against the reference, and measure the link between ranks."""

import argparse
import math
import os
from functools import cache
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

import ringattn
from ringattn.cli import common, link_speed
from ringattn.kernels import conformance, registry
from ringattn.kernels.contract import Problem
from ringattn.testing import reference, run_on_ranks

_STRATEGIES = ("ring", "allgather", "ulysses", "hybrid")
_HEADS, _KEY_HEADS = 8, 4


class Fit(NamedTuple):
    """What a kernel can do on one rank."""

    reason: str | None
    backward: bool
    lse: bool
    limit: float


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--kernels", nargs="+", choices=registry.names(), metavar="NAME", help="default: all")
    parser.add_argument("--strategies", nargs="+", choices=_STRATEGIES, default=_STRATEGIES)
    parser.add_argument(
        "--ranks", type=common.positive, help="to start without torchrun; default: one a GPU, or else 4"
    )
    common.add_tensor_arguments(parser)
    parser.add_argument("--timeout", type=common.positive, default=300, help="seconds a cell; default: 300")


def run(arguments: argparse.Namespace) -> int:
    if not dist.is_torchelastic_launched():
        gpus = torch.cuda.device_count()
        return _check(arguments, arguments.ranks or (gpus if gpus > 1 else 4))
    ranks = int(os.environ["WORLD_SIZE"])
    if arguments.ranks not in (None, ranks):
        raise ValueError(f"--ranks is {arguments.ranks}, but torchrun started {ranks}. Leave it out.")
    status = _check(arguments, ranks)
    run_on_ranks(_wait, ranks)  # torchrun ends every rank once one fails, printed or not.
    os._exit(status)  # Tearing down groups can abort while meshes live, which would read as a failure.


def _check(arguments: argparse.Namespace, ranks: int) -> int:
    def say(text: str) -> None:
        if not dist.is_torchelastic_launched() or os.environ["RANK"] == "0":
            print(text, flush=True)

    tensors = common.dtype(arguments), arguments.head_size
    widths = [max(map(len, registry.names())), *[12] * len(arguments.strategies)]
    place = "NCCL" if torch.cuda.is_available() else "gloo"
    say(f"{ranks} ranks over {place}, torch {torch.__version__}, {arguments.dtype}, head size {tensors[1]}")
    say("Each cell: the worst error in the output and gradients, as a share of their largest entry.\n")
    say(common.line(["kernel", *arguments.strategies], widths))
    failures, passed = [], 0
    for name in arguments.kernels or registry.names():
        fits: list[Fit] = run_on_ranks(_fit, ranks, name, *tensors, timeout=arguments.timeout)
        fit = next((fit for fit in fits if fit.reason), fits[0])
        if len({fit._replace(reason=fit.reason and "any") for fit in fits}) > 1:
            odd = [rank for rank, own in enumerate(fits) if own == fit]
            fit = fit._replace(
                reason=f"ranks {odd} differ from the others: {fit.reason or 'another release'}"
            )
            failures.append(f"{name}: {fit.reason}")
        elif fit.reason and arguments.kernels:
            failures.append(f"{name}: {fit.reason}")
        if fit.reason:
            say(f"{name:{widths[0]}}  not run: {fit.reason}")
            continue
        cells = [name]
        for strategy in arguments.strategies:
            if not fit.lse and strategy != "ulysses":
                cells.append("no LSE")
                continue
            try:
                errors = run_on_ranks(_error, ranks, name, strategy, fit, *tensors, timeout=arguments.timeout)
            except (RuntimeError, TimeoutError) as error:
                cells.append("FAILED")
                failures.append(f"{name} under {strategy}: {error}")
                continue
            cells.append(f"{'ok' if max(errors) <= fit.limit else 'FAILED'} {max(errors):.0e}")
            if wrong := [rank for rank, error in enumerate(errors) if error > fit.limit]:
                failures.append(f"{name} under {strategy}: an error above {fit.limit:g} on ranks {wrong}")
            passed += not wrong
        say(common.line(cells, widths) + ("" if fit.backward else "  (forward only)"))
    try:
        say("\n" + link_speed.report(ranks, arguments.timeout))
    except (RuntimeError, TimeoutError) as error:
        failures.append(f"measuring the link: {error}")
    say("\n".join(["", *failures, f"{passed} passed, {len(failures)} failed."]))
    return 1 if failures or not passed else 0


def _fit(mesh: DeviceMesh, name: str, dtype: torch.dtype, size: int) -> Fit:
    device = torch.device(mesh.device_type)
    problem = Problem(device=device, dtype=dtype, head_size=size, value_size=size, backward=False)
    _, kernel, reason = registry.judge(name, problem)
    return Fit(reason, kernel.supports.backward, kernel.supports.lse, conformance.tolerance(kernel, dtype))


def _error(mesh: DeviceMesh, name: str, strategy: str, fit: Fit, dtype: torch.dtype, size: int) -> float:
    """This rank's worst error on one causal document, and on a pack of windowed ones."""
    tokens = min(96 * mesh.size(), 2048) + 37
    generator = torch.Generator().manual_seed(0)
    q, k, v, grad = (
        torch.randn(1, heads, tokens, size, generator=generator).to(mesh.device_type, dtype)
        for heads in (_HEADS, _KEY_HEADS, _KEY_HEADS, _HEADS)
    )
    mesh = _grid(mesh.device_type, mesh.size()) if strategy == "hybrid" else mesh
    pack = [0, 19, tokens * 3 // 4, tokens]
    errors = []
    for sharder, documents, window in (
        (ringattn.ZigzagSharder(mesh, tokens), None, None),
        # Without a log-sum-exp, the pieces of a window cannot be merged.
        (
            ringattn.BalancedSharder(mesh, tokens, cu_seqlens=pack),
            pack,
            (tokens // 3, 0) if fit.lse else None,
        ),
    ):
        whole = [tensor.double().detach().requires_grad_(fit.backward) for tensor in (q, k, v)]
        local = [sharder.shard(tensor, 2).requires_grad_(fit.backward) for tensor in (q, k, v)]
        truth = [reference(*whole, is_causal=True, cu_seqlens=documents, window_size=window)]
        own = [
            ringattn.attention(
                local[0],
                local[1],
                local[2],
                sharder,
                is_causal=True,
                window_size=window,
                strategy=strategy,
                kernel=name,
            )
        ]
        if fit.backward:
            truth += torch.autograd.grad(truth[0], whole, grad.double())
            own += torch.autograd.grad(own[0], local, sharder.shard(grad, 2))
        for result, right in zip(own, truth, strict=True):
            if result.numel():
                errors.append(((result - sharder.shard(right, 2)).abs().max() / right.abs().max()).item())
    return math.inf if any(map(math.isnan, errors)) else max(errors, default=0.0)


@cache
def _grid(device_type: str, ranks: int) -> DeviceMesh:
    inner = next((n for n in range(2, ranks) if ranks % n == 0), ranks)
    return init_device_mesh(device_type, (ranks // inner, inner))


def _wait(mesh: DeviceMesh) -> None:
    """`run_on_ranks` returns once every rank has got here."""
