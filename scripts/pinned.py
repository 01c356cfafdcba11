"""The ring's peak memory and time over NCCL, by all-to-all and by send and receive.

    python -m scripts.pinned

Active bytes include the freed buffers that the allocator still holds back for another stream. The ranks
may share one GPU; they then take turns, so compare times only with each other.
"""

import argparse
import time
from statistics import median
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

import ringattn
from ringattn.runtime import transfers
from ringattn.testing import run_on_ranks

TRANSPORTS = ("all-to-all", "send and receive")


def measure(mesh: DeviceMesh, tokens: int, layers: int, repeats: int) -> dict[str, dict[str, float]]:
    """For each transport, on one schedule: MiB at the peak, and the seconds of a forward and backward."""
    sharder = ringattn.ZigzagSharder(mesh, tokens * mesh.size(), link_speed=40)
    q, k, v = (
        torch.randn(1, heads, tokens, 128, device="cuda", dtype=torch.bfloat16, requires_grad=True)
        for heads in (32, 8, 8)
    )

    def step(transport: str) -> dict[str, float]:
        dist.barrier(mesh.get_group())
        torch.cuda.synchronize()
        torch.empty(1, device="cuda")  # An allocation lets the allocator take back what has finished.
        torch.cuda.reset_peak_memory_stats()
        start, out = time.perf_counter(), q
        with patch.object(transfers, "can_point_to_point", lambda *_: transport != "all-to-all"):
            for _ in range(layers):
                out = ringattn.attention(out, k, v, sharder, is_causal=True, strategy="ring")
            torch.autograd.grad(out, (q, k, v), out.detach())
        torch.cuda.synchronize()
        seconds, stats = time.perf_counter() - start, torch.cuda.memory_stats()
        peaks = {kind: stats[f"{kind}_bytes.all.peak"] / 2**20 for kind in ("active", "allocated")}
        return peaks | {"seconds": seconds}

    step(TRANSPORTS[0])
    runs = [{transport: step(transport) for transport in TRANSPORTS} for _ in range(repeats)]
    return {t: {name: median(run[t][name] for run in runs) for name in runs[0][t]} for t in TRANSPORTS}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("ranks", 8), ("tokens", 8192), ("layers", 3), ("repeats", 3)):
        parser.add_argument(f"--{name}", type=int, default=default)
    given = parser.parse_args()
    by_rank = run_on_ranks(measure, given.ranks, given.tokens, given.layers, given.repeats)
    for transport in TRANSPORTS:
        worst = {name: max(own[transport][name] for own in by_rank) for name in by_rank[0][transport]}
        line = "{active:.0f} MiB active, {allocated:.0f} MiB allocated, {seconds:.2f} s"
        print(f"{transport}: {line.format(**worst)}")


if __name__ == "__main__":
    main()
