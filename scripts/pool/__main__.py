"""Times a layer of Llama-3-8B's shape on own batches: 64 emulated ranks in nodes of eight, 16K tokens each.

    python -m scripts.pool --json pool.json
    python -m scripts.pool --json pool.json --report    # again, where megatron-core is installed

A step takes as long as its slowest rank. Those are played that could be: the first and last of each
subgroup, and of the ranks that share nothing those with most predicted time, tokens and attention. Pooling
and a first call's planning count once in 32 layers.

Ideal is the layer on a rank's share of the tokens, plus each document's attention on one GPU over the ranks.
Megatron's dynamic CP is priced from the same measurements, with free transfers and no waiting between
micro-batches.
"""

import argparse
import json
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from scripts.pool.documents import DISTRIBUTIONS, draw
from scripts.pool.timing import RANKS, Timer

TOKENS = 16 * 1024
SHORT = 4096  # The longest of the short documents.


def measure(steps: int, shrink: int) -> dict[str, Any]:
    timer, tokens = Timer(shrink), RANKS * TOKENS
    timer.step(draw("wlbllm", tokens, 1000) // shrink + 1)  # It takes the compiling that a process does once.
    results: dict[str, Any] = {"steps": {}}
    for name in DISTRIBUTIONS:
        drawn = (-(-draw(name, tokens, seed) // shrink) for seed in range(steps))
        results["steps"][name] = [timer.step(lengths) for lengths in drawn]
    results["rates"] = timer.rates()
    drawn = (-(-draw("wlbllm", tokens, seed, SHORT) // shrink) for seed in range(max(steps // 3, 1)))
    results["short"] = [timer.beside_ddp(lengths) for lengths in drawn]
    return results


def report(results: dict[str, Any]) -> str:
    lines = []
    for name, steps in results["steps"].items():
        ours = fmean(step["ms"] for step in steps)
        ideal = fmean(step["rest ms"] + _attention(results, step["lengths"]) / RANKS for step in steps)
        line = f"{name}: {ours:.1f} ms, {ideal / ours:.1%} of ideal; "
        line += f"{fmean(step['split'] for step in steps):.0%} of the tokens are in split documents; "
        line += f"planning {fmean(step['planning ms'] for step in steps):.1f} ms"
        if find_spec("megatron"):
            line += "\n  Megatron's dynamic CP over that, by its limit on a rank's tokens:"
            for limit in (4096, 8192, 16384, 24576, 32768):
                theirs = fmean(_megatron(results, step["lengths"], limit) for step in steps)
                line += f" {limit // 1024}K {theirs / ours:.2f};"
        lines.append(line)
    ours, ddp = (fmean(own) for own in zip(*results["short"], strict=True))
    return "\n".join(
        [*lines, f"short documents: {ours:.1f} ms; plain DDP on packs {ddp:.1f}, {ddp / ours:.3f}"]
    )


def _attention(results: dict[str, Any], lengths: Any) -> float:
    """A document's time for each of its tokens grows about evenly with its length."""
    known, times = np.array(results["rates"]["attention"]).T
    return float((np.interp(lengths, known, times / known) * lengths).sum())


def _megatron(results: dict[str, Any], lengths: list[int], limit: int) -> float:
    from megatron.core.datasets.data_schedule_utils import next_dynamic_cp_group_packing_aware

    known, rest = np.array(results["rates"]["rest"]).T
    waiting, times = list(enumerate(lengths)), np.zeros(RANKS)
    while waiting:
        _, waiting, _, by_rank = next_dynamic_cp_group_packing_aware(waiting, RANKS, limit)
        sizes = np.bincount([sample for own in by_rank for sample in own])
        for rank, own in enumerate(by_rank):
            tokens = sum(lengths[sample] / sizes[sample] for sample in own)
            times[rank] += np.interp(tokens, known, rest / known) * tokens
            times[rank] += sum(_attention(results, [lengths[sample]]) / sizes[sample] for sample in own)
    return float(times.max())


def main(argv: list[str] | None = None) -> str:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--json", type=Path, required=True, help="the measurements")
    parser.add_argument("--report", action="store_true", help="only read them")
    parser.add_argument("--steps", type=int, default=10, help="of each distribution")
    parser.add_argument("--shrink", type=int, default=1, help="divide lengths and widths, to try things out")
    given = parser.parse_args(argv)
    if not given.report:
        given.json.write_text(json.dumps(measure(given.steps, given.shrink)))
    print(text := report(json.loads(given.json.read_text())))
    return text


if __name__ == "__main__":
    main()
