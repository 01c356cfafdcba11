"""The README's picture, from one model's rows: `python -m scripts.steps.plot steps.json docs/steps.png`."""

import argparse
import json
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from ringattn.cli.fit import Setup
from scripts.steps.models import config_of, profile_of

NAMES = {"auto": 'ringattn, memory="auto"', "TRL": "TRL's recipe", "ringmaster": "ringmaster"}
COLOURS = {"auto": "C3", "TRL": "C0", "ringmaster": "C2"}


def plot(rows: list[dict], path: Path) -> None:
    """Of two rows for one length, the later counts."""
    figure = Figure(figsize=(7.5, 4.2), layout="constrained")
    axis, model = figure.subplots(), rows[0]["model"]
    for contender, name in NAMES.items():
        own = {row["tokens"]: row for row in rows if row["contender"] == contender}
        lengths = sorted(tokens for tokens, row in own.items() if "all layers" in row)
        speeds = [tokens / own[tokens]["all layers"] for tokens in lengths]
        axis.plot(lengths, speeds, "o-", color=COLOURS[contender], label=name)
        if contender == "auto":
            setup = Setup(*profile_of(config_of(model)))
            lengths = np.geomspace(lengths[-1], setup.longest(), 12).astype(int).tolist()
            speeds = [tokens / best.seconds for tokens in lengths if (best := setup.best(tokens))]
            axis.plot(lengths, speeds, "--", color=COLOURS[contender], label="predicted, as far as it fits")
        elif failed := [tokens for tokens, row in own.items() if "out of memory" in row]:
            axis.lines[-1].set_label(f"{name}: out of memory at {_short(min(failed))}")
    axis.set(xscale="log", yscale="log", xlabel="tokens in the sequence", ylabel="tokens a second")
    ticks, rates = [2**power for power in range(17, 24)], [500, 1000, 2000, 5000, 10000, 20000]
    axis.set_xticks(ticks, [_short(tokens) for tokens in ticks])
    axis.set_yticks(rates, [f"{rate:,}" for rate in rates])
    axis.minorticks_off()
    axis.set_title(f"A training step of {model} on 8 ranks\nOne {rows[0]['device']}, on an emulated link")
    axis.grid(alpha=0.3)
    axis.legend()
    figure.savefig(path, dpi=130)


def _short(tokens: int) -> str:
    return f"{tokens / 2**20:g}M" if tokens >= 2**20 else f"{tokens / 2**10:g}K"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=Path)
    parser.add_argument("picture", type=Path)
    given = parser.parse_args()
    plot([json.loads(line) for line in given.rows.read_text().splitlines()], given.picture)
