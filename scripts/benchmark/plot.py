"""The dense suite's picture: each contender's speed by sequence length, a panel for each link."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from .contenders import OURS
from .measure import BACKWARD_FACTOR
from .report import fastest_by_family, tokens


def plot(results: dict[str, Any], path: Path) -> None:
    """Draw the dense suite: ringattn's `auto` beside each peer's fastest variant."""
    from matplotlib.figure import Figure

    rows = [row for row in results["suites"].get("dense", {}).get("rows", []) if "error" not in row]
    if not rows:
        raise ValueError("the results hold no row of the dense suite")
    machine = results["machine"]
    panels = list(dict.fromkeys((row["world"], row["link"]) for row in rows))
    lengths = sorted({row["seq_len"] for row in rows})
    figure = Figure(figsize=(4.8 * len(panels), 3.8), layout="constrained")
    axes = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    colours = {OURS: "C3"}
    for axis, (world, link) in zip(axes, panels, strict=True):
        curves: dict[str, dict[int, float]] = {}
        for length in lengths:
            cell = [
                row for row in rows if (row["world"], row["link"], row["seq_len"]) == (world, link, length)
            ]
            auto = [(OURS, row) for row in cell if row["contender"] == f"{OURS}: auto"]
            for name, row in (*auto, *fastest_by_family(cell).items()):
                work = BACKWARD_FACTOR * row["forward_flops"] / 1e9
                curves.setdefault(name, {})[length] = work / row["ms"]
                if "ideal_ms" in row:
                    curves.setdefault("ideal", {})[length] = work / row["ideal_ms"]
        for name, curve in curves.items():
            style: dict[str, Any] = {"color": "grey", "linestyle": "--"}
            if name != "ideal":
                colour = colours.setdefault(name, f"C{len(colours) - 1}")
                style = {"color": colour, "marker": "o", "linewidth": 2.5 if name == OURS else 1.2}
            axis.plot(list(curve), list(curve.values()), label=name, **style)
        axis.set_xscale("log", base=2)
        axis.set_xticks(lengths, [tokens(length) for length in lengths])
        where = f"emulated link of {link} GB/s" if machine["emulated"] else "real link"
        axis.set(title=f"{world} ranks, {where}", xlabel="tokens in the whole sequence")
        axis.grid(alpha=0.3)
    axes[0].set(ylabel="TFLOP/s a rank", ylim=(0, None))
    axes[-1].legend(loc="lower right")
    figure.suptitle(f"Causal attention, forward plus backward, {machine['device']}")
    figure.savefig(path, dpi=150)
